"""Advantages from values at the steps of a completion: VinePPO (Kazemnejad et al., 2024), and GAE over those steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.config.objective import AdvantageConfig


def step_starts(pieces: Sequence[str], settings: AdvantageConfig) -> list[int]:
    """The number of tokens before each step, from each token's text. A run of separators ends one step."""
    ends = [settings.step_separator in piece for piece in pieces]
    starts = [0, *(place for place in range(1, len(pieces)) if ends[place - 1] and not ends[place])]
    count = min(len(starts), settings.max_value_steps)
    return [starts[number * len(starts) // count] for number in range(count)]


def step_advantages(
    reward: float, values: Sequence[tuple[int, float]], length: int, settings: AdvantageConfig
) -> NDArray[np.float64]:
    """[length] Each token's advantage, from each step's start and undiscounted value. Without values, it is 0."""
    advantages, later, running = np.zeros(length), reward, 0.0
    decay = 0.0 if settings.estimator == "vineppo" else settings.gamma * settings.gae_lambda
    for steps_after, (start, value) in enumerate(reversed(values)):
        # As without values, the reward comes with the last step, and a state's value is discounted to it.
        running = settings.gamma**steps_after * (later - value) + decay * running
        advantages[start:length], later, length = running, value, start
    return advantages
