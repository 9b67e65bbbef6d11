"""Estimated seconds on an H100 SXM, from the tables that NVIDIA's aiconfigurator has measured."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.parquet

from costs.meta_device import SOURCES

NODE = 8
# From aiconfigurator's description of the system.
MEMORY_RATE = 0.8 * 3.35e12
LAUNCH_SECONDS = 3e-6
NETWORK_RATE = 50e9
HOST_RATE = 64e9
# Assumed, as the tables lack them: FLOPs a second in float32 without TF32, in FlashAttention-2, and in the backward
# pass of a kernel made for Hopper.
_FLOAT32_RATE = 45e12
_FLASH_2_RATES = {"forward": 340e12, "backward": 300e12}
_HOPPER_BACKWARD_RATE = 530e12


@functools.cache
def _table(name: str, columns: tuple[str, ...], **where: Any) -> np.ndarray:
    """[rows, columns] of the rows that match."""
    filters = [(column, "=", value) for column, value in where.items()]
    rows = pyarrow.parquet.read_table(SOURCES / "h100_sxm" / f"{name}_perf.parquet", filters=filters)
    return np.stack([rows[column].to_numpy() for column in columns], axis=1).astype(float)


def _nearest(name: str, shape: dict[str, float], others: Sequence[str] = (), **where: Any) -> np.ndarray:
    """The rows whose shape is nearest on a log scale. Their columns: the shape's, the others, and the seconds."""
    rows = _table(name, (*shape, *others, "latency"), **where)
    wanted = np.maximum(1, list(shape.values()))
    distances = np.abs(np.log(rows[:, : len(shape)] / wanted)).sum(axis=1)
    first = rows[distances.argmin(), : len(shape)]
    nearest = rows[(rows[:, : len(shape)] == first).all(axis=1)]
    nearest[:, -1] /= 1000
    return nearest


def _interpolate(sizes: np.ndarray, seconds: np.ndarray, size: float) -> float:
    """Past the largest measured size, time grows in proportion."""
    order = sizes.argsort()
    return float(np.interp(size, sizes[order], seconds[order]) * max(1, size / sizes.max()))


def memory_seconds(size: float, launches: int = 1) -> float:
    return launches * LAUNCH_SECONDS + size / MEMORY_RATE


@functools.cache
def product_seconds(m: int, n: int, k: int, dtype: str) -> float:
    """[m, k] times [k, n] in `float32`, `bfloat16`, `fp8` or `fp8_block`, at the rate of the nearest measured shape."""
    if dtype == "float32":
        return LAUNCH_SECONDS + 2 * m * n * k / _FLOAT32_RATE
    rows = _nearest("gemm/vllm/0.24.0/gemm", {"m": m, "n": n, "k": k}, gemm_dtype=dtype)
    *measured, seconds = rows[0]
    return max(LAUNCH_SECONDS, float(seconds * m * n * k / np.prod(measured)))


@functools.cache
def attention_rate(for_hopper: bool, direction: str, length: int, heads: int, kv_heads: int, head_dim: int) -> float:
    """FLOPs a second. The measured forward kernel is FlashAttention-3, whose rate cuDNN's is also given."""
    if not for_hopper:
        return _FLASH_2_RATES[direction]
    if direction == "backward":
        return _HOPPER_BACKWARD_RATE
    shape = {"isl": length, "num_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    where = {"kv_cache_dtype": "bfloat16", "window_size": 0, "batch_size": 1}
    length, heads, _, head_dim, seconds = _nearest("attention/vllm/0.24.0/context_attention", shape, **where)[0]
    return float(2 * length * length * heads * head_dim / seconds)


@functools.cache
def collective_seconds(operation: str, size: float, ranks: int, network_bytes: float) -> float:
    """`size` is the whole buffer's, and `network_bytes` what passes through this rank's network card."""
    where = {"op_name": operation, "nccl_dtype": "half"}
    rows = _nearest("comm/nccl/2.29.2/nccl", {"num_gpus": ranks}, ["message_size"], **where)
    in_node = _interpolate(rows[:, 1], rows[:, 2], size / 2)
    return max(in_node, network_bytes / NETWORK_RATE)
