"""TRL's interface, for a model that reads images."""

import datasets
import pytest
import transformers

from megatron_grpo import InputError
from megatron_grpo.trl import GRPOConfig, GRPOTrainer
from tests.data.helpers import user
from tests.support import runs, vlms
from tests.support.runs import read_lines, weights_of

ROWS = [{"prompt": user("Count."), "image": vlms.picture(seed, 60, 44), "width": 60} for seed in range(4)]


def reward(completion_ids, prompts, image, width, **_):
    assert image[0].width == width[0] and prompts[0][0]["content"][0]["image"] is image[0]
    return [sum(ids) % 7 for ids in completion_ids]


def inputs_of(folder, model, **arguments):
    """The model's settings that a trainer would give to its run."""
    trainer = GRPOTrainer(model, reward, GRPOConfig(str(folder), bf16=False), ROWS, **arguments)
    return trainer._settings(trainer._write_inputs(folder / "inputs", ROWS, resumes=False))["model"]


def image_tokens(folder, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder, **options)
    return len(processor(images=[ROWS[0]["image"]], text=[processor.image_token])["input_ids"][0])


@pytest.mark.parametrize(
    ("name", "options"), [("qwen2_5_vl", {"max_pixels": 640}), ("smolvlm", {"do_image_splitting": False})]
)
def test_a_processors_options_reach_the_run(name, options, tmp_path, vision_models):
    folder = vision_models(name)
    assert "image_processor_kwargs" not in inputs_of(tmp_path / "plain", str(folder))
    processor = transformers.AutoProcessor.from_pretrained(folder, **options)
    processor.chat_template = "Mine: " + processor.chat_template
    settings = inputs_of(tmp_path / "changed", str(folder), processing_class=processor)
    expected = image_tokens(folder, **options)
    assert image_tokens(folder, **settings["image_processor_kwargs"]) == expected < image_tokens(folder)
    assert transformers.AutoTokenizer.from_pretrained(settings["tokenizer"]).chat_template.startswith("Mine: ")


def test_a_tower_is_frozen_as_a_whole_or_not_at_all(tmp_path, vision_models):
    model, processor = vlms.load(vision_models("gemma3"))
    settings = inputs_of(tmp_path / "trained", model, processing_class=processor.tokenizer)
    assert "freeze_vision" not in settings and image_tokens(settings["path"]) == image_tokens(vision_models("gemma3"))
    model.model.vision_tower.requires_grad_(False)
    with pytest.raises(InputError, match=r"vision_tower.* has requires_grad=False.*together with its projector"):
        inputs_of(tmp_path / "half", model)
    model.model.multi_modal_projector.requires_grad_(False)
    assert inputs_of(tmp_path / "frozen", model)["freeze_vision"]


@pytest.mark.slow
def test_a_script_trains_a_model_with_a_frozen_tower_on_images(tmp_path, vision_models):
    runs.need_engine()
    folder = vision_models("qwen2_5_vl")
    model, _ = vlms.load(folder)
    model.model.visual.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(folder, max_pixels=640)
    fields = {"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    settings = {"rollout": {"save": True, "vllm_kv_cache_gib": 0.1}, "scoring": {"workers": 1}}
    args = GRPOConfig(str(tmp_path), bf16=False, learning_rate=1e-3, save_strategy="no", settings=settings, **fields)
    trainer = GRPOTrainer(model, reward, args, datasets.Dataset.from_list(ROWS), processing_class=processor)
    trainer.train()
    trainer.save_model()

    messages = user([{"type": "image", "image": ROWS[0]["image"]}, {"type": "text", "text": "Count."}])
    (expected,) = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    assert [group["prompt_ids"] for group in read_lines(tmp_path / "run-1" / "rollouts.jsonl")] == [expected] * 2
    assert image_tokens(tmp_path) == image_tokens(folder, max_pixels=640)
    before, after = weights_of(folder), weights_of(tmp_path)
    assert before.keys() == after.keys()
    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed and not any("visual" in name for name in changed)
