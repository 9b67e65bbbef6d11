"""Run each logger in a thread, so that none that fails or hangs holds up training or a checkpoint."""

import functools
import queue
import threading
from collections.abc import Callable, Mapping

from megatron_grpo.config import Config
from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.errors import InputError
from megatron_grpo.metrics.loggers.base import Logger
from megatron_grpo.metrics.loggers.mlflow import MLflow
from megatron_grpo.metrics.loggers.swanlab import SwanLab
from megatron_grpo.metrics.loggers.tensorboard import TensorBoard
from megatron_grpo.metrics.loggers.weights_and_biases import WeightsAndBiases

_Call = Callable[[Logger], object]
_MOST_WAITING = 10_000
_PATIENCE = 60.0  # seconds for each logger, at the start and at the end


class _Worker:
    """One logger, and the calls that wait for it. After its first failure, calls do nothing."""

    def __init__(self, kind: type[Logger], config: Config, steps_done: int) -> None:
        self.kind, self.failure = kind, ""
        self._calls = queue.SimpleQueue[tuple[_Call | None, threading.Event]]()
        self._open = functools.cache(lambda: kind(config, steps_done))
        # Not a ThreadPoolExecutor, for whose threads Python waits at exit.
        threading.Thread(target=self._serve, name=kind.title, daemon=True).start()

    def submit(self, call: _Call | None) -> threading.Event:
        """Returns an event that is set once the call is over. None closes the logger."""
        if self._calls.qsize() >= _MOST_WAITING:
            self.failure = f"it is {_MOST_WAITING} calls behind"
        self._calls.put((call, done := threading.Event()))
        return done

    def _serve(self) -> None:
        while True:
            call, done = self._calls.get()
            try:
                if not self.failure:
                    call(self._open()) if call else self._open().close()
            except Exception as error:  # For one, the signal that asks for a save also ends W&B's process.
                self.failure = f"{type(error).__name__}: {error}"
            done.set()
            if not call:
                return


class Loggers:
    """All loggers of a job. Before `open`, calls do nothing."""

    def __init__(self, config: Config, notice: Callable[[str], None]) -> None:
        self._config, self._notice = config, notice
        self._workers: list[_Worker] = []
        self._patience = min(_PATIENCE, config.parallel.timeout / 8)  # The other ranks are waiting for this one.

    def open(self, steps_done: int) -> None:
        """A new run is refused if a logger cannot start. A resumed one, which nobody may be watching, goes on."""
        config = self._config
        wanted: dict[type[Logger], object] = {TensorBoard: True, WeightsAndBiases: config.wandb.project}
        wanted |= {MLflow: config.mlflow.experiment, SwanLab: config.swanlab.project}
        self._workers = [_Worker(kind, config, steps_done) for kind, is_on in wanted.items() if is_on]
        self._wait_for(lambda logger: None, "Training goes on, and its metrics follow if it does")
        for worker in self._workers:
            if worker.failure and not steps_done:
                raise InputError(f"cannot log to {worker.kind.title}: {scrubbed(worker.failure, config.secrets)}")
        self._drop_failed()

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        values = dict(values)  # The caller may change its own while this waits.
        for worker in self._workers:
            worker.submit(lambda logger: logger.metrics(step, values)).wait(worker.kind.step_wait)
        self._drop_failed()

    def text(self, step: int, name: str, text: str) -> None:
        for worker in self._workers:
            worker.submit(lambda logger: logger.text(step, name, text))

    def close(self) -> None:
        self._wait_for(None, "It may lack the last metrics. See metrics.jsonl")
        self._drop_failed()
        self._workers = []

    def _wait_for(self, call: _Call | None, consequence: str) -> None:
        """One after another, as libraries that threads import at once may see each other's modules half made."""
        for worker in self._workers:
            if not worker.submit(call).wait(self._patience):
                self._notice(f"warning: {worker.kind.title} has not answered in {self._patience:g} s. {consequence}")

    def _drop_failed(self) -> None:
        for worker in [worker for worker in self._workers if worker.failure]:
            self._workers.remove(worker)
            worker.submit(None)
            title, cause = worker.kind.title, scrubbed(worker.failure, self._config.secrets)
            self._notice(
                f"warning: {title} failed, and gets no more of this job's metrics ({cause}). See metrics.jsonl"
            )
