"""Simulated engines for the real controller, and a round-based baseline to compare it with.

A replica decodes one token of each running sequence in `latency + per_token * sequences` seconds,
and reads a token of context in `prefill` seconds. Time passes in ticks, at which the replicas report.
"""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_grpo.config import Config
from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.messages import Report, Status, Verdict


@dataclass
class Workload:
    """Lengths are log-normal, with a factor shared by the group. Whether a group is useful is independent of them."""

    useful_share: float
    group_size: int
    seed: int
    median: int = 2500
    longest: int = 20480
    prompt: int = 200
    latency: float = 0.015
    per_token: float = 1e-4
    prefill: float = 2e-5
    _groups: dict[int, tuple[bool, list[int]]] = field(default_factory=dict)

    def group(self, number: int) -> tuple[bool, list[int]]:
        if number not in self._groups:
            rng = np.random.default_rng([self.seed, number])
            lengths = self.median * np.exp(0.7 * rng.normal() + 0.6 * rng.normal(size=self.group_size))
            self._groups[number] = (
                bool(rng.random() < self.useful_share),
                lengths.clip(1, self.longest).astype(int).tolist(),
            )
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


class Replica:
    def __init__(self, work: Workload, capacity: int) -> None:
        self._work, self._capacity = work, capacity
        self._decoded = 0.0  # Decoding steps so far.
        self._debt = 0.0  # Seconds of prefill still to do.
        self._running: list[tuple[float, int, int]] = []  # (step at which it ends, group, length)
        self._waiting: deque[tuple[int, int]] = deque()
        self.unfinished: dict[int, int] = {}

    @property
    def load(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, group: int, members: slice = slice(None)) -> None:
        lengths = self._work.group(group)[1][members]
        self._waiting.extend((group, length) for length in lengths)
        self.unfinished[group] = len(lengths)
        self._debt += self._work.prompt * self._work.prefill

    def run(self, seconds: float) -> list[int]:
        """Returns the groups that finished."""
        paid = min(seconds, self._debt)
        self._debt, seconds, finished = self._debt - paid, seconds - paid, []
        while self.load:
            while self._waiting and len(self._running) < self._capacity:
                group, length = self._waiting.popleft()
                heapq.heappush(self._running, (self._decoded + length, group, length))
            pace = self._work.latency + self._work.per_token * len(self._running)
            needed = (self._running[0][0] - self._decoded) * pace
            if needed > seconds:
                self._decoded += seconds / pace
                break
            seconds -= needed
            self._decoded, group, _ = heapq.heappop(self._running)
            self.unfinished[group] -= 1
            if not self.unfinished[group]:
                del self.unfinished[group]
                finished.append(group)
        return finished

    def tokens_left(self, group: int) -> float:
        running = sum(end - self._decoded for end, number, _ in self._running if number == group)
        return running + sum(length for number, length in self._waiting if number == group)

    def drop(self, group: int) -> None:
        if self.unfinished.pop(group, None):
            self._running = sorted(entry for entry in self._running if entry[1] != group)
            self._waiting = deque(entry for entry in self._waiting if entry[0] != group)

    def take_new_weights(self) -> None:
        """The cache is void, so every unfinished sequence is read again."""
        context = sum(self._work.prompt + length - (end - self._decoded) for end, _, length in self._running)
        self._debt += context * self._work.prefill


@dataclass
class Result:
    seconds: float = 0.0
    controller_seconds: float = 0.0
    useful_tokens: float = 0.0
    trained: list[int] = field(default_factory=list)
    useful_seen: list[int] = field(default_factory=list)
    """All useful groups up to the last one issued, trained on or not."""


def stream(config: Config, work: Workload, replicas: int, tick: float) -> Result:
    engines = [Replica(work, config.rollout.vllm_max_num_seqs) for _ in range(replicas)]
    controller, result = Controller(config.sampling, config.rollout, config.seed, itertools.count().__next__), Result()
    home: dict[int, Replica] = {}
    sizes: dict[int, int] = {}
    issued = 0

    def timed(call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        value = call(*arguments)
        result.controller_seconds += time.perf_counter() - start
        return value

    for step in range(config.max_steps):
        timed(controller.begin, config.max_steps - step - 1)
        finished: list[list[int]] = [[] for _ in engines]
        while True:
            statuses = [
                Status(engine.load, [work.report(group, sizes[group]) for group in done])
                for engine, done in zip(engines, finished, strict=True)
            ]
            for order in timed(controller.advance, statuses):
                start = sizes.get(order.position, 0)
                home[order.position], sizes[order.position] = engines[order.replica], start + order.count
                home[order.position].add(order.position, slice(start, start + order.count))
                issued = max(issued, order.position + 1)
            if controller.done:
                break
            finished = [engine.run(tick) for engine in engines]
            result.seconds += tick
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
    return result


def rounds(config: Config, work: Workload, replicas: int, tick: float, round_size: int) -> Result:
    """Generate whole rounds until the batch is full, and discard the surplus."""
    engines = [Replica(work, config.rollout.vllm_max_num_seqs) for _ in range(replicas)]
    result, numbers = Result(), itertools.count()
    for _ in range(config.max_steps):
        useful: list[int] = []
        while len(useful) < config.rollout.prompts_per_step:
            for group in itertools.islice(numbers, round_size):
                engines[group % replicas].add(group)
                useful += [group] * work.group(group)[0]
            while any(engine.load for engine in engines):
                for engine in engines:
                    engine.run(tick)
                result.seconds += tick
        result.trained += useful[: config.rollout.prompts_per_step]
        result.useful_seen += useful
        result.useful_tokens += sum(sum(work.group(group)[1]) for group in useful)
    return result
