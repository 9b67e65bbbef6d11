"""The kernels that a run uses, the defaults that differ on a GPU, and whether its FP8 can run here."""

import importlib
import importlib.util
from dataclasses import dataclass
from types import ModuleType

import torch

from megatron_grpo.config.model import ModelConfig, ParallelConfig
from megatron_grpo.errors import InputError
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.parts.attention import DeltaNet
from megatron_grpo.model.families.parts.mlp import Experts

# In float32 its matrix products would round to TF32.
TRANSFORMER_ENGINE_DTYPES = ("bfloat16",)
_EMULATE = "To rehearse its rounding without the hardware, set model.fp8_emulate: true"


@dataclass(frozen=True)
class Kernels:
    transformer_engine: bool = False
    fused_accumulation: bool = False
    overlap: bool = False
    fused_delta_rule: bool = False
    """flash-linear-attention's."""


def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def fp8_obstacle(recipe: str) -> str | None:
    """Why this device cannot run a recipe, in Transformer Engine's own words where it is there to ask."""
    if not torch.cuda.is_available():
        return "there is no GPU"
    if not (engine := optional_module("transformer_engine.pytorch")):
        return "Transformer Engine is not installed"
    checks = {"blockwise": engine.is_fp8_block_scaling_available, "mxfp8": engine.is_mxfp8_available}
    available, reason = checks.get(recipe, engine.is_fp8_available)(return_reason=True)
    return None if available else f"on {torch.cuda.get_device_name()}, {reason.rstrip('.')}"


def check_fp8_rollouts(model: ModelConfig, wanted: bool) -> None:
    capable = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    if wanted and not (model.fp8_emulate or capable):
        raise InputError(f"rollout.fp8 needs a GPU of compute capability 8.9 or higher. {_EMULATE}")


def choose_kernels(model: ModelConfig, parallel: ParallelConfig) -> Kernels:
    on_gpu = torch.cuda.is_available()
    if model.fp8 and not model.fp8_emulate:
        if obstacle := fp8_obstacle(model.fp8):
            raise InputError(f"model.fp8 is {model.fp8}, but {obstacle}. {_EMULATE}")
        if not model.fused_kernels:
            raise InputError("model.fp8 needs Transformer Engine's layers, but model.fused_kernels is false")
    emulates = model.fp8 and model.fp8_emulate
    fused = on_gpu and model.fused_kernels and model.dtype in TRANSFORMER_ENGINE_DTYPES and not emulates
    on_cpu = not on_gpu and model.fused_kernels and model.dtype == "float32" and not model.fp8  # See `megatron_cpu`.
    return Kernels(
        transformer_engine=fused and optional_module("transformer_engine.pytorch") is not None,
        fused_accumulation=on_cpu or (fused and optional_module("fused_weight_gradient_mlp_cuda") is not None),
        fused_delta_rule=fused and model.dtype == "bfloat16" and importlib.util.find_spec("fla") is not None,
        overlap=on_gpu if parallel.overlap is None else parallel.overlap,
    )


def groups_experts(kernels: Kernels, settings: ModelConfig, model: Architecture) -> bool:
    """Whether the experts use torch's grouped product, whose rows must be multiples of 16 bytes long."""
    plain = not (kernels.transformer_engine or settings.fp8)  # FP8's emulation rounds each expert by itself.
    mixture = model.part(Experts)
    return bool(mixture and settings.fused_kernels and plain and model.hidden % 8 == mixture.width % 8 == 0)


def describe(
    kernels: Kernels, model: ModelConfig, shape: Architecture, adam: str, offload: bool, fp8_rollouts: bool
) -> str:
    """The start-up line."""
    on_gpu = torch.cuda.is_available()
    emulated = " (EMULATED: its rounding, not its speed)" if model.fp8_emulate else ""
    parts = {
        "layers": "Transformer Engine" if kernels.transformer_engine else "megatron-core and torch",
        "Adam": adam,
        "gradient accumulation": f"fused ({'Apex' if on_gpu else 'torch'})" if kernels.fused_accumulation else "plain",
        "communication": "overlapped" if kernels.overlap else "not overlapped",
        "offload": "on" if offload else "off",
        "FP8 training": model.fp8 + emulated if model.fp8 else "off",
        "FP8 rollouts": "on" + emulated if fp8_rollouts else "off",
    }
    if shape.part(DeltaNet):
        parts["delta rule"] = "flash-linear-attention" if kernels.fused_delta_rule else "torch"
    return "In use: " + "; ".join(f"{name}: {value}" for name, value in parts.items())
