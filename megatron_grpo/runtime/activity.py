"""What this process is doing: its step, its phase, and a count that grows as long as it is not stuck.

Any code of a rank may report here. A process is at most one rank, so there is one record, and nothing needs to pass
it around. The rank's heartbeat sends it to the launcher.
"""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.runtime.faults import Fault, FaultKind, node_name, record_fault
from megatron_grpo.runtime.status import Ending

START_UP = "start-up"
BETWEEN_PHASES = "bookkeeping"
SHUTDOWN = "shutdown"
STEP = "step"
"""Stands for a whole step, among the phases whose times are kept."""

_REMEMBERED_TIMES = 9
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
    phase: str = START_UP
    phase_start: float = field(default_factory=time.monotonic)
    advances: int = 0
    fault_counts: dict[str, int] = field(default_factory=dict)
    step_start: float = 0.0
    seconds: dict[str, deque[float]] = field(default_factory=dict)
    """The latest times of each phase."""
    device: str = ""
    """`cpu` or `cuda`, once the process groups exist."""
    microbatch_tokens: int = 0
    """The size of the largest micro-batch of the latest pass."""
    ending: Ending | None = None
    """Set once all ranks' work is on disk."""
    last_words: str = ""
    """Why the run ends."""
    on_new_phase: Callable[[], object] = lambda: None
    """Sends a beat at once, so that a rank that is killed is known to the phase."""

    def usual_seconds(self, phase: str) -> float | None:
        times = tuple(self.seconds.get(phase, ()))  # The heartbeat's thread calls this while the rank goes on.
        return statistics.median(times) if times else None


current = Activity()


def advance() -> None:
    """Say that this rank is not stuck. Call for each piece of work done, and in any wait that has its own limit."""
    current.advances += 1


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what the block does, for messages. An error leaves the name in place, so that it is reported with it."""
    outer = current.phase
    _enter(name)
    start = time.monotonic()
    yield
    _note_time(name, time.monotonic() - start)
    _enter(outer)


def begin_step(step: int, steps: int) -> None:
    now = time.monotonic()
    if current.step:
        _note_time(STEP, now - current.step_start)
    current.step_start = now
    current.step = step
    current.steps = steps
    _enter(BETWEEN_PHASES)


def begin_shutdown(ending: Ending, last_words: str) -> None:
    """Say that the work of all ranks is on disk. Whatever befalls a rank from now on, the job has this ending."""
    current.last_words = scrubbed(last_words, current.secrets)
    current.ending = ending
    _enter(SHUTDOWN)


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
        node=node_name(),
        phase=current.phase,
        message=scrubbed(message, current.secrets),
        action=action,
    )
    record_fault(current.output_dir, fault)


def _note_time(phase: str, seconds: float) -> None:
    current.seconds.setdefault(phase, deque(maxlen=_REMEMBERED_TIMES)).append(seconds)


def _enter(name: str) -> None:
    current.phase = name
    current.phase_start = time.monotonic()
    advance()
    current.on_new_phase()
