"""Tokens a second, and model FLOPs utilisation."""

import time
from collections.abc import Mapping, Sequence

import torch

from megatron_grpo.config.architecture import Architecture


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large products."""
    size = 8192 if device.type == "cuda" else 1024
    left, right = torch.ones(2, size, size, dtype=dtype, device=device)
    result, times = torch.empty_like(left), []
    for _ in range(8):
        start = time.perf_counter()
        torch.mm(left, right.T, out=result)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def forward_flops(model: Architecture, prompt: int, lengths: Sequence[int], targets: int) -> float:
    """What one pass over a group needs at the least: its prompt once, no padding, nothing computed again."""
    inputs = prompt + sum(lengths) - len(lengths)
    pairs = prompt * (prompt + 1) / 2 + sum((n - 1) * (prompt + n / 2) for n in lengths)
    return (
        model.layers * (inputs * model.token_flops + pairs * model.pair_flops)
        + targets * 2 * model.hidden * model.vocab
    )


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
