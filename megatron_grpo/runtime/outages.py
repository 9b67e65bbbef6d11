"""Wait for a service that is down, in the threads of a rank that talk to its workers.

The threads wait without a limit. All ranks decide together when to give up, from the news that they take from here.
"""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from megatron_grpo.errors import GRPOError, OutageError

_Result = TypeVar("_Result")
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_GROWTH = 1.5
# A service that asks for no longer a pause than this, and then works, has had no outage worth a word.
_BRIEF_SECONDS = 5.0
_NEWS_SECONDS = 1.0
# The generators that a run seeds must not depend on outages.
_jitter = random.SystemRandom()


class OutageReport(NamedTuple):
    """What one rank knows of one outage."""

    service: str
    problem: str
    since: float
    """When the first call that failed was made, in seconds since the epoch."""
    seconds: float
    """How long it has lasted."""
    is_over: bool


@dataclass
class _Outage:
    problem: str
    since: float
    start: float
    """By the monotonic clock, as is `next_try`."""
    next_try: float = 0.0
    pause: float = _FIRST_PAUSE_SECONDS
    prober: int | None = None
    """The one thread that is trying the service now."""
    callers: set[str] = field(default_factory=set)
    is_news: bool = False

    def report(self, service: str, is_over: bool) -> OutageReport:
        return OutageReport(service, self.problem, self.since, time.monotonic() - self.start, is_over)


class Outages:
    """The services that this rank has found down. For each, one thread at a time tries again, ever more rarely."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._under_way: dict[str, _Outage] = {}
        """By the service's name."""
        self._ended: list[OutageReport] = []
        self._news_time = -math.inf
        self._cancelled = False
        self.error: GRPOError | None = None
        """The first error of the user's code that must end the run."""

    def wait_out(self, caller: str, action: Callable[[], _Result], failure: OutageError | None = None) -> _Result:
        """Call `action` until it raises no `OutageError`. It does not begin while the same `caller` waits elsewhere.

        `failure` is what it has just raised, if it was tried already.
        """
        with self._changed:
            self._changed.wait_for(lambda: failure or self._cancelled or not self._is_waiting(caller))

        awaited = None
        first_failure = math.inf
        since = time.time()
        try:
            while True:
                if failure is not None:
                    first_failure = min(first_failure, time.monotonic())
                    if awaited != failure.service:
                        self._end(awaited)
                    awaited = failure.service
                    self._await_turn(caller, failure, _Outage(failure.problem, since, first_failure))
                if self._cancelled:
                    raise CancelledError

                since = time.time()
                try:
                    return action()
                except OutageError as error:
                    failure = error
        finally:
            self._end(awaited)

    def cancel(self) -> None:
        """End all waits, present and future, with a `CancelledError`."""
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Keep a `GRPOError` of the block as `error`. Raised on one rank, it would end the job without a save."""
        try:
            yield
        except GRPOError as error:
            self.error = self.error or error

    @property
    def has_news(self) -> bool:
        """Whether the other ranks should hear from this one. While an outage lasts, that is so once a second."""
        with self._changed:
            is_due = time.monotonic() > self._news_time + _NEWS_SECONDS
            is_down = any(outage.is_news for outage in self._under_way.values())
            return bool(self.error or self._ended or (is_down and is_due))

    def take_news(self) -> list[OutageReport]:
        """The outages that have ended since the last call, and then those under way."""
        with self._changed:
            reports = self._ended
            self._ended = []
            self._news_time = time.monotonic()
            for service, outage in self._under_way.items():
                if outage.is_news:
                    reports.append(outage.report(service, is_over=False))
            return reports

    def _is_waiting(self, caller: str) -> bool:
        return any(caller in outage.callers for outage in self._under_way.values())

    def _await_turn(self, caller: str, error: OutageError, if_new: _Outage) -> None:
        """Note a failure. Returns when this thread is the one to try again, or another has got through."""
        thread = threading.get_ident()
        with self._changed:
            outage = self._under_way.setdefault(error.service, if_new)
            outage.problem = error.problem
            outage.callers.add(caller)
            has_probed = outage.prober == thread
            if has_probed or error.retry_after is None or error.retry_after > _BRIEF_SECONDS:
                outage.is_news = True

            pause = error.retry_after or 0.0
            if has_probed or outage is if_new:
                outage.prober = None
                pause = max(pause, outage.pause / 2) + _jitter.uniform(0, outage.pause / 2)
                outage.pause = min(_GROWTH * outage.pause, _LONGEST_PAUSE_SECONDS)
            outage.next_try = max(outage.next_try, time.monotonic() + pause)
            self._changed.notify_all()

            while self._under_way.get(error.service) is outage and not self._cancelled:
                seconds_left = outage.next_try - time.monotonic()
                if outage.prober is not None:
                    self._changed.wait()
                elif seconds_left > 0:
                    self._changed.wait(min(seconds_left, _LONGEST_PAUSE_SECONDS))
                else:
                    outage.prober = thread
                    return

    def _end(self, service: str | None) -> None:
        """Note that a service works again, if this thread is the one that was to find out."""
        with self._changed:
            outage = self._under_way.get(service or "")
            if service is None or outage is None or outage.prober != threading.get_ident():
                return
            del self._under_way[service]
            if outage.is_news:
                self._ended.append(outage.report(service, is_over=True))
            self._changed.notify_all()
