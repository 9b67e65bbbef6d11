"""Gather a sharded model's weights under Hugging Face's names, for the weight sync and the export."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_grpo.model.families import Architecture
from megatron_grpo.model.weights.mapping import ParamMapping, param_mappings
from megatron_grpo.model.weights.shards import Shard

_Mappings = list[ParamMapping]


def stream_weights(
    shards: Sequence[Shard], model: Architecture, layer_stages: Sequence[int], bucket_bytes: float, base: bool
) -> Iterator[tuple[str, Tensor]]:
    """The table's whole tensors on every rank, a bucket at a time. All ranks must read to the end.

    Without `base`, they are only the adapter's.
    """
    tensor_group = parallel_state.get_tensor_model_parallel_group()
    pipeline_group = parallel_state.get_pipeline_model_parallel_group()
    expert_group = parallel_state.get_expert_model_parallel_group()
    ranks, stages = tensor_group.size(), pipeline_group.size()
    own = {shard.mapping.place: shard.values for shard in shards}
    like = shards[0].parameter.detach()
    stage_of = {-1: 0, **dict(enumerate(layer_stages)), model.layers: stages - 1}

    def owner(mapping: ParamMapping) -> tuple[int, int | None, torch.dtype]:
        holder = None if mapping.expert is None else mapping.expert * expert_group.size() // model.experts
        return stage_of[mapping.layer], holder, torch.float32 if mapping.buffer else like.dtype

    table = [mapping for mapping in param_mappings(model, ranks) if base or mapping.in_adapter]
    for bucket in _buckets(table, owner, bucket_bytes / like.element_size()):
        stage, holder, dtype = owner(bucket[0])
        if ranks == stages == 1 and (holder is None or expert_group.size() == 1):  # Nothing travels, so none is copied.
            yield from (named for mapping in bucket for named in mapping.to_hf([own[mapping.place].to(dtype)]))
            continue
        sizes = [math.prod(mapping.shard_shape(ranks)) for mapping in bucket]
        if stage == pipeline_group.rank() and holder in (None, expert_group.rank()):
            flat = torch.cat([own[mapping.place].flatten() for mapping in bucket]).to(dtype)
        else:
            flat = like.new_empty(sum(sizes), dtype=dtype)
        if holder is not None and expert_group.size() > 1 and stage == pipeline_group.rank():
            dist.broadcast(flat, group=expert_group, group_src=holder)
        if stages > 1:
            dist.broadcast(flat, group=pipeline_group, group_src=stage)
        gathered = [flat]
        if ranks > 1 and holder is None:
            gathered = [torch.empty_like(flat) for _ in range(ranks)]
            dist.all_gather(gathered, flat, group=tensor_group)
        for mapping, *parts in zip(bucket, *(part.split(sizes) for part in gathered), strict=True):
            yield from mapping.to_hf([part.view(mapping.shard_shape(ranks)) for part in parts])


def _buckets(table: _Mappings, owner: Callable[[ParamMapping], object], elements: float) -> Iterator[_Mappings]:
    """Runs of mappings with one owner that fit a bucket when gathered."""
    bucket: list[ParamMapping] = []
    filled = 0
    for mapping in table:
        size = math.prod(mapping.shard_shape(1))
        if bucket and (owner(mapping) != owner(bucket[0]) or filled + size > elements):
            yield bucket
            bucket, filled = [], 0
        bucket.append(mapping)
        filled += size
    yield bucket
