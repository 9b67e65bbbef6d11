"""Which trackers a run logs to, and whether its job has left one open.

A tracker's folder has a file `open.txt` from when a job opens the tracker until it closes it. The file names that job.
"""

import contextlib
from pathlib import Path

from megatron_grpo.config.logs import MlflowConfig, SwanlabConfig, WandbConfig
from megatron_grpo.metrics.loggers.base import Logger
from megatron_grpo.metrics.loggers.mlflow import MLflow
from megatron_grpo.metrics.loggers.swanlab import SwanLab
from megatron_grpo.metrics.loggers.weights_and_biases import WeightsAndBiases
from megatron_grpo.runtime.lock import read_signature

TrackerConfig = WandbConfig | MlflowConfig | SwanlabConfig
Tracker = tuple[type[Logger], TrackerConfig]


def chosen_trackers(wandb: WandbConfig, mlflow: MlflowConfig, swanlab: SwanlabConfig) -> list[Tracker]:
    """Each tracker that its settings switch on, with those settings."""
    trackers: list[Tracker] = []
    if wandb.project:
        trackers.append((WeightsAndBiases, wandb))
    if mlflow.experiment:
        trackers.append((MLflow, mlflow))
    if swanlab.project:
        trackers.append((SwanLab, swanlab))
    return trackers


def note_opened(output_dir: Path, kind: type[Logger]) -> None:
    """Record that the job which holds the folder has opened the tracker."""
    with contextlib.suppress(OSError):  # A full disk must not cost the tracker.
        _note(output_dir, kind).write_text(read_signature(output_dir))


def note_closed(output_dir: Path, kind: type[Logger]) -> None:
    with contextlib.suppress(OSError):
        _note(output_dir, kind).unlink()


def opened_by(output_dir: Path, kind: type[Logger]) -> str | None:
    """The lock's signature of the job that has opened the tracker and not closed it, if there is one."""
    try:
        return _note(output_dir, kind).read_text(errors="replace")
    except OSError:
        return None


def _note(output_dir: Path, kind: type[Logger]) -> Path:
    return output_dir / kind.folder_name / "open.txt"
