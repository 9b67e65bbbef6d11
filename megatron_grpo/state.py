"""The one convention for what a checkpoint holds beside tensors."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from megatron_grpo.serialization import decode_msgpack


def record_file(checkpoint: Path, name: str) -> Path:
    return checkpoint / "state" / f"{name}.msgpack"


@dataclass(frozen=True)
class SavedState:
    """The checkpoint from which a run resumes."""

    folder: Path
    step: int = 0
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """The old and the new value of each setting that has changed since."""
    edited: list[str] = field(default_factory=list)
    """The settings whose functions were edited since, and the absolute paths of edited files that those name."""

    def get(self, name: str, kind: Any) -> Any:
        """One record, decoded as `kind`. None if the run had no part that wrote it."""
        file = record_file(self.folder, name)
        return decode_msgpack(file.read_bytes(), type=kind) if file.exists() else None


class Stateful(Protocol):
    """A part of a run that is built as for a new run, and then takes its state from a checkpoint if there is one."""

    def state_dict(self) -> dict[str, Any]:
        """Records by name. The first rank that has a name writes it. A stored record's new fields need defaults."""

    def load_state_dict(self, saved: SavedState) -> None: ...
