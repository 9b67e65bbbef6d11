"""Files of stored rollouts, and the messages for those that do not fit a run."""

import gzip
from types import SimpleNamespace

import pytest

from megatron_grpo import InputError
from megatron_grpo.rollout.files import RolloutFile
from tests.support.runs import VOCAB, make_config, random_groups, write_lines


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": [VOCAB], "logprobs": [0]}, f"line 2: token id {VOCAB} is outside"),
        ({"token_ids": [], "logprobs": []}, "line 2: a prompt or completion has no tokens"),
        ({"token_ids": [1, 2], "logprobs": [0]}, "2 tokens but 1 logprobs"),
        ({"token_ids": [1] * 13, "logprobs": [0] * 13}, "more than rollout.max_completion_length"),
        ({"rewards": {"other": 1}}, "no reward named 'r', only other"),
        ({"rewards": {"r": "1"}}, "line 2: Expected `float"),
        ({"finish_reason": "abort"}, "line 2: .*finish_reason"),
        ({"token_ids": [1], "logprobs": [0], "versions": [1]}, "none above the group's"),
    ],
)
def test_broken_rollouts_are_named(change, message, tmp_path):
    groups = random_groups(1, 2, 2)
    groups[1]["completions"][0].update(change)
    with pytest.raises(InputError, match=message):
        open_rollouts(write_lines(tmp_path / "r.jsonl", groups))


def open_rollouts(path, max_steps=1, context=64, **rollout):
    rollout = {"prompts_per_step": 2, "num_generations": 2, "max_completion_length": 12} | rollout
    return RolloutFile(
        path,
        make_config(max_steps=max_steps, rollout=rollout),
        SimpleNamespace(vision=None, vocab=VOCAB, context=context),
    )


def test_a_rollout_file_must_fit_the_settings(tmp_path):
    groups = random_groups(1, 2, 2)
    path = write_lines(tmp_path / "r.jsonl", groups)
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    file = open_rollouts(path)
    assert [file.read(place).prompt_ids.tolist() for place in file.offsets[1]] == [g["prompt_ids"] for g in groups]
    assert (open_rollouts(path).short_steps, open_rollouts(path, prompts_per_step=3).short_steps) == ([], [1])
    for settings, message in [
        ({"max_steps": 2}, "ends at step 1"),
        ({"context": 2}, "exceed the model's context of 2"),
        ({"prompts_per_step": 1}, "has 2 groups for step 1"),
        ({"num_generations": 3}, "the group has 2 completions"),
    ]:
        with pytest.raises(InputError, match=message):
            open_rollouts(path, **settings)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"line 3: .*truncated"):
        open_rollouts(path)
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(InputError, match="is uncompressed JSON Lines"):
        open_rollouts(path)
