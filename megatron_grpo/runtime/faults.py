"""A run's `faults.jsonl`: what went wrong in all of its jobs, and what was done about it.

Unlike the run's other logs, it is never cut back to a checkpoint. Ranks and launchers on any node append to it.
"""

import contextlib
import fcntl
import os
import socket
import time
from pathlib import Path
from typing import Literal

import msgspec

FAULTS_FILE = "faults.jsonl"

FaultKind = Literal["killed", "stuck", "out of memory", "error", "node lost", "slow", "outage", "worker"]
"""The first five end a rank. In the last three, the job goes on, unless an outage lasts too long."""


class Fault(msgspec.Struct, kw_only=True):
    """One line of the file."""

    time: float = msgspec.field(default_factory=time.time)
    """In seconds since the epoch."""
    kind: FaultKind
    step: int = 0
    """The step that was under way, or 0 before the job's first."""
    rank: int | None = None
    node: str = ""
    phase: str = ""
    message: str
    """As the user was told. Its first line stands alone, and a traceback or a stack may follow."""
    action: str = ""
    """What was done about it, in words for the user. Empty if the job just went on."""

    # What a launcher needs to decide on later restarts
    launch: str = ""
    saved_step: int = 0
    """Of the latest checkpoint at that time."""
    signature: str = ""
    """The same for errors of one type from one place. Empty for a fault that is not the program's own, as a kill."""
    budget: int | None = None
    """The smaller `parallel.max_tokens_per_microbatch` that it called for."""


def node_name() -> str:
    """As SLURM knows this node, if it does."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def record_fault(output_dir: Path, fault: Fault) -> None:
    """Append a line. A full disk loses it, and does not make a second fault of the first."""
    with contextlib.suppress(OSError), (output_dir / FAULTS_FILE).open("a+b") as file:
        with contextlib.suppress(OSError):  # Some file systems have no locks. On NFS, appending needs one.
            fcntl.flock(file, fcntl.LOCK_EX)

        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # A kill has cut the last line short.
            file.write(b"\n")
        file.write(msgspec.json.encode(fault) + b"\n")


def read_faults(output_dir: Path) -> list[Fault]:
    """The run's faults, oldest first. A line that a kill has cut short is left out."""
    path = output_dir / FAULTS_FILE
    if not path.exists():
        return []

    faults = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            faults.append(msgspec.json.decode(line, type=Fault))
    return faults
