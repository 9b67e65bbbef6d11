"""One running agent, as the endpoint's thread, the worker's thread and its conversation share it."""

import math
import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_grpo.environments.agents.protocol import ChatReply, ChatRequest, Refusal
from megatron_grpo.environments.agents.service import AgentExit
from megatron_grpo.environments.given_images import ImageReader, ImageSupport
from megatron_grpo.errors import OutageError

# After this many refusals in a row, a further one no longer restarts the agent's clock.
_REFUSALS_WITH_TIME = 4
_ENDED = ("this rollout has ended", "invalid_api_key", 401)


@dataclass
class PendingChatRequest:
    """An agent's HTTP request, from when the endpoint has read it until the conversation answers it."""

    digest: bytes
    """Of its body, to know it again if it is repeated. A body with images is too large to keep."""
    request: ChatRequest
    answer: Future[ChatReply | Refusal] = field(default_factory=Future)
    abandoned: bool = False
    """Its client has hung up before the answer."""


class _PastCall(NamedTuple):
    digest: bytes
    answer: Future[ChatReply | Refusal]


class Session:
    """The mailbox between an agent and its conversation, with the clock that tells when the agent hangs.

    The endpoint puts in the agent's calls, and the supervisor its exit. The conversation takes them one at a time.
    An agent that has to be run again gets its old answers for the same calls, so the conversation does not notice.
    """

    def __init__(self, timeout: float, images: ImageSupport | None = None) -> None:
        self.api_key = f"sk-{secrets.token_urlsafe(24)}"
        self.refusal: Refusal | None = None
        """The first error that the endpoint gave the agent."""
        self.images = None if images is None else ImageReader(images)
        self._timeout = timeout
        self._deadline = math.inf
        self._lock = threading.Lock()
        self._unanswered: deque[PendingChatRequest] = deque()
        """The conversation works on the first."""
        self._last_answered: PendingChatRequest | None = None
        self._waiter: Future[PendingChatRequest | AgentExit] | None = None
        """Set while the conversation waits for the agent."""
        self._exit: AgentExit | None = None
        self._refusals_in_a_row = 0
        self._past: list[_PastCall] = []
        self._to_repeat: list[_PastCall] = []
        """The calls that an agent which runs again has yet to make."""
        self._retry: Future[OutageError | None] | None = None

    @property
    def overdue(self) -> bool:
        """Whether the agent has gone too long without calling. Time in which it waits for the model does not count."""
        with self._lock:
            return self._waiter is not None and time.monotonic() > self._deadline

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def rewind(self) -> None:
        """Call before each run of the agent."""
        with self._lock:
            self._to_repeat = list(self._past)

    def begin_retry(self) -> Future[OutageError | None]:
        """The result is the outage in which the agent's next run ends, or None once it gets further than the last."""
        with self._lock:
            retry: Future[OutageError | None] = Future()
            self._retry = retry
            if self._exit is not None:
                self._end_retry(None)
            return retry

    def fail_retry(self, outage: OutageError) -> bool:
        """Returns whether a retry was under way, and so somebody is already waiting for that service."""
        with self._lock:
            is_under_way = self._retry is not None
            self._end_retry(outage)
            return is_under_way

    def next_event(self) -> Future[PendingChatRequest | AgentExit]:
        """The agent's exit, or else its oldest call that has no answer."""
        waiter: Future[PendingChatRequest | AgentExit] = Future()
        with self._lock:
            self._waiter = waiter
            self._wake()
        return waiter

    def add(self, pending: PendingChatRequest, repeated: bool) -> PendingChatRequest:
        """Returns the call to wait for. A client that lost patience and sends one again gets the first one's answer.

        OpenAI's clients say that a call is `repeated`. Others are known by having hung up on the same call.
        """
        call = _PastCall(pending.digest, pending.answer)
        with self._lock:
            if self._to_repeat:
                return self._repeat(pending, call.digest)
            for earlier in reversed([self._last_answered, *self._unanswered]):
                if earlier is not None and earlier.digest == pending.digest and (repeated or earlier.abandoned):
                    earlier.abandoned = False
                    return earlier
            self._past.append(call)
            self._unanswered.append(pending)
            self._end_retry(None)
            self._wake()
        return pending

    def answer(self, result: ChatReply | Refusal) -> None:
        """Answer the call that `next_event` gave."""
        if isinstance(result, Refusal):
            self._refusals_in_a_row += 1
        else:
            self._refusals_in_a_row = 0
        # A refusal too may have waited for a whole training step. But an agent that keeps trying runs out of time.
        if self._refusals_in_a_row <= _REFUSALS_WITH_TIME:
            self.restart_clock()

        with self._lock:
            pending = self._unanswered.popleft()
            self._last_answered = pending
        pending.answer.set_result(result)

    def end(self, agent_exit: AgentExit) -> None:
        """Note that the agent has ended. The first report holds."""
        with self._lock:
            if self._to_repeat and not agent_exit.misuse and not agent_exit.lost:
                agent_exit = AgentExit(starts_again=True)
            self._end(agent_exit)

    def close(self) -> None:
        """Refuse the calls that are left."""
        with self._lock:
            self._exit = self._exit or AgentExit(error="its rollout has ended")
            self._end_retry(None)
        while self._unanswered:
            self.answer(Refusal(*_ENDED))

    def _repeat(self, pending: PendingChatRequest, digest: bytes) -> PendingChatRequest:
        """Give a call of an agent that runs again the answer that it had before. The caller holds the lock."""
        self.restart_clock()
        for past in self._to_repeat:
            if past.digest == digest:
                self._to_repeat.remove(past)
                pending.answer = past.answer
                for earlier in (self._last_answered, *self._unanswered):
                    if earlier is not None:
                        earlier.abandoned = False  # It was the last run that hung up.
                return pending

        self._end(AgentExit(starts_again=True))
        pending.answer.set_result(Refusal(*_ENDED))
        return pending

    def _end(self, agent_exit: AgentExit) -> None:
        if self._exit is None:
            self._exit = agent_exit
        self._end_retry(None)
        self._wake()

    def _end_retry(self, outage: OutageError | None) -> None:
        if self._retry is not None:
            self._retry.set_result(outage)
            self._retry = None

    def _wake(self) -> None:
        """Give a waiting conversation its event, if there is one. The caller holds the lock."""
        if self._waiter is None:
            return
        if self._exit is not None:
            self._waiter.set_result(self._exit)
            self._waiter = None
        elif self._unanswered:
            self._waiter.set_result(self._unanswered[0])
            self._waiter = None
