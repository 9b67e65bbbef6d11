"""Evaluation as a job of its own, which trains nothing."""

import json
from typing import TextIO

import torch

from megatron_grpo.checkpoint.adapters import initial_weights
from megatron_grpo.engine.settings import engine_settings
from megatron_grpo.engine.sync import WeightSync
from megatron_grpo.errors import AbandonedError, GRPOError, InputError
from megatron_grpo.job.prepare import Job
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.model import kernel_trial
from megatron_grpo.model.kernels import check_fp8_rollouts
from megatron_grpo.model.weights.local import LocalShards
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.colocated import ColocatedSource
from megatron_grpo.rollout.sources.offline import OfflineSource
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.events import StepEvent
from megatron_grpo.training.callbacks import Callbacks
from megatron_grpo.training.held_out import held_out_loss
from megatron_grpo.training.setup import build_batcher, build_model
from megatron_grpo.training.towers import add_tower_to_evaluate


def evaluate(job: Job, world: World, console: TextIO, callbacks: Callbacks) -> None:
    """Score `model.path` with the engine alone, or for a supervised objective by its loss."""
    config = job.config
    weights = initial_weights(job, world)
    check_fp8_rollouts(config.model, config.rollout.fp8)
    report = Reporter(config, console, active=world.rank == 0)

    source: BatchSource
    if config.generates:
        source = ColocatedSource(job, world, report)
        settings = engine_settings(job)
        shards = LocalShards(weights.reader(settings.finest_dtype))
        vision = job.architecture.vision
        tower = None
        if vision and source.limits.has_images:
            tower = ((name, weights.read_carried(name)) for name in weights.carried if vision.holds(name))
        source.update_weights(WeightSync.from_files(settings, world).update(shards, version=0, tower=tower))
        try:
            with activity.phase("evaluate"):
                metrics = source.evaluate(0)
        except AbandonedError as error:
            if error.resumable:
                raise GRPOError(f"the evaluation was given up, because {error}") from None
            kind = InputError if error.wrong_input else GRPOError
            raise kind(str(error)) from None
    else:
        source = OfflineSource(job, world, report)
        model = build_model(job, world, weights.reader(getattr(torch, config.model.dtype)))
        if source.limits.has_images:
            add_tower_to_evaluate(job, world, model, weights)
        metrics = held_out_loss(source.held_out(), model, build_batcher(job, world, model), world)

    for notice in kernel_trial.left_out_lines():
        report.notice(notice)
    if world.rank == 0:
        line = json.dumps({"model": config.model.path, **metrics})
        with (config.output_dir / "eval.jsonl").open("a") as file:
            print(line, file=file)
        print(line, file=console)
    callbacks.ask(StepEvent(0, 0, metrics))
    activity.begin_shutdown("finished", "")
    source.close()
