"""Check that a dataset's rows suit a run."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_grpo.config.data import CompletionColumns, DataConfig, DatasetConfig
from megatron_grpo.data.completions import with_completions, with_turns
from megatron_grpo.data.readers import is_arrow
from megatron_grpo.data.rows import Row, stream_rows
from megatron_grpo.errors import InputError

_IMAGE_COLUMNS = ("image", "images", "video", "videos")
_FIRST_ROWS = 20_000  # A fraction of a second's worth.


def checked_rows(
    dataset: DatasetConfig, settings: DataConfig, split: str, columns: CompletionColumns
) -> Iterator[tuple[str, Row]]:
    """Each row with its place in the file, and with its completions if there are columns for them."""
    padded = is_arrow(dataset)
    for place, row in stream_rows(dataset, settings, split, columns.conversations):
        try:
            if columns.conversations:
                yield place, with_turns(row, columns.names[0], padded)
            else:
                yield place, with_completions(row, columns.names, padded) if columns.names else row
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def without_images(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """For a model with a vision tower. TRL and verl would show it these columns, and only its text is trained."""
    for place, row in rows:
        if columns := [name for name, value in row.items() if name.casefold() in _IMAGE_COLUMNS and value]:
            raise InputError(
                f"{place}: the column {columns[0]} is set, but prompts can only be text: remove or rename it"
            )
        yield place, row


def check_first_rows(
    dataset: DatasetConfig, settings: DataConfig, columns: CompletionColumns, rows: int | None
) -> None:
    """Find most mistakes in a local file at once. The first rank reads all `rows`, but only after the imports."""
    if Path(dataset.path).is_absolute() and Path(dataset.path).is_file():
        for _ in itertools.islice(checked_rows(dataset, settings, "", columns), min(rows or _FIRST_ROWS, _FIRST_ROWS)):
            pass
