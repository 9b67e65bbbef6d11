"""Decide which completions go into which micro-batch on which data rank. Only lengths are needed.

The completions are cut into one share for each data rank, of about equal cost. A share is cut into pieces that fit the
token budget, and the pieces are packed into micro-batches. A group stays together where it can, since each part of it
computes the prompt again.
"""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from megatron_grpo.config.model import ParallelConfig

# What each FP8 recipe wants a rank's tokens to be a multiple of.
_FP8_TOKENS = {None: 1, "delayed": 16, "tensorwise": 16, "mxfp8": 32, "blockwise": 128}
# The search for equal shares stops at this fraction of a token's cost.
_RESOLUTION = 0.01
# With this many micro-batches on each rank, an expert group's can be matched well.
_ENOUGH_TO_MATCH = 16
# What one more micro-batch is taken to cost, in tokens.
_OVERHEAD = 512


class Item(NamedTuple):
    """What stays in one micro-batch: the completions that one term of the loss reads, with all their turns."""

    group: int
    member: int
    prompt_length: int
    length: int
    """Its tokens after the prompt, with those that its forks share counted once."""
    cluster: int = -1
    """Groups of one cluster have prompts that begin alike. Items come with each cluster's together."""
    stem: int = 0
    """The number of first tokens that the cluster's prompts have in common."""

    @property
    def cost(self) -> int:
        """Its tokens in a pack. The last one predicts nothing, so it is not an input."""
        return self.length - 1


# The items of one micro-batch.
_Batch = list[Item]
# For each data rank, its micro-batches.
_Plan = list[list[_Batch]]


class _Piece(NamedTuple):
    """Items that go into a micro-batch together."""

    tokens: int
    cost: float
    items: list[Item]


def by_group(items: Sequence[Item]) -> list[list[Item]]:
    """Each group's items, in the order in which the groups first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    return list(groups.values())


def token_count(items: Sequence[Item]) -> int:
    """Tokens in a pack of these completions, with each stem and each prompt once."""
    return sum(end - start for start, end in _runs(items))


def work(items: Sequence[Item], span: float) -> float:
    """A pack's cost, in tokens. A token costs one more for every `span` keys that it attends to."""
    # A run's tokens attend to (start + end) / 2 keys on average.
    return sum((end - start) * (1 + (start + end) / 2 / span) for start, end in _runs(items))


def _runs(items: Sequence[Item]) -> list[tuple[int, int]]:
    """The positions at which each stem, each prompt's rest and each completion begins and ends."""
    stems = {item.cluster: (0, item.stem) for item in items}
    prompts = {item.group: (item.stem, item.prompt_length) for item in items}
    completions = [(item.prompt_length, item.prompt_length + item.cost) for item in items]
    return [*stems.values(), *prompts.values(), *completions]


def pack_alignment(parallel: ParallelConfig, fp8: str | None) -> int:
    """What a pack's tokens must be a multiple of, so that every rank gets an equal share that suits the FP8 recipe."""
    sequence_shards = parallel.tensor if parallel.sequence else 1
    return parallel.context * sequence_shards * _FP8_TOKENS[fp8]


def token_budget(parallel: ParallelConfig, fp8: str | None) -> int:
    """The most tokens that items may share a micro-batch with, so that it is within the budget when it is padded."""
    alignment = pack_alignment(parallel, fp8)
    return parallel.max_tokens_per_microbatch // alignment * alignment


def lockstep_ranks(parallel: ParallelConfig) -> int:
    """How many neighbouring data ranks wait for each other at every layer, because they trade tokens with experts.

    On each stage, megatron-core makes expert groups of consecutive ranks, and a data rank has tensor x context of them.
    """
    ranks_per_dp_rank = parallel.tensor * parallel.context
    joined_dp_ranks = math.lcm(parallel.expert, ranks_per_dp_rank) // ranks_per_dp_rank
    return math.gcd(joined_dp_ranks, parallel.data or 1)


def plan_for_layout(
    items: Sequence[Item], parallel: ParallelConfig, fp8: str | None = None, span: float = math.inf
) -> _Plan:
    """`plan_microbatches` with the layout's data ranks, expert groups, token budget and pipeline schedule."""
    budget = token_budget(parallel, fp8)
    # The interleaved schedule takes micro-batches in rounds of one for each stage.
    multiple = parallel.pipeline if parallel.interleaving else 1
    return plan_microbatches(items, parallel.data or 1, budget, multiple, span, lockstep_ranks(parallel))


