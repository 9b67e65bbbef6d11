"""Print a data file's rows as the trainer reads them, one JSON object a line."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from megatron_grpo.config import load_config
from megatron_grpo.config.load import overridden_keys
from megatron_grpo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a data file, a data set's folder or hub name, or a run's config")


def run(arguments: argparse.Namespace) -> None:
    from megatron_grpo.data.checking import Sight, likely_columns
    from megatron_grpo.data.row_store import read_rows
    from megatron_grpo.job.prepare import read_models

    sight = Sight.UNKNOWN
    if arguments.file.endswith((".yaml", ".yml")):
        config = load_config(arguments.file, arguments.settings)
        if not config.data.datasets:
            raise InputError(f"{arguments.file} names no data: set data.path")
        if Path(config.model.path, "config.json").is_file():  # Nothing is downloaded for this command.
            model, _ = read_models(config, training=False)
            sight = Sight.of(model)
        columns = config.given_completions
    else:
        config = load_config({"model": {"path": "."}, "data": {"path": arguments.file}}, arguments.settings)
        columns = config.given_completions
        # Only where no setting decides the objective are the completions' columns guessed from the file.
        if not config.rewards and "loss.loss_type" not in overridden_keys(arguments.settings):
            columns = likely_columns(config.data.datasets[0], config.data)

    for dataset in config.data.datasets:
        for row in read_rows(dataset, config.data, "train", columns, sight, _print_rejected):
            print(json.dumps(row, default=_described))


def _print_rejected(cause: str) -> None:
    print(f"rejected: {cause}", file=sys.stderr)


def _described(picture: Any) -> str:
    return f"<image of {picture.width} x {picture.height} pixels>"
