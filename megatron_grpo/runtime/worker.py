"""The rank's end of a worker process. worker_main.py is the other end, and describes the messages."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NoReturn

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.config.rollout import WorkerSettings
from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.children import ChildProcesses, process_state
from megatron_grpo.runtime.placement import child_variables
from megatron_grpo.runtime.worker_output import output_pipe

FROZEN_SECONDS = 2.0
"""A process that a signal has stopped for this long is given up. A profiler stops one only for a moment."""
KILLED = "was killed (SIGKILL)"
STOOD_STILL = "stood still (SIGSTOP)"
_POLL_SECONDS = 0.1
_IDLE_POLL_SECONDS = 0.5
_EXIT_SECONDS = 2.0
_MOST_STARTS = 5

_Reply = tuple[str, Any]


class CallError(Exception):
    """A call raised, ran out of time or memory, or killed its process."""


class CallTimeoutError(CallError):
    """A call ran out of time."""


class WorkerLostError(CallError):
    """The process was killed or frozen during a call. That may have come from outside, so the call deserves another."""


class Worker:
    """A process that runs a user's code, so that a hang, a crash or a leak there costs one call and not the rank.

    It ends with the thread that started it. If it is killed or frozen, also between calls, that is recorded as a fault.
    """

    def __init__(self, settings: WorkerSettings, kind: str, what: str, service: type, *arguments: Any) -> None:
        """The process holds a `service(*arguments)`. In messages, `kind` names the worker, and `what` its service."""
        self._settings = settings
        self._kind = kind
        self._what = what
        self._setup_message = (service, arguments)
        self._process: subprocess.Popen[bytes] | None = None
        self.starts = 0
        """When this grows, all that the service held is gone."""

        self._in_use = threading.RLock()
        self._closed = threading.Event()
        # A frozen process blocks whoever writes to it or reads half a reply. So the caller only watches.
        self._messenger = ThreadPoolExecutor(1)
        self._reply: Future[_Reply] | None = None
        self._time_left = 0.0
        threading.Thread(target=self._watch_while_idle, daemon=True).start()

    def start(self) -> None:
        """Start the process and build its service, unless it runs already."""
        with self._in_use:
            self._drop_if_dead()
            starts_before = self.starts
            while self._process is None:
                self._launch()
                try:
                    self._exchange(self._setup_message, self._settings.start_timeout, "parallel.timeout")
                except CallError as error:
                    self.stop()
                    if not isinstance(error, WorkerLostError) or self.starts - starts_before == _MOST_STARTS:
                        raise InputError(f"cannot load {self._what}: {error}") from None
                except BaseException:
                    self.stop()
                    raise

    def call(self, method: str, *arguments: Any, timeout: float, setting: str) -> Any:
        """Call a method of the service, after `start`, or raise `CallError`. `setting` names the timeout."""
        with self._in_use:
            if self._process is None:
                raise WorkerLostError("its process died")
            return self._exchange((method, arguments), timeout, setting)

    def stop(self) -> None:
        """Kill the process, and all that it has started."""
        with self._in_use:
            if self._process is None:
                return
            self._process = None
            self._group.kill()

            # A process that has left the group may still hold the other end.
            with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as own_end:
                own_end.shutdown(socket.SHUT_RDWR)
            if self._reply is not None:
                wait([self._reply])
            self._connection.close()

    def close(self) -> None:
        """Stop for good, from any thread. A call that is under way or comes later raises `CancelledError`."""
        self._closed.set()
        self.stop()
        self._messenger.shutdown()

    def _launch(self) -> None:
        if self._closed.is_set():
            raise CancelledError
        self._connection, workers_end = multiprocessing.Pipe()
        self._group = ChildProcesses()
        with workers_end:
            descriptor = workers_end.fileno()
            output = output_pipe(tuple(self._settings.secrets))
            self._process = self._group.start(
                "megatron_grpo.runtime.worker_main",
                [descriptor],
                child_variables(),
                pass_fds=[descriptor],
                stdout=output,
                stderr=output,
            )
        self._pid = self._process.pid  # Or later, that of a standby that has taken over.
        self.starts += 1

    def _exchange(self, message: Any, timeout: float, setting: str) -> Any:
        self._time_left = timeout
        self._reply = self._messenger.submit(self._send_and_receive, message)
        self._await_reply(self._reply, f"it timed out after {timeout:g} s ({setting})")

        status, reply = self._reply.result()
        secrets = self._settings.secrets
        if status == "ok":
            return reply
        if status in ("died", "restored"):
            self._raise_death()
        if status == "outage":
            service, problem, retry_after = reply
            raise OutageError(scrubbed(service, secrets), scrubbed(problem, secrets), retry_after)
        if status == "misuse":
            raise InputError(scrubbed(reply, secrets))
        raise CallError(scrubbed(reply, secrets))

    def _send_and_receive(self, message: Any) -> _Reply:
        try:
            self._connection.send(message)
            while True:
                status, reply = self._connection.recv()
                if status != "wait":
                    return status, reply
                self._time_left = max(self._time_left, reply)
        except (EOFError, OSError):
            return "died", None

    def _await_reply(self, reply: Future[_Reply], timed_out: str) -> None:
        """Time is counted in polls, so that it does not pass while the whole job is suspended."""
        max_memory_gib = self._settings.scoring.max_memory_gib
        seconds_frozen = 0.0
        while not wait([reply], _POLL_SECONDS).done:
            if self._closed.is_set():
                self.stop()
                raise CancelledError

            state = process_state(self._pid)
            if state == "dead":  # Its own children may keep the connection open.
                if not wait([reply], _EXIT_SECONDS).done:
                    self._raise_death()
                return
            if state == "frozen":
                seconds_frozen += _POLL_SECONDS
                if seconds_frozen >= FROZEN_SECONDS:
                    note_lost_worker(self._kind, self._pid, STOOD_STILL)
                    self._kill_call()
                    raise WorkerLostError(f"its process {STOOD_STILL}")
                continue

            seconds_frozen = 0.0
            self._time_left -= _POLL_SECONDS
            if self._time_left < 0:
                self._kill_call()
                raise CallTimeoutError(timed_out)
            if self._resident_gib() > max_memory_gib:
                self._kill_call()
                raise CallError(f"it took over {max_memory_gib:g} GiB of memory (scoring.max_memory_gib)")

    def _kill_call(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self._go_on_with_standby()

    def _go_on_with_standby(self) -> None:
        """After the process has died in a call. Without a standby, all that the worker has started ends too."""
        assert self._reply is not None
        if wait([self._reply], _EXIT_SECONDS).done:
            status, reply = self._reply.result()
            if status == "restored":
                self._pid = reply
                return
        self.stop()

    def _raise_death(self) -> NoReturn:
        pid = self._pid
        status = self._exit_status()
        self._go_on_with_standby()

        if status in (None, -signal.SIGKILL):
            note_lost_worker(self._kind, pid, _fate(status))
            raise WorkerLostError(f"its process {_death(status)}")
        raise CallError(f"its process {_death(status)}")

    def _exit_status(self) -> int | None:
        """Of the process that has just died. None for a standby, which is no child of this process."""
        if self._process is None or self._process.pid != self._pid:
            return None
        try:
            return self._process.wait(_EXIT_SECONDS)  # It comes just after the connection closes.
        except subprocess.TimeoutExpired:
            return None

    def _drop_if_dead(self) -> None:
        if self._process is not None and process_state(self._pid) == "dead":
            note_lost_worker(self._kind, self._pid, _fate(self._exit_status()))
            self.stop()

    def _watch_while_idle(self) -> None:
        seconds_frozen = 0.0
        while not self._closed.wait(_IDLE_POLL_SECONDS):
            with self._in_use:
                self._drop_if_dead()
                if self._process is None or process_state(self._pid) != "frozen":
                    seconds_frozen = 0.0
                    continue
                seconds_frozen += _IDLE_POLL_SECONDS
                if seconds_frozen >= FROZEN_SECONDS:
                    note_lost_worker(self._kind, self._pid, STOOD_STILL)
                    self.stop()

    def _resident_gib(self) -> float:
        try:
            resident_pages = int(Path(f"/proc/{self._pid}/statm").read_text().split()[1])
        except OSError:  # It has just died.
            return 0.0
        return resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**30


def note_lost_worker(kind: str, pid: int, fate: str) -> None:
    activity.note_fault("worker", f"the {kind} worker with pid {pid} {fate}", "A fresh worker takes over its work.")


def _fate(status: int | None) -> str:
    return KILLED if status == -signal.SIGKILL else _death(status)


def _death(status: int | None) -> str:
    if status is None:
        return "died"
    if status < 0:
        return f"died, with signal {-status} ({signal.strsignal(-status)})"
    return f"died, with exit status {status}"
