"""What this process is doing: its step, its phase, and a count that grows as long as it is not stuck.

Any code of a rank may report here. A process is at most one rank, so there is one record, and nothing needs to pass
it around. The rank's heartbeat sends it to the launcher.
"""

import contextlib
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.runtime.faults import Fault, FaultKind, record_fault

# So that workers which die on every call cannot fill the disk.
_MOST_FAULTS_OF_A_KIND = 1000


@dataclass
class Activity:
    """A rank's place in its run. Outside a rank, it is kept and nobody reads it."""

    rank: int | None = None
    output_dir: Path | None = None
    """The folder in which faults are recorded. Only a rank that trains has one."""
    secrets: list[str] = field(default_factory=list)
    step: int = 0
    """The step that is under way, or 0 before the job's first."""
    steps: int = 0
    """The run's last step, or 0 while that is not known."""
    phase: str = "start-up"
    phase_start: float = field(default_factory=time.monotonic)
    advances: int = 0
    fault_counts: dict[str, int] = field(default_factory=dict)


current = Activity()


def advance() -> None:
    """Say that this rank is not stuck. Call for each piece of work done, and in any wait that has its own limit."""
    current.advances += 1


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what the block does, for messages. An error leaves the name in place, so that it is reported with it."""
    outer = current.phase
    _enter(name)
    yield
    _enter(outer)


def begin_step(step: int, steps: int) -> None:
    current.step = step
    current.steps = steps
    _enter("between phases")


def note_fault(kind: FaultKind, message: str, action: str = "") -> None:
    """Record a fault that this rank has outlived, such as a worker's death or a service's outage."""
    count = current.fault_counts.get(kind, 0)
    if current.output_dir is None or count >= _MOST_FAULTS_OF_A_KIND:
        return
    current.fault_counts[kind] = count + 1

    fault = Fault(
        kind=kind,
        step=current.step,
        rank=current.rank,
        node=socket.gethostname(),
        phase=current.phase,
        message=scrubbed(message, current.secrets),
        action=action,
    )
    record_fault(current.output_dir, fault)


def _enter(name: str) -> None:
    current.phase = name
    current.phase_start = time.monotonic()
    advance()
