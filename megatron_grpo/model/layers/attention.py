"""Core attention over packs: the one place that knows that completions share a prompt.

One causal call lets every prompt and completion attend to itself. In a second, all of a prompt's completions attend to
it together, so its keys and values are never copied for each. The calls are merged exactly by their softmax sums.
Context parallelism puts an all-gather of the keys and values before that, and adds a call for each cut sequence.
"""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_grpo.model.layers.elementwise import Rotation, fused
from megatron_grpo.model.layers.varlen import kernel_for
from megatron_grpo.model.packing.pack import Call, Segments, Sequences


class SharedPromptAttention(torch.nn.Module):
    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self._context = parallel_state.get_context_parallel_group() if config.context_parallel_size > 1 else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, packed_seq_params: Segments, **_: Any
    ) -> Tensor:
        """[tokens, 1, heads, head_dim] each, with fewer heads for key and value -> [tokens, 1, heads x head_dim]."""
        segments = packed_seq_params
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        if segments.rotation:
            query, key = (Rotation.apply(tensor, *segments.rotation) for tensor in (query, key))
        if self._context:
            both = torch.cat([key, value], dim=1)
            key, value = tensor_parallel.gather_from_sequence_parallel_region(both, group=self._context).chunk(2, dim=1)
        else:
            value = value.contiguous()  # As a view, it would keep the whole projection alive.
        return _MergedAttention.apply(query, key, value, segments.calls).view(len(query), 1, -1)


class _MergedAttention(torch.autograd.Function):
    """Keeps only its inputs and results. What a call gathers is gathered again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[Call]) -> Tensor:
        kernel = kernel_for(query)
        results = (kernel.forward(call, *call.queries.take(query), *call.keys.take(key, value)) for call in calls)
        output, log_sums = next(results)
        for call, result in zip(calls[1:], results, strict=True):
            rows = call.queries.rows
            output[rows], log_sums[rows] = _merge(*call.queries.take(output, log_sums), *result)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.calls = calls
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        query, key, value, output, log_sums = ctx.saved_tensors
        kernel = kernel_for(query)
        totals: list[Tensor | None] = [None] * 3
        for call in ctx.calls:
            queries, keys = call.queries, call.keys
            inputs = *queries.take(grads[0], query), *keys.take(key, value), *queries.take(output, log_sums)
            parts = kernel.backward(call, *inputs)
            totals = list(map(_add, totals, parts, (queries, keys, keys), (query, key, value)))
        return *totals, None


@fused
def _merge(output: Tensor, log_sums: Tensor, part: Tensor, part_log_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys together, from each one's output and log-sum-exp."""
    share = (part_log_sums - log_sums).sigmoid().unsqueeze(2)
    return output.float().lerp(part.float(), share).to(output.dtype), log_sums.logaddexp(part_log_sums)


def _add(total: Tensor | None, part: Tensor, sequences: Sequences, like: Tensor) -> Tensor:
    """Add a call's gradient to that of the tensor `like`. No row stands twice in a call, so the order is fixed."""
    if total is None:
        if len(part) == len(like):
            return part
        total = like.new_zeros(like.shape)
    if isinstance(sequences.rows, slice):
        total[sequences.rows].add_(part)
        return total
    return total.index_add_(0, sequences.rows, part)
