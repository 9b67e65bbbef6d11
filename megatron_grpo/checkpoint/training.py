"""The policy, the optimizer and the reference in a checkpoint. Each rank writes and reads only what it holds."""

from collections.abc import Iterator

import torch
from megatron.core import parallel_state

from megatron_grpo.checkpoint.stored_weights import MASTER, MegatronWeights
from megatron_grpo.model.optimizer import MOMENTS, Optimizer
from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.model.weights.mapping import CheckpointChunk

REFERENCE = "reference."


def training_chunks(
    optimizer: Optimizer, reference: ShardedModel | None, adapter_only: bool
) -> Iterator[CheckpointChunk]:
    """The optimizer's ranges also decide who writes which weights, so all ranks write about as much."""
    group = parallel_state.get_tensor_model_parallel_group()
    anchors = {shard.mapping.place: shard.values for shard in reference.shards} if reference else {}
    dense_copy = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    # Frozen weights are in no range, so their first copy is written, unless they are an adapter's base.
    for shard in () if adapter_only else optimizer.shards:
        copy = dense_copy if shard.mapping.expert is None else parallel_state.get_expert_data_parallel_rank()
        if not (shard.mapping.trained or shard.is_copy or copy):
            yield from shard.mapping.chunks(shard.values.view(-1), group.rank(), group.size())
    for shard, start, master, state in optimizer.ranges():
        if shard.is_copy:
            continue
        mapping, span = shard.mapping, slice(start, start + master.numel())
        ranges = {"": shard.values.view(-1)[span]}
        if shard.parameter.dtype != master.dtype:
            ranges[MASTER] = master
        if optimizer.updates:
            ranges |= {f"optimizer.state.{name}.": state[name] for name in MOMENTS}
        if reference:
            ranges[REFERENCE] = anchors[mapping.place].view(-1)[span]
        for prefix, flat in ranges.items():
            yield from mapping.chunks(flat, group.rank(), group.size(), start, prefix)


@torch.no_grad()
def restore_optimizer(optimizer: Optimizer, saved: MegatronWeights, updates: int) -> None:
    group = parallel_state.get_tensor_model_parallel_group()
    optimizer.reset(updates)
    for shard, start, master, state in optimizer.ranges():
        ranges = {f"optimizer.state.{name}.": state[name] for name in MOMENTS if updates}
        if shard.parameter.dtype != master.dtype:
            ranges[MASTER if saved.has(MASTER) else ""] = master
        for prefix, flat in ranges.items():
            saved.fill(shard.mapping, flat, group.rank(), group.size(), start, prefix)
