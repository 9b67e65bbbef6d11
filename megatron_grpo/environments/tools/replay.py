"""Make one conversation's calls to its worker, whatever happens to the worker or to a server meanwhile."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron_grpo.config.rollout import EnvironmentConfig
from megatron_grpo.environments.pool import StartAgainError
from megatron_grpo.environments.tools.service import SessionLost
from megatron_grpo.errors import OutageError
from megatron_grpo.runtime.outages import Outages
from megatron_grpo.runtime.worker import CallError, Worker, WorkerLostError

_GRACE_SECONDS = 2  # for the worker's own timeout to act
_MOST_REPLAYS = 5


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    server: int | None
    """For a tool of an MCP server, that server's number."""


@dataclass
class _Losses:
    """What one call has been through, over all its tries."""

    workers: int = 0
    sessions: list[SessionLost] = field(default_factory=list)


class Replayer:
    """Remembers a conversation's calls and their results, and makes them again when their state is lost.

    If they give the same results, the conversation goes on as if nothing had happened. If not, what the model has read
    is no longer true of its environment, and the conversation must start again. Only the worker's thread uses this.
    """

    def __init__(
        self, worker: Worker, key: str, settings: EnvironmentConfig, server_of: Mapping[str, int], outages: Outages
    ) -> None:
        """`server_of` has the number of each MCP tool's server."""
        self._worker = worker
        self._key = key
        self._settings = settings
        self._server_of = server_of
        self._outages = outages
        self._history: list[tuple[_Call, Any]] = []
        self._held_by: int | None = None
        """The worker's `starts` when it got the state that the history leads to. None if no process has that."""
        self._differing: list[_Call] = []
        """The calls that gave another result in the last replay."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `EnvironmentService`. Raises `CallError` or `StartAgainError`."""
        server = self._server_of.get(arguments[0]) if method == "use_tool" else None
        call = _Call(method, arguments, server)
        losses = _Losses()
        try:
            result = self._outages.wait_out("environment", lambda: self._attempt(call, losses))
        except CallError:
            self._require_same_results()
            raise

        if isinstance(result, SessionLost):  # The model is told so, and goes on with a new session.
            self._history = [entry for entry in self._history if entry[0].server != server]
            self._differing = [earlier for earlier in self._differing if earlier.server != server]
            result = result.result
        elif self._changes_state(call):
            self._history.append((call, result))
        self._require_same_results()
        return result

    def discard(self) -> None:
        """Free what the worker holds for the conversation."""
        self._held_by = None
        with contextlib.suppress(CallError):
            self._send(_Call("discard", (), None))

    def _attempt(self, call: _Call, losses: _Losses) -> Any:
        """A call that loses its worker or its session is made once more. After that, it is taken to be the cause.

        It is made even after a replay that has differed, since only the call can show that an outage is over.
        """
        try:
            for _ in range(_MOST_REPLAYS):
                if not self._restore(call):
                    continue
                if len(losses.sessions) == 2:  # Its server has just taken a new session, so it is not down.
                    self.discard()
                    return losses.sessions[-1]

                try:
                    result = self._send(call)
                except WorkerLostError:
                    losses.workers += 1
                    if losses.workers >= 2:
                        raise
                    continue
                if not isinstance(result, SessionLost) or result.is_calls_fault:
                    return result
                losses.sessions.append(result)
                self._held_by = None
        except OutageError:
            self._held_by = None  # The call may have done a part of its work.
            raise
        raise CallError("its worker or its MCP session was lost again and again")

    def _restore(self, call: _Call) -> bool:
        """Have the worker ready for a call, with the conversation's state. Returns False if that was lost meanwhile."""
        self._worker.start()
        try:
            is_ready = self._held_by == self._worker.starts or self._replay()
            is_ready = is_ready and self._connect(call)
        except WorkerLostError:
            is_ready = False
        self._held_by = self._worker.starts if is_ready else None
        return is_ready

    def _replay(self) -> bool:
        self._differing = []
        if not self._history:
            return True

        self._send(_Call("discard", (), None))
        for call, earlier_result in self._history:
            if not self._connect(call):
                return False
            try:
                result = self._send(call)
            except WorkerLostError:
                raise
            except CallError as error:
                result = error
            if isinstance(result, SessionLost):
                return False
            if result != earlier_result:
                self._differing.append(call)
        return True

    def _connect(self, call: _Call) -> bool:
        """Open the session that a call needs, if any. Returns False if the conversation had one, and it is gone."""
        if call.server is None:
            return True
        timeout = self._settings.mcp_servers[call.server].start_timeout + _GRACE_SECONDS
        tool = call.arguments[0]
        return self._worker.call("connect", self._key, tool, timeout=timeout, setting="an MCP server's start_timeout")

    def _send(self, call: _Call) -> Any:
        timeout = self._settings.timeout + _GRACE_SECONDS
        arguments = (self._key, *call.arguments)
        return self._worker.call(call.method, *arguments, timeout=timeout, setting="environment.timeout")

    def _changes_state(self, call: _Call) -> bool:
        if call.server is None:
            return bool(self._settings.factory)
        return not self._settings.mcp_servers[call.server].shared

    def _require_same_results(self) -> None:
        if self._differing:
            raise StartAgainError
