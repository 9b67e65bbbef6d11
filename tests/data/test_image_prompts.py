"""Rows with images, as a run tokenises, checks and draws them."""

import json
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

from megatron_grpo import InputError
from megatron_grpo.config import load_config
from megatron_grpo.data import prompts as prompts_module
from megatron_grpo.data import sizes
from megatron_grpo.data.images import row_images
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.families import read_architecture
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources import setup
from megatron_grpo.runtime import activity
from megatron_grpo.sampling.state import Slot, State
from tests.data.helpers import user
from tests.data.test_image_forms import BARE, A, B, data_url, shown, text
from tests.support import vlms
from tests.support.runs import merged, read_lines, train_on_stack, write_lines

ALONE = World(0, 1, None, None, None)


def said(role, content):
    return {"role": role, "content": content}


def load(folder, model, rows=None, limit=500, world=ALONE, **sections):
    """The training prompts of `rows.jsonl` in `folder`, their tokenizer and the notices."""
    path = folder / "rows.jsonl"
    if rows is not None:
        A.save(folder / "a.png")
        B.save(folder / "b.png")
        write_lines(path, rows)
    config = load_config(merged({"model": {"path": str(model)}, "data": {"path": str(path)}}, **sections))
    job = SimpleNamespace(config=config, architecture=read_architecture(model), logs=folder, training=True)
    job.model_folder = model
    tokenizer = load_tokenizer(model, config.data.template_options)
    tokenizer.image_processor = setup.image_processor(job)
    notices = []
    return setup.load_prompts(job, limit, tokenizer, world, notices.append)[0], tokenizer, notices


def ids_of(row, tokenizer):
    return tokenizer.encode_with_images(row["prompt"], row_images(row))[0]


def processor_ids(processor, messages, prompt=True):
    return processor.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=True)[0]


@pytest.mark.parametrize("name", vlms.MODELS)
def test_prompts_get_the_ids_of_transformers_processor(name, tmp_path, vision_models):
    model = vision_models(name)
    processor = transformers.AutoProcessor.from_pretrained(model)
    system = said("system", [text("S")])
    chat = [system, *user([text("See "), shown(A), text("\n")]), said("assistant", [text("A")]), *user([shown(B)])]
    rendered = processor.apply_chat_template(chat, add_generation_prompt=True)
    marked = [said("system", "S"), *user("See <image>\n"), said("assistant", "A"), *user("<image>")]
    rows = [{"prompt": prompt, "images": ["a.png", "b.png"]} for prompt in (marked, rendered, "Q")]
    prompts, tokenizer, notices = load(tmp_path, model, [*rows, {"prompt": user("Q"), "images": []}])

    conversations = [chat, chat, user([shown(A), shown(B), text("Q")]), user([text("Q")])]
    expected = [processor_ids(processor, messages) for messages in conversations]
    assert [ids_of(row, tokenizer) for row in prompts] == expected
    assert prompts.longest == len(expected[0]) and prompts.has_images and not notices

    placeholder = read_architecture(model).vision.placeholder_id
    counts = [(processor_ids(processor, user([shown(each)])).count(placeholder), *each.size) for each in (A, B)]
    assert prompts.largest_image == max(counts)


def test_images_reach_the_model_through_templates_that_read_only_parts_or_only_text(tmp_path, vision_models):
    model = shutil.copytree(vision_models("qwen2_5_vl"), tmp_path / "model")
    own = (model / "chat_template.jinja").read_text()
    rows = [{"prompt": [said("system", "S"), *user("Q <image>")], "image": "a.png"}, {"prompt": user("Q")}]
    processor = transformers.AutoProcessor.from_pretrained(model)
    conversations = [[said("system", [text("S")]), *user([text("Q "), shown(A)])], user([text("Q")])]
    expected = [processor_ids(processor, messages) for messages in conversations]

    only_parts = own.replace("m.content is string", "false")
    only_text = own.replace("m.content is string", "true")
    for template in (only_parts, only_text):
        prompts, tokenizer, _ = load(tmp_path, model, rows, data={"chat_template": template})
        assert [ids_of(row, tokenizer) for row in prompts] == expected

    (model / "chat_template.jinja").write_text(only_text.replace("image", "picture"))
    with pytest.raises(InputError, match="does not show images"):
        load(tmp_path, model, rows)

    # As in Qwen2.5-VL's folder, only the processor's own file has a template for images.
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    prompts, tokenizer, _ = load(tmp_path, model, rows)
    assert [ids_of(row, tokenizer) for row in prompts] == expected


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("qwen3_vl", {"question": "a <|image_pad|>"}, r"has <\|image_pad\|>"),
        ("qwen3_vl", {"question": "<|video_pad|>", "image": "a.png"}, r"has <\|video_pad\|>"),
        ("qwen3_vl", {"prompt": "<|image_pad|> <|image_pad|>", "image": "a.png"}, "2 of the marker .* for 1 images"),
        ("gemma3", {"question": "<image_soft_token>", "image": "a.png"}, "has <image_soft_token>"),
        ("smolvlm", {"prompt": user([BARE, text("<image>")]), "image": "a.png"}, "has <image>"),
    ],
)
def test_a_typed_placeholder_is_refused_by_name(name, row, message, tmp_path, vision_models):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        load(tmp_path, vision_models(name), [row, {"question": "Q", "image": "a.png"}])


