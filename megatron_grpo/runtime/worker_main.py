"""A worker process. It runs users' code on its main thread, where signals work. `Worker` runs this module."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.runtime.placement import die_with_parent
from megatron_grpo.runtime.service import recognising_outages_of_loading, time_limits
from megatron_grpo.runtime.signals import noting_signals
from megatron_grpo.text import encodable, shortened

_POLL_SECONDS = 0.05
_TRACEBACK_CHARACTERS = 10_000


def serve(connection: Connection) -> None:
    """Answer the rank's messages: first a class and its arguments, and then each time a method and its arguments.

    Each is answered with ("ok", result), ("failed", traceback), ("misuse", message) or ("outage", the arguments of an
    `OutageError`). Before that, ("wait", seconds) says that the call waits for a server, and may take that much longer.
    If a call ends this process while the service `holds_state`, a standby answers ("restored", its process id), and
    serves from then on.
    """
    sending = threading.Lock()

    def send(message: tuple[str, Any]) -> None:
        with sending:
            connection.send(message)

    time_limits.append(lambda seconds: send(("wait", seconds)))
    service = None
    while True:
        target, arguments = connection.recv()

        standby_pid = None
        if getattr(service, "holds_state", False):
            standby_pid = _fork_standby()
        if standby_pid == 0:  # This is the standby, and the call has ended the original.
            connection.send(("restored", os.getpid()))
            continue

        reply: tuple[str, Any]
        try:
            if service is None:
                with recognising_outages_of_loading():
                    service = target(*arguments)
                reply = ("ok", None)
            else:
                method = getattr(service, target)
                reply = ("ok", method(*arguments))
        except InputError as error:
            reply = ("misuse", str(error))
        except OutageError as error:
            reply = ("outage", (error.service, error.problem, error.retry_after))
        except Exception:
            reply = ("failed", shortened(traceback.format_exc(), _TRACEBACK_CHARACTERS))
        except SystemExit as stop:  # At once, as the function's threads would keep the process from ending.
            os._exit(_exit_status(stop))

        if standby_pid is not None:
            os.kill(standby_pid, signal.SIGKILL)
            os.waitpid(standby_pid, 0)
        send(encodable(reply))


def _fork_standby() -> int:
    """Fork a copy with the state from before a call, and return its id. The copy gets 0, once this process has died."""
    original_pid = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # that the copy has none of the other threads
        standby_pid = os.fork()
    if standby_pid == 0:
        while os.getppid() == original_pid:
            time.sleep(_POLL_SECONDS)
    return standby_pid


def _exit_status(stop: SystemExit) -> int:
    """The status with which Python itself would exit."""
    if isinstance(stop.code, int):
        return stop.code
    return 0 if stop.code is None else 1


def main(descriptor: str, parent_pid: str) -> None:
    die_with_parent(int(parent_pid))
    with contextlib.suppress(OSError):  # When memory runs out, the kernel takes this process before a rank.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # SLURM sends signals to every process of a job, which still has a step to finish.
    with noting_signals(True), contextlib.suppress(EOFError):
        serve(Connection(int(descriptor)))


if __name__ == "__main__":
    main(*sys.argv[1:])
