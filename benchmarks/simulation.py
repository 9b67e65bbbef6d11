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
from typing import Any

import numpy as np

from megatron_grpo.config import Config
from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.messages import Cache, Report, Status, Verdict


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
    _groups: dict[int, tuple[bool, list[int]]] = field(default_factory=dict)

    def group(self, number: int) -> tuple[bool, list[int]]:
        if number not in self._groups:
            rng = np.random.default_rng([self.seed, number])
            exponents = self.group_sigma * rng.normal() + self.member_sigma * rng.normal(size=self.group_size)
            lengths = (self.median * np.exp(exponents)).clip(1, self.longest)
            self._groups[number] = bool(rng.random() < self.useful_share), lengths.astype(int).tolist()
        return self._groups[number]

    def report(self, number: int, count: int) -> Report:
        """The verdict on a group's first completions. In a useful group, 1 to all but 1 are right, evenly."""
        useful = self.group(number)[0]
        if useful and count < self.group_size:
            rng = np.random.default_rng([self.seed, number, 1])
            right = rng.permutation(self.group_size)[:count] < rng.integers(1, self.group_size)
            if right.any() and not right.all():
                return Report(number, Verdict.PROMISING, self.group_size - count)
            useful = False
        return Report(number, Verdict.USEFUL if useful else Verdict.ALL_WRONG)

    def mean_length(self, groups: list[int]) -> float:
        return float(np.mean([self.group(group)[1] for group in groups]))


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
    group: int
    length: int
    written: float = 0.0
    """Its tokens when it last began to wait."""
    end: float = 0.0
    """While it runs, the replica's count of steps at which it will end."""
    preempted_at: float | None = None
    """The replica's `tokens_written` then."""


class Replica:
    """Steps are counted in fractions, so that it can leap from one event to the next."""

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
        self._reported = (0, 0)

    @property
    def load(self) -> int:
        return len(self.running) + len(self._waiting)

    def add(self, group: int, members: slice = slice(None)) -> None:
        self._waiting.extend(_Sequence(group, length) for length in self._work.group(group)[1][members])
        self.prefill_due += self._work.prompt * self._hardware.prefill_seconds

    def cache(self, reserve: int) -> Cache:
        """As the real replica reports it."""
        prompt = self._work.prompt
        written = [*map(self._written, self.running), *(each.written for each in self._waiting)]
        room = self._hardware.cache_tokens - sum(prompt + max(reserve, tokens) for tokens in written)
        tokens, completions = self._reported
        self._reported = int(self.tokens_written), self.completions_finished
        return Cache(int(room), prompt, int(self.tokens_written) - tokens, self.completions_finished - completions)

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
        until_full = (self._hardware.cache_tokens - self._used) / len(self.running)
        return min(self._ends[0][0] - self._steps, until_full)

    def decode(self, steps: float) -> None:
        self._steps += steps
        self._used += steps * len(self.running)
        self.tokens_written += steps * len(self.running)
        while self._ends and self._ends[0][0] <= self._steps + 1e-6:
            sequence = self._ends[0][2]
            self._stop(sequence)
            self.completions_finished += 1
            self._unfinished[sequence.group] -= 1
            if not self._unfinished[sequence.group]:
                del self._unfinished[sequence.group]
                self.finished_groups.append(sequence.group)

    def tokens_left(self, group: int) -> float:
        running = sum(each.end - self._steps for each in self.running if each.group == group)
        return running + sum(each.length - each.written for each in self._waiting if each.group == group)

    def drop(self, group: int) -> None:
        if self._unfinished.pop(group, None):
            for sequence in [each for each in self.running if each.group == group]:
                self._stop(sequence)
            self._waiting = deque(each for each in self._waiting if each.group != group)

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
        while self._ends and self.running.get(self._ends[0][2]) != self._ends[0][1]:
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
    seconds: float = 0.0
    idle_seconds: float = 0.0
    """In which a replica had no sequence, on average over the replicas."""
    controller_seconds: float = 0.0
    preemptions: int = 0
    useful_tokens: float = 0.0
    trained: list[int] = field(default_factory=list)
    useful_seen: list[int] = field(default_factory=list)
    """All useful groups up to the last one issued, trained on or not."""


