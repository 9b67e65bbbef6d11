"""The training phase: from a batch of scored groups to new weights."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np
import torch
from torch import Tensor

from megatron_grpo.checkpoint.resume import SavedRun
from megatron_grpo.checkpoint.stored_weights import Weights
from megatron_grpo.checkpoint.training import REFERENCE, policy_reader, restore_optimizer, training_pieces
from megatron_grpo.errors import GRPOError
from megatron_grpo.launch.job import Job
from megatron_grpo.model.fp8.delayed_scaling import DelayedScales, History
from megatron_grpo.model.layers.aux_loss import RouterAuxLoss
from megatron_grpo.model.layers.logprobs import Scores
from megatron_grpo.model.offload import OffloadedState
from megatron_grpo.model.optimizer import Optimizer
from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.model.weights.mapping import CheckpointChunk
from megatron_grpo.objective.dpo import dpo_loss
from megatron_grpo.objective.loss import Update, microbatch_loss, old_policy_sums
from megatron_grpo.objective.schedule import learning_rate
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.records import Batch, Group
from megatron_grpo.training.minibatch import Minibatch, build_minibatches, pack_probes


class LearnerState(msgspec.Struct):
    updates: int
    skipped_in_a_row: int
    fp8_history: History = {}


class Learner:
    def __init__(self, job: Job, world: World, initial: Weights, saved: SavedRun | None) -> None:
        self._job, self._config, self._world = job, job.config, world
        build = functools.partial(ShardedModel, job.config, job.architecture, device=world.device)
        self.policy = build(policy_reader(saved.weights) if saved else initial.read)
        self.optimizer = Optimizer(self.policy, job.config.optimizer)
        self.reference, self._reference_moved = None, False
        if job.config.loss.beta and saved and saved.weights.has(REFERENCE):
            self.reference, self._reference_moved = build(functools.partial(saved.weights.read, prefix=REFERENCE)), True
        elif job.config.loss.beta:
            self.reference = build(initial.read)
        self._balance = None
        if job.config.loss.router_aux_loss_coef:
            self._balance = RouterAuxLoss(self.policy.layers(), job.architecture.experts, world.device)
        state: LearnerState = saved.part("learner", LearnerState) if saved else LearnerState(0, 0)
        self._skipped_in_a_row = state.skipped_in_a_row
        if saved:
            restore_optimizer(self.optimizer, saved.weights, state.updates)
        self._scales = None
        if job.config.model.fp8 == "delayed":
            others = [self.reference] if self.reference else []
            self._scales = DelayedScales(self.policy, others, world, state.fp8_history)

    def state(self) -> LearnerState:
        return LearnerState(
            self.optimizer.updates, self._skipped_in_a_row, self._scales.history if self._scales else {}
        )

    def pieces(self) -> Iterator[CheckpointChunk]:
        return training_pieces(self.optimizer, self.reference if self._reference_moved else None)

    def offload(self, offloader: OffloadedState) -> None:
        """Take all but the policy's weights off the device."""
        reference = self.reference.parameters() if self.reference else ()
        offloader.offload([*self.optimizer.state_tensors(), *reference], self.optimizer.gradient_buffers())

    def learn(self, step: int, batch: Batch, beta: float) -> dict[str, float]:
        """Run a step's updates. Each figure is the mean over them, the same on every rank."""
        if not batch.summaries:
            return {"loss": 0.0, "grad_norm": 0.0}
        minibatches = build_minibatches(batch, beta, self._job, self._world, self.policy)
        if self._scales and not self._scales.started:
            self._scales.start(functools.partial(self._trial_pass, minibatches[0]))
        probed = self._probe_sums(batch.probes) if batch.probes else []
        self._score_before_updates(minibatches)
        settings = self._config.optimizer
        per_step = settings.steps_per_generation * settings.num_iterations
        results = []
        for number, minibatch in enumerate(minibatches * settings.num_iterations, start=(step - 1) * per_step):
            results.append(self._update(minibatch, learning_rate(settings, number, per_step * self._config.max_steps)))
        self.optimizer.gather_weights()
        if self._scales:
            self._scales.end_step()
        done = [result for result in results if result]
        names = dict.fromkeys(name for result in done for name in result)
        return {
            "loss": 0.0,
            **{name: statistics.fmean(result.get(name, 0.0) for result in done) for name in names},
            **self._old_policy_metrics(minibatches, probed),
            **self._work(minibatches),
            "skipped_updates": len(results) - len(done),
        }

    def move_reference(self, share: float) -> None:
        if self.reference:
            self.reference.move_toward(self.policy, share)
            self._reference_moved = True

    def _work(self, minibatches: list[Minibatch]) -> dict[str, float]:
        """The completion tokens trained on, and the FLOPs that the step's passes need at the least."""
        passes, flops = self._config.optimizer.num_iterations, 0.0
        for number, minibatch in enumerate(minibatches):
            learning, whole = minibatch.flops
            flops += passes * (whole + 2 * learning) + whole * (bool(self.reference) + bool(number))
        return {"train_tokens": passes * sum(each.update.tokens for each in minibatches), "train_flops": flops}

    def _trial_pass(self, minibatch: Minibatch) -> None:
        """A pass that changes no weight, with gradients as large as an advantage of 1 gives."""
        if self.reference:
            self.reference.score(minibatch.packs)
        tokens = max(1, minibatch.update.tokens)
        self.optimizer.zero_grad()
        self.policy.backpropagate(minibatch.packs, lambda _, scores: (scores.logprobs.sum() / tokens, None))

    def _score_before_updates(self, minibatches: list[Minibatch]) -> None:
        """Only the last stage gets scores. The first update's own forward pass supplies its old log-probs."""
        for number, minibatch in enumerate(minibatches):
            if self.reference:
                for index, (logprobs, *_) in enumerate(self.reference.score(minibatch.packs)):
                    minibatch.tokens[index].reference_logprobs = logprobs
            if number:
                for index, (logprobs, *_) in enumerate(self.policy.score(minibatch.packs)):
                    minibatch.tokens[index].old_logprobs = logprobs

    def _update(self, minibatch: Minibatch, rate: float) -> dict[str, float] | None:
        """One optimizer update and its figures, or None if it was skipped."""
        update = self._with_entropy_threshold(minibatch)

        def loss(index: int, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
            tokens = minibatch.tokens[index]
            if tokens.old_logprobs is None:
                tokens.old_logprobs = scores.logprobs.detach()
            if self._config.loss.loss_type == "dpo":
                return dpo_loss(update, tokens, *scores)
            return microbatch_loss(self._config.loss, update, tokens, scores.logprobs, scores.entropy)

        weight = self._config.loss.router_aux_loss_coef
        imbalance = self._balance.count(lambda: self.policy.score(minibatch.packs), weight) if self._balance else None
        idle = minibatch.packs[minibatch.learning :]
        scored = enumerate(self.policy.score(idle) if idle else [], minibatch.learning)
        idle_parts = [loss(index, scores)[1] for index, scores in scored]
        self.optimizer.zero_grad()
        figures = self._total(self.policy.backpropagate(minibatch.packs[: minibatch.learning], loss) + idle_parts)
        if imbalance is not None:
            figures |= {"aux_loss": imbalance, "loss": figures["loss"] + weight * imbalance}
        norm = self.optimizer.step(rate)
        if math.isfinite(norm):
            self._skipped_in_a_row = 0
            return {**figures, "grad_norm": norm, "learning_rate": rate}
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self._config.guards.max_nonfinite_updates:
            raise GRPOError(
                f"the gradient was not finite in {self._skipped_in_a_row} updates in a row "
                "(guards.max_nonfinite_updates). Check the rewards' scale, the learning rate and any loss.function"
            )
        return None

    def _with_entropy_threshold(self, minibatch: Minibatch) -> Update:
        """The top-entropy mask needs a quantile over the whole update, and so a forward pass before it."""
        share = self._config.loss.top_entropy_quantile
        if share == 1 or not minibatch.update.tokens:
            return minibatch.update
        scores = self.policy.score(minibatch.packs)
        own = torch.cat([each.entropy for each in scores]).cpu().numpy().tobytes() if self.policy.reports else b""
        entropies = np.frombuffer(b"".join(self._world.all_gather_object(own, bytes)), dtype=np.float32)
        threshold = float(np.float32(np.quantile(entropies, 1 - share)))
        count = int((entropies >= threshold).sum())
        return dataclasses.replace(minibatch.update, entropy_threshold=threshold, entropy_tokens=count)

    def _probe_sums(self, probes: list[Group]) -> list[dict[str, float]]:
        """What these add to the mismatch, on the last stage."""
        packs, recorded = zip(*pack_probes(probes, self._job, self.policy), strict=True)
        scored = zip(self.policy.score(packs), recorded, strict=False)
        gaps = [(scores.logprobs.cpu() - torch.tensor(theirs)).abs() for scores, theirs in scored]
        return [{"mismatch": float(gap.sum()), "mismatch/count": len(gap)} for gap in gaps]

    def _old_policy_metrics(self, minibatches: list[Minibatch], probed: list[dict[str, float]]) -> dict[str, float]:
        trained = (old_policy_sums(tokens, self._config.loss) for each in minibatches for tokens in each.tokens)
        sums = self._total(itertools.chain(trained, probed))
        means = {name: sums[name] / sums[f"{name}/count"] for name in sums if sums.get(f"{name}/count")}
        metrics = {"logit_margin": means["above"] - means["below"] if {"above", "below"} <= means.keys() else 0.0}
        if "mismatch" in means and not self._config.completion_columns:
            metrics["rollout/logprob_mismatch"] = means["mismatch"]
        if "weight" in means and self._config.loss.loss_type != "dpo":
            effective = sums["weight"] ** 2 / sums["square"] if sums["square"] else 0.0  # Kish's
            metrics["rollout/masked_share"], metrics["rollout/effective_sample_size"] = means["masked"], effective
            metrics["rollout/effective_sample_share"] = effective / sums["weight/count"]
        return metrics

    def _total(self, parts: Iterable[Mapping[str, Tensor | float]]) -> dict[str, float]:
        """Add up over micro-batches and data ranks. `parts` is read only on the ranks that report."""
        sums: Counter[str] = Counter()
        if self.policy.reports:
            for part in parts:
                sums.update({name: float(value) for name, value in part.items()})
        return self._world.all_reduce_sum(dict(sums))