def plan_microbatches(
    items: Sequence[Item], dp_size: int, budget: int, multiple: int = 1, span: float = math.inf, lockstep: int = 1
) -> _Plan:
    """Each data rank's micro-batches, of about equal cost, so that neither ranks nor stages wait long.

    A micro-batch has at most `budget` tokens, unless one item is longer. All ranks get the same number, a multiple of
    `multiple`, so none waits in a collective for another. Where there is too little to go round, some are empty.
    Each run of `lockstep` ranks meets at every layer, so their micro-batches are also matched one by one.
    `span` prices attention, as in `work`.
    """
    pieces_by_rank = []
    for share in _spread(items, dp_size, span):
        parts = _cut_to_fit(share, budget, span)
        pieces_by_rank.append([_Piece(token_count(part), work(part, span), part) for part in parts])

    needed = max(len(_first_fit(pieces, budget)) for pieces in pieces_by_rank)
    count = math.ceil(max(1, needed) / multiple) * multiple
    batches_by_rank = [_level(pieces, budget, count) for pieces in pieces_by_rank]
    if lockstep == 1:
        return [_dearest_first(_split_up(batches, count, span), span) for batches in batches_by_rank]

    # A few large micro-batches are hard to match, so some more are tried.
    all_batches = list(itertools.chain.from_iterable(batches_by_rank))
    most = max(count, min(2 * count, _ENOUGH_TO_MATCH))
    plans = []
    for tried in range(count, most + 1, multiple):
        batches = _split_up(all_batches, tried * dp_size, span)
        plans.append(_deal(batches, dp_size, lockstep, span))
    return min(plans, key=lambda plan: _lockstep_work(plan, lockstep, span))


def _spread(items: Sequence[Item], shares: int, span: float) -> list[list[Item]]:
    """Cut the completions, in order, into runs of which the dearest costs least. Each cut repeats a prompt or stem."""
    ordered = list(itertools.chain.from_iterable(by_group(items)))
    alone = [work([item], span) for item in ordered]
    # After its neighbour, an item does not pay again for what the two share.
    # So a run from `first` to `last` costs alone[first] + totals[last] - totals[first].
    totals = [0.0]
    for index, pair in enumerate(itertools.pairwise(ordered)):
        added = work(pair, span) - alone[index]
        totals.append(totals[-1] + added)

    def borders(limit: float) -> list[int]:
        """Where the runs begin and end, if each takes as many items as cost at most `limit`."""
        ends = [0]
        for _ in range(shares):
            start = ends[-1]
            if start == len(ordered):
                ends.append(start)
            else:
                largest_total = limit - alone[start] + totals[start]
                ends.append(bisect.bisect_right(totals, largest_total, start, len(ordered)))
        return ends

    # Bisect for the least limit at which the runs take all items.
    low = max(alone, default=0)
    high = sum(alone) + 1
    while high - low > _RESOLUTION:
        middle = (low + high) / 2
        if borders(middle)[-1] == len(ordered):
            high = middle
        else:
            low = middle
    return [ordered[start:end] for start, end in itertools.pairwise(borders(high))]


def _cut_to_fit(items: Sequence[Item], budget: int, span: float) -> list[list[Item]]:
    """Cut each group, and then each cluster, into as few parts as fit, as each part repeats the prompt or stem."""
    parts_by_cluster: dict[tuple[int, int], list[list[Item]]] = defaultdict(list)
    for group in by_group(items):
        first = group[0]
        pieces = [_Piece(item.cost, 0, [item]) for item in group]
        parts_by_cluster[first.cluster, first.stem] += _bin_pack(pieces, budget - first.prompt_length)

    parts: list[list[Item]] = []
    for (_, stem), group_parts in parts_by_cluster.items():
        if not stem:
            parts += group_parts
            continue
        room = budget - stem
        pieces = [_Piece(token_count(part) - stem, work(part, span), part) for part in group_parts]
        parts += _level(pieces, room, len(_first_fit(pieces, room)))
    return parts


