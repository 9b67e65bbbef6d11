"""A run's `status.json`: what its latest job last said of itself, for anyone who can read the run's folder."""

import contextlib
from pathlib import Path
from typing import Literal

import msgspec

STATUS_FILE = "status.json"
STATUS_SECONDS = 10.0
"""A live job writes the file at least this often."""

Ending = Literal["finished", "stopped", "failed", "interrupted"]
"""How a job ended. One that has `stopped` has saved and is to be resumed. `interrupted` is by Ctrl-C."""


class RunStatus(msgspec.Struct, kw_only=True):
    """The job's first launcher writes this, from outside the ranks. If it is killed, the state stays `running`."""

    state: Literal["running"] | Ending
    time: float
    """Of this record, in seconds since the epoch."""
    node: str
    pid: int
    """The launcher's."""
    slurm_job: str = ""
    launch: str = ""
    """The same in the jobs that torchrun's restarts or SLURM's requeuing start."""
    step: int = 0
    """The step that is under way, or in which the job ended. It is 0 while the ranks start."""
    steps: int = 0
    """The run's last step, or 0 while that is not known."""
    phase: str = ""
    """What the first rank is doing."""
    phase_seconds: float = 0.0
    """For how long it has been in that phase."""
    deadline: float | None = None
    """When the job's time runs out, in seconds since the epoch."""
    message: str = ""
    """Why the job ended, unless it finished."""

    # For the launch's next job, as in `Launch`
    stop_step: int | None = None
    idle_jobs: int = 0


def read_status(output_dir: Path) -> RunStatus | None:
    """None if the file is missing or damaged."""
    try:
        return msgspec.json.decode((output_dir / STATUS_FILE).read_bytes(), type=RunStatus)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def write_status(output_dir: Path, status: RunStatus) -> None:
    """Replace the file at once. A full disk leaves the old one, and does not end the job."""
    draft = output_dir / f".{STATUS_FILE}.draft"
    with contextlib.suppress(OSError):
        draft.write_bytes(msgspec.json.encode(status))
        draft.replace(output_dir / STATUS_FILE)
