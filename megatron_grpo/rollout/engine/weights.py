"""The form in which the engine holds the policy: its type, and an adapter apart or merged."""

from typing import Any

from megatron_grpo.compat.processor import lacks_bfloat16
from megatron_grpo.launch.job import Job
from megatron_grpo.model.families.parts.attention import Attention, DeltaNet
from megatron_grpo.model.families.parts.mlp import MLP

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def engine_dtype(job: Job) -> str:
    if job.architecture.part(DeltaNet):  # vLLM's kernels for it take no float32.
        return "bfloat16"
    return "float32" if lacks_bfloat16() else job.config.model.dtype


def takes_adapter(job: Job) -> bool:
    """Whether the engine gets the adapter apart. Merged, which generates faster, it would be rounded in bfloat16."""
    model = job.architecture
    plain = all(isinstance(part, Attention | MLP) for part in model.parts)
    return bool(model.lora and model.lora.rank <= _LORA_RANKS[-1] and plain and engine_dtype(job) == "bfloat16")


def lora_options(job: Job) -> dict[str, Any]:
    """vLLM's `EngineArgs` for an adapter that it gets apart."""
    if not ((lora := job.architecture.lora) and takes_adapter(job)):
        return {}
    return {"enable_lora": True, "max_lora_rank": min(rank for rank in _LORA_RANKS if rank >= lora.rank)}