def _first_fit(pieces: list[_Piece], capacity: int) -> list[_Batch]:
    """Pack the pieces into few bins, with no regard for their cost."""
    return _bin_pack([_Piece(piece.tokens, 0, piece.items) for piece in pieces], capacity)


def _level(pieces: list[_Piece], capacity: int, count: int) -> list[_Batch]:
    """Pack the pieces into at most `count` bins, of about equal cost if that can be. First fit must not need more."""
    levelled = _bin_pack(pieces, capacity, count)
    if len(levelled) <= count:
        return levelled
    return _first_fit(pieces, capacity)


def _bin_pack(pieces: list[_Piece], capacity: int, open_bins: int = 0) -> list[_Batch]:
    """Put each piece, largest first, into the cheapest bin with room for its tokens. With no costs, that is first fit.

    `open_bins` bins are there from the start. Those that stay empty are not returned.
    """
    bins: list[_Batch] = [[] for _ in range(open_bins)]
    # Two heaps of bins. One that was just used waits in `full` until the pieces are small enough to fit it again.
    roomy = [(0.0, index, 0) for index in range(open_bins)]  # (cost, index, tokens)
    full: list[tuple[int, int, float]] = []  # (tokens, index, cost)

    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        while full and full[0][0] + piece.tokens <= capacity:
            tokens, index, cost = heapq.heappop(full)
            heapq.heappush(roomy, (cost, index, tokens))
        if not roomy:
            roomy.append((0.0, len(bins), 0))
            bins.append([])

        cost, index, tokens = heapq.heappop(roomy)
        bins[index] += piece.items
        heapq.heappush(full, (tokens + piece.tokens, index, cost + piece.cost))
    return [sorted(batch) for batch in bins if batch]


def _split_up(batches: list[_Batch], count: int, span: float) -> list[_Batch]:
    """Halve the largest micro-batches until there are `count`. Where none can be halved, add empty ones."""

    def entry(batch: _Batch) -> tuple[bool, int, _Batch]:
        """In the heap, the largest micro-batch that can be halved comes first."""
        return len(batch) < 2, -token_count(batch), batch

    heap = sorted(entry(batch) for batch in batches)
    while len(heap) < count:
        can_halve = bool(heap) and len(heap[0][2]) >= 2
        if not can_halve:
            heapq.heappush(heap, entry([]))
            continue
        _, _, largest = heapq.heappop(heap)
        for half in _spread(sorted(largest, key=lambda item: item.cluster), 2, span):
            heapq.heappush(heap, entry(half))
    return [batch for _, _, batch in sorted(heap)]


def _dearest_first(batches: list[_Batch], span: float) -> list[_Batch]:
    """Pipeline stages work on neighbouring micro-batches at the same time, and wait least if those cost alike."""
    return sorted(batches, key=lambda batch: -work(batch, span))


def _deal(batches: list[_Batch], dp_size: int, lockstep: int, span: float) -> _Plan:
    """Deal micro-batches in order of cost, so that the ranks of an expert group get like ones at the same time.

    A round of `lockstep` micro-batches takes as long as its dearest. It goes to the group with the least work so far.
    """
    batches = _dearest_first(batches, span)
    per_rank = len(batches) // dp_size
    plan: _Plan = [[] for _ in range(dp_size)]
    # A heap of each expert group's work so far, and its first rank.
    expert_groups = [(0.0, first_rank) for first_rank in range(0, dp_size, lockstep)]

    for start in range(0, len(batches), lockstep):
        round_batches = batches[start : start + lockstep]
        load, first_rank = heapq.heappop(expert_groups)
        for dp_rank, batch in enumerate(round_batches, first_rank):
            plan[dp_rank].append(batch)
        if len(plan[first_rank]) < per_rank:
            heapq.heappush(expert_groups, (load + work(round_batches[0], span), first_rank))
    return plan


def _lockstep_work(plan: _Plan, lockstep: int, span: float) -> float:
    """The cost of the slowest expert group, in which each round of micro-batches takes as long as its dearest."""
    totals = []
    for first_rank in range(0, len(plan), lockstep):
        round_costs = []
        for round_batches in zip(*plan[first_rank : first_rank + lockstep], strict=True):
            round_costs.append(_OVERHEAD + max(work(batch, span) for batch in round_batches))
        totals.append(sum(round_costs))
    return max(totals)
