"""How a rank fails: it leaves its launcher a record of the error, and ends at once."""

import errno
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Literal, NoReturn

import msgspec

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.errors import GRPOError, InputError, RetryableError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
DISK_FULL = 74  # EX_IOERR: a rank's exit status where there was no room even for the record
# How torch's allocators, CUDA's libraries and C++ say so. Most of them raise a plain RuntimeError.
_OUT_OF_GPU_MEMORY = ("CUDA out of memory", "CUDA error: out of memory", "_ALLOC_FAILED", "'out of memory'")
_OUT_OF_HOST_MEMORY = ("DefaultCPUAllocator: ", "std::bad_alloc", "Cannot allocate memory")
# How gloo, NCCL and the store say that another rank is gone or late.
_LOST_PEER = (
    "Timed out waiting",
    "by peer",
    "remote process exited",
    "Failed to recv",
    "wait timeout after",
    "pair closure",
    "Broken pipe",
)

ErrorKind = Literal["refusal", "final", "gpu memory", "host memory", "echo", "unexpected"]


class RankError(msgspec.Struct):
    """Why a rank has ended."""

    kind: ErrorKind
    """A `refusal` is a wrong input, and a `final` error one that a restart cannot mend. An `echo` only says that
    another rank is dead or stuck."""
    summary: str
    """The whole message of a `GRPOError`, or else the exception's type and first line."""
    trace: str = ""
    """The traceback, unless the summary says all."""
    time: float = msgspec.field(default_factory=time.time)


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank{rank}.log"


def disk_full(logs: Path) -> str:
    """The message for a job whose folder has no room left."""
    return f"No space left on device for {logs.parent}, or no quota. Make room, and run the same command again"


def fail(error: BaseException, record: Path, logs: Path, secrets: list[str]) -> NoReturn:
    """Write the `record` and exit. An orderly shutdown would wait for ranks that are waiting for this one."""
    exit_status = 1
    try:
        described = describe_error(error, logs)
        described.summary = scrubbed(described.summary, secrets)
        described.trace = scrubbed(described.trace, secrets)
        draft = record.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(described))
        draft.replace(record)
    except OSError as failure:
        if failure.errno in _NO_ROOM:
            exit_status = DISK_FULL
    finally:
        try:
            print(scrubbed("".join(traceback.format_exception(error)), secrets), file=sys.stderr, flush=True)
        finally:
            os._exit(exit_status)


def describe_error(error: BaseException, logs: Path) -> RankError:
    text = _encodable(str(error))
    if isinstance(error, InputError):
        return RankError("refusal", text)
    if isinstance(error, RetryableError):
        return RankError("unexpected", text)
    if isinstance(error, GRPOError):
        return RankError("final", text)
    if isinstance(error, KeyboardInterrupt):
        return RankError("final", "interrupted")
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return RankError("final", disk_full(logs))

    kind: ErrorKind = "unexpected"
    if type(error).__name__ == "OutOfMemoryError" or any(words in text for words in _OUT_OF_GPU_MEMORY):
        kind = "gpu memory"
    elif isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_HOST_MEMORY):
        kind = "host memory"
    elif isinstance(error, RuntimeError) and any(words in text for words in _LOST_PEER):
        kind = "echo"

    first_line = text.strip().partition("\n")[0]
    trace = _encodable("".join(traceback.format_exception(error)))
    return RankError(kind, f"{type(error).__name__}: {first_line}", trace)


def _encodable(text: str) -> str:
    """A message may quote a file's name or a model's text that holds half of a surrogate pair."""
    return text.encode(errors="replace").decode()
