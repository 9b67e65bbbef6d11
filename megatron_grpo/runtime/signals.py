"""What asks a job to save and stop: a signal, or its time limit."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
_received: list[int] = []


@contextlib.contextmanager
def noting_signals(active: bool) -> Iterator[None]:
    """If `active`, note SIGUSR1 and SIGTERM for `received_signal`, where they would otherwise end the process.

    Either way, this lifts the block that the process may have inherited from `signals_blocked`.
    """
    earlier_handlers = {}
    if active and threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        for number in _SIGNALS:
            earlier_handlers[number] = signal.signal(number, _note_signal)
    earlier_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        _received.clear()


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Note SIGUSR1 and SIGTERM in the block, so that it can clean up. At its end, they have their usual effect."""
    received = None
    try:
        with noting_signals(active=True):
            try:
                yield
            finally:
                received = received_signal()
    finally:
        if received:
            signal.raise_signal(received)


def _note_signal(number: int, frame: object) -> None:
    _received.append(number)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Block both signals. A process started meanwhile inherits that, so neither ends it before it can note them."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def received_signal() -> signal.Signals | None:
    """The first signal that `noting_signals` has noted, if there was one."""
    return signal.Signals(_received[0]) if _received else None


def find_deadline(limit_minutes: float | None) -> float:
    """When the job's time runs out, by its own limit or by SLURM's, in seconds since the epoch. Infinite without one.

    Call at the job's start, so that loading and start-up count.
    """
    deadline = math.inf
    if limit_minutes:
        deadline = time.time() + 60 * limit_minutes

    slurm_end = os.environ.get("SLURM_JOB_END_TIME", "")
    if slurm_end.isdecimal() and int(slurm_end) > 0:
        deadline = min(deadline, int(slurm_end))
    return deadline


def stop_cause(deadline: float, seconds_needed: float) -> str | None:
    """Why the job must stop now, in words for the user. None if it got no signal, and has `seconds_needed` left."""
    received = received_signal()
    if received:
        return f"it got {received.name}"
    if time.time() + seconds_needed > deadline:
        return "its time limit is near"
    return None