def test_in_data_without_images_a_placeholder_is_a_token_like_any_other(tmp_path, vision_models):
    prompts, _, _ = load(tmp_path, vision_models("qwen3_vl"), [{"question": "What is <|image_pad|> for?"}])
    assert len(prompts) == 1


def test_a_few_bad_images_are_left_out_and_a_wrong_folder_ends_the_run(tmp_path, vision_models):
    model = vision_models("qwen3_vl")
    vlms.picture(0, 402, 2).save(tmp_path / "thin.png")
    good = {"question": "Q", "image": "b.png"}
    rows = [good] * 7 + [good | {"image": name} for name in ("gone.png", "thin.png", "a.png")]
    prompts, _, (rejected, long) = load(tmp_path, model, rows, limit=30)
    stream = prompts.stream(shuffle=False, seed=0)
    assert [prompts.next_usable(stream.draw) for _ in range(8)] == [*range(7), 0] and "1 of 10 prompts" in long
    carried = State(window={0: Slot(0, 7), 1: Slot(1, 6)}, additions={0: 2}, buffer=[Slot(2, 8)])
    carried.drop_prompts(prompts.is_skipped)
    assert carried == State(window={1: Slot(1, 6)})
    assert "row 8: image 1" in rejected and "row 9: image 1 cannot be used: the model's processor" in rejected
    metrics = prompts.metrics()
    assert metrics["data/rejected_prompts"] == 2 and metrics["data/rejected_rate"] < 0.01

    with pytest.raises(InputError, match=r"2 of 10 .* above data\.max_rejected_rate"):
        load(tmp_path, model, rows, data={"max_rejected_rate": 0})
    with pytest.raises(InputError, match=r"3 of 43 .* above data\.max_rejected_rate.*No such file"):
        load(tmp_path, model, [good | {"image": "elsewhere/b.png"}] * 3 + [{"question": "Q"}] * 40)


@pytest.mark.parametrize("decoded_rows", [2000, 1], ids=["small", "large"])
def test_the_digest_notices_other_pixels_in_the_data_and_not_another_folder(
    decoded_rows, tmp_path, vision_models, monkeypatch
):
    monkeypatch.setattr(setup, "_DECODED_ROWS", decoded_rows)
    monkeypatch.setattr(prompts_module, "_SAMPLE_ROWS", 2)
    model = vision_models("gemma3")
    rows = [{"question": "Q", "image": image} for image in ("a.png", data_url(A), "b.png", "b.png")]
    first = tmp_path / "first"
    first.mkdir()
    prompts, _, _ = load(first, model, rows)
    digest = prompts.digest()
    prompts.close()
    assert sorted(path.name for path in first.iterdir()) == ["a.png", "b.png", "rows.jsonl"]

    moved = first.rename(tmp_path / "moved")
    assert load(moved, model)[0].digest() == digest
    (moved / "a.png").unlink()
    assert load(moved, model, data={"max_rejected_rate": 0.5})[0].digest() == digest, "a fault may pass"
    rows[1]["image"] = data_url(vlms.picture(5))
    assert load(moved, model, rows)[0].digest() != digest


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_only_a_run_with_images_takes_the_processors_template(file, tmp_path, vision_models):
    model = shutil.copytree(vision_models("qwen2_5_vl"), tmp_path / "model")
    fields = json.loads((model / file).read_text()) if (model / file).exists() else {}
    template = "Theirs" + (model / "chat_template.jinja").read_text()
    (model / file).write_text(json.dumps(fields | {"chat_template": template}))
    own = "Mine {{ messages[0].content }}"
    (model / "chat_template.jinja").write_text(own)
    _, tokenizer, notices = load(tmp_path, model, [{"question": "Q"}])
    assert tokenizer.template.render(user("Q")) == "Mine Q" and not notices

    (model / "chat_template.jinja").write_text(own + "{# image #}")
    held_out = write_lines(tmp_path / "held_out.jsonl", [{"question": "Q", "image": "a.png"}])
    prompts, tokenizer, (notice,) = load(tmp_path, model, eval={"path": str(held_out)})
    expected = processor_ids(transformers.AutoProcessor.from_pretrained(model), user([text("Q")]))
    assert ids_of(prompts[0], tokenizer) == expected and prompts.longest == len(expected)
    assert "processor's chat template" in notice


