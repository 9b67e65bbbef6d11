"""What live sampling carries through a checkpoint: the controller, the prompt stream and partial rollouts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from megatron_grpo.data.stream import PromptStream
from megatron_grpo.engine.coordinator import Coordinator
from megatron_grpo.engine.replica import Replica
from megatron_grpo.records import Group
from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.state import State
from megatron_grpo.state import SavedState

# Prefixes of settings. Groups that were sampled, scored or judged under other values would be trained on wrongly.
_SHAPING_SETTINGS = (
    "advantage.estimator",
    "advantage.max_value_steps",
    "advantage.step_separator",
    "advantage.value_samples",
    "data.chat_template",
    "data.system_prompt",
    "environment.agent",
    "environment.factory",
    "environment.max_",
    "environment.mcp_servers",
    "environment.tools",
    "model.image_processor_kwargs",
    "model.language_model_only",
    "model.tokenizer",
    "rewards",
    "rollout.max_completion_length",
    "rollout.min_p",
    "rollout.num_generations",
    "rollout.prompts_per_step",
    "rollout.routing_replay",
    "rollout.stop",
    "rollout.temperature",
    "rollout.top_",
    "rollout.vllm_kwargs",
    "sampling.",
    "scoring.pass_threshold",
    "/",  # An edited file goes by its path.
)


class _Sampling(msgspec.Struct):
    """A checkpoint's record `sampling`. The groups' tokens are in a record for each replica."""

    controller: State
    drawn: list[int]
    """Where the stream of prompts stands."""
    prompts: str
    """A digest of the rows, which the rest names by number."""


def saved_policy_version(saved: SavedState) -> int:
    """The version of a checkpoint's policy, by which its stored groups are marked. 0 if that run did not sample."""
    sampling = saved.get("sampling", _Sampling)
    return sampling.controller.version if sampling else 0


@dataclass
class PartialRollouts:
    """The `Stateful` side of live sampling. Groups move to other replicas if their number has changed."""

    controller: Controller
    stream: PromptStream
    digest: str
    replica: Replica
    coordinator: Coordinator
    notify: Callable[[str], None]
    is_skipped: Callable[[int], bool]
    """Whether this job cannot read a prompt's images."""

    def state_dict(self) -> dict[str, object]:
        state: dict[str, object] = {"sampling": _Sampling(self.controller.state, self.stream.drawn, self.digest)}
        if self.coordinator.leads and self.replica.groups:
            state[f"groups-{self.coordinator.replica}"] = self.replica.groups
        return state

    def load_state_dict(self, saved: SavedState) -> None:
        sampling = saved.get("sampling", _Sampling)
        if not sampling:  # The run replayed a file so far.
            return

        state = sampling.controller
        group_count = len(state.started())
        if sampling.prompts != self.digest:
            self.notify(
                f"The prompts have changed: they start from the beginning, and {group_count} groups are dropped"
            )
            self.controller.state = State(state.version, state.next_position)
            return

        state.drop_prompts(self.is_skipped)
        self.controller.state = state
        self.stream.drawn = sampling.drawn
        changed = [name for name in (*saved.changes, *saved.edited) if name.startswith(_SHAPING_SETTINGS)]
        if "sampling.predict" in changed:  # It decides only which prompts come next.
            changed.remove("sampling.predict")
        if group_count and changed:
            self.notify(f"{group_count} carried or buffered groups are dropped, as {changed[0]} has changed")
            state.drop_groups()
        self._adopt_groups(state, saved)

    def _adopt_groups(self, state: State, saved: SavedState) -> None:
        """Deal the saved groups to this job's replicas, and load those that fall to this one."""
        slots_by_saved_replica = defaultdict(list)
        for slot in state.started():
            assert slot.replica is not None
            new_replica = slot.replica % self.coordinator.replicas
            if new_replica == self.coordinator.replica:
                slots_by_saved_replica[slot.replica].append(slot)
            slot.replica = new_replica

        for saved_replica, slots in slots_by_saved_replica.items():
            groups = saved.get(f"groups-{saved_replica}", dict[int, Group])
            for slot in slots:
                self.replica.adopt(slot.position, slot.prompt, groups[slot.position], saved.step - 1)
