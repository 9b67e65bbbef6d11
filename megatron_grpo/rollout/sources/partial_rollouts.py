"""What live sampling carries through a checkpoint: the controller, the prompt stream and unused groups."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from megatron_grpo.checkpoint.resume import SavedRun
from megatron_grpo.data.stream import PromptStream
from megatron_grpo.rollout.engine.coordinator import Coordinator
from megatron_grpo.rollout.engine.replica import Replica
from megatron_grpo.rollout.records import Group
from megatron_grpo.sampling.state import State

# Groups that were sampled, scored or judged under other values of these would be trained on wrongly.
_SHAPE_GROUPS = (
    "rewards",
    "sampling.",
    "scoring.pass_threshold",
    "rollout.prompts_per_step",
    "rollout.num_generations",
    "rollout.max_completion_length",
    "rollout.temperature",
    "data.chat_template",
    "environment.factory",
    "environment.tools",
    "environment.max_length",
    "environment.max_turns",
    "advantage.estimator",
    "advantage.value_samples",
)


class _Sampling(msgspec.Struct):
    controller: State
    drawn: list[int]
    prompts: str
    """A digest of the rows, which the rest names by number."""


def sampling_parts(
    state: State, stream: PromptStream, prompts: str, replica: Replica, link: Coordinator
) -> dict[str, Any]:
    """What this rank adds to a checkpoint."""
    parts: dict[str, Any] = {}
    if link.leads and replica.groups:
        parts[f"groups-{link.replica}"] = replica.groups
    if link.leads and link.replica == 0:
        parts["sampling"] = _Sampling(state, stream.drawn, prompts)
    return parts


def restore_sampling(
    saved: SavedRun,
    stream: PromptStream,
    prompts: str,
    replica: Replica,
    link: Coordinator,
    notify: Callable[[str], None],
) -> State:
    """Put the stream and the replica where they were, and return the controller's state."""
    if not saved.has("sampling"):  # The run replayed a file so far.
        return State()
    before: _Sampling = saved.part("sampling", _Sampling)
    state = before.controller
    if before.prompts != prompts:
        notify(
            f"The prompts have changed: they start from the beginning, and {len(state.started())} groups are dropped"
        )
        return State(state.version, state.next_position)
    stream.drawn = before.drawn
    if state.started() and (changed := [key for key in saved.changes if key.startswith(_SHAPE_GROUPS)]):
        notify(f"{len(state.started())} carried or buffered groups are dropped, as {changed[0]} has changed")
        state.drop_groups()
    own = defaultdict(list)
    for slot in state.started():
        assert slot.replica is not None
        if slot.replica % link.replicas == link.replica:
            own[slot.replica].append(slot)
        slot.replica %= link.replicas
    for number, slots in own.items():
        groups = saved.part(f"groups-{number}", dict[int, Group])
        for slot in slots:
            replica.adopt(slot.position, slot.prompt, groups[slot.position], saved.step - 1)
    return state
