"""Ranks that wait for each other get equal work: those of an expert group, and context ranks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.model.packing.context import equal_shares
from megatron_grpo.model.packing.pack import build_pack
from megatron_grpo.model.packing.planner import Item, lockstep_ranks, plan_for_layout, plan_microbatches, token_count
from megatron_grpo.model.packing.tree import PackedGroup
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Group, Prompt
from megatron_grpo.training.fetch import fetch_groups
from tests.support import forked
from tests.support.runs import ints, make_completion

CPU = torch.device("cpu")
SPAN = 6000
shapes = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 40), min_size=1, max_size=5)), max_size=8)


@given(shapes, st.integers(2, 3), st.integers(1, 3), st.integers(1, 120), st.integers(1, 3))
def test_a_dealt_plan_has_each_completion_once_within_the_budget(groups, lockstep, expert_groups, budget, multiple):
    items = [Item(g, m, prompt, n) for g, (prompt, lengths) in enumerate(groups) for m, n in enumerate(lengths)]
    plans = plan_microbatches(items, lockstep * expert_groups, budget, multiple, 10, lockstep)
    batches = [batch for plan in plans for batch in plan]
    assert sorted(item for batch in batches for item in batch) == items
    assert len(plans) == lockstep * expert_groups
    assert len({len(plan) for plan in plans}) == 1
    assert plans[0] and len(plans[0]) % multiple == 0
    assert all(token_count(batch) <= budget or len(batch) == 1 for batch in batches)


@pytest.mark.parametrize(("groups", "budget"), [(256, 16384), (256, 32768), (32, 65536)])
def test_an_expert_group_takes_under_5_percent_more_than_the_mean_rank(groups, budget):
    rng = np.random.default_rng(0)
    lengths = np.minimum(32512, 10_000 * rng.lognormal(0, 0.6, (groups, 8)) * rng.lognormal(0, 0.4, (groups, 1)))
    items = [Item(group, member, 1, int(length)) for (group, member), length in np.ndenumerate(lengths)]
    parallel = ParallelConfig(data=16, tensor=2, expert=8, max_tokens_per_microbatch=budget)
    plans = plan_for_layout(items, parallel, span=SPAN)
    costs = np.array([[sum(i.length + i.length**2 / 2 / SPAN for i in batch) for batch in plan] for plan in plans])
    slowest = costs.reshape(4, 4, -1).max(1).sum(1).max()
    assert slowest / costs.sum(1).mean() < 1.05


def test_a_rank_runs_its_micro_batches_in_order_of_cost_for_the_pipelines_sake():
    # At 10 keys a token, the sequence of 50 costs 175 alone, and more than any full micro-batch of the others.
    items = [Item(group, 0, 1, length) for group, length in enumerate([10] * 6 + [30, 30, 50])]
    (plan,) = plan_microbatches(items, 1, 60, span=10)
    costs = [sum(item.length + item.length**2 / 20 for item in batch) for batch in plan]
    assert costs == sorted(costs, reverse=True)
    assert costs[0] >= 175


def data_ranks_that_meet(layouts):
    """For each layout, the sets of data ranks that megatron-core's expert groups join, directly or through others."""
    from megatron.core.parallel_state import RankGenerator

    found = []
    for tensor, context, expert, data in layouts:
        order = "tp-cp-ep-dp-pp"
        dense = RankGenerator(tp=tensor, ep=1, dp=data, pp=2, cp=context, order=order)
        sparse = RankGenerator(tp=1, ep=expert, dp=tensor * context * data // expert, pp=2, cp=1, order=order)
        data_rank = {rank: place for group in dense.get_ranks("dp") for place, rank in enumerate(group)}
        joined = {place: {place} for place in range(data)}
        for group in sparse.get_ranks("ep"):
            together = set().union(*(joined[data_rank[rank]] for rank in group))
            joined |= dict.fromkeys(together, together)
        found.append(sorted({tuple(sorted(each)) for each in joined.values()}))
    return found


@pytest.mark.slow
def test_the_ranks_in_lockstep_are_those_that_megatrons_expert_groups_join():
    layouts = [(1, 1, 1, 4), (2, 1, 8, 16), (2, 2, 2, 3), (2, 2, 8, 6), (1, 3, 2, 4), (2, 1, 3, 6), (1, 1, 4, 4)]
    for (tensor, context, expert, data), expected in zip(
        layouts, forked.call(data_ranks_that_meet, layouts), strict=True
    ):
        size = lockstep_ranks(ParallelConfig(tensor=tensor, context=context, expert=expert, data=data))
        assert [tuple(range(first, first + size)) for first in range(0, data, size)] == expected


def test_a_rank_is_sent_only_the_completions_that_it_trains_on():
    group = Group(1, ints([1, 2]), [make_completion([10 + member]) for member in range(4)])
    units = {Item(7, member, 2, 1): {member: 0.0} for member in range(4)}
    items = list(units)
    parts = fetch_groups({7: group, 8: group}, [items[1:3], items[::3]], units, World(0, 1, CPU, None, None), [1])
    assert list(parts) == [7]
    assert {member: each.token_ids.tolist() for member, each in parts[7].completions.items()} == {0: [10], 3: [13]}
    assert parts[7].group.prompt_ids.tolist() == [1, 2]
    assert not parts[7].group.completions


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(2, 8))
def test_context_shares_cover_the_row_and_differ_by_a_few_tokens_cost(lengths, ranks):
    costs = np.concatenate([np.arange(1, length + 1) for length in [*lengths, -sum(lengths) % ranks]])
    shares = [[token for run in runs for token in run] for runs in equal_shares(costs, ranks)]
    assert sorted(token for share in shares for token in share) == list(range(len(costs)))
    assert all(share == sorted(share) and len(share) == len(costs) // ranks for share in shares)
    # Each rank misses its aim by at most half a token's cost, and the later ones share what the earlier ones missed.
    assert max(costs[share].sum() for share in shares) <= costs.sum() / ranks + 1.5 * costs.max()


def context_rows(lengths, ranks, alignment):
    completions = [make_completion([member] * length) for member, length in enumerate(lengths)]
    groups = [PackedGroup(Prompt.of_text(ints(range(256))), completions)]
    return [build_pack(groups, alignment, CPU, rank, ranks).segments.row for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("lengths", [[32000], [20000, 9000, 3000], [1000] * 12 + [20000]], ids=len)
def test_no_context_rank_has_1_percent_more_attention_than_the_mean(lengths, ranks):
    pairs = []
    for row in context_rows(lengths, ranks, 128 * ranks):
        sizes = [
            (call, *each) for call in row.calls() for each in zip(call.queries.lengths, call.keys.lengths, strict=True)
        ]
        pairs.append(sum(queries * (keys + 1) / 2 if call.causal else queries * keys for call, queries, keys in sizes))
        assert len(row.key_rows) % 128 == 0, "FP8 expands the latent of these rows"
    assert max(pairs) < 1.01 * np.mean(pairs)


def test_a_context_rank_keeps_only_the_keys_that_it_reads():
    # A share is 1,032 tokens. At the most it also reads the prompt, and the earlier parts of two completions.
    assert all(len(row.key_rows) <= 1032 + 256 + 2 * 500 for row in context_rows([501] * 16, 8, 8))
