"""Start a job: check it, then be one of its ranks or launch them all."""

import contextlib
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_grpo.config import Config, load_config
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import Job, prepare_job
from megatron_grpo.launch.lock import folder_lock
from megatron_grpo.launch.placement import external_placement
from megatron_grpo.launch.ranks import launch
from megatron_grpo.launch.signals import noting_signals
from megatron_grpo.launch.watchdog import error_file

_Path = str | os.PathLike[str]
_Rewards = Sequence[Callable[..., Any]]


def train(config: _Path | Mapping[str, Any], rewards: _Rewards | None = None) -> Path:
    """Train, and return the run's folder. A folder that has checkpoints is resumed.

    `config` is a YAML file or a mapping of the same shape. Each of `rewards` takes the place of
    the config's reward of the same name, or else of the next one that has no function, or else is
    added with weight 1. They are pickled, and run in worker processes.

    Started alone, this starts the ranks as child processes, and raises `GRPOError` if they fail.
    Under torchrun or srun this process is one rank, and it exits if any rank fails.
    A run that saves and stops early, for a signal or its time limit, raises `StoppedError`.
    """
    settings = load_config(config)
    start(settings, rewards or (), config_file=None if isinstance(config, Mapping) else config)
    return settings.output_dir


def start(config: Config, rewards: _Rewards = (), training: bool = True, config_file: _Path | None = None) -> None:
    file = Path(config_file).expanduser().absolute() if config_file else None
    with noting_signals(training and config.checkpoint.save):
        _run(prepare_job(config, rewards, training, file))


def _run(job: Job) -> None:
    placement = external_placement()
    with contextlib.ExitStack() as stack:
        try:
            job.logs.mkdir(parents=True, exist_ok=True)
            if job.training:
                stack.enter_context(folder_lock(job.config.output_dir, holds=not placement or placement.rank == 0))
            error_file(job.logs).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to output_dir {job.config.output_dir}: {error.strerror}") from None
        if placement:
            from megatron_grpo.training.rank import run_rank

            run_rank(job, placement, show_errors=True)
        else:
            launch("megatron_grpo.training.rank", pickle.dumps(job), job.config.ranks, job.logs)
