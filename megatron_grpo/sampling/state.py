"""All that the controller remembers: its window, the replay buffer, and its estimates."""

from collections.abc import Callable, Iterable

import msgspec

from megatron_grpo.config.sampling import SamplingConfig
from megatron_grpo.sampling.messages import Verdict
from megatron_grpo.sampling.prediction.choice import Choice


class Slot(msgspec.Struct):
    """A prompt's place in the order of issue."""

    position: int
    prompt: int
    replica: int | None = None
    """Where its group is, once started."""
    version: int = 0
    """The policy's version when it started. None of its tokens is older."""
    verdict: Verdict | None = None
    """The filter's last verdict, once it needs no more completions."""
    promising: bool = False
    """It passed screening. From then on it is expected to be useful, or too many would be started."""
    priority: float = 0.0
    counted: bool = False
    """Whether the metrics have seen it."""
    reuses: int = 0
    """The times that it has come back from the replay buffer."""
    choice: Choice | None = None
    """How prediction chose the prompt, if it did."""
    is_repeat: bool = False
    """An earlier group of this slot was useful, and expired."""

    def restarted(self) -> "Slot":
        """The same prompt in the same place, without its group."""
        return Slot(self.position, self.prompt, choice=self.choice, is_repeat=self.is_repeat)

    @property
    def may_be_useful(self) -> bool:
        """Whether the filter has not dropped it."""
        return self.verdict in (None, Verdict.USEFUL)


class State(msgspec.Struct):
    """The controller's memory from step to step. Checkpoints hold it as it is, so a new field needs a default."""

    version: int = 0
    """Of the policy that will train on the next batch: the number of steps that had a batch."""
    next_position: int = 0
    window: dict[int, Slot] = {}
    """By position, in order: what the next step may look at."""
    additions: dict[int, int] = {}
    """Completions to add to groups, by position."""
    useful_seen: float = 1.0
    groups_seen: float = 1.0
    """With `useful_seen`, decayed counts for the share of useful groups."""
    buffer: list[Slot] = []
    """The replay buffer, best first."""
    tokens_seen: float = 0.0
    completions_seen: float = 0.0
    """With `tokens_seen`, decayed counts for the mean length of a completion."""
    prompt_tokens: int = 0
    """The mean length of the latest prompts."""

    @property
    def useful_share(self) -> float:
        """The share of recent groups that were useful."""
        return self.useful_seen / self.groups_seen

    def add_slot(self, prompt: int, choice: Choice | None = None) -> Slot:
        """Give a prompt the next place in the window."""
        slot = Slot(self.next_position, prompt, choice=choice)
        self.window[slot.position] = slot
        self.next_position += 1
        return slot

    def drop_groups(self) -> None:
        """Forget all that was generated. The prompts keep their places, and start again."""
        self.window = {position: slot.restarted() for position, slot in self.window.items()}
        self.additions = {}
        self.buffer = []

    def drop_prompts(self, is_lost: Callable[[int], bool]) -> None:
        """Forget the prompts that can no longer be used, with their groups."""
        self.window = {position: slot for position, slot in self.window.items() if not is_lost(slot.prompt)}
        self.additions = {position: count for position, count in self.additions.items() if position in self.window}
        self.buffer = [slot for slot in self.buffer if not is_lost(slot.prompt)]

    def started(self) -> list[Slot]:
        """The slots that have a group."""
        return [slot for slot in (*self.window.values(), *self.buffer) if slot.replica is not None]


def renew_buffer(state: State, fresh: Iterable[Slot], settings: SamplingConfig) -> list[Slot]:
    """Add newly trained groups, keep the best that may still be used, best first, and return the others."""
    max_age = settings.buffer_max_age or settings.max_staleness
    candidates = sorted([*state.buffer, *fresh], key=lambda slot: (-slot.priority, -slot.position))

    state.buffer = []
    evicted = []
    for slot in candidates:
        usable = slot.reuses < settings.buffer_max_reuse and state.version - slot.version <= max_age
        if usable and len(state.buffer) < settings.buffer_size:
            state.buffer.append(slot)
        else:
            evicted.append(slot)
    return evicted