def test_a_held_out_row_with_a_bad_image_is_left_out(tmp_path, vision_models, monkeypatch):
    loaded = []
    load_prompts = setup.load_prompts
    monkeypatch.setattr(setup, "load_prompts", lambda *given: loaded.extend(load_prompts(*given)) or loaded)
    rows = [{"question": "Q", "image": name} for name in ("a.png", "gone.png", "b.png")]
    load(tmp_path, vision_models("gemma3"), rows, eval={"path": str(tmp_path / "rows.jsonl")})
    assert list(map(len, loaded)) == [3, 2]


def test_marks_without_images_are_told_and_trained_as_text(tmp_path, vision_models):
    rows = [{"question": "<image>what is it", "image_path": "a.png"}, {"question": "Q", "answer": "<image>"}]
    prompts, _, (notice,) = load(tmp_path, vision_models("gemma3"), rows)
    assert len(prompts) == 2 and "1 of 2 rows" in notice and "<image> but no image" in notice and "image_path" in notice


def test_stored_rows_are_private_and_each_that_is_read_counts_as_progress(tmp_path, vision_models):
    before = activity.current.advances
    load(tmp_path, vision_models("gemma3"), [{"question": "Q", "image": data_url(A)}] * 20)
    assert activity.current.advances >= before + 20
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(".prompts-*")] == [0o600] * 2


class ThreadWorld:
    """One of several ranks, each of which is a thread."""

    def __init__(self, rank, items, barrier):
        self.rank, self.size, self.items, self.barrier = rank, len(items), items, barrier

    def all_gather_object(self, item, kind):
        self.items[self.rank] = item
        self.barrier.wait()
        gathered = list(self.items)
        self.barrier.wait()
        return gathered

    from_first_rank = World.from_first_rank
    share_out = World.share_out


def test_each_image_of_a_large_data_set_is_read_by_one_rank_when_it_is_drawn(tmp_path, vision_models, monkeypatch):
    model = vision_models("qwen3_vl")
    for name, value in (("_SAMPLE_ROWS", 5), ("_LARGE_ROWS", 1), ("_AHEAD_PER_RANK", 2)):
        monkeypatch.setattr(prompts_module, name, value)
    monkeypatch.setattr(setup, "_DECODED_ROWS", 10)
    for number in range(60):
        vlms.picture(number, *((60, 60) if number == 3 else (8, 8))).save(tmp_path / f"{number}.png")
    (tmp_path / "7.png").write_bytes(vlms.png(A)[:900])
    rows = [{"question": "Q", "image": f"{number}.png"} for number in range(60)]
    load(tmp_path, model, rows)  # transformers' lazy imports are not made for threads.

    read = []
    read_image = sizes.read_image
    monkeypatch.setattr(sizes, "read_image", lambda data: read.append(data) or read_image(data))
    items, barrier = [None] * 3, threading.Barrier(3, timeout=60)

    def rank(number):
        prompts, _, notices = load(tmp_path, model, world=ThreadWorld(number, items, barrier))
        stream = prompts.stream(shuffle=False, seed=0)
        drawn = [prompts.next_usable(stream.draw, stream.upcoming) for _ in range(11)]
        return drawn, prompts.metrics()["data/rejected_prompts"], "row 8: image 1" in notices[0]

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(rank, range(3)))
    assert results == [([0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11], 1, True)] * 3
    assert len(read) == 5 + 1 + 12, "the sample, the longest row, and each drawn row once"


