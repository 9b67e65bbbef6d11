"""megatron-core's DDP and distributed AdamW around a policy, and the learning rate's schedule."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from megatron_grpo.compat.megatron import allow_all_gather, fused_adam, owned_range, use_torch_adam
from megatron_grpo.config import training
from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.model.trials.others import fused_adam_works
from megatron_grpo.model.weights.shards import Shard

MOMENTS = ("exp_avg", "exp_avg_sq")


class Range(NamedTuple):
    """This rank's part of a flattened shard. Over the data and context ranks, the parts cover it once."""

    shard: Shard
    start: int
    master: torch.Tensor
    state: dict[str, torch.Tensor]
    """Views of Adam's moments. There are none before the first update."""


def _sum_gradients(modules: list[torch.nn.Module], _tokens: torch.Tensor, **options: Any) -> None:
    finalize_model_grads(modules, None, **options)


class Optimizer:
    def __init__(self, policy: ShardedModel, settings: training.OptimizerConfig) -> None:
        self._settings, self.shards = settings, policy.shards
        self.updates = 0
        """Adam's step count."""
        config = policy.megatron_config
        self._has_masters = config.bf16
        overlap = self._overlap = policy.kernels.overlap
        overlaps = {"overlap_grad_reduce": overlap, "overlap_param_gather": overlap}
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True, **overlaps)
        self._wrappers = [DistributedDataParallel(config, ddp, chunk) for chunk in policy.chunks]
        policy.modules = list(self._wrappers)
        config.finalize_model_grads_func = _sum_gradients
        if overlap:  # Gradients are summed only after the last micro-batch.
            pauses = [wrapper.no_sync for wrapper in self._wrappers]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        adam = OptimizerConfig(
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.adam_beta1,
            adam_beta2=settings.adam_beta2,
            adam_eps=settings.adam_epsilon,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )
        if fused_adam() and not fused_adam_works():
            use_torch_adam()
        self._optimizer = get_megatron_optimizer(adam, self._wrappers)
        for group in self._optimizer.param_groups:
            # megatron leaves this to its own scheduler. The factor is 0 for norms and biases.
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's AdamW, where neither Transformer Engine nor Apex is installed
                group["fused"] = True
        # One optimizer for the experts and one for the rest, where this rank has such parameters.
        self._parts = [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]
        library = type(self._parts[0].optimizer).__module__.partition(".")[0] if self._parts else "none"
        self.adam = {"transformer_engine": "Transformer Engine", "apex": "Apex"}.get(library, library)

    def zero_grad(self) -> None:
        for wrapper in self._wrappers:
            wrapper.zero_grad_buffer()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Clip and update, and return the norm before clipping. If that is not finite, nothing changes."""
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if math.isfinite(norm):
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            if 0 < (limit := self._settings.max_grad_norm) < norm:
                # In place. Without Transformer Engine or Apex, megatron's clipping copies each gradient.
                masters = [master for master, _ in self._masters()]
                torch.nn.utils.clip_grads_with_norm_(masters, limit, torch.tensor(norm))
            self._optimizer.step_with_ready_grads()
            self.updates += 1
            for wrapper in self._wrappers if self._overlap else ():
                allow_all_gather(wrapper)
        return norm

    def gather_weights(self) -> None:
        """With overlap, an update reaches the other data ranks only in the next forward pass, or here."""
        for wrapper in self._wrappers if self._overlap else ():
            wrapper.start_param_sync(force_sync=True)

    def state_tensors(self) -> Iterator[torch.Tensor]:
        """The moments, and the master weights where they are apart from the model's."""
        for master, state in self._masters():
            yield from (state[name] for name in MOMENTS if name in state)
            if self._has_masters:
                yield master

    def gradient_buffers(self) -> list[torch.Tensor]:
        return [buffer.grad_data for ddp in self._wrappers for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers)]

    def ranges(self) -> Iterator[Range]:
        for part in self._parts:
            for shard in self.shards:
                if place := part.model_param_group_index_map.get(shard.parameter):
                    master = part.optimizer.param_groups[place[0]]["params"][place[1]]
                    owned, size = owned_range(part, shard.parameter), shard.values.numel()
                    first = (shard.slot or 0) * size
                    start, stop = max(owned.start, first), min(owned.end, first + size)
                    span, state = slice(start - owned.start, stop - owned.start), part.optimizer.state[master]
                    if start < stop:
                        moments = {name: state[name][span] for name in MOMENTS if name in state}
                        yield Range(shard, start - first, master.detach()[span], moments)

    def reset(self, updates: int = 0) -> None:
        """Zero Adam's moments, and set its step count. The master weights stay."""
        self.updates = updates
        counts_by_parameter = all(isinstance(part.optimizer, torch.optim.Adam) for part in self._parts)
        for master, state in self._masters():
            state.update({name: torch.zeros_like(master) for name in MOMENTS})
            if counts_by_parameter:
                state["step"] = master.new_tensor(updates)
        if not counts_by_parameter:  # The fused Adams of Transformer Engine and Apex
            for group in self._optimizer.param_groups:
                group["step"] = updates

    def _masters(self) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
        """This rank's float32 part of each parameter, with Adam's own state for it."""
        for adam in (part.optimizer for part in self._parts):
            yield from ((master, adam.state[master]) for group in adam.param_groups for master in group["params"])


def learning_rate(settings: training.OptimizerConfig, update: int, updates: int) -> float:
    """The rate for `update`, counted from 0, of `updates` in all. As in transformers, warm-up starts at 0."""
    warmup = settings.warmup_steps or math.ceil(updates * settings.warmup_ratio)
    if update < warmup:
        return settings.learning_rate * update / warmup
    progress = (update - warmup) / (updates - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    if (factor := factors.get(settings.lr_scheduler_type)) is None:
        return settings.learning_rate
    return settings.min_lr + (settings.learning_rate - settings.min_lr) * factor
