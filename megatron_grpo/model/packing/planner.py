"""Decide which completions go into which micro-batch on which data rank. Only lengths are needed."""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from megatron_grpo.config.model import ParallelConfig

_FP8_TOKENS = {None: 1, "delayed": 16, "tensorwise": 16, "mxfp8": 32, "blockwise": 128}
_RESOLUTION = 0.01  # of a token's cost
_ENOUGH_TO_MATCH = 16  # micro-batches on each rank
_OVERHEAD = 512  # What one more micro-batch is taken to cost, in tokens.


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
    """The number of those tokens."""

    @property
    def cost(self) -> int:
        """Its tokens in a pack. The last one predicts nothing, so it is not an input."""
        return self.length - 1


_Piece = tuple[int, float, list[Item]]  # its tokens, its cost, and what it holds


def by_group(items: Sequence[Item]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    return list(groups.values())


def token_count(items: Sequence[Item]) -> int:
    """Tokens in a pack of these completions, with each stem and each prompt once."""
    return sum(end - start for start, end in _runs(items))


def _runs(items: Sequence[Item]) -> list[tuple[int, int]]:
    """The positions at which each stem, each prompt's rest and each completion begins and ends."""
    stems = {item.cluster: (0, item.stem) for item in items}
    prompts = {item.group: (item.stem, item.prompt_length) for item in items}
    return [*stems.values(), *prompts.values(), *((i.prompt_length, i.prompt_length + i.cost) for i in items)]


def pack_alignment(parallel: ParallelConfig, fp8: str | None) -> int:
    """What a pack's tokens must be a multiple of, so that every rank gets an equal share that suits the FP8 recipe."""
    return parallel.context * (parallel.tensor if parallel.sequence else 1) * _FP8_TOKENS[fp8]


def work(items: Sequence[Item], span: float) -> float:
    """A pack's cost, in tokens. A token costs one more for every `span` keys that it attends to."""
    return sum((end - start) * (1 + (start + end) / 2 / span) for start, end in _runs(items))


def plan_microbatches(
    items: Sequence[Item], ranks: int, budget: int, multiple: int = 1, span: float = math.inf, lockstep: int = 1
) -> list[list[list[Item]]]:
    """Each data rank's micro-batches, of about equal cost, so that neither ranks nor stages wait long.

    All ranks get the same number, a multiple of `multiple`, so none waits in a collective
    for another. Where there is too little to go round, some are empty.
    Each run of `lockstep` ranks meets at every layer, so their micro-batches are also matched one by one.
    """
    shares = [_pieces(share, budget, span) for share in _spread(items, ranks, span)]
    sized = [[(token_count(piece), work(piece, span), piece) for piece in pieces] for pieces in shares]
    count = -(-max(1, *(len(_first_fit(pieces, budget)) for pieces in sized)) // multiple) * multiple
    if lockstep == 1:
        plans = [_split_up(_level(pieces, budget, count), count, span) for pieces in sized]
        return [_dearest_first(plan, span) for plan in plans]

    # A few large micro-batches are hard to match, so some more are tried.
    levelled = [batch for pieces in sized for batch in _level(pieces, budget, count)]
    most = max(count, min(2 * count, _ENOUGH_TO_MATCH))
    deals = []
    for tried in range(count, most + 1, multiple):
        batches = _split_up(levelled, tried * ranks, span)
        deals.append(_deal(batches, ranks, lockstep, span))
    return min(deals, key=lambda plans: _lockstep_work(plans, lockstep, span))


def plan_for_layout(
    items: Sequence[Item], parallel: ParallelConfig, fp8: str | None = None, span: float = math.inf
) -> list[list[list[Item]]]:
    """`plan_microbatches` with the layout's data ranks, expert groups, token budget and pipeline schedule."""
    alignment, multiple = pack_alignment(parallel, fp8), parallel.pipeline if parallel.interleaving else 1
    budget = parallel.max_tokens_per_microbatch // alignment * alignment
    return plan_microbatches(items, parallel.data or 1, budget, multiple, span, lockstep_ranks(parallel))


def lockstep_ranks(parallel: ParallelConfig) -> int:
    """How many neighbouring data ranks wait for each other at every layer, because they trade tokens with experts.

    On each stage, megatron-core makes expert groups of consecutive ranks, and a data rank has tensor x context of them.
    """
    width = parallel.tensor * parallel.context
    return math.gcd(math.lcm(parallel.expert, width) // width, parallel.data or 1)


def _dearest_first(batches: list[list[Item]], span: float) -> list[list[Item]]:
    """Pipeline stages work on neighbouring micro-batches at the same time, and wait least if those cost alike."""
    return sorted(batches, key=lambda batch: -work(batch, span))


def _deal(batches: list[list[Item]], ranks: int, lockstep: int, span: float) -> list[list[list[Item]]]:
    """Deal micro-batches in order of cost, so that the ranks of an expert group get like ones at the same time.

    A round of `lockstep` micro-batches takes as long as its dearest. It goes to the group with the least work so far.
    """
    batches = _dearest_first(batches, span)
    count = len(batches) // ranks
    plans: list[list[list[Item]]] = [[] for _ in range(ranks)]
    groups = [(0.0, first) for first in range(0, ranks, lockstep)]  # a heap of each one's work and first rank
    for start in range(0, len(batches), lockstep):
        load, first = heapq.heappop(groups)
        for rank, batch in enumerate(batches[start : start + lockstep], first):
            plans[rank].append(batch)
        if len(plans[first]) < count:
            heapq.heappush(groups, (load + work(batches[start], span), first))
    return plans


def _lockstep_work(plans: list[list[list[Item]]], lockstep: int, span: float) -> float:
    """The cost of the slowest expert group, in which each round of micro-batches takes as long as its dearest."""
    totals = []
    for first in range(0, len(plans), lockstep):
        rounds = zip(*plans[first : first + lockstep], strict=True)
        totals.append(sum(_OVERHEAD + max(work(batch, span) for batch in batches) for batches in rounds))
    return max(totals)


def _spread(items: Sequence[Item], parts: int, span: float) -> list[list[Item]]:
    """Cut the completions, in order, into runs of which the dearest costs least. Each cut repeats a prompt or stem."""
    items = [item for group in by_group(items) for item in group]
    alone = [work([item], span) for item in items]
    added = (work(pair, span) - first for pair, first in zip(itertools.pairwise(items), alone, strict=False))
    totals = list(itertools.accumulate(added, initial=0.0))

    def cuts(limit: float) -> list[int]:
        ends = [0]
        for _ in range(parts):
            start = ends[-1]
            room = limit - alone[start] + totals[start] if start < len(items) else 0
            ends.append(bisect.bisect_right(totals, room, start, len(items)))
        return ends

    low, high = max(alone, default=0), sum(alone) + 1
    while high - low > _RESOLUTION:
        middle = (low + high) / 2
        low, high = (low, middle) if cuts(middle)[-1] == len(items) else (middle, high)
    return [list(items[start:end]) for start, end in itertools.pairwise(cuts(high))]


def _pieces(items: Sequence[Item], budget: int, span: float) -> list[list[Item]]:
    """Cut each group, and then each cluster, into as few pieces as fit, as each piece repeats the prompt or stem."""
    clusters: dict[tuple[int, int], list[list[Item]]] = defaultdict(list)
    for group in by_group(items):
        own = _bin_pack([(item.cost, 0, [item]) for item in group], budget - group[0].prompt_length)
        clusters[group[0].cluster, group[0].stem] += own
    pieces: list[list[Item]] = []
    for (_, stem), parts in clusters.items():
        sized = [(token_count(part) - stem, work(part, span), part) for part in parts] if stem else []
        pieces += _level(sized, budget - stem, len(_first_fit(sized, budget - stem))) if stem else parts
    return pieces


def _first_fit(pieces: list[_Piece], capacity: int) -> list[list[Item]]:
    return _bin_pack([(size, 0, items) for size, _, items in pieces], capacity)


def _level(pieces: list[_Piece], capacity: int, count: int) -> list[list[Item]]:
    """At most `count` bins, which first fit needs: of about equal cost, if that can be."""
    level = _bin_pack(pieces, capacity, count)
    return level if len(level) <= count else _first_fit(pieces, capacity)


def _bin_pack(pieces: list[_Piece], capacity: int, count: int = 0) -> list[list[Item]]:
    """Put each (size, cost, items), largest first, into the cheapest bin with room. With no costs, that is first fit.

    `count` bins are open from the start. One that was just used waits in `full` until the pieces are small enough.
    """
    bins: list[list[Item]] = [[] for _ in range(count)]
    roomy, full = [(0.0, index, 0) for index in range(count)], list[tuple[int, int, float]]()
    for size, cost, piece in sorted(pieces, key=lambda each: -each[0]):
        while full and full[0][0] + size <= capacity:
            heapq.heappush(roomy, heapq.heappop(full)[::-1])
        total, index, load = heapq.heappop(roomy) if roomy else (0.0, len(bins), 0)
        if index == len(bins):
            bins.append([])
        bins[index] += piece
        heapq.heappush(full, (load + size, index, total + cost))
    return [sorted(batch) for batch in bins if batch]


def _split_up(plan: list[list[Item]], count: int, span: float) -> list[list[Item]]:
    """Halve the largest micro-batches until there are `count`. Where none can be halved, add empty ones."""
    heap = sorted((len(batch) < 2, -token_count(batch), batch) for batch in plan)
    while len(heap) < count:
        for batch in (
            _spread(sorted(heapq.heappop(heap)[2], key=lambda item: item.cluster), 2, span)
            if heap and not heap[0][0]
            else [[]]
        ):
            heapq.heappush(heap, (len(batch) < 2, -token_count(batch), batch))
    return [batch for *_, batch in sorted(heap)]
