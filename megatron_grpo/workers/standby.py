"""A forked copy of a worker, which takes over with the state from before a call if that call ends the worker."""

import os
import signal
import time
import warnings

_POLL_SECONDS = 0.05


def fork_standby() -> int:
    """Returns the copy's process id at once. In the copy it returns 0, and only if the original has died."""
    original = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # that the copy has none of the other threads
        copy = os.fork()
    while not copy and os.getppid() == original:
        time.sleep(_POLL_SECONDS)
    return copy


def dismiss(copy: int) -> None:
    os.kill(copy, signal.SIGKILL)
    os.waitpid(copy, 0)
