"""Write one self-contained HTML page about a run, or about several overlaid."""

import argparse
import sys
from pathlib import Path

from megatron_grpo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's output_dir")
    parser.add_argument("-o", "--output", type=Path, help="default: report.html in the first run's folder")
    about = "take completions from these steps only"
    parser.add_argument("--steps", nargs=2, type=int, default=(0, sys.maxsize), metavar=("FIRST", "LAST"), help=about)


def run(arguments: argparse.Namespace) -> None:
    from megatron_grpo.metrics.report.page import render
    from megatron_grpo.metrics.report.runs import read_run

    first, last = arguments.steps
    if not (steps := range(first, last + 1)):
        raise InputError(f"--steps {first} {last} holds no step: give the earlier one first")
    names = [folder.resolve().name for folder in arguments.runs]
    names = names if len(set(names)) == len(names) else list(map(str, arguments.runs))
    page = render([read_run(folder, name, steps) for folder, name in zip(arguments.runs, names, strict=True)])
    output = arguments.output or arguments.runs[0] / "report.html"
    try:
        if output.is_file() and output.stat().st_size and not _is_a_report(output):
            raise InputError(f"{output} exists, and is not an earlier report: remove it, or choose another --output")
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}. Choose another --output") from None
    print(f"Wrote {output}")


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return "· megatron-grpo</title>".encode() in file.read(2**16)
