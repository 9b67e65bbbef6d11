"""The endless order in which prompts are drawn."""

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
        self._sizes, self._weights, self._shuffle, self._seed = sizes, weights, shuffle, seed
        self._passes = passes or sizes
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self.drawn = [0] * len(sizes)

    def draw(self) -> int:
        dataset = min(range(len(self._sizes)), key=lambda i: (self.drawn[i] + 0.5) / self._weights[i])
        epoch, index = divmod(self.drawn[dataset], self._passes[dataset])
        self.drawn[dataset] += 1
        if self._shuffle:
            if dataset not in self._orders or self._orders[dataset][0] != epoch:
                generator = np.random.default_rng([self._seed, dataset, epoch])
                self._orders[dataset] = epoch, generator.permutation(self._sizes[dataset])
            index = int(self._orders[dataset][1][index])
        return sum(self._sizes[:dataset]) + index
