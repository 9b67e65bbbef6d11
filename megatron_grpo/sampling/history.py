"""Pass over prompts whose recent groups had no signal."""

import random
from collections.abc import Callable

from megatron_grpo.config.sampling import SamplingConfig
from megatron_grpo.sampling.messages import Verdict
from megatron_grpo.sampling.state import Slot, State


def remember(state: State, slot: Slot, settings: SamplingConfig) -> None:
    if not settings.skip_probability:
        return
    if slot.verdict in (Verdict.ALL_RIGHT, Verdict.ALL_WRONG):
        state.no_signal[slot.prompt] = state.no_signal.get(slot.prompt, 0) + 1
    else:
        state.no_signal.pop(slot.prompt, None)


def next_prompt(state: State, draw: Callable[[], int], settings: SamplingConfig, seed: int) -> int:
    """Draw until a prompt is not passed over. None is passed over more than `max_skips` times in a row."""
    while True:
        prompt = draw()
        state.draws += 1
        skips = state.skips.pop(prompt, 0)
        if state.no_signal.get(prompt, 0) < settings.skip_after or skips >= settings.max_skips:
            return prompt
        if random.Random(f"{seed}/{state.draws}").random() >= settings.skip_probability:
            return prompt
        state.skips[prompt] = skips + 1
