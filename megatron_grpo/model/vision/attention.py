"""Attention for Qwen's towers, which lay all images, and all windows of an image, end to end.

Without the package flash-attn, transformers would call a kernel for each window: 2,000 times for an image of a
megapixel in Qwen2.5-VL. With this, a block makes one call, to the kernel that the language model uses.
"""

import functools
from typing import Any

from torch import Tensor

from megatron_grpo.families.parts.attention import Attention
from megatron_grpo.model.layers.attention import attend_in_calls
from megatron_grpo.model.packing.row import AttentionCall, Sequences

# transformers hands the sequences' bounds only to an implementation that has "flash" in its name.
_NAME = "megatron_grpo_flash"


def use_one_call_for_all_windows(tower_config: Any) -> None:
    """Change a tower that has been built from this config."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attend)
    tower_config._attn_implementation = _NAME


def _attend(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, *, scaling: float, cu_seq_lens_q: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """[1, heads, patches, head_dim] each -> [patches, 1, heads x head_dim]. A patch sees all of its own sequence."""
    heads = query.shape[1]
    head_dim = query.shape[3]
    part = Attention(heads=heads, kv_heads=heads, head_dim=head_dim, scale=scaling)
    query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    return attend_in_calls(part, [_call(cu_seq_lens_q)], query, key, value), None


@functools.lru_cache(2)  # By the tensor's identity. The blocks share two, and reading one waits for the device.
def _call(bounds: Tensor) -> AttentionCall:
    lengths = bounds.diff().tolist()
    sequences = Sequences(slice(0, sum(lengths)), lengths, bounds)
    return AttentionCall(sequences, sequences, causal=False)
