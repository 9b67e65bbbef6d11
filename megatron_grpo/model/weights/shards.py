"""Match a sharded model's parameters with the table, and load them."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_grpo.compat.megatron import mark_sharded
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.base import ATTENTION_NORM, EXPERTS, MLP_NORM
from megatron_grpo.model.weights.mapping import EMBEDDING, LAYERS, OUTPUT, ParamMapping, param_mappings

_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
# An expert's weight, as megatron-core's layers and Transformer Engine's name it.
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?(linear_fc\d\.weight)(\d*)")

# (mapping, tensor rank, tensor ranks) -> that rank's shard
ShardReader = Callable[[ParamMapping, int, int], Tensor]


class Shard(NamedTuple):
    """This rank's part of a mapping: a parameter, or one expert in a stacked parameter."""

    mapping: ParamMapping
    parameter: torch.nn.Parameter
    is_copy: bool
    """Another tensor rank or pipeline stage has the same values, and writes them to checkpoints."""
    slot: int | None = None
    """Its place in a stacked parameter."""

    @property
    def values(self) -> Tensor:
        return self.parameter.detach() if self.slot is None else self.parameter.detach()[self.slot]


def checkpoint_place(name: str, layers: Sequence[int], experts: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    """A parameter's key and index in the table, given the numbers of its chunk's layers and this rank's experts."""
    if not (in_layer := _IN_LAYER.fullmatch(name)):
        return name, ()
    layer, name = layers[int(in_layer[1])], in_layer[2]
    if expert := _EXPERT.fullmatch(name):
        return LAYERS + EXPERTS + expert[2], (layer, experts[int(expert[1] or expert[3])])
    if name == "input_layernorm.weight":
        name = ATTENTION_NORM
    elif name == "pre_mlp_layernorm.weight" and not experts:
        name = MLP_NORM
    return LAYERS + name, (layer,)


def find_shards(chunks: Sequence[GPTModel], model: Architecture) -> list[Shard]:
    group, spread = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_expert_model_parallel_group()
    table = {mapping.place: mapping for mapping in param_mappings(model, group.size())}
    count = model.experts // spread.size()
    experts = range(spread.rank() * count, (spread.rank() + 1) * count)
    shards = []
    for chunk in chunks:
        layers = [layer.layer_number - 1 for layer in chunk.decoder.layers]
        for name, parameter in chunk.named_parameters():
            tied = name == OUTPUT and model.tied
            for slot in range(count) if parameter.ndim == 3 else [None]:
                named = EMBEDDING if tied else name if slot is None else f"{name}{slot}"
                mapping = table[checkpoint_place(named, layers, experts)]
                split = mapping.axis is not None or mapping.expert is not None
                shards.append(Shard(mapping, parameter, tied or (group.rank() > 0 and not split), slot))
    return shards


@torch.no_grad()
def load_shards(shards: Sequence[Shard], read: ShardReader) -> None:
    group = parallel_state.get_tensor_model_parallel_group()
    for shard in shards:
        mapping, parameter = shard.mapping, shard.parameter
        shard.values.copy_(read(mapping, group.rank(), group.size()))
        parameter.requires_grad_(mapping.trained)
        if mapping.axis is not None or mapping.expert is not None:
            mark_sharded(parameter, mapping.axis or 0, mapping.expert is not None)
