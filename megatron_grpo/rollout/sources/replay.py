"""Batches from a rollout file, in place of an engine."""

import functools
import hashlib
from pathlib import Path

from megatron_grpo.config import Config
from megatron_grpo.config.schema import RunLength
from megatron_grpo.families import Architecture
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.metrics.reporter import Listener
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Batch, GroupSummary
from megatron_grpo.rollout.files import RolloutFile
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.failures import FailureWatch
from megatron_grpo.rollout.sources.metrics import RolloutMetrics
from megatron_grpo.sampling.controller import Outcome, group_bound
from megatron_grpo.sampling.messages import Verdict
from megatron_grpo.state import SavedState


class ReplaySource(BatchSource):
    """Trains on recorded rollouts. Each step stands alone: it takes the first of its groups that pass the filter."""

    def __init__(
        self,
        path: Path,
        config: Config,
        model: Architecture,
        processor: ImageProcessor | None,
        world: World,
        report: Listener,
    ) -> None:
        self._sampling = config.sampling
        self._batch_size = config.rollout.prompts_per_step
        self._world = world
        self._file = RolloutFile(path, config, model, processor)
        self._metrics = RolloutMetrics(config)
        self._failures = FailureWatch(config.scoring, config.sampling, config.needs_rewards, report.notice)
        self.length = RunLength(self._file.steps)
        self.limits = self._file.limits
        self.digest = world.from_first_rank(functools.partial(_file_digest, path, self._file.image_digests), str)

        short_steps = self._file.short_steps
        if short_steps:
            report.notice(
                f"{len(short_steps)} steps in {path} have fewer groups than rollout.prompts_per_step. "
                f"The first is step {short_steps[0]}"
            )

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        bound = group_bound(self._sampling, self._batch_size)
        offsets = self._file.offsets[step][:bound]
        outcome, summaries = self._filter(offsets)

        # The ranks take the batch's groups in turn, and each reads its own again.
        positions = outcome.batch
        held = {}
        for index in range(self._world.rank, len(positions), self._world.size):
            held[index] = self._file.read(offsets[positions[index]])

        stop_reason = self._failures.check_step(outcome, summaries.values(), [], last=step == self.length.steps)
        batch = Batch([summaries[position] for position in positions], held, stop_reason=stop_reason)
        return batch, self._metrics.of_step(outcome, summaries)

    def _filter(self, offsets: list[int]) -> tuple[Outcome, dict[int, GroupSummary]]:
        """What the controller would make of the groups at these offsets, and their summaries by position."""
        summaries = {}
        useful = []
        for position, offset in enumerate(offsets):
            group = self._file.read(offset, with_files=False)
            summaries[position] = group.summary()
            if self._metrics.filter.judge(position, group).verdict is Verdict.USEFUL:
                useful.append(position)

        exhausted = len(useful) < self._batch_size
        outcome = Outcome(version=0, exhausted=exhausted, counted=list(summaries), useful=len(useful))
        skips_step = exhausted and self._sampling.dynamic and self._sampling.on_exhausted != "train"
        if not skips_step:
            outcome.fresh = useful[: self._batch_size]
        return outcome, summaries

    def state_dict(self) -> dict[str, object]:
        return self._metrics.state_dict() | self._failures.state_dict()

    def load_state_dict(self, saved: SavedState) -> None:
        self._metrics.load_state_dict(saved)
        self._failures.load_state_dict(saved)


def _file_digest(path: Path, image_digests: list[str]) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update("".join(image_digests).encode())
    return digest.hexdigest()
