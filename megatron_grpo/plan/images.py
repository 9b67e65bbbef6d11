"""Tell from a glance at a job's data whether it will load the vision tower."""

import contextlib
import itertools
import re
from pathlib import Path

from megatron_grpo.config import Config
from megatron_grpo.config.data import CompletionColumns, DataConfig, DatasetConfig
from megatron_grpo.data.checking import Sight, checked_rows
from megatron_grpo.errors import InputError
from megatron_grpo.families import Architecture

_FIRST_ROWS = 1000
_NAMES_IMAGES = re.compile(rb'"images"\s*:\s*\[\s*"')


def expects_images(config: Config, model: Architecture) -> bool:
    """Whether to plan with the tower. Where a file's first rows cannot tell, that is the safe side."""
    if model.vision is None:
        return False
    if config.rollout.replay:
        with config.rollout.replay.open("rb") as file:
            return any(_NAMES_IMAGES.search(line) for line in itertools.islice(file, _FIRST_ROWS))
    if config.environment.active:
        return True

    sources = [(dataset, config.data) for dataset in config.data.datasets]
    sources += [(dataset, config.data.for_source(config.eval)) for dataset in config.eval.datasets]
    return any(_may_have_images(dataset, settings, config.given_completions) for dataset, settings in sources)


def _may_have_images(dataset: DatasetConfig, settings: DataConfig, columns: CompletionColumns) -> bool:
    """A data set of the hub is not downloaded for this, and a function of the user's is not called."""
    if Path(dataset.path).is_file():
        with contextlib.suppress(InputError):  # The run names the fault.
            rows = itertools.islice(checked_rows(dataset, settings, "", columns, Sight.IMAGES), _FIRST_ROWS)
            return any(row.get("images") for _, row in rows)
    return True
