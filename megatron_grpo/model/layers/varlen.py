"""One variable-length attention call, forward and backward, by the kernel that suits the device.

Queries and outputs are [tokens, heads, head_dim]. Keys and values may have fewer heads. The log-sum-exp of each
query's scores is [tokens, heads] in float32. A backward pass takes the output and log-sum-exp over all of a query's
keys, also where the call covers only some of them, and then gives exactly that call's share of the gradients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_grpo.model.packing.row import Call

_aten = torch.ops.aten


def kernel_for(query: Tensor, scale: float | None) -> Any:
    """A kernel whose `forward` and `backward` take one call's tensors."""
    if not query.is_cuda:
        return _Cpu(scale)
    fits = query.dtype == torch.bfloat16 and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    return (_Flash if fits and torch.cuda.get_device_capability() >= (8, 0) else _MemoryEfficient)(scale)


@dataclass
class _Kernel:
    scale: float | None


class _Flash(_Kernel):
    """torch's FlashAttention."""

    def forward(self, call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        layout, options = self._layout(call), self._options(call)
        output, log_sums, *_ = _aten._flash_attention_forward(query, key, value, *layout, False, **options)
        return output, log_sums.T

    def backward(self, call: Call, grad: Tensor, *tensors: Tensor) -> Any:
        *tensors_before, log_sums = tensors
        generator = grad.new_empty(2, dtype=torch.uint64)  # Only dropout reads it.
        inputs = grad, *tensors_before, log_sums.T.contiguous(), *self._layout(call), generator, generator[0]
        return _aten._flash_attention_backward(*inputs, **self._options(call))

    def _options(self, call: Call) -> dict[str, Any]:
        """Its causal mask lines up the last query with the last key."""
        window = {"window_size_left": call.window - 1, "window_size_right": 0} if call.window else {}
        return {"scale": self.scale, **window}

    def _layout(self, call: Call) -> tuple[Any, ...]:
        # These lengths are upper bounds. One of 1 would select the path for decoding, which regroups the heads.
        longest = max(2, *call.queries.lengths), max(call.keys.lengths)
        return call.queries.bounds, call.keys.bounds, *longest, 0.0, call.causal


class _MemoryEfficient(_Kernel):
    """torch's kernel for float32 and for older cards. It needs a key for each head, and pads the log-sum-exp."""

    def forward(self, call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        inputs = *self._widened(query, key, value), None, *self._layout(call), 0.0, self._mask(call), True
        output, padded, *_ = _aten._efficient_attention_forward(*inputs, scale=self.scale, window_size=call.window)
        return output[0].to(query.dtype), padded.mT[self._places(call, len(query))]

    def backward(self, call: Call, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> Any:
        (output, log_sums), lengths, unused = results, call.queries.lengths, torch.zeros((), dtype=torch.int64)
        padded = log_sums.new_full((len(lengths), query.shape[1], -(-max(lengths) // 32) * 32), torch.inf)
        padded.mT[self._places(call, len(query))] = log_sums
        *inputs, output = self._widened(grad, query, key, value, output)
        rest = None, output, *self._layout(call), padded, 0.0, unused, unused, self._mask(call), False
        by_query, by_key, by_value, _ = _aten._efficient_attention_backward(
            *inputs, *rest, scale=self.scale, window_size=call.window
        )
        narrowed = (each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in (by_key, by_value))
        return [each.to(query.dtype) for each in (by_query[0], *narrowed)]

    def _layout(self, call: Call) -> tuple[Any, ...]:
        return call.queries.bounds, call.keys.bounds, max(call.queries.lengths), max(call.keys.lengths)

    def _mask(self, call: Call) -> int:
        """None, causal from the first key, or causal from the last."""
        return 2 if call.window else int(call.causal)

    def _widened(self, *tensors: Tensor) -> list[Tensor]:
        """[1, tokens, the first one's heads, head_dim] in float32."""
        return [each.float().repeat_interleave(tensors[0].shape[1] // each.shape[1], 1)[None] for each in tensors]

    def _places(self, call: Call, tokens: int) -> tuple[Tensor, Tensor]:
        """Each query's sequence, and its place in it."""
        bounds = call.queries.bounds.long()
        sequence = torch.repeat_interleave(bounds.diff(), output_size=tokens)
        return sequence, torch.arange(tokens, device=bounds.device) - bounds[sequence]


class _Cpu(_Kernel):
    """torch's CPU kernel takes one sequence at a time, as [1, heads, tokens, ...]."""

    def forward(self, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Any:
        sequences = zip(self._split(call, [query], [key, value], []), self._options(call, query), strict=True)
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu
        return self._join([kernel(*sequence, 0.0, **options) for sequence, options in sequences])

    def backward(self, call: Call, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> Any:
        """In bfloat16 the kernel's backward pass takes three times as long, so this one is in float32."""
        wide = [each.float() for each in (grad, query, key, value, *results)]
        sequences = zip(self._split(call, wide[:2], wide[2:4], wide[4:]), self._options(call, wide[1]), strict=True)
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = self._join([kernel(*sequence, 0.0, **options) for sequence, options in sequences])
        return [each.to(query.dtype) for each in gradients]

    def _options(self, call: Call, like: Tensor) -> Iterator[dict[str, Any]]:
        for queries, keys in zip(call.queries.lengths, call.keys.lengths, strict=True):
            mask = None
            if call.window:
                seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
                mask = torch.where(seen.triu(keys - queries - call.window + 1), 0, -torch.inf).to(like.dtype)
            yield {"is_causal": call.causal and not call.window, "attn_mask": mask, "scale": self.scale}

    def _split(self, call: Call, before: list[Tensor], keys: list[Tensor], after: Sequence[Tensor]) -> Iterator[Any]:
        """Each sequence's part of these tensors. Those `before` and `after` the keys have a row for each query."""
        parts = (before, call.queries), (keys, call.keys), (after, call.queries)
        return zip(*(x.transpose(0, 1)[None].split(side.lengths, 2) for xs, side in parts for x in xs), strict=True)

    def _join(self, results: list[tuple[Tensor, ...]]) -> list[Tensor]:
        return [torch.cat([part[0].transpose(0, 1) for part in parts]) for parts in zip(*results, strict=True)]