@dataclass
class Cluster:
    config: Config
    work: Workload
    replicas: int
    hardware: Hardware = field(default_factory=Hardware)
    tick: float = 1.0

    def stream(self, by_tokens: bool = True) -> Result:
        """Run the real controller. Without `by_tokens` it counts only sequences, and splits no group."""
        config = self.config
        work = self.work
        unfinished: Counter[int] = Counter()
        engines = self._engines(unfinished)
        controller = Controller(config.sampling, config.rollout, config.seed, itertools.count().__next__, by_tokens)
        result = Result()
        home: dict[int, Replica] = {}
        sizes: dict[int, int] = {}
        issued = 0

        def timed(call: Callable[..., Any], *arguments: Any) -> Any:
            start = time.perf_counter()
            value = call(*arguments)
            result.controller_seconds += time.perf_counter() - start
            return value

        def status(engine: Replica) -> Status:
            reports = [work.report(group, sizes[group]) for group in engine.finished_groups]
            engine.finished_groups.clear()
            limited = by_tokens and self.hardware.cache_tokens < math.inf
            return Status(engine.load, reports, cache=engine.cache(controller.reserve) if limited else None)

        for step in range(config.max_steps):
            timed(controller.begin, config.max_steps - step - 1)
            while True:
                for order in timed(controller.advance, list(map(status, engines))):
                    first = order.member
                    if order.home is None:
                        first = sizes.get(order.position, 0)
                        sizes[order.position] = first + order.count + order.later
                        unfinished[order.position] = order.count + order.later
                        home[order.position] = engines[order.replica]
                    engines[order.replica].add(order.position, slice(first, first + order.count))
                    issued = max(issued, order.position + 1)
                if controller.done:
                    break
                self._run_tick(engines, result)
            outcome = timed(controller.finish)
            result.trained += outcome.fresh
            for group in outcome.counted:
                useful, lengths = work.group(group)
                result.useful_tokens += useful * (sum(lengths[: sizes[group]]) - home[group].tokens_left(group))
            for group in outcome.released:
                home.pop(group).drop(group)
                del sizes[group]
            for engine in engines:
                engine.take_new_weights()
        result.useful_seen = [group for group in range(issued) if work.group(group)[0]]
        result.preemptions = sum(engine.preemptions for engine in engines)
        return result

    def rounds(self, round_size: int) -> Result:
        """Generate whole rounds until the batch is full, and discard the surplus."""
        batch_size = self.config.rollout.prompts_per_step
        unfinished: Counter[int] = Counter()
        engines = self._engines(unfinished)
        result = Result()
        numbers = itertools.count()
        for _ in range(self.config.max_steps):
            useful: list[int] = []
            while len(useful) < batch_size:
                for group in itertools.islice(numbers, round_size):
                    engines[group % self.replicas].add(group)
                    unfinished[group] = self.work.group_size
                    useful += [group] * self.work.group(group)[0]
                while any(engine.load for engine in engines):
                    self._run_tick(engines, result)
            result.trained += useful[:batch_size]
            result.useful_seen += useful
            result.useful_tokens += sum(sum(self.work.group(group)[1]) for group in useful)
        return result

    def _engines(self, unfinished: Counter[int]) -> list[Replica]:
        max_sequences = self.config.rollout.vllm_max_num_seqs
        return [Replica(self.work, self.hardware, max_sequences, unfinished) for _ in range(self.replicas)]

    def _run_tick(self, engines: list[Replica], result: Result) -> None:
        size = self.config.rollout.lockstep_replicas
        for first in range(0, self.replicas, size):
            result.idle_seconds += _run_in_lockstep(engines[first : first + size], self.tick) / self.replicas
        result.seconds += self.tick
