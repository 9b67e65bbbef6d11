"""The one training loop."""

from typing import TextIO

from megatron_grpo.config import Config
from megatron_grpo.errors import GRPOError
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.metrics.speed import speed_metrics
from megatron_grpo.metrics.timing import PhaseTimer
from megatron_grpo.metrics.trace import tracing
from megatron_grpo.parallel.bridge import Bridge
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.delivery import deliver
from megatron_grpo.rollout.mismatch import check_mismatch
from megatron_grpo.training.run import Run


def train(job: Job, world: World, bridge: Bridge | None, watchdog: Watchdog, console: TextIO) -> str | None:
    """Returns a message if the run saved and stopped early, and is to be resumed."""
    config, run, failure = job.config, Run(job, world, bridge, watchdog, console), None
    guards, report = run.guards, run.report

    if config.eval.on_start and not run.steps_done and (scores := run.evaluate(0)):
        guards.note_evaluation(scores)
        report.evaluation(0, scores)

    for step in range(run.steps_done + 1, config.max_steps + 1):
        run.begin(step)
        with tracing(config.profile, config.output_dir, world, step):
            metrics = _step(step, config, world, run)

        last = step == config.max_steps
        scores = run.evaluate(step) if last or (config.eval.steps and step % config.eval.steps == 0) else {}
        metrics |= _move_reference(step, {**metrics, **scores}, config, run)
        report.step(step, metrics)
        report.evaluation(step, scores)
        failure, interruption = run.exhaustion.observe(step, metrics), run.interruption()
        run.checkpoint(step, scores, last=bool(last or failure or interruption))
        if failure:
            break
        if interruption and not last:
            return run.suspend(step, interruption)

    run.finish()
    if failure:
        raise GRPOError(f"{failure} The model so far is in {config.output_dir / 'hf'}")
    return None


def _step(step: int, config: Config, world: World, run: Run) -> dict[str, float]:
    clock = PhaseTimer()
    with clock("sync"):
        run.turn_to_engine()
    with clock("generate"):
        batch, metrics = run.source.collect(step)
    if config.rollout.save:
        everything = set(range(len(batch.summaries)))
        run.report.rollouts(deliver(world, batch.held, [everything] + [set()] * (world.size - 1)))
    with clock("train"):
        if batch.summaries:
            run.turn_to_trainer()
        metrics |= run.learner.learn(step, batch, run.guards.beta)
    check_mismatch(metrics, config)
    metrics |= world.all_reduce_max(clock.metrics())
    return metrics | speed_metrics(metrics, run.peak_flops)


def _move_reference(step: int, metrics: dict[str, float], config: Config, run: Run) -> dict[str, float]:
    learner, guards = run.learner, run.guards
    reference, settings, beta = config.reference, config.guards, guards.beta
    if reference.sync_ref_model and step % reference.ref_model_sync_steps == 0:
        run.turn_to_trainer()
        learner.move_reference(reference.ref_model_mixup_alpha)
    if cause := guards.observe(metrics):
        run.turn_to_trainer()
        learner.move_reference(settings.reset_alpha)
        if settings.reset_optimizer:
            learner.optimizer.reset()
        run.report.reset(step, cause)
    averages = {f"guards/{name}_average": value for name, value in guards.averages.items()}
    return {"beta": beta, "guards/resets": guards.resets, **averages}
