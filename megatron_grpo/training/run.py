"""The parts of a training run, built anew or from a checkpoint, and saved together."""

import random
import time
from collections.abc import Mapping
from typing import Any, TextIO

import numpy as np
import torch

from megatron_grpo.checkpoint.disk import flush
from megatron_grpo.checkpoint.export import export
from megatron_grpo.checkpoint.model_files import ModelFiles
from megatron_grpo.checkpoint.resume import Origin, open_run
from megatron_grpo.checkpoint.saver import Saver
from megatron_grpo.checkpoint.stored_weights import open_weights
from megatron_grpo.compat.processor import matmul_types
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.signals import stop_cause
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.metrics.speed import matmul_rate
from megatron_grpo.model.kernels import choose_kernels, describe
from megatron_grpo.model.offload import OffloadedState
from megatron_grpo.objective.guards import Guards
from megatron_grpo.parallel.bridge import Bridge
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.colocated import ColocatedSource
from megatron_grpo.rollout.sources.offline import OfflineSource
from megatron_grpo.rollout.sources.remote import RemoteSource
from megatron_grpo.rollout.sources.replay import ReplaySource
from megatron_grpo.sampling.exhaustion import ExhaustionCheck
from megatron_grpo.training.learner import Learner


class Run:
    def __init__(self, job: Job, world: World, bridge: Bridge | None, watchdog: Watchdog, console: TextIO) -> None:
        config = job.config
        self._job, self._world = job, world
        self.report = Reporter(config, console, active=world.rank == 0)
        kernels = choose_kernels(config)
        initial = open_weights(job.model_folder, job.architecture, world.rank, world.size)
        fingerprint = world.all_gather_object(initial.fingerprint() if world.rank == 0 else "", str)[0]
        self._origin = Origin(fingerprint, public_settings(config))
        saved = open_run(job, world, fingerprint, self.report.notice)
        self.steps_done = saved.step if saved else 0
        self.report.start(world.device.type, self.steps_done, job.config_file)

        self.source: BatchSource
        if config.rollout.replay:
            self.source = ReplaySource(job, world, self.report, saved)
        elif config.completion_columns:
            self.source = OfflineSource(job, world, self.report, saved)
        elif bridge:
            self.source = RemoteSource(bridge, self.report, saved)
        else:
            self.source = ColocatedSource(job, world, watchdog, self.report, saved)
        self._offloader = OffloadedState() if kernels.offload else None
        self._engine_is_current = False
        self.turn_to_trainer()
        self.learner = Learner(job, world, initial, saved)
        self.report.notice(describe(kernels, config, self.learner.optimizer.adam))
        guards = saved.part("guards", dict[str, Any]) if saved else {}
        if not (saved and config.guards.adaptive_kl_target and "loss.beta" not in saved.changes):
            guards["beta"] = config.loss.beta
        self.guards = Guards(config.guards, **guards)
        self.exhaustion = ExhaustionCheck(config, saved.part("empty_steps", list[dict[str, float]]) if saved else None)
        self._files = ModelFiles.of(job) if world.rank == 0 else None
        self._saver = Saver(job, world, self._files)
        with matmul_types(config.model.dtype):
            rate = 1e12 * (config.profile.peak_tflops or 0) or matmul_rate(
                world.device, getattr(torch, config.model.dtype)
            )
        self.peak_flops = sum(world.all_gather_object(rate, float))
        self._step_start, self._longest_step = time.monotonic(), 0.0

    def turn_to_engine(self) -> None:
        """Make room for the engine, and give it the policy's weights, unless it has them."""
        if not self._engine_is_current:
            if self._offloader:
                self.learner.offload(self._offloader)
            self.source.load_weights(self.learner.policy.stream_weights())
            self._engine_is_current = True

    def turn_to_trainer(self) -> None:
        """Call before the optimizer or the reference is touched. The engine then needs its weights again."""
        if self._offloader:
            self.source.sleep()
            self._offloader.restore()
        self._engine_is_current = False

    def evaluate(self, steps_done: int) -> dict[str, float]:
        if not self._job.config.eval.datasets:
            return {}
        self.turn_to_engine()
        return self.source.evaluate(steps_done)

    def begin(self, step: int) -> None:
        self._step_start = time.monotonic()
        # A user's functions may draw random numbers. Seeded by the step, they draw the same after a resume.
        seed = random.Random(f"{self._job.config.seed}/{step}").getrandbits(32)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def interruption(self) -> str | None:
        """Why the job must save and stop now, if any rank has a reason."""
        settings = self._job.config.checkpoint
        self._longest_step = max(self._longest_step, time.monotonic() - self._step_start)
        # Another step, a save that may be under way, and the last save.
        needed = self._longest_step + 2 * self._saver.seconds + 60 * settings.margin_minutes
        cause = stop_cause(self._job.deadline, needed) if settings.save else None
        return next(filter(None, self._world.all_gather_object(cause, str | None)), None)

    def checkpoint(self, step: int, scores: Mapping[str, float], last: bool) -> None:
        """Start a save if one is due, or if this step is the job's `last`."""
        score = scores.get("eval/reward")
        if not (self._job.config.checkpoint.save and (last or self._saver.due(step, score))):
            return
        self.turn_to_trainer()
        parts = self.source.parts()
        if self._world.rank == 0:
            parts |= {"origin": self._origin, "learner": self.learner.state(), "guards": self.guards.state()}
            parts |= {"empty_steps": self.exhaustion.empty_steps}
            for path in self.report.logs:  # They must not fall behind the checkpoint if the machine fails.
                if path.exists():
                    flush(path)
        self._saver.save(step, score, self.learner.pieces(), parts)

    def suspend(self, step: int, cause: str) -> str:
        self._saver.wait()
        message = f"Saved and stopped after step {step}, because {cause}. The same command resumes the run."
        self.report.finish(message)
        self._close()
        return message

    def finish(self) -> None:
        """Write `hf/`, even if the last checkpoint, which is several times as large, could not be written."""
        job = self._job
        try:
            self._saver.wait()
        finally:
            tensors = self.learner.policy.stream_weights()
            if self._files:
                export(tensors, self._files, job.config.output_dir / "hf")
            for _ in tensors:  # The other ranks take part in each bucket's collectives.
                pass
            self._world.barrier()  # No rank ends the job before the model is written.
        self.report.finish(f"The model is in {job.config.output_dir / 'hf'}")
        self._close()

    def _close(self) -> None:
        """The run's work is on disk by now, so a failure here must not change its exit status."""
        try:
            if self._offloader and not self._engine_is_current:  # The engine must wake to close, and needs the room.
                self.learner.offload(self._offloader)
            self.source.close()
        except Exception as error:
            self.report.notice(f"warning: the engine did not shut down cleanly: {type(error).__name__}: {error}")
