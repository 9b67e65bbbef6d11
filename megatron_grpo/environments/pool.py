"""The worker processes in which a replica's partners run the user's code, beside generation."""

import abc
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from megatron_grpo.environments.conversation import Conversation, Partner
from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.runtime.outages import Outages
from megatron_grpo.runtime.worker import Worker

_Result = TypeVar("_Result")
_MOST_NEW_STARTS = 3
CANNOT_START_AGAIN = "its state was lost again and again, and the same calls gave other results each time"


class StartAgainError(Exception):
    """A partner has lost its state, through no fault of the model's, and cannot get it back. The rollout restarts."""


class _Lane(NamedTuple):
    """A worker, and the one thread that talks to it. A worker ends with the thread that started it."""

    worker: Worker
    thread: ThreadPoolExecutor


class PartnerPool(abc.ABC):
    """Gives each conversation its partner, and runs the partners' calls to the workers in the background.

    A conversation is known by a key. It stays with one worker, which holds its state and takes its calls in order.
    """

    def __init__(self, workers: Sequence[Worker], outages: Outages, has_worked: bool) -> None:
        """The first worker starts now, so that code which does not load is reported before the engine starts.

        If an earlier job `has_worked` with these settings, a service that is down meanwhile is waited for.
        """
        self.schemas: list[dict[str, Any]] = []
        """The tools that every prompt shows to the model, in OpenAI's form."""
        self._lanes = [_Lane(worker, ThreadPoolExecutor(1)) for worker in workers]
        self._outages = outages
        self._has_worked = has_worked
        self._new_starts: Counter[str] = Counter()
        """By the key of a conversation that has had to begin anew."""
        try:
            self._submit(self._start_first).result()
        except BaseException:
            PartnerPool.close(self)
            raise

    @abc.abstractmethod
    def partner(self, key: str, conversation: Conversation) -> Partner:
        """The partner for a conversation that is about to begin."""

    @abc.abstractmethod
    def discard(self, key: str) -> None:
        """Free all that a worker holds for this conversation, without waiting for that."""

    def close(self) -> None:
        """End the workers. Calls that have not begun are dropped."""
        self._outages.cancel()
        for lane in self._lanes:
            lane.thread.shutdown(wait=False, cancel_futures=True)
            lane.worker.close()
            lane.thread.shutdown()

    def may_start_again(self, key: str) -> bool:
        """Count a new start of a conversation. One that needs too many is taken to be the cause, and must fail."""
        self._new_starts[key] += 1
        if self._new_starts[key] <= _MOST_NEW_STARTS:
            return True
        del self._new_starts[key]
        return False

    def forget_new_starts(self, key: str) -> None:
        """Call when a conversation is over. The next evaluation has the same keys."""
        self._new_starts.pop(key, None)

    def _start_first(self, worker: Worker) -> None:
        if self._has_worked:
            self._outages.wait_out("start", worker.start)
            return
        try:
            worker.start()
        except OutageError as error:  # Nothing has worked yet, so its address may well be wrong.
            raise InputError(f"cannot connect to {error.service}: {error.problem}") from None

    def _submit(self, action: Callable[[Worker], _Result], key: str | None = None) -> Future[_Result]:
        """Run `action` with the worker of this conversation, or without a `key` with the first worker."""
        lane = self._lanes[0]
        if key is not None:
            lane = self._lanes[zlib.crc32(key.encode()) % len(self._lanes)]
        return lane.thread.submit(action, lane.worker)
