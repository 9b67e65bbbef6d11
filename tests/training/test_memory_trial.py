"""The memory trial takes as much memory as any later step, and changes nothing."""

import functools
import json
import os
import random
import re
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_grpo.training import loop
from megatron_grpo.training.learner import Learner
from tests.checkpoint.test_resume import without_timings
from tests.support.runs import (
    VOCAB,
    fp8_model,
    merged,
    random_groups,
    replay_settings,
    run_command,
    train_on_stack,
    weights_of,
)
from tests.support.stacks import cases


def storages(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse]


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that operators make in this mode, until they are freed."""

    def __init__(self):
        super().__init__()
        self.known = weakref.WeakSet()
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.known.update(storages((args, kwargs)))
        result = operator(*args, **(kwargs or {}))
        for storage in storages(result):
            if storage not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def record_peaks(folder):
    """Write the peak of the trial, and then of each step."""
    counter, peaks = LiveBytes(), []

    def measured(function):
        def call(*arguments):
            counter.peak = counter.live
            with counter:
                result = function(*arguments)
            peaks.append(counter.peak)
            (folder / f"peaks{os.environ['RANK']}.json").write_text(json.dumps(peaks))
            return result

        return call

    loop.try_memory = measured(loop.try_memory)
    Learner.learn = measured(Learner.learn)


def growing_groups(shapes, kept=0, route_shape=None):
    """Two groups of four for each step, whose prompts and completions have that step's pair of lengths."""
    rng = random.Random(0)

    def ids(length):
        return [rng.randrange(VOCAB) for _ in range(length)]

    def routes(length):
        if not route_shape:
            return {}
        layers, experts, per_token = route_shape
        return {"routes": [[rng.sample(range(experts), per_token) for _ in range(layers)] for _ in range(length)]}

    def completion(length):
        tokens = ids(length)
        fields = {"token_ids": tokens, "logprobs": [-5] * length, "finish_reason": "stop", **routes(length - 1)}
        if kept:
            kept_ids = [(token + offset) % VOCAB for token in tokens for offset in range(kept)]
            fields |= {"kept_counts": [kept] * length, "kept_ids": kept_ids}
        return fields | {"rewards": {"r": rng.random()}}

    return [
        {"step": step, "prompt_ids": ids(prompt), "completions": [completion(length) for _ in range(4)]}
        | routes(prompt)
        for step, (prompt, length) in enumerate(shapes, start=1)
        for _ in range(2)
    ]


INTERLEAVED = {"pipeline": 2, "virtual_pipeline": 2}
# The model, its groups, and the settings. The steps go from short completions to a full budget of 128 tokens.
PEAKS = {
    "kept sets": (
        "smollm3",
        growing_groups([(2, 3), (60, 18), (4, 32)], kept=200),
        {"loss": {"beta": 0.1, "entropy_coef": 0.1}, "model": {"recompute": "full"}},
    ),
    "over the budget": ("smollm3", growing_groups([(2, 3), (4, 32), (120, 130)]), {"parallel": {"pipeline": 2}}),
    "interleaved": ("smollm3", growing_groups([(2, 3), (65, 64)]), {"parallel": INTERLEAVED}),
    "context": ("deepseek_v3", growing_groups([(2, 3), (4, 30), (29, 34)]), {"parallel": {"context": 2}}),
    "window": ("mistral", growing_groups([(2, 3), (50, 4), (4, 64)]), {"model": {"recompute": "full"}}),
    "pairs": ("smollm3", growing_groups([(2, 3), (30, 100)]), {"loss": {"loss_type": "dpo", "beta": 0.1}}),
    "experts": (
        "qwen3_moe",
        growing_groups([(2, 3), (4, 32)], route_shape=(3, 4, 2)),
        {"rollout": {"routing_replay": True}, "loss": {"router_aux_loss_coef": 0.1}},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", PEAKS)
def test_no_step_takes_more_memory_than_the_trial(case, tmp_path, models):
    name, groups, sections = PEAKS[case]
    folder = models(name, sliding_window=48) if name == "mistral" else models(name)
    settings = replay_settings(
        tmp_path,
        folder,
        groups,
        rollout={"max_completion_length": 130},
        parallel={"max_tokens_per_microbatch": 128},
        checkpoint={"save": False},
    )
    result = run_command(merged(settings, **sections), prepare=functools.partial(record_peaks, tmp_path))
    assert result.returncode == 0, result.stderr
    assert re.search(r"Memory trial: micro-batches of \d+ tokens fit, with a peak of \d", result.stdout)

    by_rank = [json.loads(file.read_text()) for file in tmp_path.glob("peaks*.json")]
    if case == "context":  # Any of these ranks may get the most keys.
        by_rank = [list(map(max, *by_rank))]
    assert by_rank
    for trial, *steps in by_rank:
        assert steps[0] < 0.9 * max(steps), "the first step would have shown it all"
        # A trial that took much more would refuse runs that fit.
        assert max(steps) <= trial < 1.15 * max(steps)


@cases(
    "family, recipe, parallel, lora",
    [
        ("cuda", "qwen3_moe", None, {"data": 2, "expert": 2}, {}),
        ("te-image", "llama", "delayed", {"data": 2}, {}),
        ("te-image", "llama", None, INTERLEAVED, {"r": 2}),
    ],
)
def test_the_trial_changes_no_bit(family, recipe, parallel, lora, stack, tmp_path, wide_models):
    if stack.cards:
        pytest.skip("on a card, attention's backward pass adds in any order")
    settings = replay_settings(
        tmp_path,
        wide_models(family),
        random_groups(2, 2, 2),
        model=fp8_model(recipe) if recipe else {"dtype": "bfloat16"},
        parallel=parallel | {"max_tokens_per_microbatch": 32},
        lora=lora,
        loss={"beta": 0.1, "router_aux_loss_coef": 0.1 if "moe" in family else 0},
        checkpoint={"save": False},
    )
    tried = train_on_stack(settings)
    plain = train_on_stack(merged(settings, output_dir=tmp_path / "plain", parallel={"memory_trial": False}))
    torch.testing.assert_close(weights_of(tried / "hf"), weights_of(plain / "hf"), atol=0, rtol=0)
    assert without_timings(tried) == without_timings(plain)
