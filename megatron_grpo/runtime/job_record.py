"""What a job's first launcher writes down, for the user and for the next job of the same launch.

A launch is what the user has started: one job, or all that torchrun's restarts or launch.sh's requeuing make of it.
Faults count against each other only within a launch, since a person who starts a run again may have mended something.
"""

import contextlib
import math
import os
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from megatron_grpo.errors import StoppedError
from megatron_grpo.runtime.children import start_ticks
from megatron_grpo.runtime.faults import Fault, node_name, read_faults, record_fault
from megatron_grpo.runtime.placement import under_torchrun
from megatron_grpo.runtime.ranks import RankReport
from megatron_grpo.runtime.status import STATUS_FILE, STATUS_SECONDS, Ending, RunStatus, read_status, write_status

EXIT_FILE = "MEGATRON_GRPO_EXIT_FILE"
"""launch.sh names a file for the job's exit status. srun's own is that of any task that was lost, and stands for "out
of memory" if any process has ever been killed for that, even a rank that was then restarted."""

_REFRESH_SECONDS = STATUS_SECONDS / 5


class Launch(msgspec.Struct):
    """What a job takes over from the earlier ones of its launch. The first launcher tells the others."""

    name: str
    job: str
    """Apart from that of any other job, also of this launch."""
    budget: int | None = None
    """The token budget to which running out of memory has led."""
    stop_step: int | None = None
    """The step after which a callback has asked to stop."""
    idle_jobs: int = 0
    """How many jobs in a row have ended without a new checkpoint."""
    earlier_end: RunStatus | None = None
    """Of the job that torchrun has started again, if that has ended for good."""


def launch_name() -> str:
    """The same for all jobs of this launch. A job that nothing starts again is a launch of its own."""
    if under_torchrun():
        # In a container, each torchrun may have the same process id, host name and run id. Its start tells them apart.
        agent = f"{os.getppid()}-{start_ticks(os.getppid())}"
        return f"torchrun {agent} on {socket.gethostname()}, run {os.environ['TORCHELASTIC_RUN_ID']}"
    if EXIT_FILE in os.environ:
        return f"SLURM job {os.environ.get('SLURM_JOB_ID')}"
    return uuid.uuid4().hex


def earlier_job_of_launch(output_dir: Path, name: str) -> RunStatus | None:
    """The last word of the folder's latest job, if another process of this launch has run that."""
    status = read_status(output_dir)
    if status is None or status.launch != name or (status.pid, status.node) == (os.getpid(), node_name()):
        return None
    return status


def find_launch(output_dir: Path, saved_step: int) -> Launch:
    """Read what a training run's folder says of this launch. If its last job has vanished, record that."""
    launch = Launch(launch_name(), uuid.uuid4().hex[:12])
    earlier = earlier_job_of_launch(output_dir, launch.name)
    if earlier is None:
        return launch

    faults = _faults_of(output_dir, launch.name)
    launch.budget = min((fault.budget for fault in faults if fault.budget), default=None)
    launch.stop_step = earlier.stop_step
    launch.idle_jobs = earlier.idle_jobs
    if under_torchrun() and earlier.state in ("failed", "stopped"):  # It restarts after any status but 0.
        launch.earlier_end = earlier

    if earlier.state == "running" and not earlier.message:
        message = "the job ended without a word: a launcher was killed, or a node was lost"
        fault = Fault(time=earlier.time, kind="node lost", step=earlier.step, phase=earlier.phase, message=message)
        fault.action = "A new job has taken over."
        fault.launch = launch.name
        fault.saved_step = saved_step
        record_fault(output_dir, fault)
    return launch


class JobRecord:
    """Keeps a training job's `status.json` and exit file current, and adds the launcher's faults to `faults.jsonl`."""

    def __init__(self, output_dir: Path, launch: Launch, deadline: float, saved_step: Callable[[], int]) -> None:
        """`saved_step` gives the step of the run's latest checkpoint."""
        self._output_dir = output_dir
        self._launch = launch
        self._deadline = deadline
        self._saved_step = saved_step
        self._first_saved_step = saved_step()
        self._last_refresh = -math.inf
        self._may_requeue = False
        self._earlier = read_status(output_dir)
        self.report = RankReport(rank=0, node="")
        """The latest on the launcher's first rank."""
        self.stop_step = launch.stop_step

    @property
    def idle_jobs(self) -> int:
        """As in `Launch`, if this job were to end now."""
        return 0 if self._saved_step() > self._first_saved_step else self._launch.idle_jobs + 1

    def faults(self) -> list[Fault]:
        """Those that have ended the launch's ranks."""
        return _faults_of(self._output_dir, self._launch.name)

    def add(self, fault: Fault) -> None:
        fault.launch = self._launch.name
        record_fault(self._output_dir, fault)

    def refresh(self) -> None:
        """Call often while the job runs."""
        if time.monotonic() - self._last_refresh < _REFRESH_SECONDS:
            return
        self._last_refresh = time.monotonic()
        self.write("running", "")

        # A job that vanishes with all its launchers is worth another if it has got somewhere.
        if not self._may_requeue and self.idle_jobs == 0:
            self._may_requeue = True
            write_exit_status(StoppedError.exit_status)

    def end(self, ending: Ending, message: str, was_refused: bool) -> None:
        """Write the job's last word, unless it has neither trained nor failed to go on with an unfinished run."""
        earlier = self._earlier
        has_done_nothing = not self.report.beat.step and not self.faults() and not under_torchrun()
        if has_done_nothing and earlier is None and was_refused:  # The folder may be no run's at all.
            with contextlib.suppress(OSError):
                (self._output_dir / STATUS_FILE).unlink()
        elif has_done_nothing and earlier and earlier.state == "finished" and (was_refused or ending == "finished"):
            write_status(self._output_dir, earlier)
        else:
            self.write(ending, message)

    def write(self, state: Literal["running"] | Ending, message: str) -> None:
        beat = self.report.beat
        status = RunStatus(
            state=state,
            time=time.time(),
            node=node_name(),
            pid=os.getpid(),
            slurm_job=os.environ.get("SLURM_JOB_ID", ""),
            launch=self._launch.name,
            step=beat.step,
            steps=beat.steps,
            phase=beat.phase,
            phase_seconds=self.report.phase_seconds,
            deadline=self._deadline if math.isfinite(self._deadline) else None,
            message=message,
            stop_step=self.stop_step,
            idle_jobs=self.idle_jobs,
        )
        write_status(self._output_dir, status)


def write_exit_status(status: int) -> None:
    """For launch.sh, if that has started the job."""
    if os.environ.get(EXIT_FILE):
        with contextlib.suppress(OSError):
            Path(os.environ[EXIT_FILE]).write_text(str(status))


def _faults_of(output_dir: Path, launch: str) -> list[Fault]:
    return [fault for fault in read_faults(output_dir) if fault.launch == launch and fault.kind != "slow"]
