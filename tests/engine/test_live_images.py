"""Live runs with images: the engine against the trainer after each update, and against transformers before any."""

import functools
import json

import numpy as np
import PIL.Image
import pytest
import torch

from tests.rollout.test_live import assert_engine_follows
from tests.support import vlms
from tests.support.runs import live_settings, read_lines, run_command, train_on_stack, write_lines

TEMPERATURE = 0.7
# The first two have the same ids and other pixels. With this text before it, an image lies across the cache's blocks.
PICTURES = [[(0, 37, 22)], [(1, 37, 22)], [(2, 20, 50), (0, 37, 22)], []]
BEFORE = "Look at what comes now."


def image_settings(folder, model, /, **sections):
    """Every step has the same four prompts, so that anything cached in one step is found again in the next."""
    settings = live_settings(folder, model, **{"max_steps": 4, "data": {"shuffle": False}} | sections)
    settings["rollout"] |= {"max_completion_length": 8, "temperature": TEMPERATURE}
    rows = []
    for pictures in PICTURES:
        for seed, width, height in pictures:
            vlms.picture(seed, width, height).save(folder / f"{seed}.png")
        content = [{"type": "text", "text": BEFORE}, *({"type": "image"} for _ in pictures)]
        content.append({"type": "text", "text": "What is it? " * 3})
        files = [f"{seed}.png" for seed, _, _ in pictures]
        rows.append({"prompt": [{"role": "user", "content": content}], "images": files, "kind": "mixed"})
    write_lines(folder / "prompts.jsonl", rows)
    settings["rollout"]["save"] = False
    return settings


def note_generated(record):
    """Note each request with what it wrote, each image that is prepared or encoded, and each update of the weights."""
    from megatron_grpo.compat import vllm_images
    from megatron_grpo.engine import images
    from megatron_grpo.engine.vllm_engine import Engine

    add = Engine.add
    take = Engine._take
    update_weights = Engine.update_weights
    asked = {}

    def note(**facts):
        with record.open("a") as file:
            print(json.dumps(facts), file=file)

    def noted_add(engine, request, context, decoding, seed, written=0, stop=None, images=()):
        pictures = [(image.width, image.height, image.digest) for image in images]
        asked[request] = {"context": context.tolist(), "images": pictures, "version": engine.version}
        add(engine, request, context, decoding, seed, written, stop, images)

    def noted_take(engine, key, reason):
        generated = take(engine, key, reason)
        tokens = generated.tokens
        note(**asked[generated.request], ids=tokens.token_ids.tolist(), logprobs=tokens.logprobs.tolist())
        return generated

    def noted_item(*arguments):
        note(prepared=1)
        return vllm_images.image_item(*arguments)

    def watch_encoder(model):
        embed = type(model).embed_multimodal

        def noted_embed(**inputs):
            features = embed(model, **inputs)
            note(encoded=len(features))
            return features

        model.embed_multimodal = noted_embed

    def noted_update(engine, update):
        engine._engine.apply_model(watch_encoder)
        update_weights(engine, update)

    Engine.add = noted_add
    Engine._take = noted_take
    Engine.update_weights = noted_update
    images.image_item = noted_item


def sleep_as_on_a_gpu():
    """There, an engine that wakes has only its buffers back. Here, all else that its modules hold becomes NaN."""
    from megatron_grpo.engine.loading import WeightLoader

    sleep = WeightLoader.sleep
    built = []

    def find_tensors(model):
        for module in model.modules():
            held = [*module._parameters.values(), *vars(module).values()]
            held += [item for value in held if isinstance(value, list | tuple) for item in value]
            if type(module).__name__ != "Attention":  # Its scales are set again by each reload.
                built.extend(each for each in held if isinstance(each, torch.Tensor) and each.is_floating_point())

    def forgetful_sleep(loader):
        if not built:
            loader._engine.apply_model(find_tensors)
        sleep(loader)
        with torch.inference_mode():
            for tensor in built:
                tensor.data.fill_(torch.nan)

    WeightLoader.sleep = forgetful_sleep


def watch_and_sleep(record):
    note_generated(record)
    sleep_as_on_a_gpu()


def differences_from_transformers(folder, model_folder, requests, suppressed_ids):
    """For each token of these requests, by how much the engine's log-prob differs."""
    import hashlib

    files = {hashlib.sha256(path.read_bytes()).hexdigest(): path for path in folder.glob("*.png")}
    model, processor = vlms.load(model_folder)
    differences = []
    for request in requests:
        pictures = [PIL.Image.open(files[digest]) for _, _, digest in request["images"]]
        with torch.no_grad():
            logits = vlms.logits(model, processor, request["context"] + request["ids"][:-1], pictures)
        logits = logits[-len(request["ids"]) :] / TEMPERATURE
        logits[:, suppressed_ids] = -torch.inf
        expected = logits.log_softmax(-1)[range(len(logits)), request["ids"]]
        differences += np.abs(expected.numpy() - request["logprobs"]).tolist()
    return np.array(differences)


def suppressed_ids(name):
    if name == "gemma3":
        return [vlms.ID["<start_of_image>"], vlms.ID["<image_soft_token>"]]
    if name == "smolvlm":
        return [vlms.ID["<image>"]]
    return [vlms.ID["<|image_pad|>"], vlms.ID["<|video_pad|>"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", vlms.MODELS)
def test_the_engine_follows_a_tower_that_trains(name, tmp_path, vision_models):
    rollout = {"offload": True, "routing_replay": name == "qwen3_vl_moe"}
    settings = image_settings(tmp_path, vision_models(name), rollout=rollout)
    run = train_on_stack(settings, functools.partial(watch_and_sleep, tmp_path / "notes.jsonl"))
    in_bfloat16 = name == "qwen3_5"
    steps = assert_engine_follows(run, steps=4, limit=0.05 if in_bfloat16 else 1e-4)
    print("FIGURE", name, [step["rollout/logprob_mismatch"] for step in steps])

    notes = read_lines(tmp_path / "notes.jsonl")
    assert sum(note.get("prepared", 0) for note in notes) == 3
    assert sum(note.get("encoded", 0) for note in notes) == 3 * len(steps)

    first = [note for note in notes if note.get("version") == 0]
    differences = differences_from_transformers(tmp_path, vision_models(name), first, suppressed_ids(name))
    print("FIGURE hf", differences.mean(), differences.max())
    assert differences.mean() < 0.05 if in_bfloat16 else differences.max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"])
def test_a_run_on_text_starts_the_language_model_alone(name, tmp_path, vision_models):
    settings = live_settings(tmp_path, vision_models(name), max_steps=2, rollout={"max_completion_length": 4})
    result = run_command(settings)
    assert result.returncode == 0, result.stderr
    assert_engine_follows(tmp_path / "run", steps=2, limit=1e-4)
    assert not any("suppressed_ids" in group for group in read_lines(tmp_path / "run" / "rollouts.jsonl"))
