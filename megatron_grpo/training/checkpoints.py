"""A run's checkpoints as the loop sees them: where it starts, what is saved, and when."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from megatron_grpo.checkpoint.disk import flush
from megatron_grpo.checkpoint.distributed_export import DistributedExport
from megatron_grpo.checkpoint.model_files import ModelFiles
from megatron_grpo.checkpoint.resume import Origin, open_run
from megatron_grpo.checkpoint.saver import Saver
from megatron_grpo.checkpoint.stored_weights import MegatronWeights, Weights
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.signals import stop_cause
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.model.weights.local import LocalShards
from megatron_grpo.model.weights.mapping import CheckpointChunk
from megatron_grpo.parallel.world import World
from megatron_grpo.state import Stateful


class Checkpoints:
    def __init__(self, job: Job, world: World, initial: Weights, report: Reporter) -> None:
        self._job, self._settings, self._world, self._logs = job, job.config.checkpoint, world, report.logs
        self._initial = initial
        self._origin = Origin(world.from_first_rank(initial.fingerprint, str), public_settings(job.config))
        self._saved = open_run(job, world, self._origin.fingerprint, report.notice)
        self.step = self._saved.step if self._saved else 0
        """The latest step that has begun, in this job or an earlier one."""
        self.weights = MegatronWeights(self._saved.folder, job.architecture) if self._saved else None
        self._step_start = self._longest_step = 0.0

    def track(self, *parts: Stateful) -> None:
        """Load these parts' state from the checkpoint that the run resumes from, and save it in every later one."""
        self._parts, self._files = parts, ModelFiles.of(self._job) if self._world.rank == 0 else None
        self.saver = Saver(self._job, self._world, self._files, self._initial)
        if self._saved:
            for part in parts:
                part.load_state_dict(self._saved)

    def steps(self, last: int) -> Iterator[int]:
        """The steps still to do. Each is timed, for the time limit."""
        if self.step > last:
            raise InputError(f"num_train_epochs gives {last} steps, but the run is already at step {self.step}")
        while self.step < last:
            self.step, self._step_start = self.step + 1, time.monotonic()
            yield self.step

    def interruption(self) -> str | None:
        """Why the job must save and stop after this step, if any rank has a reason."""
        self._longest_step = max(self._longest_step, time.monotonic() - self._step_start)
        # Another step, a save that may be under way, and the last save.
        needed = self._longest_step + 2 * self.saver.seconds + 60 * self._settings.margin_minutes
        cause = stop_cause(self._job.deadline, needed) if self._settings.save else None
        return next(filter(None, self._world.all_gather_object(cause, str | None)), None)

    def due(self, scores: Mapping[str, float], last: bool) -> bool:
        """Whether to save after this step, which may be the job's `last`."""
        return self._settings.save and (last or self.saver.due(self.step, scores.get("eval/reward")))

    def save(self, scores: Mapping[str, float], chunks: Iterable[CheckpointChunk]) -> None:
        records = {name: record for part in self._parts for name, record in part.state_dict().items()}
        for path in self._logs:  # They must not fall behind the checkpoint if the machine fails.
            if self._world.rank == 0 and path.exists():
                flush(path)
        self.saver.save(self.step, scores.get("eval/reward"), chunks, records | {"origin": self._origin})

    def export(self, shards: LocalShards) -> Path:
        """Write `hf/` and any `adapter/`, even if the last checkpoint, which may be larger, could not be written."""
        target = self._job.config.output_dir / "hf"
        try:
            self.saver.wait()
        finally:
            DistributedExport(self._job, self._world, self._initial).write(shards, self._files, target)
        return target
