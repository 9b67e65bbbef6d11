"""What a logger does."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Protocol

from megatron_grpo.config import Config


class Logger(Protocol):
    """One job's connection to a logger. All calls come from one thread of its own, so they may block or raise."""

    title: ClassVar[str]
    """Its name in messages."""
    step_wait: ClassVar[float] = 0
    """Seconds for which a step waits until its metrics are written."""

    def __init__(self, config: Config, steps_done: int) -> None:
        """Start a run, or with `steps_done` go on with that of an earlier job."""

    def metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def text(self, step: int, name: str, text: str) -> None:
        """Only a logger that stays in the run's folder takes this, as it may quote the data."""
        return None

    def close(self) -> None: ...


def run_id(folder: Path, resumed: bool) -> str:
    """An id that is kept in `folder`, so that all jobs of a run have the same."""
    record = folder / "id.txt"
    if not (resumed and record.exists() and record.stat().st_size):
        folder.mkdir(exist_ok=True)
        record.write_text(uuid.uuid4().hex)
    return record.read_text().strip()
