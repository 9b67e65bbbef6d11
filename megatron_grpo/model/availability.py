"""Whether an optional library imports, and whether FP8 can run here. `doctor` asks even where megatron-core fails."""

import importlib
from types import ModuleType

import torch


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
