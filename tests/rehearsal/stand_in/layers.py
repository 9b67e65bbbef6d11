"""RMS norm, the rotary embedding, and padding each expert's tokens for FP8."""

import torch

from stand_in.fp8 import TORCH_TYPES, matrix, quantize

KERNELS = (
    "fused_multi_row_padding",
    "fused_multi_row_unpadding",
    "fused_rope_backward",
    "fused_rope_forward",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
)


def rmsnorm_fwd(values, weight, eps, out, quantizer, dtype, _sm_margin, zero_centered):
    assert out is None and values.is_contiguous()
    weight = weight.float() + zero_centered
    inverse_rms = values.float().square().mean(-1, keepdim=True).add(eps).rsqrt()
    normed = (values * inverse_rms * weight).to(TORCH_TYPES[dtype])
    return quantize(normed, quantizer), None, inverse_rms.flatten()


def rmsnorm_bwd(grad, values, inverse_rms, weight, _sm_margin, zero_centered):
    grad, inverse_rms = matrix(grad).float(), inverse_rms[:, None]
    unit, by_unit = matrix(values) * inverse_rms, grad * (weight.float() + zero_centered)
    by_values = (by_unit - unit * (by_unit * unit).mean(1, keepdim=True)) * inverse_rms
    return by_values.view(values.shape).to(values.dtype, copy=True), (grad * unit).sum(0).to(weight.dtype)


def fused_rope_forward(values, angles, starts, layout, interleaved, _cu_seqlens, context_ranks, _context_rank):
    assert layout == "NVTE_SBHD" and starts is None and not interleaved and context_ranks == 1
    assert angles.dtype == torch.float32 and angles.shape[1:] == (1, 1, values.shape[3]) and len(angles) >= len(values)
    angles, (x, y) = angles[: len(values)], values.chunk(2, -1)
    return (values * angles.cos() + torch.cat([-y, x], -1) * angles.sin()).to(values.dtype).contiguous()


def fused_rope_backward(grad, angles, *options):
    return fused_rope_forward(grad, -angles, *options)


def fused_multi_row_padding(source, target, source_rows, target_rows):
    for old, new in zip(source.split(list(source_rows)), target.zero_().split(list(target_rows)), strict=True):
        new[: len(old)] = old[: len(new)]


fused_multi_row_unpadding = fused_multi_row_padding
