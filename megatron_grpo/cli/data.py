"""Print a data file's rows as the trainer reads them, one JSON object a line."""

import argparse
import json

from megatron_grpo.config import load_config
from megatron_grpo.config.load import overridden_keys
from megatron_grpo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a data file, a data set's folder or hub name, or a run's config")


def run(arguments: argparse.Namespace) -> None:
    from megatron_grpo.data.checking import likely_loss
    from megatron_grpo.data.row_store import read_rows

    if arguments.file.endswith((".yaml", ".yml")):
        config = load_config(arguments.file, arguments.settings)
        if not config.data.datasets:
            raise InputError(f"{arguments.file} names no data: set data.path")
    else:
        config = load_config({"model": {"path": "."}, "data": {"path": arguments.file}}, arguments.settings)
        if "loss.loss_type" not in overridden_keys(arguments.settings):
            loss = likely_loss(config.data.datasets[0], config.data)
            config = config.changed("loss", loss_type=loss or config.loss.loss_type)
    for dataset in config.data.datasets:
        for row in read_rows(dataset, config.data, "train", config.given_completions):
            print(json.dumps(row))
