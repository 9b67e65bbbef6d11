"""Print a prompt file's rows as the trainer reads them, one JSON object a line."""

import argparse
import json

from megatron_grpo.config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a prompt file, a data set's folder, or a hub data set's name")


def run(arguments: argparse.Namespace) -> None:
    from megatron_grpo.data.row_store import read_rows

    data = load_config({"model": {"path": "."}, "data": {"path": arguments.file}}, arguments.settings).data
    for row in read_rows(data.datasets[0], data, "train"):
        print(json.dumps(row))
