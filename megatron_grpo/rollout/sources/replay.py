"""Batches from a rollout file, in place of an engine."""

from typing import Any

from megatron_grpo.checkpoint.resume import SavedRun
from megatron_grpo.launch.job import Job
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.files import RolloutFile
from megatron_grpo.rollout.records import Batch
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.metrics import SamplingMetrics
from megatron_grpo.sampling.controller import Outcome, group_bound
from megatron_grpo.sampling.filter import judge
from megatron_grpo.sampling.messages import Verdict


class ReplaySource(BatchSource):
    """Each step stands alone: it trains on the first of its recorded groups that pass the filter."""

    def __init__(self, job: Job, world: World, report: Reporter, saved: SavedRun | None) -> None:
        assert job.config.rollout.replay is not None
        self._config, self._world = job.config, world
        self._file = RolloutFile(job.config.rollout.replay, job.config, job.architecture)
        self._tally = SamplingMetrics(job.config, saved)
        if short := self._file.short_steps:
            report.notice(
                f"{len(short)} steps in {job.config.rollout.replay} have fewer groups than "
                f"rollout.prompts_per_step. The first is step {short[0]}"
            )

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        config, size = self._config, self._config.rollout.prompts_per_step
        groups = self._file.read(step)[: group_bound(config.sampling, size)]
        useful = [i for i, group in enumerate(groups) if judge(i, group, config).verdict is Verdict.USEFUL]
        outcome = Outcome(0, len(useful) < size, counted=list(range(len(groups))), useful=len(useful))
        if not (outcome.exhausted and config.sampling.dynamic and config.sampling.on_exhausted != "train"):
            outcome.fresh = useful[:size]
        summaries = {position: group.summary() for position, group in enumerate(groups)}
        own = list(enumerate(outcome.batch))[self._world.rank :: self._world.size]
        batch = Batch([summaries[position] for position in outcome.batch], {i: groups[position] for i, position in own})
        return batch, self._tally.metrics(outcome, summaries)

    def parts(self) -> dict[str, Any]:
        return self._tally.parts(self._world.rank)
