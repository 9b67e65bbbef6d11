"""What a logger does."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from megatron_grpo.runtime.status import Ending


class RunInfo(NamedTuple):
    """What every logger is told of the run."""

    output_dir: Path
    steps_done: int
    """Those of earlier jobs. It is 0 in a new run."""
    settings: dict[str, Any]
    """All of the run's, without secrets, for a tracker to show."""
    resumed: bool
    """Whether a tracker goes on with the run that it has, and starts no new one."""


class Logger(Protocol):
    """One job's connection to a logger. All calls come from one thread of its own, so they may block or raise.

    Its constructor takes a `RunInfo`, and the logger's own section of the settings if it has one. It starts a run, or
    goes on with an earlier one.
    """

    title: ClassVar[str]
    """Its name in messages."""
    folder_name: ClassVar[str]
    """That of its folder in the run's."""
    step_wait: ClassVar[float] = 0
    """Seconds for which a step waits until its metrics are written."""
    delivery_seconds: ClassVar[float] = 0
    """For how long its library may hold metrics that it has taken. A kill loses those."""

    def metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def text(self, step: int, name: str, text: str) -> None:
        """Only a logger that stays in the run's folder takes this, as it may quote the data."""
        return None

    def close(self, ending: Ending) -> None:
        """Send what is left, and say in the logger's own terms how the job has ended."""


def run_id(folder: Path, resumed: bool) -> str:
    """An id that is kept in `folder`, so that all jobs of a run have the same."""
    path = folder / "id.txt"
    has_id = path.exists() and path.stat().st_size > 0
    if not (resumed and has_id):
        folder.mkdir(exist_ok=True)
        path.write_text(uuid.uuid4().hex)
    return path.read_text().strip()
