"""A stream of the table's tensors that has an adapter's among them: taken apart, merged, or in PEFT's form."""

import json
from collections.abc import Iterator

from safetensors.torch import save
from torch import Tensor

from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.adapters import ADAPTER_CONFIG, peft_config
from megatron_grpo.model.families.parts.base import Fusion
from megatron_grpo.model.weights.fusion import Named, fuse
from megatron_grpo.model.weights.mapping import lora_b, param_mappings

PEFT_PREFIX, ADAPTER_WEIGHTS = "base_model.model.", "adapter_model.safetensors"


def without_adapter(tensors: Named, adapter: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The base model's tensors. The adapter's are copied into `adapter`, in host memory."""
    for name, tensor in tensors:
        if ".lora_" in name:
            adapter[name] = tensor.to("cpu", copy=True)
        else:
            yield name, tensor


def merged(tensors: Named, model: Architecture, adapter: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """As `without_adapter`, with scale x B A added in float32. The sum is a new tensor, so no rounding piles up."""
    first = _first_matrices(model)
    for name, tensor in without_adapter(tensors, adapter):
        if model.lora and lora_b(name) in first:
            a, b = (adapter[key].to(tensor.device).float() for key in (first[lora_b(name)], lora_b(name)))
            tensor = tensor.float().addmm(b, a, alpha=model.lora.scale).to(tensor.dtype)
        yield name, tensor


def peft_tensors(adapter: dict[str, Tensor], model: Architecture) -> dict[str, Tensor]:
    """Each adapted module's A and B, by its name in the language model."""
    joined = {name: tensor for name, _, tensor in fuse(adapter.items(), adapter_fusions(model))}
    return {name: tensor.contiguous() for name, tensor in joined.items() if name.replace("lora_B", "lora_A") in joined}


def peft_files(adapter: dict[str, Tensor], model: Architecture, base: str | None = None) -> dict[str, bytes]:
    """The content of a PEFT folder for the model `base`, by file name."""
    prefix = f"{PEFT_PREFIX}model.{'language_model.' * model.multimodal}"
    tensors = {prefix + name.removeprefix("model."): x.clone() for name, x in peft_tensors(adapter, model).items()}
    return {ADAPTER_WEIGHTS: save(tensors), ADAPTER_CONFIG: json.dumps(peft_config(model, base), indent=2).encode()}


def adapter_fusions(model: Architecture) -> Iterator[Fusion]:
    """A module's B joins its parts as its weight does."""
    assert model.lora
    for fusion in model.fusions(stacked_experts=False):
        if fusion.expert is None and not fusion.shape:
            parts = {lora_b(name): (shape[0], model.lora.rank) for name, shape in fusion.parts.items()}
            yield Fusion(lora_b(fusion.name), dict(parts), fusion.interleave)


def _first_matrices(model: Architecture) -> dict[str, str]:
    """The name of the A that each adapted part's B reads."""
    pairs = [each for each in param_mappings(model, 1) if each.in_adapter] if model.lora else []
    return {
        name: list(a.hf_shapes)[owner]
        for a, b in zip(pairs[::2], pairs[1::2], strict=True)
        for name, owner in zip(b.hf_shapes, b.owners or (), strict=True)
        if owner >= 0
    }
