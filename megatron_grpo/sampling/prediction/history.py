"""What each prompt's own groups gave, and when."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from megatron_grpo.sampling.prediction.targets import TARGETS

MOST_PROMPTS = 2**20
"""Beyond this many, the quarter of the prompts that were tried longest ago is forgotten. Each takes 28 bytes."""
# A prompt's earlier groups count as at most this many beside a new one, and as half as many after so many versions.
_MOST_EARLIER_GROUPS = 2.0
_HALF_LIFE = 32


class Recalled(NamedTuple):
    """The history of some prompts."""

    groups: np.ndarray
    """[prompts] How many groups the means stand for. 0 for a prompt that has none."""
    ages: np.ndarray
    """[prompts] The policy's versions since the latest."""
    means: np.ndarray
    """[prompts, TARGETS] NaN for a target that is not known."""


class History(msgspec.Struct):
    """Running means of the outcomes of the prompts that were tried. Prompts that never were take no memory."""

    tried: np.ndarray[tuple[int, int], np.dtype[np.int32]]
    """[2, prompts] Their numbers in rising order, and the policy's version at each one's latest group."""
    outcomes: np.ndarray[tuple[int, int], np.dtype[np.float32]]
    """[1 + TARGETS, prompts] `Recalled.groups`, and then the means."""

    @classmethod
    def new(cls) -> "History":
        return cls(np.zeros((2, 0), np.int32), np.zeros((1 + TARGETS, 0), np.float32))

    def recall(self, prompts: Sequence[int], version: int) -> Recalled:
        places, is_known = self._find(prompts)
        outcomes = np.zeros((1 + TARGETS, len(prompts)))
        outcomes[:, is_known] = self.outcomes[:, places[is_known]]
        ages = np.zeros(len(prompts))
        ages[is_known] = version - self.tried[1, places[is_known]]
        return Recalled(outcomes[0], ages, outcomes[1:].T)

    def note(self, prompts: Sequence[int], outcomes: np.ndarray, version: int) -> None:
        """Take in a group of each of these prompts, which may repeat. `outcomes` is [prompts, TARGETS]."""
        self._make_places(prompts)
        places, _ = self._find(prompts)
        for place, outcome in zip(places, outcomes, strict=True):
            age = version - self.tried[1, place]
            earlier = min(self.outcomes[0, place], _MOST_EARLIER_GROUPS) * 0.5 ** (age / _HALF_LIFE)
            means = self.outcomes[1:, place]
            self.outcomes[1:, place] = np.where(np.isnan(means), outcome, (earlier * means + outcome) / (earlier + 1))
            self.outcomes[0, place] = earlier + 1
            self.tried[1, place] = version

        if self.tried.shape[1] > MOST_PROMPTS:
            by_version = np.argsort(self.tried[1], kind="stable")
            kept = np.sort(by_version[-(MOST_PROMPTS * 3 // 4) :])
            self.tried = self.tried.take(kept, axis=1)
            self.outcomes = self.outcomes.take(kept, axis=1)

    def _find(self, prompts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Where each prompt is or would be inserted, and whether it is there."""
        numbers = np.array(prompts, np.int32)
        places = np.searchsorted(self.tried[0], numbers)
        return places, np.searchsorted(self.tried[0], numbers, side="right") > places

    def _make_places(self, prompts: Sequence[int]) -> None:
        """Add those of these prompts that are new, with no groups."""
        distinct = sorted(set(prompts))
        places, is_known = self._find(distinct)
        new = np.array(distinct, np.int32)[~is_known]
        self.tried = np.insert(self.tried, places[~is_known], np.stack([new, np.zeros_like(new)]), axis=1)
        self.outcomes = np.insert(self.outcomes, places[~is_known], 0, axis=1)
