"""Decide which groups to generate, where, and which to train on.

The controller is pure: it has no clock, rank or engine. Every rank runs a copy on the same
statuses, and so reaches the same decisions.

Prompts wait in a window, in their order of issue. A batch is the first useful groups in that
order, so it does not depend on which finished first. The window is as long as the bound on a
step's groups, and nothing outside it is started, which makes the bound strict.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from megatron_grpo.config.rollout import RolloutConfig
from megatron_grpo.config.sampling import SamplingConfig
from megatron_grpo.sampling.admission import Vacancies, learn_lengths, reserved_tokens
from megatron_grpo.sampling.messages import Order, Report, Status, Verdict
from megatron_grpo.sampling.state import Slot, State, next_prompt, remember, renew_buffer

_DEFAULT_BOUND_BATCHES = 16
# Under 1, so that what is generated ahead is used in time even when more groups are useful than expected.
_DEFAULT_LOOKAHEAD_SHARE = 0.75
_SHARE_MEMORY = 0.5


def plain_controller(rollout: RolloutConfig, prompts: int, completions: int, may_split: bool = False) -> "Controller":
    """A controller that orders one group for each of that many prompts, without dynamic sampling."""
    sizes = rollout.model_copy(update={"prompts_per_step": prompts, "num_generations": completions})
    controller = Controller(SamplingConfig(), sizes, 0, itertools.count().__next__, may_split)
    controller.begin(0)
    return controller


def group_bound(settings: SamplingConfig, batch_size: int) -> int:
    if not settings.dynamic:
        return batch_size
    return settings.max_groups_per_step or _DEFAULT_BOUND_BATCHES * batch_size


@dataclass
class Outcome:
    """How a step ended. Groups are named by position."""

    version: int
    exhausted: bool
    fresh: list[int] = field(default_factory=list)
    reused: list[int] = field(default_factory=list)
    """From the replay buffer."""
    counted: list[int] = field(default_factory=list)
    """Groups for this step's metrics. Every group that is started appears here in exactly one step."""
    released: list[int] = field(default_factory=list)
    """Groups whose tokens are not needed after this step."""
    expired: int = 0
    """Of those, the ones too stale for the next step. Their prompts keep their places and start again."""
    carried: int = 0
    useful: int = 0
    """Useful groups among the counted, but for the expired."""
    skipped_prompts: int = 0

    @property
    def batch(self) -> list[int]:
        return self.fresh + self.reused


