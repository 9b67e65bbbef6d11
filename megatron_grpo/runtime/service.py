"""Call a server from a worker, and tell its outage from a request that it cannot handle. outages.py waits."""

import contextlib
import functools
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.runtime.network_errors import certain_outage, is_timeout, possible_outage

_Result = TypeVar("_Result")
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_MARGIN_SECONDS = 5.0
_TRUST_SECONDS = 0.2  # Less than the rank's shortest pause
# A request is blamed once a working service has gone down this often while it had that request alone from here.
_MOST_CRASHES = 3

time_limits: list[Callable[[float], None]] = []
"""For each limit on the call under way in this process, a function that makes it leave at least so many seconds."""


class RequestError(RuntimeError):
    """A service works, but fails on this request every time."""


class Service:
    """A server that a reward function, a tool, an environment or an agent calls.

    One reply does not show whether a server is down or chokes on one input. The first must not be scored, and the
    second must not stall the run. So after an error this sends a probe: a request that a working server always answers.
    Any number of threads may share it. Once one of them has met an error, they retry one at a time.
    """

    def __init__(self, name: str, probe: Callable[[], object], timeout: float = 60.0, retries: int = 2) -> None:
        """`probe` makes a trivial request, which no cache answers. `timeout` is that of your client, in seconds.

        A request is sent again up to `retries` times if it times out, and twice as often if it fails sooner.
        """
        self._name = name
        self._probe = probe
        self._timeout = timeout
        self._retries = max(1, retries)  # An outage may have ended just before the probe.
        self._lock = threading.Lock()
        self._outage: OutageError | None = None
        """Set until a probe gets through."""
        self._known_until = 0.0
        """Calls that began before this time take `_outage` on trust, and send nothing."""
        self._crashes: Counter[int] = Counter()
        """By the hash of each request that has met an outage. Those go alone afterwards, to see if they cause one."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is given from Python takes its globals along to the workers, and a lock cannot travel."""
        return type(self), (self._name, self._probe, self._timeout, self._retries)

    def call(self, function: Callable[..., _Result], /, *arguments: Any, **options: Any) -> _Result:
        """Make a request through `function`, which must raise for a bad status.

        Raises `OutageError` if the service is down, and `RequestError` if it fails on this request alone.
        """
        start = time.monotonic()
        request = functools.partial(function, *arguments, **options)
        with self._lock:
            if self._outage is not None:
                self._require_up(start)
            is_suspect = bool(self._crashes) and _identity(request) in self._crashes

        if not is_suspect:
            with contextlib.suppress(_MaybeDownError):
                return self._send(request)
        with self._lock:
            return self._send_again(request, start)

    def _send_again(self, request: functools.partial[_Result], start: float) -> _Result:
        """Retry a request between two probes."""
        identity = _identity(request)
        self._crashes.setdefault(identity, 0)
        self._require_up(start)
        if self._crashes[identity] >= _MOST_CRASHES:
            del self._crashes[identity]
            raise RequestError(f"{self._name} goes down whenever it gets this request")

        tries_left = 2 * self._retries
        pause = _FIRST_PAUSE_SECONDS
        problem = ""
        while tries_left > 0:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            try:
                result = self._send(request)
            except _MaybeDownError as error:
                problem = str(error)
                tries_left -= 2 if is_timeout(error) else 1
            else:
                del self._crashes[identity]
                return result

        self._crashes[identity] += 1
        self._require_up(start)
        del self._crashes[identity]
        raise RequestError(f"{self._name} works, but not for this request: {problem}")

    def _require_up(self, start: float) -> None:
        """Send a probe, unless another thread has just found the service down. `start` is that of the call."""
        if self._outage is not None and start <= self._known_until:
            raise self._outage
        try:
            self._send(self._probe)
        except _MaybeDownError as error:
            raise self._note(OutageError(self._name, str(error))) from None
        except (OutageError, InputError):
            raise
        except Exception:  # It has answered, whatever it made of the probe.
            pass
        self._outage = None

    def _send(self, request: Callable[[], _Result]) -> _Result:
        for leave in time_limits:
            leave(self._timeout + _MARGIN_SECONDS)
        try:
            return request()
        except Exception as error:
            outage = possible_outage(error, self._name)
            if outage is None:
                raise
            if outage.retry_after is None:
                raise _MaybeDownError(outage.problem) from error
            raise self._note(outage) from None  # It wants to be left alone, also by probes.

    def _note(self, outage: OutageError) -> OutageError:
        self._known_until = time.monotonic() + max(outage.retry_after or 0.0, _TRUST_SECONDS)
        self._outage = outage
        return outage


class _MaybeDownError(Exception):
    """A request has failed in a way that an outage would explain."""


def _identity(request: functools.partial[Any]) -> int:
    """A number by which to know a request again after an outage."""
    return hash(repr((request.args, request.keywords)))


@contextlib.contextmanager
def recognising_outages(caller: str) -> Iterator[None]:
    """Turn an error of the user's code into an `OutageError`, if it shows that a server is down whatever was asked."""
    try:
        yield
    except (OutageError, InputError):
        raise
    except Exception as error:
        outage = certain_outage(error, f"a server that {caller} calls")
        if outage is None:
            raise
        raise outage from None


@contextlib.contextmanager
def recognising_outages_of_loading() -> Iterator[None]:
    """The same while the user's code loads, where its errors may come as the cause of an `InputError`."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        outage = cause and certain_outage(cause, "a server that your code calls as it loads")
        if outage is None:
            raise
        if not isinstance(cause, OutageError):  # The rank's log then shows which line has called it.
            traceback.print_exception(cause)
        raise outage from None
