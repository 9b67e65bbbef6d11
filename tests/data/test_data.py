"""Which of a run's prompts are used: long and rejected rows, in small sources and in large ones."""

import shutil

import pytest

from megatron_grpo import InputError
from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.data.stream import PromptStream
from megatron_grpo.sampling.exhaustion import ExhaustionCheck
from tests.data.helpers import load, user
from tests.support.runs import make_config, write_lines


def test_long_prompts_are_left_out_and_reported_and_sources_share_columns(tmp_path, tiny):
    first = write_lines(tmp_path / "a.jsonl", [{"prompt": "20 21 22 23"}, {"prompt": "20 21 22", "x": 1}])
    second = write_lines(tmp_path / "b.jsonl", [{"prompt": "20", "data_source": "named"}])
    sources = [DatasetConfig(path=str(first)), DatasetConfig(path=str(second))]
    notices = []
    prompts = load(tmp_path, tiny, sources, 3, notices)
    assert [(row["prompt"], row["x"]) for row in prompts] == [("20 21 22", 1), ("20", None)]
    assert ([prompts.label(0), prompts.label(1)], prompts.sizes, prompts.longest) == (["a", "named"], [1, 1], 3)
    assert len(notices) == 1 and notices[0].startswith("1 of 2 prompts")
    with pytest.raises(InputError, match="2 of 2 prompts"):
        load(tmp_path, tiny, sources, 2, notices)


def test_a_large_source_is_tokenised_as_it_is_drawn(tmp_path, tiny):
    rows = [{"prompt": "20 " * (9 if i % 7 == 3 else 2), "answer": i or "0"} for i in range(30_000)]
    rows[1]["prompt"] = "20 " * 5  # Longer than any in the sample that fits.
    source = DatasetConfig(path=str(write_lines(tmp_path / "a.jsonl", rows)))
    notices = []
    calls = []
    prompts = load(tmp_path, tiny, [source], 8, notices, calls)
    assert len(calls) == 1000 + 32 and "143 of 1000 sampled prompts" in notices[0]
    stream = PromptStream(prompts.sizes, [1], False, 0)
    assert [prompts[prompts.next_usable(stream.draw)]["answer"] for _ in range(5)] == ["0", "1", "2", "4", "5"]

    digest = prompts.digest()
    rows[29_999]["answer"] = 0
    write_lines(tmp_path / "a.jsonl", rows)
    assert load(tmp_path, tiny, [source], 8, notices).digest() != digest


def test_a_long_prompt_that_a_large_sources_sample_missed_is_told_when_it_is_left_out(tmp_path, tiny):
    rows = [{"prompt": "20 " * (9 if i in (1, 2) else 2)} for i in range(21_000)]
    notices = []
    prompts = load(tmp_path, tiny, [DatasetConfig(path=str(write_lines(tmp_path / "a.jsonl", rows)))], 8, notices)
    stream = prompts.stream(False, 0)
    assert [prompts.next_usable(stream.draw) for _ in range(2)] == [0, 3]
    assert len(notices) == 1 and "row 2: the prompt has 9 tokens" in notices[0]


def test_a_large_sources_rejected_rows_are_skipped_and_counted_up_to_a_limit(tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "model")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    (model / "chat_template.jinja").write_text(refusal + (tiny / "chat_template.jinja").read_text())

    def prompts_with(bad):
        rows = [{"prompt": user("20")} for _ in range(21_000)]
        for number in bad:
            rows[number]["prompt"][0]["role"] = "system"
        return load(tmp_path, model, [DatasetConfig(path=str(write_lines(tmp_path / "a.jsonl", rows)))], 8, notices)

    notices = []
    check = ExhaustionCheck(make_config().sampling, 1, make_config().data.max_rejected_rate)
    prompts = prompts_with({1, *range(43, 60)})  # The sample has none of these.
    stream = prompts.stream(False, 0)
    assert [prompts.next_usable(stream.draw) for _ in range(3)] == [0, 2, 3]
    metrics = prompts.metrics()
    assert metrics["data/rejected_prompts"] == 1 and not check.observe(1, metrics)
    assert [prompts.next_usable(stream.draw) for _ in range(40)][-2:] == [42, 60]
    assert "data.max_rejected_rate" in check.observe(2, prompts.metrics())
    assert len(notices) == 1 and "row 2" in notices[0] and "no system role" in notices[0]
    with pytest.raises(InputError, match=r"100 of 1000 sampled .* row 1: .*no system role"):
        prompts_with(range(0, 21_000, 10))
