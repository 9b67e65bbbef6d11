"""Decide which completions go into which micro-batch on which data rank. Only lengths are needed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from megatron_grpo.config import Config

_FP8_TOKENS = {None: 1, "delayed": 16, "tensorwise": 16, "mxfp8": 32, "blockwise": 128}


class Item(NamedTuple):
    """What stays in one micro-batch: a completion with all its turns, or one of DPO's pairs."""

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


def pack_alignment(config: Config) -> int:
    """What a pack's tokens must be a multiple of, so that every rank gets an equal share that suits the FP8 recipe."""
    parallel = config.parallel
    each = (parallel.tensor if parallel.sequence else 1) * _FP8_TOKENS[config.model.fp8]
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
    plans = [_first_fit([(piece, token_count(piece)) for piece in pieces], budget) for pieces in shares]
    count = -(-max(1, *map(len, plans)) // multiple) * multiple
    plans = [_level(pieces, count, budget, span) or plan for pieces, plan in zip(shares, plans, strict=True)]
    for plan in plans:
        while len(plan) < count:
            largest = max((batch for batch in plan if len(batch) > 1), key=token_count, default=None)
            if largest is None:
                plan.append([])
            else:
                plan.remove(largest)
                plan += _spread(largest, 2, span)
    return plans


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
        pieces += _first_fit([([item], item.cost) for item in group], budget - group[0].prompt_length)
    return pieces


def _level(pieces: list[list[Item]], count: int, budget: int, span: float) -> list[list[Item]] | None:
    """Give each piece, costliest first, to the cheapest of `count` micro-batches with room. None if one fits none."""
    batches: list[list[Item]] = [[] for _ in range(count)]
    costs, sizes = [0.0] * count, [0] * count
    for cost, piece in sorted(((work(piece, span), piece) for piece in pieces), reverse=True):
        size = token_count(piece)
        roomy = [i for i in range(count) if not sizes[i] or sizes[i] + size <= budget]
        if not roomy:
            return None
        index = min(roomy, key=costs.__getitem__)
        batches[index] += piece
        costs[index], sizes[index] = costs[index] + cost, sizes[index] + size
    return [sorted(batch) for batch in batches if batch]


def _first_fit(pieces: list[tuple[list[Item], int]], capacity: int) -> list[list[Item]]:
    bins: list[list[Item]] = []
    room: list[int] = []
    for piece, size in sorted(pieces, key=lambda entry: -entry[1]):
        index = next((i for i, free in enumerate(room) if size <= free), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(capacity)
        bins[index] += piece
        room[index] -= size
    return [sorted(batch) for batch in bins]
