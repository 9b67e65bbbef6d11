"""Simulated engines for the real controller, and a round-based baseline to compare it with.

A replica batches as vLLM does. It starts the sequences that wait, in order, while its cache has room for them. When the
cache is full it preempts the newest, which waits again and must then read what the cache has lost of it. Time passes in
ticks, at which the replicas report.
"""

import heapq
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron_grpo.config import Config
from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.messages import Cache, Order, Report, Status, Verdict


class SimulatedGroup(NamedTuple):
    """What a prompt's completions will turn out to be."""

    useful: bool
    lengths: list[int]


@dataclass
class Workload:
    """Lengths are log-normal, with a factor shared by the group. Whether a group is useful is independent of them."""

    useful_share: float
    group_size: int
    seed: int
    median: int = 2500
    longest: int = 20480
    prompt: int = 200
    group_sigma: float = 0.7
    member_sigma: float = 0.6
    _groups: dict[int, SimulatedGroup] = field(default_factory=dict)

    def group(self, number: int) -> SimulatedGroup:
        """The group of that number, which is the same whenever it is asked for."""
        if number not in self._groups:
            rng = np.random.default_rng([self.seed, number])
            exponents = self.group_sigma * rng.normal() + self.member_sigma * rng.normal(size=self.group_size)
            lengths = (self.median * np.exp(exponents)).clip(1, self.longest)
            useful = bool(rng.random() < self.useful_share)
            self._groups[number] = SimulatedGroup(useful, lengths.astype(int).tolist())
        return self._groups[number]

    def report(self, number: int, count: int) -> Report:
        """The verdict on a group's first completions. In a useful group, 1 to all but 1 are right, evenly."""
        if not self.group(number).useful:
            return Report(number, Verdict.ALL_WRONG)
        if count >= self.group_size:
            return Report(number, Verdict.USEFUL)

        rng = np.random.default_rng([self.seed, number, 1])
        right = rng.permutation(self.group_size)[:count] < rng.integers(1, self.group_size)
        if right.any() and not right.all():
            return Report(number, Verdict.PROMISING, self.group_size - count)
        return Report(number, Verdict.ALL_WRONG)

    def mean_length(self, groups: list[int]) -> float:
        return float(np.mean([self.group(group).lengths for group in groups]))


def _assumed_step_seconds(batch: int, _context: float) -> float:
    return 0.015 + 1e-4 * batch


@dataclass(frozen=True)
class Hardware:
    """What one replica can do."""

    step_seconds: Callable[[int, float], float] = _assumed_step_seconds
    """Of a decode step, by the number of sequences and their mean context."""
    prefill_seconds: float = 2e-5
    """For each token that is read."""
    cache_tokens: float = math.inf


@dataclass(eq=False)
class _Sequence:
    """A completion in a replica."""

    group: int
    length: int
    written: float = 0.0
    """Its tokens when it last began to wait."""
    end: float = 0.0
    """While it runs, the replica's count of steps at which it will end."""
    preempted_at: float | None = None
    """The replica's `tokens_written` then."""


