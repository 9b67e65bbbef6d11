"""Start processes so that neither they nor what they start outlive this one."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from megatron_grpo.runtime.signals import signals_blocked

# A shell that kills its process group when its input ends. That happens when this process ends, even by SIGKILL.
# It ignores the signals that SLURM sends to every process of a job.
_KEEPER = "trap '' HUP INT TERM USR1; read -r _; kill -s KILL 0"


class ChildProcesses:
    """A process group that Ctrl-C does not reach. An idle shell leads it, so its id holds until `kill`."""

    def __init__(self) -> None:
        with signals_blocked():
            self._keeper = Popen(_KEEPER, shell=True, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0)
        self.id = self._keeper.pid
        self.members: list[Popen[bytes]] = []

    def start(
        self, module: str, arguments: Sequence[object], environment: dict[str, str], **options: Any
    ) -> Popen[bytes]:
        """Run `python -m module ARGUMENTS... PARENT_PID` in the group. `options` go to `Popen`."""
        command = [sys.executable, "-P", "-m", module, *map(str, arguments), str(os.getpid())]
        with signals_blocked():
            process = Popen(command, env=environment, stdin=DEVNULL, process_group=self.id, **options)
        self.members.append(process)
        return process

    def kill(self, patience: float = math.inf) -> None:
        """Kill the whole group, and return once the members have ended, or after `patience` seconds."""
        # The group may be gone already, if SIGCHLD is ignored and all were killed. Leaving `with` waits for the keeper.
        with self._keeper, contextlib.suppress(ProcessLookupError):
            os.killpg(self.id, signal.SIGKILL)
        for process in self.members:
            process.kill()  # It may have left the group.

        deadline = time.monotonic() + patience
        while any(process.poll() is None for process in self.members) and time.monotonic() < deadline:
            time.sleep(0.002)


def process_state(pid: int) -> str:
    """`dead`, `frozen` if a signal has stopped it, or else `alive`, as is one that a debugger holds."""
    try:
        letter = _stat_fields(pid)[0]
    except (FileNotFoundError, ProcessLookupError):
        return "dead"
    if letter in (b"Z", b"X"):
        return "dead"
    return "frozen" if letter == b"T" else "alive"


def start_ticks(pid: int) -> int:
    """When the process started, in clock ticks since the machine did."""
    return int(_stat_fields(pid)[19])


def _stat_fields(pid: int) -> list[bytes]:
    """The fields of Linux's record that follow the program's name, which may hold any character."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
