"""Start, watch and stop a replica's agents, from the rank. service.py is the worker's side."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.config.rollout import EnvironmentConfig, WorkerSettings
from megatron_grpo.data.rows import Row
from megatron_grpo.environments.agents.endpoint import Endpoint
from megatron_grpo.environments.agents.partner import AgentPartner
from megatron_grpo.environments.agents.rendering import CallRenderer
from megatron_grpo.environments.agents.service import AgentExit, AgentService
from megatron_grpo.environments.agents.session import Session
from megatron_grpo.environments.conversation import Conversation, Partner
from megatron_grpo.environments.given_images import ImageSupport
from megatron_grpo.environments.pool import PartnerPool
from megatron_grpo.errors import OutageError
from megatron_grpo.runtime.causes import FirstOfEachKind
from megatron_grpo.runtime.outages import Outages
from megatron_grpo.runtime.worker import CallError, Worker, WorkerLostError, note_lost_worker
from megatron_grpo.text import encodable

_POLL_SECONDS = 0.02
_MOST_NOTICES = 20
_MOST_LOST_WORKERS = 3


@dataclass(eq=False)
class _Rollout:
    """What it takes to run one conversation's agent, also a second time."""

    key: str
    row: Row
    session: Session
    has_lost_fork: bool = False
    lost_workers: int = 0


class Agents(PartnerPool):
    """The user's agent, and the endpoint that it calls. One worker is enough, as it forks for each conversation.

    No prompt has `schemas`, since each of an agent's calls brings its own tools.
    """

    def __init__(
        self,
        settings: EnvironmentConfig,
        workers: WorkerSettings,
        notify: Callable[[str], None],
        outages: Outages,
        has_worked: bool,
        images: ImageSupport | None,
    ) -> None:
        self._timeout = settings.timeout
        self._workers = workers
        self._images = images
        self._notices = FirstOfEachKind(notify, _MOST_NOTICES)
        self._renderer = CallRenderer(self._notices.show)
        self._rollouts: dict[str, _Rollout] = {}
        """By the conversation's key."""
        self._by_api_key: dict[str, Session] = {}
        self._running: dict[str, _Rollout] = {}
        """Those whose fork is alive. Only the worker's thread changes this."""

        self._endpoint = Endpoint(settings.host, self._by_api_key, takes_images=images is not None)
        worker = Worker(workers, "agent", "environment.agent", AgentService, settings, self._endpoint.url)
        super().__init__([worker], outages, has_worked)
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def partner(self, key: str, conversation: Conversation) -> Partner:
        """Start an agent on the conversation's row."""
        session = Session(self._timeout, self._images)
        rollout = _Rollout(key, conversation.row, session)
        self._rollouts[key] = rollout
        self._by_api_key[session.api_key] = session
        self._run(rollout)
        return AgentPartner(
            conversation,
            session,
            self._renderer,
            self._notices,
            self._workers,
            release=lambda: self.discard(key),
            may_start_again=lambda: self.may_start_again(key),
        )

    def discard(self, key: str) -> None:
        """End the agent if it still runs. Its API key is void from now on."""
        rollout = self._rollouts.pop(key, None)
        if rollout is None:
            return
        del self._by_api_key[rollout.session.api_key]
        rollout.session.close()
        self._supervise(lambda worker: self._stop(worker, key))

    def close(self) -> None:
        self._outages.cancel()
        for key in list(self._rollouts):
            self.discard(key)
        self._closing.set()
        self._watcher.join()
        super().close()
        self._endpoint.close()

    def _watch(self) -> None:
        """The worker only answers questions, so it has to be asked which agents have ended."""
        # If the rank exits on an error without closing this, its threads take no more work.
        with contextlib.suppress(RuntimeError):
            while not self._closing.wait(_POLL_SECONDS):
                if self._running:
                    self._supervise(self._collect_exits).result()

    def _supervise(self, action: Callable[[Worker], None]) -> Future[None]:
        """Run `action` on the worker's thread. If it raises, the worker is lost, and all its forks with it."""

        def run(worker: Worker) -> None:
            try:
                action(worker)
            except Exception as error:
                worker.stop()
                rollouts = list(self._running.values())
                self._running.clear()
                for rollout in rollouts:
                    self._go_on_without_worker(rollout, error)

        return self._submit(run)

    def _go_on_without_worker(self, rollout: _Rollout, error: Exception) -> None:
        if isinstance(error, OutageError):  # A fresh worker could not load.
            self._await_service(rollout, error)
            return
        rollout.lost_workers += 1
        if isinstance(error, WorkerLostError) and rollout.lost_workers <= _MOST_LOST_WORKERS:
            self._run(rollout)
        else:
            rollout.session.end(AgentExit(error=str(error), misuse=not isinstance(error, CallError)))

    def _run(self, rollout: _Rollout) -> None:
        self._supervise(lambda worker: self._start(worker, rollout))

    def _start(self, worker: Worker, rollout: _Rollout) -> None:
        if self._rollouts.get(rollout.key) is not rollout:  # It was discarded meanwhile.
            return
        has_forks = bool(self._running)
        self._running[rollout.key] = rollout
        if not has_forks:  # Otherwise the worker's loss must show, so that they are run again.
            worker.start()
        rollout.session.rewind()
        self._call(worker, "start", rollout.key, rollout.session.api_key, rollout.row)
        rollout.session.restart_clock()

    def _stop(self, worker: Worker, key: str) -> None:
        if key in self._running:
            del self._running[key]
            self._call(worker, "stop", key)

    def _collect_exits(self, worker: Worker) -> None:
        """Deal with the agents that have ended, and end those that have been silent for too long."""
        if not self._running:
            return
        exits: dict[str, AgentExit] = self._call(worker, "ended")
        for key, rollout in self._running.items():
            if rollout.session.overdue and key not in exits and not self._call(worker, "deserves_more_time", key):
                self._call(worker, "stop", key)
                exits[key] = AgentExit(error=f"it ran for {self._timeout:g} s without a call (environment.timeout)")
        for key, agent_exit in exits.items():
            self._take_exit(self._running.pop(key), agent_exit)

    def _take_exit(self, rollout: _Rollout, agent_exit: AgentExit) -> None:
        """An agent whose process is lost is run once more. If it loses that one too, it is taken to be the cause."""
        if agent_exit.lost:
            note_lost_worker("agent", *agent_exit.lost)

        outage = agent_exit.outage
        if outage is not None:
            secrets = self._workers.secrets
            service = encodable(scrubbed(outage.service, secrets))
            problem = encodable(scrubbed(outage.problem, secrets))
            self._await_service(rollout, OutageError(service, problem, outage.retry_after))
        elif agent_exit.lost and not rollout.has_lost_fork:
            rollout.has_lost_fork = True
            self._run(rollout)
        else:
            rollout.session.end(agent_exit)

    def _await_service(self, rollout: _Rollout, outage: OutageError) -> None:
        """Run an agent again until it gets past an outage. That takes a thread, since the worker's must stay free."""

        def retry() -> None:
            result = rollout.session.begin_retry()
            self._run(rollout)
            next_outage = result.result()
            if next_outage is not None:
                raise next_outage

        def wait() -> None:
            with contextlib.suppress(CancelledError, RuntimeError):  # The pool was closed.
                self._outages.wait_out("agent", retry, outage)

        if not rollout.session.fail_retry(outage):
            threading.Thread(target=wait, daemon=True).start()

    def _call(self, worker: Worker, method: str, *arguments: Any) -> Any:
        return worker.call(method, *arguments, timeout=self._workers.start_timeout, setting="parallel.timeout")
