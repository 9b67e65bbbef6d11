"""The experts' matrix products, in one launch for all of a rank's experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_grpo.compat.transformer_engine import in_fp8, single_launch


def multiply_in_one_launch(linear: Any) -> None:
    """Outside FP8, Transformer Engine's grouped linear layer then makes one cuBLAS call, not one for each expert."""
    forward = linear.forward

    def forward_in_one_launch(tokens: Tensor, counts: list[int]) -> Any:
        # Nothing clears an idle expert's gradient on this path, so that is only safe where it is added to a total.
        all_written = all(counts) or linear.fuse_wgrad_accumulation
        if in_fp8() or not len(tokens) or not all_written:
            return forward(tokens, counts)
        # Transformer Engine would copy the counts itself, and wait for the device as it does.
        on_device = torch.tensor(counts).to(tokens.device, non_blocking=True)
        with single_launch():
            return forward(tokens, on_device)

    linear.forward = forward_in_one_launch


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
