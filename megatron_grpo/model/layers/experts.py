"""A mixture of experts' products and sums, where megatron-core's are slow or differ from run to run."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megatron_grpo.model.layers.elementwise import SwiGLU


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

    def __init__(self, config: TransformerConfig, experts: int) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size
        self.linear_fc1 = _GroupedLinear((experts, 2 * width, hidden), config.params_dtype)
        self.linear_fc2 = _GroupedLinear((experts, hidden, width), config.params_dtype)

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """tokens [n, h], sorted by expert, counts [experts] and the router's weights [n] -> [n, h], and no bias."""
        ends = counts.cumsum(0).to(tokens.device, torch.int32, non_blocking=True)
        idle = [expert for expert, count in enumerate(counts.tolist()) if not count]
        gated = SwiGLU.apply(self.linear_fc1(tokens, ends, idle))
        return self.linear_fc2((gated * weights.unsqueeze(1)).to(tokens.dtype), ends, idle), None


class _GroupedLinear(torch.nn.Module):
    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype))

    def forward(self, tokens: Tensor, ends: Tensor, idle: list[int]) -> Tensor:
        if not len(tokens):  # The weight still needs a gradient, which DDP waits for.
            return tokens @ self.weight[0].T
        return _GroupedProduct.apply(tokens, self.weight, ends, idle)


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
