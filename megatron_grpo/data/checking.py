"""Check that a source's rows suit a run."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from megatron_grpo.config.schema import Config, DatasetConfig
from megatron_grpo.data.pairs import pair_row
from megatron_grpo.data.readers import is_arrow
from megatron_grpo.data.rows import Row, stream_rows
from megatron_grpo.errors import InputError

_FIRST_ROWS = 20_000  # A fraction of a second's worth.


def checked_rows(dataset: DatasetConfig, config: Config, split: str) -> Iterator[tuple[str, Row]]:
    pairs, padded = config.reads_pairs, is_arrow(dataset)
    for place, row in stream_rows(dataset, config.data, split):
        try:
            yield place, pair_row(row, padded) if pairs else row
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def check_first_rows(config: Config, training: bool) -> None:
    """Find most mistakes in local files at once. The first rank reads all rows, but only after the imports."""
    if config.rollout.replay:
        return
    wanted = [(dataset, "train", _FIRST_ROWS) for dataset in config.data.datasets if training]
    wanted += [(dataset, "test", config.eval.max_prompts or _FIRST_ROWS) for dataset in config.eval.datasets]
    for dataset, split, rows in wanted:
        if Path(dataset.path).is_absolute() and Path(dataset.path).is_file():
            for _ in itertools.islice(checked_rows(dataset, config, split), min(rows, _FIRST_ROWS)):
                pass
