"""Share a row's tokens among the context ranks, so that none waits for another's attention."""

import numpy as np


def equal_shares(costs: np.ndarray, ranks: int) -> list[list[range]]:
    """Each rank's rising runs of the row: as many tokens for all, and equal sums of `costs` [tokens] to within a token.

    Cutting at fixed places, as for one causal sequence, fails for a pack of several. So the tokens that are left are
    read as a ring, and each rank in turn takes a stretch of it. Moving a stretch on by one token changes its cost
    little, and over all places its mean is the fair share, so some place comes close. This makes at most two cuts for
    each rank, which matters because a cut through a sequence takes one more attention call.
    """
    size = len(costs) // ranks
    left = np.arange(len(costs))
    shares = []
    for waiting in range(ranks, 1, -1):
        ring = costs[left]
        totals = np.cumsum(np.concatenate([[0], ring, ring[: size - 1]]))
        stretches = totals[size:] - totals[:-size]
        # In integers, so that every rank finds the same place.
        start = np.abs(stretches * waiting - ring.sum()).argmin()
        taken = np.roll(np.arange(len(left)) < size, start)
        shares.append(_runs(left[taken]))
        left = left[~taken]
    return [*shares, _runs(left)]


def _runs(rows: np.ndarray) -> list[range]:
    """Rising numbers as runs of consecutive ones."""
    breaks = np.flatnonzero(np.diff(rows) > 1) + 1
    return [range(run[0], run[-1] + 1) for run in np.split(rows, breaks)]
