"""The replay buffer's decisions. The groups' tokens stay on the replicas that made them."""

from collections.abc import Iterable

from megatron_grpo.config.sampling import SamplingConfig
from megatron_grpo.sampling.state import Slot, State


def renew(state: State, fresh: Iterable[Slot], settings: SamplingConfig) -> list[Slot]:
    """Add newly trained groups, keep the best that may still be used, best first, and return the others."""
    max_age = settings.buffer_max_age or settings.max_staleness
    candidates = sorted([*state.buffer, *fresh], key=lambda slot: (-slot.priority, -slot.position))
    state.buffer = []
    evicted: list[Slot] = []
    for slot in candidates:
        usable = slot.reuses < settings.buffer_max_reuse and state.version - slot.version <= max_age
        (state.buffer if usable and len(state.buffer) < settings.buffer_size else evicted).append(slot)
    return evicted
