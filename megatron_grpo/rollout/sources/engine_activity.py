"""The step and the phase of an asynchronous engine's rank, for faults and for the launcher.

These ranks do not call `activity.begin_step`, and so have no usual time for a step. They work ahead, in pieces, and
wait for the trainer in between, so their times say nothing. If they are slow, the trainer's `generate` shows that.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

from megatron_grpo.runtime import activity

WAITING = "wait for the trainer"
_ADVANCE_SECONDS = 0.2


@contextlib.contextmanager
def doing(phase: str, step: int) -> Iterator[None]:
    """Name what the block does, and the step for which it does that."""
    activity.current.step = step
    with activity.phase(phase):
        yield


def await_trainer(bell: dist.Work, step: int) -> None:
    """Wait for the trainer's next call without passing for slow or stuck. The bell has its own timeout."""
    has_rung = threading.Event()

    def keep_advancing() -> None:
        while not has_rung.wait(_ADVANCE_SECONDS):
            activity.advance()

    threading.Thread(target=keep_advancing, daemon=True).start()
    try:
        with doing(WAITING, step):
            bell.wait()
    finally:
        has_rung.set()