class Replica:
    """One simulated engine. Steps are counted in fractions, so that it can leap from one event to the next."""

    def __init__(self, work: Workload, hardware: Hardware, max_sequences: int, unfinished: Counter[int]) -> None:
        """`unfinished` counts each group's completions that have not ended, over all replicas."""
        self._work = work
        self._hardware = hardware
        self._max_sequences = max_sequences
        self._steps = 0.0
        self._ends: list[tuple[float, int, _Sequence]] = []
        """A heap of the running sequences by their end. Those that have stopped leave it when they reach its top."""
        self._serials = itertools.count()
        self._used = 0.0
        """Tokens in the cache. Each sequence has its own copy of the prompt."""
        self.running: dict[_Sequence, int] = {}
        """In order of start, each with the serial of its entry in the heap."""
        self._waiting: deque[_Sequence] = deque()
        self._unfinished = unfinished
        self.finished_groups: list[int] = []
        self.prefill_due = 0.0
        """Seconds."""
        self.tokens_written = 0.0
        self.completions_finished = 0
        self.preemptions = 0
        self._tokens_reported = 0
        self._completions_reported = 0

    @property
    def load(self) -> int:
        return len(self.running) + len(self._waiting)

    def add(self, group: int, members: slice = slice(None)) -> None:
        """Queue these completions of a group. Their prompt is read once."""
        for length in self._work.group(group).lengths[members]:
            self._waiting.append(_Sequence(group, length))
        self.prefill_due += self._work.prompt * self._hardware.prefill_seconds

    def cache(self, reserve: int) -> Cache:
        """As the real replica reports it."""
        prompt = self._work.prompt
        written = [self._written(sequence) for sequence in self.running]
        written += [sequence.written for sequence in self._waiting]
        room = self._hardware.cache_tokens - sum(prompt + max(reserve, tokens) for tokens in written)

        new_tokens = int(self.tokens_written) - self._tokens_reported
        new_completions = self.completions_finished - self._completions_reported
        self._tokens_reported += new_tokens
        self._completions_reported += new_completions
        return Cache(int(room), prompt, new_tokens, new_completions)

    def schedule(self) -> None:
        """Preempt and start sequences, so that those that run have room for another step."""
        capacity = self._hardware.cache_tokens
        while self._used + len(self.running) > capacity:
            victim = next(reversed(self.running))
            self._stop(victim)
            victim.preempted_at = self.tokens_written
            self._waiting.appendleft(victim)
            self.preemptions += 1

        while self._waiting and len(self.running) < self._max_sequences:
            context = self._work.prompt + self._waiting[0].written
            if self._used + context + len(self.running) + 1 > capacity:
                break

            sequence = self._waiting.popleft()
            if sequence.preempted_at is not None:  # Its blocks stay in the prefix cache until others need them.
                lost = min(context, self.tokens_written - sequence.preempted_at)
                self.prefill_due += lost * self._hardware.prefill_seconds
            sequence.end = self._steps + sequence.length - sequence.written
            self._used += context
            self.running[sequence] = next(self._serials)
            heapq.heappush(self._ends, (sequence.end, self.running[sequence], sequence))

    def step_seconds(self) -> float:
        return self._hardware.step_seconds(len(self.running), self._used / len(self.running))

    def steps_to_next_event(self) -> float:
        """Until a sequence ends, or the cache is full."""
        until_full = (self._hardware.cache_tokens - self._used) / len(self.running)
        return min(self._ends[0][0] - self._steps, until_full)

    def decode(self, steps: float) -> None:
        """Add so many tokens to each running sequence, and finish those that end."""
        self._steps += steps
        self._used += steps * len(self.running)
        self.tokens_written += steps * len(self.running)

        while self._ends and self._ends[0][0] <= self._steps + 1e-6:
            _, _, sequence = self._ends[0]
            self._stop(sequence)
            self.completions_finished += 1
            self._unfinished[sequence.group] -= 1
            if not self._unfinished[sequence.group]:
                del self._unfinished[sequence.group]
                self.finished_groups.append(sequence.group)

    def tokens_left(self, group: int) -> float:
        running = sum(sequence.end - self._steps for sequence in self.running if sequence.group == group)
        waiting = sum(sequence.length - sequence.written for sequence in self._waiting if sequence.group == group)
        return running + waiting

    def drop(self, group: int) -> None:
        """Abort what is unfinished of a group."""
        unfinished = self._unfinished.pop(group, 0)
        if not unfinished:
            return

        for sequence in list(self.running):
            if sequence.group == group:
                self._stop(sequence)
        self._waiting = deque(sequence for sequence in self._waiting if sequence.group != group)

    def take_new_weights(self) -> None:
        """The cache is void, so every unfinished sequence is read again."""
        self.prefill_due += self._used * self._hardware.prefill_seconds
        for sequence in self._waiting:
            if sequence.preempted_at is not None:
                sequence.preempted_at = -math.inf

    def _written(self, running: _Sequence) -> float:
        return running.length - (running.end - self._steps)

    def _stop(self, sequence: _Sequence) -> None:
        sequence.written = self._written(sequence)
        self._used -= self._work.prompt + sequence.written
        del self.running[sequence]

        # The top of the heap must be a sequence that still runs.
        while self._ends:
            _, serial, first_to_end = self._ends[0]
            if self.running.get(first_to_end) == serial:
                break
            heapq.heappop(self._ends)


def _run_in_lockstep(replicas: list[Replica], seconds: float) -> float:
    """Each step takes as long as the slowest replica's. Returns the seconds with no sequence, summed over replicas."""
    idle = 0.0
    while seconds > 1e-9:
        for replica in replicas:
            replica.schedule()
        busy = [replica for replica in replicas if replica.running]
        if not busy:
            return idle + seconds * len(replicas)

        # While any replica reads a context, none decodes.
        spent = min(seconds, max(replica.prefill_due for replica in busy))
        if spent:
            for replica in busy:
                replica.prefill_due = max(0.0, replica.prefill_due - spent)
        else:
            pace = max(replica.step_seconds() for replica in busy)
            steps = min(seconds / pace, *(replica.steps_to_next_event() for replica in busy))
            spent = steps * pace
            for replica in busy:
                replica.decode(steps)

        idle += spent * (len(replicas) - len(busy))
        seconds -= spent
    return idle


@dataclass
class Result:
    """The totals of a simulated run. Groups are given by their numbers."""

    seconds: float = 0.0
    idle_seconds: float = 0.0
    """In which a replica had no sequence, on average over the replicas."""
    controller_seconds: float = 0.0
    preemptions: int = 0
    useful_tokens: float = 0.0
    trained: list[int] = field(default_factory=list)
    useful_seen: list[int] = field(default_factory=list)
    """All useful groups up to the last one issued, trained on or not."""

    def length_bias(self, work: Workload) -> float:
        """By what share the trained groups are longer than all useful ones."""
        return work.mean_length(self.trained) / work.mean_length(self.useful_seen) - 1


