"""Gather a sharded model's weights under Hugging Face's names, for the engine and the export."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_grpo.config.architecture import Architecture
from megatron_grpo.model.weights import mapping
from megatron_grpo.model.weights.mapping import Entry
from megatron_grpo.model.weights.shards import Shard


def stream_weights(
    shards: Sequence[Shard], model: Architecture, layer_stages: Sequence[int], bucket_bytes: float
) -> Iterator[tuple[str, Tensor]]:
    """Whole Hugging Face tensors on every rank, a bucket at a time. All ranks must read to the end."""
    tensor_group = parallel_state.get_tensor_model_parallel_group()
    pipeline_group = parallel_state.get_pipeline_model_parallel_group()
    expert_group = parallel_state.get_expert_model_parallel_group()
    ranks, stages = tensor_group.size(), pipeline_group.size()
    own = {shard.entry.place: shard.values for shard in shards}
    like = shards[0].parameter.detach()
    stage_of = {-1: 0, **dict(enumerate(layer_stages)), model.layers: stages - 1}

    def owner(entry: Entry) -> tuple[int, int | None]:
        holder = None if entry.expert is None else entry.expert * expert_group.size() // model.experts
        return stage_of[entry.layer], holder

    for bucket in _buckets(mapping.entries(model, ranks), owner, bucket_bytes / like.element_size()):
        stage, holder = owner(bucket[0])
        if ranks == stages == 1 and (holder is None or expert_group.size() == 1):  # Nothing travels, so none is copied.
            yield from (source for entry in bucket for source in entry.to_sources([own[entry.place]]))
            continue
        sizes = [math.prod(entry.shard_shape(ranks)) for entry in bucket]
        if stage == pipeline_group.rank() and holder in (None, expert_group.rank()):
            flat = torch.cat([own[entry.place].flatten() for entry in bucket])
        else:
            flat = like.new_empty(sum(sizes))
        if holder is not None and expert_group.size() > 1 and stage == pipeline_group.rank():
            dist.broadcast(flat, group=expert_group, group_src=holder)
        if stages > 1:
            dist.broadcast(flat, group=pipeline_group, group_src=stage)
        gathered = [flat]
        if ranks > 1 and holder is None:
            gathered = [torch.empty_like(flat) for _ in range(ranks)]
            dist.all_gather(gathered, flat, group=tensor_group)
        for entry, *parts in zip(bucket, *(part.split(sizes) for part in gathered), strict=True):
            yield from entry.to_sources([part.view(entry.shard_shape(ranks)) for part in parts])


def _buckets(table: list[Entry], owner: Callable[[Entry], object], elements: float) -> Iterator[list[Entry]]:
    """Runs of entries with one owner that fit a bucket when gathered."""
    bucket: list[Entry] = []
    filled = 0
    for entry in table:
        size = math.prod(entry.shard_shape(1))
        if bucket and (owner(entry) != owner(bucket[0]) or filled + size > elements):
            yield bucket
            bucket, filled = [], 0
        bucket.append(entry)
        filled += size
    yield bucket
