"""Tokens a second, and model FLOPs utilisation."""

import timeit
from collections.abc import Mapping, Sequence

import torch

from megatron_grpo.compat.processor import matmul_types
from megatron_grpo.config.model import ModelConfig
from megatron_grpo.config.training import ProfileConfig
from megatron_grpo.model.families import Architecture


def peak_flops(profile: ProfileConfig, model: ModelConfig, device: torch.device) -> float:
    """One device's FLOP/s: as the user gave it, or that of the fastest of a few large products."""
    if profile.peak_tflops:
        return 1e12 * profile.peak_tflops
    size = 8192 if device.type == "cuda" else 1024
    left, right, result = torch.ones(3, size, size, dtype=getattr(torch, model.dtype), device=device)
    with matmul_types(model.dtype):
        times = timeit.repeat(lambda: torch.mm(left, right.T, out=result)[0, 0].item(), number=1, repeat=8)
    return 2 * size**3 / min(times)


def forward_flops(model: Architecture, prompt: int, lengths: Sequence[int], targets: int) -> float:
    """What one pass over a group needs at the least: its prompt once, no padding, nothing computed again."""
    inputs = prompt + sum(lengths) - len(lengths)
    flops: float = inputs * model.token_flops + targets * 2 * model.hidden * model.vocab
    for window, each in model.pair_flops.items():
        shared = _pairs(prompt, window)
        flops += each * (shared + sum(_pairs(prompt + length - 1, window) - shared for length in lengths))
    return flops


def _pairs(tokens: int, window: int | None) -> float:
    """The pairs of a query and a key in one causal sequence."""
    seen = min(tokens, window or tokens)
    return seen * (seen + 1) / 2 + (tokens - seen) * seen


def speed_metrics(metrics: Mapping[str, float], peak: float) -> dict[str, float]:
    """From a step's counts and times, and all devices' FLOP/s together."""
    generated = metrics.get("sampling/tokens_generated", 0)
    rate = metrics.get("train_flops", 0) / metrics["time/train"]
    return {
        "speed/generated_tokens_per_second": generated / metrics.get("time/engine", metrics["time/generate"]),
        "speed/trained_tokens_per_second": metrics.get("train_tokens", 0) / metrics["time/train"],
        "speed/train_tflops": rate / 1e12,
        "speed/mfu": rate / peak,
    }
