"""Predict from what prompts have in common, so that even one that was never tried gets an estimate."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from megatron_grpo.sampling.prediction.targets import TARGETS, Table

# Features whose hashes agree modulo this share a weight.
_BUCKETS = 2**16
# Variances are in units of the noise of one group's outcome, so targets of any scale are learnt alike.
_PRIOR_VARIANCE = 0.5
# With each version of the policy, a weight regains this share of its prior variance, and so can follow the policy.
_DRIFT = 0.002


class Features(NamedTuple):
    """A prompt as a sparse vector."""

    hashes: list[int]
    values: list[float]


class SharedModel(msgspec.Struct):
    """A linear model of each target on hashed features, learnt by a Kalman filter with a diagonal covariance.

    Each weight has a variance, which sets its step. So a rare word learns fast, a common one is steady, and there is
    no learning rate.
    """

    weights: Table
    """[buckets, TARGETS]"""
    variances: Table
    """[buckets, 1]"""

    def __post_init__(self) -> None:
        # Arrays from a checkpoint are read-only.
        self.weights = np.require(self.weights, requirements="W")
        self.variances = np.require(self.variances, requirements="W")

    @classmethod
    def new(cls) -> "SharedModel":
        return cls(np.zeros((_BUCKETS, TARGETS)), np.full((_BUCKETS, 1), _PRIOR_VARIANCE))

    def predict(self, prompts: Sequence[Features]) -> np.ndarray:
        """[prompts, TARGETS] Each prompt must have a feature."""
        hashes = np.fromiter(itertools.chain.from_iterable(features.hashes for features in prompts), np.int64)
        values = np.fromiter(itertools.chain.from_iterable(features.values for features in prompts), np.float64)
        starts = np.cumsum([0, *(len(features.hashes) for features in prompts[:-1])])
        return np.add.reduceat(self.weights.take(hashes % _BUCKETS, axis=0) * values[:, None], starts)

    def learn(self, features: Features, outcome: np.ndarray) -> None:
        """Take in one group's outcome, [TARGETS]."""
        buckets = np.array(features.hashes) % _BUCKETS
        values = np.array(features.values)[:, None]
        weights = self.weights[buckets]
        variances = self.variances[buckets]

        error = outcome - (weights * values).sum(axis=0)
        gains = variances * values / (1 + (variances * values**2).sum())
        self.weights[buckets] = weights + gains * error
        self.variances[buckets] = variances * (1 - gains * values)

    def follow_policy(self, versions: int) -> None:
        """Become less sure of every weight, as the policy has moved on by so many versions."""
        self.variances += versions * _DRIFT * _PRIOR_VARIANCE
        np.minimum(self.variances, _PRIOR_VARIANCE, out=self.variances)
