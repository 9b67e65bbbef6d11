"""Estimate what a prompt's next group will give, from the prompt's own groups and from those of similar prompts."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from megatron_grpo.sampling.prediction.blend import Blend, evidence
from megatron_grpo.sampling.prediction.history import History
from megatron_grpo.sampling.prediction.shared import Features, SharedModel
from megatron_grpo.sampling.prediction.targets import LOG_TOKENS, REWARD, SIGNAL, TARGETS, USEFUL

# The weight that the sums behind a source's typical spread keep from one of its groups to the next.
_SPREAD_DECAY = 0.998
# Beside a step's groups, the origin so far counts as this many.
_ORIGIN_GROUPS = 8
# No chance is predicted nearer to 0 or 1 than this.
_LEAST_CHANCE = 0.01
# Rewards are cut here, within the range of the history's float32.
_LARGEST = 1e30


class Candidate(NamedTuple):
    """A prompt as the predictor knows it."""

    prompt: int
    source: str
    """Sources keep their shares of the groups, and may have rewards of different scales."""
    features: Features


class Observed(NamedTuple):
    """What a prompt's group gave. The defaults are for a prompt that gave none."""

    useful: bool = False
    spread: float = 0.0
    """The standard deviation of the rewards that the filter reads."""
    reward: float | None = None
    """Their mean, as the metric `reward` counts it."""
    tokens: float | None = None
    """The completions' mean length."""


class Forecast(msgspec.Struct, array_like=True):
    """What a prompt's next group is expected to give."""

    chance: float
    """That it is useful."""
    signal: float
    """From 0 for equal rewards to 1 for rewards that spread as far as those of a typical useful group."""
    reward: float
    tokens: float


class Predictor(msgspec.Struct):
    """All that a run has learnt about its prompts. Checkpoints hold it as it is, so a new field needs a default."""

    shared: SharedModel = msgspec.field(default_factory=SharedModel.new)
    history: History = msgspec.field(default_factory=History.new)
    blend: Blend = msgspec.field(default_factory=Blend.new)
    version: int = 0
    """Of the policy, when the latest groups were taken in."""
    origin: list[float] = []
    """For each target, the level of recent groups. The shared model learns the differences from it."""
    reward_range: list[float] = []
    """The lowest and the highest of all groups' mean rewards."""
    spreads: dict[str, tuple[float, float]] = {}
    """For each source, faded sums of its groups' spreads and of their squares."""

    def forecast(self, candidates: Sequence[Candidate]) -> list[Forecast]:
        if not candidates:
            return []
        if not self.origin:
            return [Forecast(chance=0.5, signal=0.5, reward=0.0, tokens=1.0)] * len(candidates)

        predicted = self.blend.predict(self._evidence(candidates))
        chances = predicted[:, USEFUL].clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
        signals = predicted[:, SIGNAL].clip(0, 1)
        lowest, highest = self.reward_range
        rewards = predicted[:, REWARD].clip(lowest, highest)
        tokens = np.exp(predicted[:, LOG_TOKENS].clip(0, 20))
        return [Forecast(*values) for values in np.stack([chances, signals, rewards, tokens], axis=1).tolist()]

    def learn(self, candidates: Sequence[Candidate], groups: Sequence[Observed], version: int) -> None:
        """Take in a step's groups, one for each of these prompts, under that version of the policy."""
        if not groups:
            return
        self.shared.follow_policy(version - self.version)
        self.version = version
        outcomes = self._outcomes(candidates, groups)
        if not self.origin:
            self.origin = outcomes.mean(axis=0).tolist()
        rewards = [*self.reward_range, *outcomes[:, REWARD].tolist()]
        self.reward_range = [min(rewards), max(rewards)]

        # The blend comes first: it must see evidence that does not yet hold these outcomes.
        self.blend.learn(self._evidence(candidates), outcomes)

        # What all groups have in common goes to the origin. In the weights, the blend would magnify it.
        errors = outcomes - self.origin - self.shared.predict([candidate.features for candidate in candidates])
        self.origin = (self.origin + errors.sum(axis=0) / (len(groups) + _ORIGIN_GROUPS)).tolist()
        for candidate, outcome in zip(candidates, outcomes - self.origin, strict=True):
            self.shared.learn(candidate.features, outcome)
        self.history.note([candidate.prompt for candidate in candidates], outcomes, version)

    def assume_flat(self, prompts: Sequence[int], version: int) -> None:
        """Take in prompts of which only this is known: their latest groups had equal rewards."""
        outcomes = np.full((len(prompts), TARGETS), np.nan)
        outcomes[:, [USEFUL, SIGNAL]] = 0
        self.history.note(prompts, outcomes, version)
        self.version = version

    def _evidence(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """The blend's inputs for these prompts."""
        shared = self.shared.predict([candidate.features for candidate in candidates])
        own = self.history.recall([candidate.prompt for candidate in candidates], self.version)

        # Prompts at both ends of the range give flat groups, which no sum of features' weights can express.
        lowest, highest = self.reward_range
        pass_rates = ((self.origin[REWARD] + shared[:, REWARD] - lowest) / (highest - lowest or 1.0)).clip(0, 1)
        return evidence(shared, own._replace(means=own.means - self.origin), middling=4 * pass_rates * (1 - pass_rates))

    def _outcomes(self, candidates: Sequence[Candidate], groups: Sequence[Observed]) -> np.ndarray:
        """[groups, TARGETS] What a group lacks is taken to be as predicted, and so teaches nothing."""
        if self.origin:
            forecasts = self.forecast(candidates)
        else:  # With nothing to predict from, the other groups stand in.
            reward = statistics.fmean([group.reward for group in groups if group.reward is not None] or [0.0])
            tokens = statistics.fmean([group.tokens for group in groups if group.tokens] or [1.0])
            forecasts = [Forecast(0.0, 0.0, reward, tokens)] * len(groups)

        outcomes = np.zeros((len(groups), TARGETS))
        outcomes[:, SIGNAL] = self._signals(candidates, groups)
        for outcome, group, forecast in zip(outcomes, groups, forecasts, strict=True):
            outcome[USEFUL] = group.useful
            outcome[REWARD] = forecast.reward if group.reward is None else group.reward
            outcome[LOG_TOKENS] = math.log(group.tokens or forecast.tokens)
        return outcomes.clip(-_LARGEST, _LARGEST)

    def _signals(self, candidates: Sequence[Candidate], groups: Sequence[Observed]) -> list[float]:
        """Each group's spread as a share of its source's typical one, which these groups first move.

        The typical spread is the mean of the spreads weighted by themselves. Many groups that differ only by a small
        bonus do not pull that down, and so count as nearly flat.
        """
        spreads = np.clip([group.spread for group in groups], 1 / _LARGEST, _LARGEST).tolist()
        for candidate, group, spread in zip(candidates, groups, spreads, strict=True):
            if group.useful:
                total, squares = self.spreads.get(candidate.source, (0.0, 0.0))
                self.spreads[candidate.source] = (_SPREAD_DECAY * total + spread, _SPREAD_DECAY * squares + spread**2)

        signals = []
        for candidate, group, spread in zip(candidates, groups, spreads, strict=True):
            if group.useful:
                total, squares = self.spreads[candidate.source]
                signals.append(min(1.0, spread * total / squares))
            else:
                signals.append(0.0)
        return signals
