"""Spare most groups that have no gradient their forward pass, which serves only the metrics."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple


class FlatSample(NamedTuple):
    groups: set[int]
    """Those that are run forward."""
    scale: float
    """A sum over their tokens, times this, is an unbiased estimate of the sum over all flat groups' tokens."""


def sample_flat_groups(tokens: Mapping[int, int], share: float, rng: random.Random) -> FlatSample:
    """That share of the groups, and at least one. `tokens` has each group's completion tokens, by its number.

    The first is drawn in proportion to its tokens and the others evenly, which is the design under which scaling by
    tokens has no bias (Midzuno, 1952). A metric that is the same for all tokens then comes out exactly.
    """
    groups = sorted(tokens)
    size = max(1, math.ceil(share * len(groups)))
    total = sum(tokens.values())
    if size >= len(groups) or not total:
        return FlatSample(set(groups), 1.0)

    (first,) = rng.choices(groups, [tokens[group] for group in groups])
    groups.remove(first)
    sample = {first, *rng.sample(groups, size - 1)}
    return FlatSample(sample, total / sum(tokens[group] for group in sample))
