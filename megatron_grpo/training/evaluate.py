"""Evaluation as a job of its own, with no trainer."""

import json
from typing import TextIO

from megatron_grpo.checkpoint.adapters import initial_weights
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.model.kernels import check_fp8_rollouts
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources.colocated import ColocatedSource


def evaluate(job: Job, world: World, watchdog: Watchdog, console: TextIO) -> None:
    """Score `model.path` with the engine alone."""
    check_fp8_rollouts(job.config.model, job.config.rollout.fp8)
    report = Reporter(job.config, console, active=world.rank == 0)
    source = ColocatedSource(job, world, watchdog, report)
    source.load_weights(initial_weights(job, world.rank, world.size).stream())
    line = json.dumps({"model": job.config.model.path, **source.evaluate(0)})
    if world.rank == 0:
        with (job.config.output_dir / "eval.jsonl").open("a") as file:
            print(line, file=file)
        print(line, file=console)
    source.close()
