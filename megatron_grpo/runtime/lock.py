"""Keep a second job out of a running job's folder."""

import contextlib
import errno
import fcntl
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megatron_grpo.errors import InputError
from megatron_grpo.runtime.faults import node_name

# Long enough for a killed job's processes to go, and for this job's first rank to sign the file.
_PATIENCE_SECONDS = 5
_LOCK_FILE = ".lock"
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_ADDR", "MASTER_PORT")


@contextlib.contextmanager
def folder_lock(folder: Path, holds: bool) -> Iterator[None]:
    """Hold the folder for this job, or raise `InputError` if another job has it.

    One process of a job `holds` the lock, and signs its file. The others only see to it that no other job does.
    The kernel frees the lock when its holder ends, however that ends, so none is ever left stale.
    """
    this_job = " ".join(f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if name in os.environ)
    with (folder / _LOCK_FILE).open("a+b", buffering=0) as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(file, folder):
            file.seek(0)
            holder, _, holders_job = file.read().decode(errors="replace").partition("\n")
            if not holds and holders_job == this_job:
                break
            if time.monotonic() > deadline:
                signature = f"{holder} {holders_job}".strip()
                raise InputError(
                    f"output_dir {folder} belongs to a job that is still running ({signature}): stop that job, or "
                    "choose another folder"
                )
            time.sleep(0.1)

        if holds:
            file.truncate(0)
            file.write(f"{own_signature()}\n{this_job}".encode())
        else:
            file.close()  # If this process got the lock, it must leave it to the one that is to hold it.
        yield


def is_locked(folder: Path) -> bool | None:
    """Whether a job holds the folder, as far as this node sees. None if there is no lock to ask.

    This writes nothing. It shares the lock for an instant, which a job that starts just then waits out.
    """
    try:
        with (folder / _LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def signature_of(pid: int, node: str) -> str:
    """How a process names itself in the first line of a lock that it holds."""
    return f"process {pid} on {node}"


def own_signature() -> str:
    return signature_of(os.getpid(), node_name())


def read_signature(folder: Path) -> str:
    """The signature of the process that holds the folder, or held it last. Empty if there is none."""
    try:
        return (folder / _LOCK_FILE).read_text(errors="replace").partition("\n")[0]
    except OSError:
        return ""


def _try_lock(file: BinaryIO, folder: Path) -> bool:
    """False if another process has the lock. Where there are no locks, this warns and returns True."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        print(f"warning: the file system of {folder} has no locks, so a second job is not kept out", file=sys.stderr)
    return True
