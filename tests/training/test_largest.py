"""The memory trial's made-up micro-batches, against those that the planner makes of real batches."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.model.packing.planner import Item, plan_for_layout, token_count
from megatron_grpo.model.packing.tree import PrefixTree
from megatron_grpo.records import Group, Turn
from megatron_grpo.rollout.limits import GroupLimits
from megatron_grpo.training.largest import LargestMicrobatches, Share
from tests.data.helpers import load
from tests.support.runs import ints, make_completion, make_config, write_lines

CONTEXT = 4096
VOCAB = 5000


def made_up(config, longest_prompt, window=None):
    """The trial of a run that generates."""
    limits = GroupLimits.of_rollouts(config, longest_prompt, CONTEXT, VOCAB)
    share = Share.of(limits, config.rollout.prompts_per_step, config.loss.objective.compares, config.parallel.data or 1)
    model = SimpleNamespace(vocab=VOCAB, pair_flops={window: 1})
    return LargestMicrobatches(limits, share, config.parallel, None, model, seed=0)


def targets_of(microbatch):
    return sum(len(completion.token_ids) for group in microbatch for completion in group.completions)


@settings(max_examples=150)
@given(
    groups=st.integers(1, 6),
    size=st.integers(2, 5),
    prompt=st.integers(1, 60),
    completion=st.integers(1, 60),
    budget=st.integers(1, 500),
    dp_size=st.integers(1, 3),
    stages=st.integers(1, 3),
    chunks=st.integers(1, 2),
    cp_size=st.integers(1, 2),
    compares=st.integers(1, 2),
    window=st.sampled_from([None, 20]),
    seed=st.integers(0, 99),
)
def test_no_real_microbatches_have_more_tokens_or_targets(
    groups, size, prompt, completion, budget, dp_size, stages, chunks, cp_size, compares, window, seed
):
    config = make_config(
        rollout={"prompts_per_step": groups, "num_generations": size, "max_completion_length": completion},
        loss={"loss_type": "dpo", "beta": 0.1} if compares == 2 else {},
        parallel={"max_tokens_per_microbatch": budget, "data": dp_size, "pipeline": stages, "context": cp_size},
    )
    if stages > 1:
        config = config.changed("parallel", virtual_pipeline=chunks)
    largest = made_up(config, prompt, window)
    passes = largest.passes()
    tokens_by_pass = [[PrefixTree(microbatch).tokens for microbatch in each] for each in passes]
    assert tokens_by_pass[0][0] == largest.tokens <= max(budget, prompt + compares * (completion - 1))
    most_targets = max(targets_of(each[0]) for each in passes)

    rng = random.Random(seed)
    for at_limit in (0.5, 1):
        items = []
        for group in range(groups):
            prompt_length = prompt if rng.random() < at_limit else rng.randint(1, prompt)
            for member in range(size if compares == 1 else 1):
                length = completion if rng.random() < at_limit else rng.randint(1, completion)
                items.append(Item(group, member, prompt_length, compares * (length - 1) + 1))

        for microbatches in plan_for_layout(items, config.parallel):
            real_tokens = sorted(map(token_count, microbatches), reverse=True)
            for in_flight in range(1, stages + 1):
                assert sum(real_tokens[:in_flight]) <= sum(tokens_by_pass[0][:in_flight])
            for microbatch in microbatches:  # But for each completion's last token, which takes none of the budget
                assert sum(item.cost for item in microbatch) <= most_targets


def test_a_small_step_is_tried_as_it_is_and_a_large_one_up_to_the_budget():
    rollout = {"prompts_per_step": 2, "num_generations": 3, "max_completion_length": 10}
    (microbatches,) = made_up(make_config(rollout=rollout), longest_prompt=5).passes()
    assert [(PrefixTree(each).tokens, targets_of(each)) for each in microbatches] == [(2 * 5 + 6 * 9, 60)]

    (microbatches,) = made_up(make_config(rollout=rollout | {"prompts_per_step": 500}), longest_prompt=5).passes()
    assert [PrefixTree(each).tokens for each in microbatches] == [4096] and targets_of(microbatches[0]) >= 4096


def test_a_groups_limits_count_what_was_read_and_each_fork():
    plain = make_completion(range(100, 130))
    forked = make_completion(range(200, 210))
    forked.turns = [Turn(4, ints(range(300, 320))), Turn(7, ints(range(400, 440)), "nothing")]
    group = Group(1, ints(range(9)), [plain, make_completion([1, 2]), forked])
    # Its two sequences have 4 + 20 + 3 and 40 + 3 tokens, and the last of each is no input.
    assert GroupLimits.of_group(group, 1) == GroupLimits(3, 9, 30, 26 + 42, 9 + 68, 0)
    assert GroupLimits.of_group(group, 2).item == 9 + 68 + 29


@pytest.mark.parametrize("rows", [300, 21_000])
def test_the_longest_usable_prompt_is_found_without_tokenising_all(rows, tmp_path, tiny):
    lines = [{"prompt": "7 8"} for _ in range(rows)]
    lines[3] = {"prompt": "7 " * 90}  # It is over the limit, and so left out.
    lines[101] = {"prompt": "7 " * 30}
    lines[205] = {"prompt": "7 8", "notes": "x" * 1000}
    source = DatasetConfig(path=str(write_lines(tmp_path / "prompts.jsonl", lines)))
    prompts = load(tmp_path, tiny, [source, source], 80, [])
    assert prompts.longest_seen == 30
    lengths = [len(prompts[index]["prompt"].split()) for index in prompts.large_rows]
    assert sorted(lengths)[-3:] == [2, 30, 30]


@pytest.mark.parametrize(
    ("sections", "longest"),
    [
        ({"rollout": {"max_completion_length": 100}}, 100),
        ({"rollout": {"max_completion_length": 100}, "loss": {"loss_type": "dpo", "beta": 0.1}}, 199),
        ({"environment": {"tools": ["tools.py:add"], "max_length": 300}}, 299),
        ({"environment": {"tools": ["tools.py:add"], "max_length": 2 * CONTEXT}}, CONTEXT - 1),
    ],
)
def test_a_smaller_budget_saves_memory_down_to_the_longest_sequence_and_no_further(sections, longest):
    """A sequence's last token is no input, and the prompt has one token."""
    config = make_config(**sections)
    budgets = (longest + 1, longest, longest // 2)
    tried = [made_up(config.changed("parallel", max_tokens_per_microbatch=each), 1).tokens for each in budgets]
    assert tried == [longest + 1, longest, longest]
