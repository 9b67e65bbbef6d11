"""Run each logger in a thread, so that none that fails or hangs holds up training or a checkpoint."""

import functools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.errors import InputError
from megatron_grpo.metrics.loggers.base import Logger, RunInfo
from megatron_grpo.metrics.loggers.tensorboard import TensorBoard
from megatron_grpo.metrics.loggers.trackers import Connection, Tracker, is_left_open
from megatron_grpo.runtime.lock import read_signature
from megatron_grpo.runtime.status import Ending

_Call = Callable[[Logger], None]

# A logger that has this many calls waiting counts as failed.
_MOST_WAITING = 10_000
# Seconds to wait for each logger, at the start and at the end.
_PATIENCE = 60.0


class _Worker:
    """One logger's thread, and the calls that wait for it. After its first failure, calls do nothing."""

    def __init__(self, kind: type[Logger], make: Callable[[], Logger]) -> None:
        """The logger is made in the thread, when the first call comes."""
        self.kind = kind
        self.failure = ""
        self._make = make
        self._logger: Logger | None = None
        self._calls: queue.SimpleQueue[tuple[_Call, threading.Event] | None] = queue.SimpleQueue()
        # Not a ThreadPoolExecutor, for whose threads Python waits at exit.
        threading.Thread(target=self._serve, name=kind.title, daemon=True).start()

    def submit(self, call: _Call) -> threading.Event:
        """Returns an event that is set once the call is over."""
        if self._calls.qsize() >= _MOST_WAITING:
            self.failure = f"it is {_MOST_WAITING} calls behind"
        done = threading.Event()
        self._calls.put((call, done))
        return done

    def stop(self) -> None:
        """End the thread, after the calls that wait."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, done in iter(self._calls.get, None):
            if not self.failure:
                self._run(call)
            done.set()

    def _run(self, call: _Call) -> None:
        try:
            if self._logger is None:
                self._logger = self._make()
            call(self._logger)
        except Exception as error:  # For one, the signal that asks for a save also ends W&B's process.
            self.failure = f"{type(error).__name__}: {error}"


def _start(_logger: Logger) -> None:
    """A first call, which only has the logger made."""


class Loggers:
    """All loggers of a job. One that fails is dropped with a warning. Before `open`, calls do nothing."""

    def __init__(self, notice: Callable[[str], None], rank_timeout: float, secrets: Sequence[str]) -> None:
        """Other ranks wait `rank_timeout` seconds for this one. No message quotes any of the `secrets`."""
        self._notice = notice
        self._secrets = secrets
        self._patience = min(_PATIENCE, rank_timeout / 8)
        self._workers: list[_Worker] = []

    def open(self, run: RunInfo, trackers: Sequence[Tracker]) -> None:
        """Start TensorBoard and the trackers.

        A new run is refused if a logger cannot start. A resumed one, which nobody may be watching, goes on.
        """
        signature = read_signature(run.output_dir)
        restarted = any(is_left_open(run.output_dir, kind, signature) for kind, _ in trackers)

        self._workers = [_Worker(TensorBoard, functools.partial(TensorBoard, run))]
        for kind, settings in trackers:
            self._workers.append(_Worker(kind, functools.partial(Connection, kind, run, settings)))
        self._wait_for(_start, "Training goes on, and its metrics follow if it does")

        for worker in self._workers:
            if worker.failure and not (run.resumed or restarted):
                raise InputError(f"cannot log to {worker.kind.title}: {scrubbed(worker.failure, self._secrets)}")
        self._drop_failed()

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        values = dict(values)  # The caller may change its own while this waits.
        for worker in self._workers:
            written = worker.submit(lambda logger: logger.metrics(step, values))
            written.wait(worker.kind.step_wait)
        self._drop_failed()

    def text(self, step: int, name: str, text: str) -> None:
        for worker in self._workers:
            worker.submit(lambda logger: logger.text(step, name, text))

    def close(self, ending: Ending) -> None:
        self._wait_for(lambda logger: logger.close(ending), "It may lack the last metrics. See metrics.jsonl")
        self._drop_failed()
        for worker in self._workers:
            worker.stop()
        self._workers = []

    def _wait_for(self, call: _Call, consequence: str) -> None:
        """Make the call on each logger, and warn of the `consequence` if it takes too long.

        They go one after another, as libraries that threads import at once may see each other's modules half made.
        """
        for worker in self._workers:
            done = worker.submit(call)
            if not done.wait(self._patience):
                self._notice(f"warning: {worker.kind.title} has not answered in {self._patience:g} s. {consequence}")

    def _drop_failed(self) -> None:
        failed = [worker for worker in self._workers if worker.failure]
        for worker in failed:
            self._workers.remove(worker)
            worker.stop()
            self._notice(
                f"warning: {worker.kind.title} failed, and gets no more of this job's metrics "
                f"({scrubbed(worker.failure, self._secrets)}). See metrics.jsonl"
            )
