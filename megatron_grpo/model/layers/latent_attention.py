"""DeepSeek's multi-head latent attention, over the same core attention as any other.

megatron-core's own takes its rotary angles from a sequence's length, where a pack has a position for each token.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_grpo.model.families.parts.attention import Attention, LatentAttention
from megatron_grpo.model.layers.attention import SharedPromptAttention
from megatron_grpo.model.layers.elementwise import RMSNorm, Rotation
from megatron_grpo.model.layers.linear import ReplicatedLinear, column_parallel, row_parallel, to_tensor_ranks
from megatron_grpo.model.packing.pack import Segments

_EPSILON = 1e-6  # The published code does not give these norms the config's.


class LatentSelfAttention(torch.nn.Module):
    def __init__(self, part: LatentAttention, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self._part, self._sequence_parallel, hidden = part, config.sequence_parallel, config.hidden_size
        if part.query_rank:
            self.q_down = ReplicatedLinear(config, hidden, part.query_rank)
            self.q_norm = RMSNorm(config, part.query_rank, _EPSILON)
        self.linear_q = column_parallel(config, part.query_rank or hidden, part.heads * part.head_dim)
        self.kv_down = ReplicatedLinear(config, hidden, part.kv_rank + part.rope.rope_dim)
        self.kv_norm = RMSNorm(config, part.kv_rank, _EPSILON)
        self.linear_kv = column_parallel(config, part.kv_rank, part.heads * (part.plain_dim + part.value_dim))
        self._width = max(part.head_dim, part.value_dim)  # The kernels take one size for keys and values.
        core = Attention(heads=part.heads, kv_heads=part.heads, head_dim=self._width, scale=part.scale)
        self.core_attention = SharedPromptAttention(core, config)
        self.linear_proj = row_parallel(config, part.heads * part.value_dim, hidden)

    def forward(self, hidden: Tensor, packed_seq_params: Segments, **_: Any) -> tuple[Tensor, None]:
        """[tokens, 1, h] -> the same, and no bias."""
        part, rope_dim = self._part, self._part.rope.rope_dim
        query = self.linear_q(self.q_norm(self.q_down(hidden)) if part.query_rank else hidden)[0]
        plain_query, rotary_query = query.view(len(query), -1, part.head_dim).split([part.plain_dim, rope_dim], 2)
        latent, rotary_key = self.kv_down(hidden).split([part.kv_rank, rope_dim], 2)
        both = self.linear_kv(self.kv_norm(latent))[0].view(*plain_query.shape[:2], -1)
        plain_key, value = both.split([part.plain_dim, part.value_dim], 2)
        rotary_key = to_tensor_ranks(rotary_key, gather=self._sequence_parallel)

        def turned(values: Tensor) -> Tensor:
            if part.interleaved:  # Queries and keys are reordered alike, which leaves their products as they are.
                values = values.unflatten(2, (-1, 2)).mT.flatten(2)
            return Rotation.apply(values, *packed_seq_params.rotations[part.rope])

        query = torch.cat([plain_query, turned(rotary_query)], 2)
        key = torch.cat([plain_key, turned(rotary_key).expand_as(rotary_query)], 2)
        inputs = (
            F.pad(x, (0, self._width - x.shape[2])) if x.shape[2] < self._width else x for x in (query, key, value)
        )
        output = self.core_attention(*(x.unsqueeze(1) for x in inputs), None, packed_seq_params)
        return self.linear_proj(output.unflatten(2, (-1, self._width))[..., : part.value_dim].flatten(2))