def test_a_limit_cuts_a_row_between_its_images(tmp_path, vision_models):
    model = vision_models("smolvlm")
    chat = [*user("<image>Q"), said("assistant", "One"), said("tool", "<image>"), said("assistant", "Two")]
    rows = [{"messages": chat, "images": ["a.png", "b.png"]}]
    for limit, images in ((100, [[A], [A, B]]), (5, [[A]])):
        settings = {"loss": {"loss_type": "sft"}, "rollout": {"max_completion_length": limit}}
        (targets,) = load(tmp_path, model, rows, **settings)[0].targets(0)
        assert [[(each.width, each.height) for each in turn] for turn in targets.images] == [
            [each.size for each in turn] for turn in images
        ]
        for (context, trained), turn_images in zip(targets.turns, targets.images, strict=True):
            assert context.count(vlms.ID["<image>"]) == sum(each.tokens for each in turn_images)
            assert vlms.ID["<image>"] not in trained


def summed_logprob(model, processor, messages, start):
    """transformers' log-probability of the assistant's messages from `start` on, and their number of tokens."""
    ids = processor_ids(processor, messages, prompt=False)
    parts = [part for message in messages for part in message["content"]]
    pictures = [part["image"] for part in parts if part["type"] == "image"]
    logprobs = vlms.logits(model, processor, ids, pictures)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    trained = []
    for turn in range(start, len(messages)):
        if messages[turn]["role"] == "assistant":
            first = len(processor_ids(processor, messages[:turn]))
            last = len(processor_ids(processor, messages[: turn + 1], prompt=False))
            trained.append(logprobs[first - 1 : last - 1])
    return torch.cat(trained).sum(), sum(map(len, trained))


@pytest.mark.slow
@pytest.mark.parametrize(("loss_type", "name", "ranks"), [("sft", "qwen3_vl", 2), ("dpo", "gemma3", 1)])
def test_a_run_on_given_completions_has_transformers_gradient(loss_type, name, ranks, tmp_path, vision_models):
    def answer(words):
        return said("assistant", [text(words)])

    def stored(messages):
        return json.loads(json.dumps(messages, default=data_url))

    prompts = [user([shown(A), text("Q")]), user([shown(vlms.picture(2)), text("Q")]), user([text("Q")])]
    chosen = [answer("Look"), said("tool", [shown(B)]), answer("Yes"), *user([text("And"), shown(A)]), answer("No")]
    rejected = [answer("Look"), said("tool", [shown(vlms.picture(3, 9, 14))]), answer("Yes!")]
    model, processor = vlms.load(vision_models(name))
    good = [summed_logprob(model, processor, prompt + chosen, 1) for prompt in prompts]

    if loss_type == "sft":
        rows = [{"messages": stored(prompt + chosen)} for prompt in prompts]
        loss = -sum(logprob for logprob, _ in good) / sum(tokens for _, tokens in good)
        settings = {"loss_type": "sft"}
    else:
        rows = [stored({"prompt": prompt, "chosen": chosen, "rejected": rejected}) for prompt in prompts]
        bad = [summed_logprob(model, processor, prompt + rejected, 1) for prompt in prompts]
        margins = torch.stack([first - second for (first, _), (second, _) in zip(good, bad, strict=True)])
        loss = -torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean()
        settings = {"loss_type": "dpo", "beta": 0.1}
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])

    broken = json.loads(json.dumps(rows[0]).replace(data_url(A), "gone.png"))
    path = str(write_lines(tmp_path / "rows.jsonl", [broken, *rows]))
    run = {
        "max_steps": 1,
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(vision_models(name)), "dtype": "float32"},
        "data": {"path": path},
        "eval": {"path": path} if loss_type == "sft" else {},
        "loss": settings,
        "rollout": {"prompts_per_step": len(rows)},
        "parallel": {"data": ranks},
        "optimizer": {"learning_rate": 1e-3},
    }
    lines = read_lines(train_on_stack(run) / "metrics.jsonl")
    (step,) = [line for line in lines if "loss" in line]
    assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
    assert step["data/rejected_prompts"] == 1
    if loss_type == "sft":
        assert lines[-1]["eval/loss"] < lines[0]["eval/loss"] == pytest.approx(loss.item(), rel=1e-4)
