"""Decide which completions go into which micro-batch on which data rank. Only lengths are needed."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from megatron_grpo.config.model import ParallelConfig

_FP8_TOKENS = {None: 1, "delayed": 16, "tensorwise": 16, "mxfp8": 32, "blockwise": 128}


class Item(NamedTuple):
    """What stays in one micro-batch: the completions that one term of the loss reads, with all their turns."""

    group: int
    member: int
    prompt_length: int
    length: int
    """Its tokens after the prompt."""

    @property
    def cost(self) -> int:
        """Its tokens in a pack. The last one predicts nothing, so it is not an input."""
        return self.length - 1


def by_group(items: Sequence[Item]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    return list(groups.values())


def token_count(items: Sequence[Item]) -> int:
    """Tokens in a pack of these completions, with each prompt once."""
    return sum({item.group: item.prompt_length for item in items}.values()) + sum(item.cost for item in items)


def pack_alignment(parallel: ParallelConfig, fp8: str | None) -> int:
    """What a pack's tokens must be a multiple of, so that every rank gets an equal share that suits the FP8 recipe."""
    each = (parallel.tensor if parallel.sequence else 1) * _FP8_TOKENS[fp8]
    return parallel.context * math.lcm(each, 2 if parallel.context > 1 else 1)


def work(items: Sequence[Item], span: float) -> float:
    """A pack's cost, in tokens. A token costs one more for every `span` keys that it attends to."""
    prompts = {item.group: item.prompt_length for item in items}.values()
    pairs = sum(n * n / 2 for n in prompts) + sum(item.cost * (item.prompt_length + item.cost / 2) for item in items)
    return token_count(items) + pairs / span


def plan_microbatches(
    items: Sequence[Item], ranks: int, budget: int, multiple: int = 1, span: float = math.inf
) -> list[list[list[Item]]]:
    """Each data rank's micro-batches, of about equal cost, so that neither ranks nor stages wait long.

    All ranks get the same number, a multiple of `multiple`, so none waits in a collective
    for another. Where there is too little to go round, some are empty.
    """
    shares = [_pieces(share, budget) for share in _spread(items, ranks, span)]
    tight = [_bin_pack([(token_count(piece), 0, piece) for piece in pieces], budget) for pieces in shares]
    count, plans = -(-max(1, *map(len, tight)) // multiple) * multiple, []
    for pieces, fallback in zip(shares, tight, strict=True):
        level = _bin_pack([(token_count(piece), work(piece, span), piece) for piece in pieces], budget, count)
        plans.append(_split_up(level if len(level) <= count else fallback, count, span))
    return plans


def plan_for_layout(
    items: Sequence[Item], parallel: ParallelConfig, fp8: str | None = None, span: float = math.inf
) -> list[list[list[Item]]]:
    """`plan_microbatches` with the layout's data ranks, token budget and pipeline schedule."""
    alignment, multiple = pack_alignment(parallel, fp8), parallel.pipeline if parallel.interleaving else 1
    budget = parallel.max_tokens_per_microbatch // alignment * alignment
    return plan_microbatches(items, parallel.data or 1, budget, multiple, span)


def _spread(items: Sequence[Item], parts: int, span: float) -> list[list[Item]]:
    """Cut the completions, in order, into runs of about equal cost. Each cut splits at most one group."""
    shares: list[list[Item]] = [[] for _ in range(parts)]
    total, done = work(items, span), 0.0
    for group in by_group(items):
        prompt = work([group[0]._replace(length=1)], span)
        for item in group:
            cost = work([item], span) - prompt + prompt / len(group)
            shares[int((done + cost / 2) * parts / total)].append(item)
            done += cost
    return shares


def _pieces(items: Sequence[Item], budget: int) -> list[list[Item]]:
    """Cut each group into as few pieces as fit, as each piece repeats the prompt."""
    pieces = []
    for group in by_group(items):
        pieces += _bin_pack([(item.cost, 0, [item]) for item in group], budget - group[0].prompt_length)
    return pieces


def _bin_pack(pieces: list[tuple[int, float, list[Item]]], capacity: int, count: int = 0) -> list[list[Item]]:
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
        for batch in _spread(heapq.heappop(heap)[2], 2, span) if heap and not heap[0][0] else [[]]:
            heapq.heappush(heap, (len(batch) < 2, -token_count(batch), batch))
    return [batch for *_, batch in sorted(heap)]
