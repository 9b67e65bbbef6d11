"""A stream of the table's tensors that has an adapter's among them: taken apart, or merged."""

from collections.abc import Iterator

from torch import Tensor

from megatron_grpo.model.families import Architecture
from megatron_grpo.model.weights.fusion import Named
from megatron_grpo.model.weights.mapping import adapter_pairs, lora_b


def without_adapter(tensors: Named, adapter: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The base model's tensors. The adapter's are copied into `adapter`, in host memory."""
    for name, tensor in tensors:
        if ".lora_" in name:
            adapter[name] = tensor.to("cpu", copy=True)
        else:
            yield name, tensor


def merged(tensors: Named, model: Architecture, adapter: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """As `without_adapter`, with scale x B A added in float32. The sum is a new tensor, so no rounding piles up."""
    first = first_matrices(model)
    for name, tensor in without_adapter(tensors, adapter):
        if lora_b(name) in first:
            key, scale = first[lora_b(name)]
            a, b = (adapter[each].to(tensor.device).float() for each in (key, lora_b(name)))
            tensor = tensor.float().addmm(b, a, alpha=scale).to(tensor.dtype)
        yield name, tensor


def first_matrices(model: Architecture) -> dict[str, tuple[str, float]]:
    """For each adapted part's B: the name of the A that it reads, and the factor on their product."""
    return {
        name: (list(a.hf_shapes)[owner], b.scale)
        for a, b in adapter_pairs(model)
        for name, owner in zip(b.hf_shapes, b.owners or (), strict=True)
        if owner >= 0
    }
