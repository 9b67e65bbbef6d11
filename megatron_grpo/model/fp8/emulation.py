"""FP8's rounding without its hardware: inputs, weights and gradients of linear layers go through torch's float8.

Each tensor is rounded once. For the block recipes, real kernels round it again across the other axis for the
backward pass.
"""

import re
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_grpo.compat.megatron import wrap_product

# The table's tensors that belong to linear layers in FP8.
_QUANTISED = re.compile(r"(?:(?<!_a)_proj|in_proj_[qkvz]|\.w[123])\.weight$")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Rows and columns that share a scale, for activations and for weights. Other recipes scale whole tensors.
_BLOCKS = {"blockwise": ((1, 128), (128, 128)), "mxfp8": ((1, 32), (1, 32))}


@torch.no_grad()
def rounded(tensor: Tensor, recipe: str, role: str, scale: Tensor | None = None) -> Tensor:
    """`role` is input, weight or gradient. With no `scale`, each block's largest value just fits the type."""
    if not tensor.numel():
        return tensor
    blocks, values = _BLOCKS.get(recipe), tensor.flatten(0, -2).float()
    kind = E5M2 if role == "gradient" and not blocks else E4M3
    (rows, columns), limit = values.shape, torch.finfo(kind).max
    height, width = blocks[role == "weight"] if blocks else (rows, columns)
    values = F.pad(values, (0, -columns % width, 0, -rows % height))
    values = values.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    if scale is None:
        scale = limit / values.abs().amax((1, 3), keepdim=True).clamp(min=1e-30)
        scale = scale.log2().floor().exp2() if blocks else scale
    values = (values * scale).clamp_(-limit, limit).to(kind).float().div_(scale)
    return values.flatten(2).flatten(0, 1)[:rows, :columns].reshape(tensor.shape).to(tensor.dtype)


def is_quantised(name: str) -> bool:
    """Whether an engine in FP8 quantises this tensor of the table."""
    return bool(_QUANTISED.search(name))


def emulate(linear: Any, recipe: str) -> None:
    """Change one of megatron's own linear layers. For delayed scaling it gets Transformer Engine's attributes."""
    device = linear.weight.device
    linear.fp8_meta = {
        name: SimpleNamespace(scale=torch.ones(n, device=device), amax_history=torch.zeros(1, n, device=device))
        for name, n in (("scaling_fwd", 3), ("scaling_bwd", 2))
    }

    def cast(tensor: Tensor, role: str) -> Tensor:
        if recipe != "delayed" or not tensor.numel():
            return rounded(tensor, recipe, role)
        state, slot = linear.fp8_meta["scaling_bwd" if role == "gradient" else "scaling_fwd"], int(role == "weight")
        state.amax_history[0, slot] = state.amax_history[0, slot].maximum(tensor.detach().abs().max())
        return rounded(tensor, recipe, role, state.scale[slot])

    def forward(multiply: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        # Each takes its rounded value exactly, and passes its gradient on as it is.
        input, weight = (cast(x, role) + (x - x.detach()) for x, role in ((input, "input"), (weight, "weight")))
        if not weight.requires_grad:  # Else megatron takes the weight for a frozen one, and goes another way.
            weight.requires_grad_()
        output = multiply(input=input, weight=weight, **options)
        if output.requires_grad:
            output.register_hook(lambda gradient: cast(gradient, "gradient"))
        return output

    wrap_product(linear, forward)
