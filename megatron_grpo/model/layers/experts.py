"""A mixture of experts' products and sums, where megatron-core's are slow or differ from run to run."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor


def permute(tokens: Tensor, *args: Any, **options: Any) -> tuple[Any, ...]:
    """[tokens, h] -> a copy for each chosen expert, sorted by expert, and megatron's account of the copies."""
    _, weights, indices, *rest = moe_utils.permute(tokens.detach()[:, :0], *args, **options)
    return _Spread.apply(tokens, indices), weights, indices, *rest


def unpermute(copies: Tensor, indices: Tensor, restore_shape: torch.Size, **_: Any) -> Tensor:
    return _Collect.apply(copies, indices, restore_shape[0])


class _Spread(torch.autograd.Function):
    """Row i of the result is row `indices[i]` of the tokens, each of which is named equally often."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, indices: Tensor) -> Tensor:
        ctx.indices, ctx.tokens = indices, len(tokens)
        return tokens.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _Collect.apply(grads[0], ctx.indices, ctx.tokens), None


class _Collect(torch.autograd.Function):
    """Sums each token's copies in float32, in the order of their experts."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, indices: Tensor, tokens: int) -> Tensor:
        ctx.indices = indices
        return F.embedding_bag(indices.argsort(stable=True).view(tokens, -1), copies.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0].index_select(0, ctx.indices), None, None


class GroupedExperts(torch.nn.Module):
    """This rank's experts, with one grouped product for each of their two linear layers."""

    def __init__(self, config: TransformerConfig, experts: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        hidden, width, self._activation = config.hidden_size, config.moe_ffn_hidden_size, activation
        self.linear_fc1 = _GroupedLinear((experts, 2 * width, hidden), config)
        self.linear_fc2 = _GroupedLinear((experts, hidden, width), config)

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """tokens [n, h], sorted by expert, counts [experts] and the router's weights [n] -> [n, h], and no bias."""
        ends = counts.cumsum(0).to(tokens.device, torch.int32, non_blocking=True)
        idle = [expert for expert, count in enumerate(counts.tolist()) if not count]
        shares = weighted = None
        if self.linear_fc1.bias is not None:
            rows = torch.arange(len(tokens), dtype=ends.dtype, device=ends.device)
            shares = F.one_hot(torch.searchsorted(ends, rows, right=True), len(ends)).to(tokens.dtype)
            weighted = (shares * weights.unsqueeze(1)).to(tokens.dtype)
        gated = self._activation(self.linear_fc1(tokens, ends, idle, shares))
        return self.linear_fc2((gated * weights.unsqueeze(1)).to(tokens.dtype), ends, idle, weighted), None


class _GroupedLinear(torch.nn.Module):
    def __init__(self, shape: tuple[int, int, int], config: TransformerConfig) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(shape[:2])) if config.add_bias_linear else None

    def forward(self, tokens: Tensor, ends: Tensor, idle: list[int], shares: Tensor | None) -> Tensor:
        """`shares` [n, experts] are those of each expert's bias. As a product, its gradient is summed in float32."""
        output = grouped_product(tokens, self.weight, ends, idle)
        return output if shares is None or self.bias is None else output.addmm(shares, self.bias)


def grouped_product(tokens: Tensor, weight: Tensor, ends: Tensor, idle: list[int]) -> Tensor:
    """Each expert's tokens times its slice of weight [experts, out, in]. `idle` are the experts that have none."""
    # With no tokens the weight still needs a gradient, which DDP waits for.
    return _GroupedProduct.apply(tokens, weight, ends, idle) if len(tokens) else tokens @ weight[0].T


class _GroupedProduct(torch.autograd.Function):
    """The weight's gradient is taken in the one memory layout in which CUDA's kernel allows a group of any size."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, ends: Tensor, idle: list[int]) -> Tensor:
        ctx.save_for_backward(tokens := tokens.contiguous(), weight, ends)
        ctx.idle = idle
        return F.grouped_mm(tokens, weight.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (tokens, weight, ends), grad = ctx.saved_tensors, grads[0].contiguous()
        by_weight = F.grouped_mm(grad.T, tokens, offs=ends) if ctx.needs_input_grad[1] else None
        if by_weight is not None and ctx.idle:  # Not every back end writes the result of an empty sum.
            by_weight[ctx.idle] = 0
        return F.grouped_mm(grad, weight, offs=ends), by_weight, None, None
