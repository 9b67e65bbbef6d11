"""Run one rank's real training phase and weight sync on the meta device, with torch's fake process group."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from costs import kernels
from costs.counter import Counter
from megatron_grpo.config import Config
from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.engine.settings import engine_settings
from megatron_grpo.engine.sync import WeightSync
from megatron_grpo.families import Architecture
from megatron_grpo.job.prepare import Job
from megatron_grpo.model import kernel_trial, optimizer
from megatron_grpo.parallel.groups import init_model_parallel
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Batch, Completion, Group
from megatron_grpo.rollout.limits import GroupLimits
from megatron_grpo.training.setup import build_learner


class _LoneRank(World):
    """One rank of many, with nobody to exchange objects with. It holds every group itself."""

    def all_to_all_object(self, outgoing: Sequence[Any], kind: Any) -> list[Any]:
        return [outgoing[self.rank]]

    def all_gather_object(self, item: Any, kind: Any) -> list[Any]:
        if isinstance(item, dict):  # It is by group, and has them all already.
            return [item]
        return [item] * self.size

    def all_reduce(self, metrics: dict[str, float], reduce: Any = sum) -> dict[str, float]:
        """Only the last pipeline stage has the metrics, so on another stage each counts as 1."""
        return collections.defaultdict(lambda: 1.0, metrics)


class _EmptyWeights:
    """Stands for a model's files, and gives tensors that have only a shape."""

    def __init__(self) -> None:
        self.tower_adapter: dict[str, torch.Tensor] = {}

    def reader(self, _dtype: torch.dtype) -> Any:
        return lambda mapping, _rank, ranks: torch.empty(mapping.shard_shape(ranks), device="meta")


class CountedRank:
    """One rank's learner, as from a run's second step on. `counter` must be entered while it is made and used."""

    def __init__(self, config: Config, model: Architecture, rank: int, counter: Counter) -> None:
        self._config = config
        self._model = model
        self._counter = counter
        self.microbatches: collections.Counter[str] = collections.Counter()
        """How many each phase has run."""
        _leave_out_what_needs_a_machine()
        kernels.install_attention(counter)
        _join_fake_group(config.parallel, config.seed, rank)

        folder = Path(config.model.path)
        job = Job(config, model, folder, folder, {}, True, math.inf)
        world = _LoneRank(rank, config.parallel.ranks, torch.device("meta"), None, timedelta())
        self._learner = build_learner(job, world, _EmptyWeights(), None, GroupLimits())
        self._sync = WeightSync.from_trainer(engine_settings(job), config.parallel, world)
        self._learner.policy.optimizer.reset()  # This makes Adam's moments.

        self._name_phase(self._learner.policy.model, "backpropagate", "train")
        self._name_phase(self._learner.policy.model, "score", "score")
        if self._learner.frozen.reference:
            self._name_phase(self._learner.frozen.reference, "score", "reference")

    def train(self, prompt_length: int, completions: int) -> None:
        """One step, on a group for each data rank whose completions are all as long as they may be."""
        random = np.random.default_rng(0)
        group_count = self._config.parallel.data * self._config.optimizer.steps_per_generation
        groups = [self._random_group(random, prompt_length, completions) for _ in range(group_count)]
        batch = Batch([group.summary() for group in groups], dict(enumerate(groups)))
        with self._counter.setting(phase="update"):
            self._learner.learn(1, 1, batch, self._config.loss.beta)

    def sync(self) -> None:
        """The trainer's side of a weight sync to a colocated engine."""
        with self._counter.setting(phase="sync"):
            update = self._sync.update(self._learner.policy.model.local_shards(), version=0)
            # The slices are made as they are taken. Unlike a loop, this holds on to none while the next is made.
            collections.deque(update.slices, maxlen=0)

    def _random_group(self, random: np.random.Generator, prompt_length: int, size: int) -> Group:
        """Its rewards alternate between 0 and 1, so that each completion has a gradient."""
        length = self._config.rollout.max_completion_length
        completions = []
        for member in range(size):
            token_ids = random.integers(self._model.vocab, size=length, dtype=np.int32)
            rewards = {reward.name: float(member % 2) for reward in self._config.rewards}
            logprobs = np.zeros(length, np.float32)
            completions.append(Completion(token_ids, logprobs, finish_reason="stop", rewards=rewards))
        prompt_ids = random.integers(self._model.vocab, size=prompt_length, dtype=np.int32)
        return Group(1, prompt_ids, completions)

    def _name_phase(self, model: Any, method: str, phase: str) -> None:
        """Count all that this method of the model does under `phase`."""
        run: Callable[..., Any] = getattr(model, method)

        def run_in_phase(microbatches: Sequence[Any], *args: Any) -> Any:
            self.microbatches[phase] += len(microbatches)
            with self._counter.setting(phase=phase):
                return run(microbatches, *args)

        setattr(model, method, run_in_phase)


def _leave_out_what_needs_a_machine() -> None:
    """The meta device has no values for a kernel's trial, and a lone rank has nobody to form a gloo group with."""
    kernel_trial.passes_trial = lambda *_, **__: True
    optimizer.get_megatron_optimizer = functools.partial(
        optimizer.get_megatron_optimizer, use_gloo_process_groups=False
    )


def _join_fake_group(parallel: ParallelConfig, seed: int, rank: int) -> None:
    def all_gather_object(gathered: list[Any], item: Any, group: Any = None) -> None:
        gathered[:] = [item] * len(gathered)

    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=parallel.ranks)
    dist.all_gather_object = all_gather_object
    init_model_parallel(parallel, seed, gloo_groups=False)