@dataclass
class Cluster:
    """So many equal replicas, which generate the batches of `config.max_steps` steps. Training takes no time."""

    config: Config
    work: Workload
    replicas: int
    hardware: Hardware = field(default_factory=Hardware)
    tick: float = 1.0
    """The seconds between two reports of a replica."""

    def stream(self) -> Result:
        """Fill the batches by the real controller."""
        return _ControlledRun(self).run()

    def rounds(self, round_size: int) -> Result:
        """Generate whole rounds until the batch is full, and discard the surplus."""
        batch_size = self.config.rollout.prompts_per_step
        unfinished: Counter[int] = Counter()
        engines = self.start_engines(unfinished)
        result = Result()
        numbers = itertools.count()

        for _ in range(self.config.max_steps):
            useful: list[int] = []
            while len(useful) < batch_size:
                for group in itertools.islice(numbers, round_size):
                    engines[group % self.replicas].add(group)
                    unfinished[group] = self.work.group_size
                    if self.work.group(group).useful:
                        useful.append(group)
                while any(engine.load for engine in engines):
                    self.run_tick(engines, result)

            result.trained += useful[:batch_size]
            result.useful_seen += useful
            result.useful_tokens += sum(sum(self.work.group(group).lengths) for group in useful)
        return result

    def start_engines(self, unfinished: Counter[int]) -> list[Replica]:
        max_sequences = self.config.rollout.vllm_max_num_seqs
        return [Replica(self.work, self.hardware, max_sequences, unfinished) for _ in range(self.replicas)]

    def run_tick(self, engines: list[Replica], result: Result) -> None:
        """Let one tick pass. Replicas that share experts go in lockstep."""
        size = self.config.rollout.lockstep_replicas
        for first in range(0, self.replicas, size):
            result.idle_seconds += _run_in_lockstep(engines[first : first + size], self.tick) / self.replicas
        result.seconds += self.tick


class _ControlledRun:
    """Carries the real controller's orders to the simulated replicas, and their reports back."""

    def __init__(self, cluster: Cluster) -> None:
        config = cluster.config
        draw = itertools.count().__next__
        self._controller = Controller(config.sampling, config.rollout, draw, may_split=True)
        self._cluster = cluster
        self._work = cluster.work
        self._unfinished: Counter[int] = Counter()
        self._engines = cluster.start_engines(self._unfinished)
        self._result = Result()
        self._homes: dict[int, Replica] = {}
        """The replica that each group was given to first."""
        self._sizes: dict[int, int] = {}
        """How many of each group's completions have been ordered."""
        self._groups_issued = 0

    def run(self) -> Result:
        steps = self._cluster.config.max_steps
        for step in range(steps):
            self._timed(self._controller.begin, steps - step - 1)
            self._fill_batch()
            self._finish_step()

        self._result.useful_seen = [group for group in range(self._groups_issued) if self._work.group(group).useful]
        self._result.preemptions = sum(engine.preemptions for engine in self._engines)
        return self._result

    def _fill_batch(self) -> None:
        while True:
            statuses = [self._status(engine) for engine in self._engines]
            for order in self._timed(self._controller.advance, statuses):
                self._carry_out(order)
            if self._controller.done:
                return
            self._cluster.run_tick(self._engines, self._result)

    def _status(self, engine: Replica) -> Status:
        reports = [self._work.report(group, self._sizes[group]) for group in engine.finished_groups]
        engine.finished_groups.clear()

        cache = None
        if self._cluster.hardware.cache_tokens < math.inf:
            cache = engine.cache(self._controller.reserve)
        return Status(engine.load, reports, cache=cache)

    def _carry_out(self, order: Order) -> None:
        group = order.position
        engine = self._engines[order.replica]
        if order.home is None:
            first_member = self._sizes.get(group, 0)
            self._sizes[group] = first_member + order.count + order.later
            self._unfinished[group] = order.count + order.later
            self._homes[group] = engine
        else:  # A part of a group that is split over the replicas.
            first_member = order.member

        engine.add(group, slice(first_member, first_member + order.count))
        self._groups_issued = max(self._groups_issued, group + 1)

    def _finish_step(self) -> None:
        outcome = self._timed(self._controller.finish)
        self._result.trained += outcome.fresh
        for group in outcome.counted:
            useful, lengths = self._work.group(group)
            if useful:
                ordered_tokens = sum(lengths[: self._sizes[group]])
                self._result.useful_tokens += ordered_tokens - self._homes[group].tokens_left(group)

        for group in outcome.released:
            self._homes.pop(group).drop(group)
            del self._sizes[group]
        for engine in self._engines:
            engine.take_new_weights()

    def _timed(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call the controller, and count its real time."""
        start = time.perf_counter()
        value = call(*arguments)
        self._result.controller_seconds += time.perf_counter() - start
        return value