class Controller:
    """Call `begin`, then `advance` until `done`, then `finish`. Between steps, `state` is all there is to save."""

    def __init__(
        self,
        settings: SamplingConfig,
        rollout: RolloutConfig,
        seed: int,
        draw: Callable[[], int],
        may_split: bool = False,
    ) -> None:
        """`may_split` says that a completion needs only its prompt, so that any replica can write it."""
        self._may_split = may_split and not settings.dynamic  # Dynamic sampling has no last groups: it looks ahead.
        self._settings = settings if settings.dynamic else SamplingConfig(max_staleness=0)
        self._rollout, self._seed, self._draw = rollout, seed, draw
        self._bound = group_bound(self._settings, rollout.prompts_per_step)
        self.state = State()
        self.lag = 0
        """Finished batches whose updates have not reached the engines. Only asynchronous runs have any."""

    def begin(self, steps_after: int) -> None:
        state, settings, size = self.state, self._settings, self._rollout.prompts_per_step
        self._last_step = steps_after == 0
        draws_if_none_skipped = state.draws + max(0, self._bound - len(state.window))
        while len(state.window) < self._bound:
            prompt = next_prompt(state, self._draw, settings, self._seed)
            state.window[state.next_position] = Slot(state.next_position, prompt)
            state.next_position += 1
        self._skipped_prompts = state.draws - draws_if_none_skipped

        self._needed = size - min(len(state.buffer), int(settings.buffer_share * size))
        ahead = _DEFAULT_LOOKAHEAD_SHARE * settings.max_staleness if settings.lookahead is None else settings.lookahead
        if settings.max_staleness:  # Otherwise nothing carries over, and looking ahead only shortens this step.
            ahead = min(ahead, _DEFAULT_LOOKAHEAD_SHARE * steps_after)
        if self.lag:  # What starts now has used up that much of its time.
            ahead = min(ahead, _DEFAULT_LOOKAHEAD_SHARE * max(0, settings.max_staleness - self.lag))
        self._wanted = self._needed * (1 + ahead)

        slots = list(state.window.values())[: self._bound]  # A resumed run may have a lower bound.
        live = [slot for slot in slots if slot.replica is not None and slot.verdict in (None, Verdict.USEFUL)]
        self._useful = sum(slot.verdict is Verdict.USEFUL or slot.promising for slot in live)
        self._pending = len(live) - self._useful
        self._last_live = live[-1].position if live else -1
        self._unstarted = deque(slot for slot in slots if slot.replica is None)
        self._unread = deque(slots)
        self._read: list[Slot] = []
        self._found = 0
        self._held_back = False
        """Whether a group has had to wait for room in this step."""
        self._unplaced: deque[tuple[Slot, int]] = deque()
        """The members of a split group that have no replica yet."""

    @property
    def done(self) -> bool:
        return self._found == self._needed or not self._unread

    @property
    def reserve(self) -> int:
        """The tokens of cache that a replica's status counts for each completion, at the least."""
        return reserved_tokens(self.state, self._rollout.max_completion_length)

    def advance(self, statuses: Sequence[Status]) -> list[Order]:
        """Take in one status for each replica, sent after it had followed all earlier orders."""
        learn_lengths(self.state, statuses)
        for status in statuses:
            for report in status.reports:
                self._hear(report)
        while not self.done and self._unread[0].verdict is not None:
            self._read.append(self._unread.popleft())
            self._found += self._read[-1].verdict is Verdict.USEFUL
        return [] if self.done else self._issue(statuses)

    def finish(self) -> Outcome:
        state, settings, size = self.state, self._settings, self._rollout.prompts_per_step
        useful = [slot for slot in self._read if slot.verdict is Verdict.USEFUL]
        reused = state.buffer[: size - len(useful)]
        outcome = Outcome(state.version, len(useful) + len(reused) < size, skipped_prompts=self._skipped_prompts)
        if outcome.exhausted and settings.on_exhausted != "train":
            useful, reused = [], []  # What was found stays in the window, for the next step.
        outcome.fresh, outcome.reused = ([slot.position for slot in slots] for slots in (useful, reused))
        state.version += bool(outcome.batch)
        state.groups_seen *= _SHARE_MEMORY
        state.useful_seen *= _SHARE_MEMORY
        state.tokens_seen *= _SHARE_MEMORY
        state.completions_seen *= _SHARE_MEMORY

        for slot in self._read:
            if not slot.counted:
                slot.counted = True
                outcome.counted.append(slot.position)
                outcome.useful += slot.verdict is Verdict.USEFUL
                remember(state, slot, settings)
            if slot.verdict is not Verdict.USEFUL:
                outcome.released.append(slot.position)
            if useful or slot.verdict is not Verdict.USEFUL:
                del state.window[slot.position]
        for slot in reused:
            slot.reuses += 1
        outcome.released += [slot.position for slot in renew_buffer(state, useful, settings)]
        self._carry_over(outcome)
        return outcome

    def _hear(self, report: Report) -> None:
        state, slot = self.state, self.state.window[report.position]
        if report.more:
            state.additions[report.position] = report.more
        else:
            slot.verdict, slot.priority = report.verdict, report.priority
        if report.verdict is Verdict.UNDECIDED:
            return
        useful = report.verdict in (Verdict.USEFUL, Verdict.PROMISING)
        self._useful += useful - slot.promising
        if not slot.promising:
            self._pending -= 1
            state.groups_seen += 1
            state.useful_seen += useful
        slot.promising = report.verdict is Verdict.PROMISING

    def _issue(self, statuses: Sequence[Status]) -> list[Order]:
        state = self.state
        if not state.additions and not self._unplaced and not self._wants_more():
            return []
        orders = []
        limit = self._rollout.vllm_max_num_seqs
        vacancies = Vacancies(statuses, limit, self.reserve, state.prompt_tokens, self._groups_left())
        for position, count in state.additions.items():
            slot = state.window[position]
            assert slot.replica is not None
            orders.append(Order(slot.replica, position, slot.prompt, count))
            vacancies.add(slot.replica, count)
        state.additions.clear()

        count = self._settings.screen_generations or self._rollout.num_generations
        together = 1 if self._splits(vacancies, len(statuses)) else count
        while self._unplaced or self._wants_more():
            replica = vacancies.place(together)
            if replica is None:
                self._held_back = True
                break
            if self._unplaced:
                slot, member = self._unplaced.popleft()
                orders.append(Order(replica, slot.position, slot.prompt, 1, home=slot.replica, member=member))
                continue
            slot = self._unstarted.popleft()
            slot.replica, slot.version = replica, state.version - self.lag
            self._pending += 1
            self._unplaced.extend((slot, member) for member in range(together, count))
            orders.append(Order(replica, slot.position, slot.prompt, together, later=count - together))
        return orders

    def _splits(self, vacancies: Vacancies, replicas: int) -> bool:
        """Whether to deal completions one by one.

        A group's completions tend to be long together. So whole, a step's last groups would keep a few replicas full
        for long after the others have run dry. Each replica that writes one must also read and cache the prompt.
        """
        if self._unplaced:
            return True
        has_last_groups = self._may_split and replicas > 1 and self._held_back and vacancies.near_end
        return has_last_groups and self.state.prompt_tokens <= self.reserve

    def _wants_more(self) -> bool:
        if not self._unstarted:
            return False
        if self._unstarted[0].position < self._last_live:  # A gap that expiry left. Nothing behind it can be used.
            return True
        share = self.state.useful_seen / self.state.groups_seen
        return self._useful + share * self._pending < self._wanted

    def _groups_left(self) -> float:
        """How many more groups are expected to start before no more are wanted."""
        share = self.state.useful_seen / self.state.groups_seen
        needed = (self._wanted - self._useful) / share - self._pending if share else math.inf
        return min(len(self._unstarted), needed)

    def _carry_over(self, outcome: Outcome) -> None:
        """Keep the groups behind the batch as partial rollouts for the next step, unless they would be too stale."""
        state = self.state
        for slot in [slot for slot in self._unread if slot.replica is not None]:
            live = slot.verdict in (None, Verdict.USEFUL)
            expired = live and state.version - slot.version > self._settings.max_staleness
            if expired or self._last_step:
                outcome.counted.append(slot.position)
                outcome.released.append(slot.position)
                outcome.expired += expired
                state.window[slot.position] = Slot(slot.position, slot.prompt)
                state.additions.pop(slot.position, None)
        outcome.carried = sum(slot.replica is not None for slot in state.window.values())
