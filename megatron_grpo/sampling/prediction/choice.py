"""Choose each group's prompt from among candidates, with probabilities that are known and never 0.

Known probabilities let the chosen prompts' rewards stand for all prompts. This uses only arithmetic that every
processor rounds alike, so ranks that have the same forecasts make the same choices.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from megatron_grpo.sampling.prediction.predictor import Forecast

CANDIDATES = 16
"""Prompts that are drawn for each one that is chosen."""
EXPLORATION = 0.1
"""This share of the choices is blind. So no prompt is tried less than this share as often as without prediction."""
# Lower signals count as this, since the predictor cannot tell them apart.
_LEAST_SIGNAL = 0.02
# What is left of the merit of a prompt that was chosen already, and whose group is still to come.
_REPEATED = 1 / 32
# Length favours a prompt over a rival at most this many times, or a run would train only on short completions.
_MOST_LENGTH_RATIO = 4


class Contender(msgspec.Struct, array_like=True):
    """A candidate with its forecast, as it travels between ranks."""

    prompt: int
    source: str
    forecast: Forecast


class Choice(msgspec.Struct):
    """How a prompt was chosen. Checkpoints hold it."""

    chance: float
    """Of a useful group, as predicted."""
    reward: float
    """As predicted."""
    mean_reward: float
    """As predicted, over all of its candidates."""
    weight: float
    """The probability of a blind choice of it, divided by that which it had."""
    correction: float = 0.0
    """For prompts that were chosen just before it, and proved unusable. It takes them out of `mean_reward`."""


class Chosen(NamedTuple):
    prompt: int
    choice: Choice


def choose(contenders: Sequence[Contender], waiting: set[int], rng: random.Random) -> list[Chosen]:
    """One prompt from each run of `CANDIDATES`, in random order. Each source is expected to keep its share.

    `waiting` are the prompts that were chosen earlier, and whose groups are still to come.
    """
    # With its sources together, a run has one or two of them, however many there are.
    by_source = sorted(contenders, key=lambda contender: contender.source)
    chosen = []
    taken = set(waiting)
    for start in range(0, len(by_source), CANDIDATES):
        rivals = by_source[start : start + CANDIDATES]
        probabilities = _probabilities(rivals, taken)
        (index,) = rng.choices(range(len(rivals)), probabilities)

        winner = rivals[index]
        mean_reward = sum(rival.forecast.reward for rival in rivals) / len(rivals)
        weight = 1 / (len(rivals) * probabilities[index])
        choice = Choice(winner.forecast.chance, winner.forecast.reward, mean_reward, weight)
        chosen.append(Chosen(winner.prompt, choice))
        taken.add(winner.prompt)
    rng.shuffle(chosen)
    return chosen


def _probabilities(rivals: Sequence[Contender], taken: set[int]) -> list[float]:
    """Each source has its share of the rivals, and deals most of that out by merit."""
    fewest_tokens = max(rival.forecast.tokens for rival in rivals) / _MOST_LENGTH_RATIO
    merits = [_merit(rival, fewest_tokens, taken) for rival in rivals]
    merits_by_source = defaultdict(list)
    for rival, merit in zip(rivals, merits, strict=True):
        merits_by_source[rival.source].append(merit)
    mean_merits = {source: sum(values) / len(values) for source, values in merits_by_source.items()}

    probabilities = []
    for rival, merit in zip(rivals, merits, strict=True):
        preference = EXPLORATION + (1 - EXPLORATION) * merit / mean_merits[rival.source]
        probabilities.append(preference / len(rivals))
    return probabilities


def _merit(contender: Contender, fewest_tokens: float, taken: set[int]) -> float:
    """A prompt's signal for its tokens.

    The signal is raised to a power, so that it outweighs the length: a short prompt that teaches little must not crowd
    out a long one that teaches much.
    """
    signal = max(contender.forecast.signal, _LEAST_SIGNAL)
    merit = signal * signal * signal * signal / max(contender.forecast.tokens, fewest_tokens)
    if contender.prompt in taken:
        return merit * _REPEATED
    return merit
