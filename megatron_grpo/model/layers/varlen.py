"""One variable-length attention call, forward and backward, by the kernel that suits the device.

Queries and outputs are [tokens, heads, head_dim]. Keys and values may have fewer heads. The log-sum-exp of each
query's scores is [tokens, heads] in float32. A backward pass takes the output and log-sum-exp over all of a query's
keys, also where the call covers only some of them, and then gives exactly that call's share of the gradients.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_grpo.model.packing.pack import Call

_aten = torch.ops.aten


def kernel_for(query: Tensor) -> Any:
    """A class whose static `forward` and `backward` take one call's tensors."""
    if not query.is_cuda:
        return _Cpu
    fits = query.dtype == torch.bfloat16 and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    return _Flash if fits and torch.cuda.get_device_capability() >= (8, 0) else _MemoryEfficient


class _Flash:
    """torch's FlashAttention."""

    @staticmethod
    def forward(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums, *_ = _aten._flash_attention_forward(query, key, value, *_Flash._layout(call), False)
        return output, log_sums.T

    @staticmethod
    def backward(call: Call, grad: Tensor, *tensors: Tensor) -> Any:
        *tensors_before, log_sums = tensors
        generator = grad.new_empty(2, dtype=torch.uint64)  # Only dropout reads it.
        return _aten._flash_attention_backward(
            grad, *tensors_before, log_sums.T.contiguous(), *_Flash._layout(call), generator, generator[0]
        )

    @staticmethod
    def _layout(call: Call) -> tuple[Any, ...]:
        # These lengths are upper bounds. One of 1 would select the path for decoding, which regroups the heads.
        longest = max(2, *call.queries.lengths), max(call.keys.lengths)
        return call.queries.bounds, call.keys.bounds, *longest, 0.0, call.causal


class _MemoryEfficient:
    """torch's kernel for float32 and for older cards. It needs a key for each head, and pads the log-sum-exp."""

    @staticmethod
    def forward(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        inputs = _MemoryEfficient._widened(query, key, value)
        layout = _MemoryEfficient._layout(call)
        output, padded, *_ = _aten._efficient_attention_forward(*inputs, None, *layout, 0.0, int(call.causal), True)
        return output[0].to(query.dtype), padded.mT[_MemoryEfficient._places(call, len(query))]

    @staticmethod
    def backward(call: Call, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> Any:
        (output, log_sums), lengths, unused = results, call.queries.lengths, torch.zeros((), dtype=torch.int64)
        padded = log_sums.new_full((len(lengths), query.shape[1], -(-max(lengths) // 32) * 32), torch.inf)
        padded.mT[_MemoryEfficient._places(call, len(query))] = log_sums
        *inputs, output = _MemoryEfficient._widened(grad, query, key, value, output)
        by_query, by_key, by_value, _ = _aten._efficient_attention_backward(
            *inputs, None, output, *_MemoryEfficient._layout(call), padded, 0.0, unused, unused, int(call.causal), False
        )
        narrowed = (each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in (by_key, by_value))
        return [each.to(query.dtype) for each in (by_query[0], *narrowed)]

    @staticmethod
    def _layout(call: Call) -> tuple[Any, ...]:
        return call.queries.bounds, call.keys.bounds, max(call.queries.lengths), max(call.keys.lengths)

    @staticmethod
    def _widened(*tensors: Tensor) -> list[Tensor]:
        """[1, tokens, the first one's heads, head_dim] in float32."""
        return [each.float().repeat_interleave(tensors[0].shape[1] // each.shape[1], 1)[None] for each in tensors]

    @staticmethod
    def _places(call: Call, tokens: int) -> tuple[Tensor, Tensor]:
        """Each query's sequence, and its place in it."""
        bounds = call.queries.bounds.long()
        sequence = torch.repeat_interleave(bounds.diff(), output_size=tokens)
        return sequence, torch.arange(tokens, device=bounds.device) - bounds[sequence]


class _Cpu:
    """torch's CPU kernel takes one sequence at a time, as [1, heads, tokens, ...]."""

    @staticmethod
    def forward(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Any:
        sequences = zip(
            *_Cpu._split(call.queries.lengths, query), *_Cpu._split(call.keys.lengths, key, value), strict=True
        )
        return _Cpu._join([_aten._scaled_dot_product_flash_attention_for_cpu(*s, 0.0, call.causal) for s in sequences])

    @staticmethod
    def backward(call: Call, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> Any:
        sequences = zip(
            *_Cpu._split(call.queries.lengths, grad, query),
            *_Cpu._split(call.keys.lengths, key, value),
            *_Cpu._split(call.queries.lengths, *results),
            strict=True,
        )
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return _Cpu._join([kernel(*sequence, 0.0, call.causal) for sequence in sequences])

    @staticmethod
    def _split(lengths: list[int], *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return (tensor.transpose(0, 1).unsqueeze(0).split(lengths, 2) for tensor in tensors)

    @staticmethod
    def _join(results: list[tuple[Tensor, ...]]) -> list[Tensor]:
        return [torch.cat([part[0].transpose(0, 1) for part in parts]) for parts in zip(*results, strict=True)]
