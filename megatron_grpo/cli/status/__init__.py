"""Say whether a run is alive, how far it has come, and what has gone wrong."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from megatron_grpo.cli.status.summary import Summary, summarise
from megatron_grpo.errors import InputError
from megatron_grpo.metrics.wording import clock_time, duration, fault_place, first_line
from megatron_grpo.runtime.faults import FAULTS_FILE
from megatron_grpo.text import printable

_MEANINGS = {
    "unresponsive": "its job holds the folder, but has been silent since {time}",
    "dead": "its job was killed, or its node was lost, after {time}",
    "finished": "at {time}",
    "stopped": "at {time}, to be resumed",
    "failed": "at {time}",
    "interrupted": "by Ctrl-C, at {time}",
}
_UNKNOWN = "no job holds the folder, and none has recorded how it ended"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run's output_dir")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for programs")


def run(arguments: argparse.Namespace) -> None:
    try:
        summary = summarise(arguments.folder, lambda text: print(printable(text), file=sys.stderr))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    if arguments.json:
        print(json.dumps(msgspec.to_builtins(summary), indent=2))
        return

    encoding = sys.stdout.encoding or "utf-8"  # A login node's may be ASCII.
    for label, text in (*_progress_rows(summary), *_fault_rows(summary)):
        line = printable(f"{label:<12}{text}")
        print(line.encode(encoding, errors="replace").decode(encoding))


def _progress_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    """Each line's label and text. What is not known has no line."""
    yield "state", _state(summary)
    if summary.message:
        yield "cause", first_line(summary.message)
    if summary.node:
        slurm_job = f", SLURM job {summary.slurm_job}" if summary.slurm_job else ""
        yield "job", f"process {summary.pid} on {summary.node}{slurm_job}"

    step = str(summary.step or 0)
    if summary.steps:
        step += f" of {summary.steps}"
    yield "step", step
    if summary.phase and summary.state in ("running", "unresponsive", "dead"):
        yield "phase", f"{summary.phase}, for {duration(summary.phase_seconds or 0)}"
    yield "checkpoint", f"step {summary.checkpoint_step}" if summary.checkpoint_step else "none"

    if summary.seconds_left is not None and summary.seconds_per_step is not None:
        yield "time left", f"{duration(summary.seconds_left)}, at {duration(summary.seconds_per_step)} a step"
    if summary.state == "running" and summary.deadline and summary.time:
        seconds = max(summary.deadline - summary.time, 0)  # Both are by the job's clock.
        text = f"{clock_time(summary.deadline)}, in {duration(seconds)}"
        if seconds < (summary.seconds_left or 0):
            text += ": the run will need another job"
        yield "time limit", text


def _state(summary: Summary) -> str:
    if summary.state == "unknown":
        return f"unknown: {_UNKNOWN}"
    if summary.state == "running" or summary.time is None:
        return summary.state

    when = clock_time(summary.time)
    age = time.time() - summary.time
    if age > 0:
        when += f" ({duration(age)} ago)"
    return f"{summary.state}: {_MEANINGS[summary.state].format(time=when)}"


def _fault_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    counts = [f"{count} {kind}" for kind, count in summary.fault_counts.items()]
    yield "faults", ", ".join(counts) or "none"

    for fault in summary.latest_faults:
        yield "", f"{clock_time(fault.time)}  {fault.kind}: {fault_place(fault)}"
        yield "", f"  {first_line(fault.message)}"
        if fault.action:
            yield "", f"  -> {first_line(fault.action)}"
    if summary.latest_faults:
        yield "", f"All of them are in {Path(summary.run, FAULTS_FILE)}, with their whole messages."
