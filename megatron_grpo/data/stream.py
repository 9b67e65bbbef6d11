"""The endless order in which prompts are drawn."""

import copy
from collections.abc import Sequence

import numpy as np


class PromptStream:
    """Yields row numbers. Each dataset is read pass after pass, and the datasets take turns by weight.

    `drawn` is the whole state: a stream given the same counts goes on the same way.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], shuffle: bool, seed: int, passes: Sequence[int] = ()
    ) -> None:
        """`passes` are the rows that each dataset's pass takes, if not all."""
        self._sizes = sizes
        self._weights = weights
        self._shuffle = shuffle
        self._seed = seed
        self._passes = passes or sizes
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        """Each dataset's latest epoch, and the order of its rows in that."""
        self.drawn = [0] * len(sizes)
        """The number of rows drawn from each dataset."""

    def draw(self) -> int:
        """The next row's number. The rows of all datasets are numbered through, one dataset after another."""
        dataset = min(range(len(self._sizes)), key=self._next_due)
        epoch, index = divmod(self.drawn[dataset], self._passes[dataset])
        self.drawn[dataset] += 1
        if self._shuffle:
            index = int(self._order(dataset, epoch)[index])
        return sum(self._sizes[:dataset]) + index

    def upcoming(self, count: int) -> list[int]:
        """What so many further draws would give. This draws nothing."""
        ahead = copy.copy(self)
        ahead.drawn = list(self.drawn)
        ahead._orders = dict(self._orders)
        return [ahead.draw() for _ in range(count)]

    def _next_due(self, dataset: int) -> float:
        """When its next row is due, if each dataset's rows are spread evenly at the rate of its weight."""
        return (self.drawn[dataset] + 0.5) / self._weights[dataset]

    def _order(self, dataset: int, epoch: int) -> np.ndarray:
        if dataset in self._orders:
            latest_epoch, order = self._orders[dataset]
            if latest_epoch == epoch:
                return order
        order = np.random.default_rng([self._seed, dataset, epoch]).permutation(self._sizes[dataset])
        self._orders[dataset] = (epoch, order)
        return order
