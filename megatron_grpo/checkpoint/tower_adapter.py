"""The part of an adapter that is on a vision tower, as whole tensors.

They are named after the modules of transformers' base model, as in `visual.blocks.0.attn.qkv.lora_A.weight`.
"""

from collections.abc import Iterable, Mapping

from torch import Tensor

from megatron_grpo.families.adapters import rank_and_scale
from megatron_grpo.families.base import Lora
from megatron_grpo.families.parts.vision import Vision

_A = ".lora_A.weight"
_B = ".lora_B.weight"


def matrix_names(module: str) -> tuple[str, str]:
    """The names of a module's A and B."""
    return module + _A, module + _B


def modules_of(names: Iterable[str]) -> set[str]:
    """The modules that an adapter's tensors of these names belong to."""
    return {name.removesuffix(_A).removesuffix(_B) for name in names}


def merged_weight(stored_name: str, weight: Tensor, adapter: Mapping[str, Tensor], lora: Lora) -> Tensor:
    """A tensor of a model's files with the adapter's update, in float32. One that is not adapted stays as it is."""
    module = Vision.module_name(stored_name).removesuffix(".weight")
    a_name, b_name = matrix_names(module)
    if a_name not in adapter:
        return weight
    _, scale = rank_and_scale(lora, module)
    return weight.float() + low_rank_update(adapter[a_name].cpu(), adapter[b_name].cpu(), scale)


def low_rank_update(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """scale x B A, in float32. It is summed in float64, where a processor's order of sums leaves no trace."""
    return (scale * b.double() @ a.double()).float()
