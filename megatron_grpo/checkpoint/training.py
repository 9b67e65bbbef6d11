"""The policy, the optimizer and the reference in a checkpoint. Each rank writes and reads only what it holds."""

from collections.abc import Iterator

import torch
from megatron.core import parallel_state

from megatron_grpo.checkpoint.stored_weights import MASTER, MegatronWeights
from megatron_grpo.model.optimizer import Optimizer
from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.model.vision.optimizer import MOMENTS
from megatron_grpo.model.weights.mapping import CheckpointChunk

REFERENCE = "reference."
"""The prefix of the keys of a reference that has moved from the initial weights."""

_OPTIMIZER_STATE = "optimizer.state.{}."


def training_chunks(
    optimizer: Optimizer, reference: ShardedModel | None, adapter_only: bool
) -> Iterator[CheckpointChunk]:
    """This rank's part of a checkpoint's tensors. All ranks' parts together cover each tensor exactly once.

    The distributed optimizer gives each rank ranges of the flattened shards. The same ranges decide who writes which
    weights, so all ranks write about as much. With `adapter_only`, the frozen base is left out.
    """
    if not adapter_only:
        yield from _frozen_chunks(optimizer)

    tp_group = parallel_state.get_tensor_model_parallel_group()
    reference_values = {}
    if reference is not None:
        reference_values = {shard.mapping.place: shard.values for shard in reference.shards}

    for shard, start, master, state in optimizer.ranges():
        if shard.is_copy:
            continue
        end = start + master.numel()

        by_prefix = {"": shard.values.view(-1)[start:end]}
        if shard.parameter.dtype != master.dtype:
            by_prefix[MASTER] = master
        if optimizer.updates:  # Before its first update, Adam has no moments.
            for name in MOMENTS:
                by_prefix[_OPTIMIZER_STATE.format(name)] = state[name]
        if reference is not None:
            by_prefix[REFERENCE] = reference_values[shard.mapping.place].view(-1)[start:end]

        for prefix, flat in by_prefix.items():
            yield from shard.mapping.chunks(flat, tp_group.rank(), tp_group.size(), start, prefix)


def _frozen_chunks(optimizer: Optimizer) -> Iterator[CheckpointChunk]:
    """Frozen weights are in none of the optimizer's ranges, so the first data-parallel rank writes them."""
    tp_group = parallel_state.get_tensor_model_parallel_group()
    for shard in optimizer.shards:
        if shard.mapping.trained or shard.is_copy:
            continue
        if shard.mapping.expert is None:
            dp_rank = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        else:
            dp_rank = parallel_state.get_expert_data_parallel_rank()
        if dp_rank == 0:
            yield from shard.mapping.chunks(shard.values.view(-1), tp_group.rank(), tp_group.size())


@torch.no_grad()
def restore_optimizer(optimizer: Optimizer, saved: MegatronWeights, updates: int) -> None:
    """Read this rank's ranges of the master weights and of Adam's moments, as they were after so many `updates`."""
    tp_group = parallel_state.get_tensor_model_parallel_group()
    # A checkpoint of a run in float32 has no master weights apart from the weights themselves.
    master_prefix = MASTER if saved.has(MASTER) else ""

    optimizer.reset(updates)
    for shard, start, master, state in optimizer.ranges():
        by_prefix = {}
        if updates:
            for name in MOMENTS:
                by_prefix[_OPTIMIZER_STATE.format(name)] = state[name]
        if shard.parameter.dtype != master.dtype:
            by_prefix[master_prefix] = master

        for prefix, flat in by_prefix.items():
            saved.fill(shard.mapping, flat, tp_group.rank(), tp_group.size(), start, prefix)
