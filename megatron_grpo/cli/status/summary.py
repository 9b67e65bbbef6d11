"""Gather what a run's folder says of it. Nothing is written, and a file that is missing or damaged is done without."""

import collections
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from megatron_grpo.checkpoint.folder import saved_steps
from megatron_grpo.cli.status.liveness import State, find_liveness
from megatron_grpo.config.files import HISTORY
from megatron_grpo.config.locate import read_json, tracked_checkpoint
from megatron_grpo.config.yaml_text import read_yaml
from megatron_grpo.errors import InputError
from megatron_grpo.runtime.faults import FAULTS_FILE, Fault, read_faults
from megatron_grpo.runtime.lock import read_signature
from megatron_grpo.runtime.status import STATUS_FILE

_SIGNS_OF_A_RUN = (STATUS_FILE, FAULTS_FILE, HISTORY, "metrics.jsonl", "checkpoints")
# So much is read of the end of metrics.jsonl. It holds about a hundred steps.
_TAIL_BYTES = 2**18
_MOST_FAULTS = 5


class Summary(msgspec.Struct, kw_only=True):
    """What `--json` prints. None stands for what is not known, and times are in seconds since the epoch."""

    run: str
    state: State
    time: float | None = None
    """Of the job's last sign of life."""
    message: str | None = None
    node: str | None = None
    pid: int | None = None
    slurm_job: str | None = None
    step: int | None = None
    steps: int | None = None
    phase: str | None = None
    phase_seconds: float | None = None
    checkpoint_step: int | None = None
    seconds_per_step: float | None = None
    seconds_left: float | None = None
    """Of training, until the run's last step."""
    deadline: float | None = None
    fault_counts: dict[str, int] = {}
    latest_faults: list[Fault] = []


class _Line(msgspec.Struct):
    """What is read of a line of metrics.jsonl."""

    step: int
    step_seconds: float | None = msgspec.field(default=None, name="time/step")
    eval_seconds: float = msgspec.field(default=0.0, name="time/eval")
    save_seconds: float = msgspec.field(default=0.0, name="time/save")


def summarise(folder: Path, notify: Callable[[str], None]) -> Summary:
    """`notify` gets warnings. A TRL script's `output_dir` stands for its latest run. Any other folder is refused."""
    folder = _find_run(folder, notify)
    liveness = find_liveness(folder, notify)
    summary = Summary(run=str(folder), state=liveness.state, checkpoint_step=_checkpoint_step(folder))

    lines: list[_Line] = []
    try:
        lines = _last_lines(folder / "metrics.jsonl")
    except OSError as error:
        notify(f"warning: cannot read {error.filename}, so it is left out: {error.strerror}")
    steps_done = lines[-1].step if lines else summary.checkpoint_step

    status = liveness.status
    if status is not None:
        summary.time = status.time
        summary.message = status.message or None
        summary.node = status.node
        summary.pid = status.pid
        summary.slurm_job = status.slurm_job or None
        summary.step = status.step
        summary.steps = status.steps
        summary.phase = status.phase or None
        summary.phase_seconds = status.phase_seconds
        summary.deadline = status.deadline
    elif lines:
        summary.time = (folder / "metrics.jsonl").stat().st_mtime
    summary.step = summary.step or steps_done
    summary.steps = summary.steps or _configured_steps(folder)

    if summary.state == "unknown" and steps_done and _finished_step(folder) == steps_done:
        summary.state = "finished"
        summary.steps = steps_done

    summary.seconds_per_step = _seconds_per_step(lines)
    if summary.state != "finished" and summary.seconds_per_step and summary.steps:
        # A job that is not alive has lost the steps after its checkpoint.
        kept_steps = steps_done if summary.state == "running" else summary.checkpoint_step
        summary.seconds_left = summary.seconds_per_step * max(summary.steps - (kept_steps or 0), 0)

    faults: list[Fault] = []
    try:
        faults = read_faults(folder)
    except (OSError, RecursionError) as error:
        notify(f"warning: cannot read {folder / FAULTS_FILE}, so no faults are shown: {error}")
    summary.fault_counts = dict(collections.Counter(fault.kind for fault in faults).most_common())
    summary.latest_faults = faults[-_MOST_FAULTS:]
    return summary


def _find_run(folder: Path, notify: Callable[[str], None]) -> Path:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}. Give a run's output_dir") from None
    if _is_run(folder):
        return folder

    runs = [path for path in entries if _is_run(path)]
    trl_runs = [path for path in runs if re.fullmatch(r"run-\d+", path.name)]
    if trl_runs:  # The highest number may not be the latest, since a script can resume an earlier run.
        latest = max(trl_runs, key=_last_activity)
        notify(f"This is {latest}, the latest run in {folder}. Its steps are generations.")
        return latest
    if runs:
        newest = max(runs, key=_last_activity)
        raise InputError(f"{folder} is no run's folder, but holds {len(runs)}. Give one of them, such as {newest}")
    raise InputError(f"{folder} is no run's folder, or its first job has not started. Give a run's output_dir")


def _last_activity(run: Path) -> float:
    try:
        return (run / STATUS_FILE).stat().st_mtime
    except OSError:
        return run.stat().st_mtime


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _SIGNS_OF_A_RUN) or bool(read_signature(folder))


def _checkpoint_step(folder: Path) -> int | None:
    """The step from which the run would go on, if that checkpoint is whole."""
    root = folder / "checkpoints"
    steps = saved_steps(root)
    tracked = None
    with contextlib.suppress(OSError):
        tracked = tracked_checkpoint(root)
    for step in steps:
        if str(step) == tracked:
            return step
    return max(steps, default=None)


def _last_lines(path: Path) -> list[_Line]:
    """The lines at the end of a metrics.jsonl. The first and the last may be cut, and are then left out."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        tail = file.read(_TAIL_BYTES).decode("utf-8-sig", errors="replace")

    lines = []
    for text in tail.split("\n"):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            lines.append(msgspec.json.decode(text, type=_Line))
    return lines


def _seconds_per_step(lines: list[_Line]) -> float | None:
    """The mean, with the steps' share of the evaluations and the saves between them."""
    step_seconds = [line.step_seconds for line in lines if line.step_seconds is not None]
    if not step_seconds:
        return None
    # The evaluation at step 0 does not come again.
    between = sum(line.eval_seconds + line.save_seconds for line in lines if line.step > 0)
    return (sum(step_seconds) + between) / len(step_seconds)


def _configured_steps(folder: Path) -> int | None:
    """The run's last step by its saved settings, unless they count epochs."""
    # A run writes the first only if the second is the user's own.
    for name in ("config.resolved.yaml", "config.yaml"):
        with contextlib.suppress(InputError):
            settings = read_yaml(folder / name)
            steps = settings.get("max_steps")
            return steps if isinstance(steps, int) and not settings.get("num_train_epochs") else None
    return None


def _finished_step(folder: Path) -> Any:
    """The step at which the run's history says that it finished, or None."""
    with contextlib.suppress(InputError, KeyError, TypeError, RecursionError):
        export = read_json(folder / HISTORY)["export"]
        if export["finished"]:
            return export["step"]
    return None
