"""Casts to FP8 and back, into Transformer Engine's own tensor classes and memory layouts."""

import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

KERNELS = (
    "bgrad_quantize",
    "create_empty_quantized_tensor",
    "fp8_transpose",
    "fused_amax_and_scale_update_after_reduction",
    "quantize",
    "split_quantize",
    "swap_first_dims",
)
TORCH_TYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16, 7: torch.float8_e4m3fn, 8: torch.float8_e5m2}
_E8M0_BIAS = 127
observers = []
"""Functions that are called with the values and the quantizer of each cast."""


class _Copy(NamedTuple):
    """Views of a tensor's row-wise or column-wise copy, turned so that a product sums along the second axis."""

    codes: torch.Tensor
    inverse_scales: torch.Tensor
    block: tuple[int, int] | None
    """Rows and columns that share a scale, unless all do."""


def matrix(tensor):
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def is_quantized(tensor):
    return hasattr(tensor, "_fp8_dtype")


def scaling(thing):
    """A quantizer's or a tensor's kind of scales."""
    name = type(thing).__name__
    return "mx" if name.startswith("MXFP8") else "block" if name.startswith("Float8Block") else "tensor"


def _engine():
    return sys.modules["transformer_engine.pytorch"]


def _needs_transposes():
    """Hopper's FP8 products read only along rows. Blackwell's also read along columns."""
    return not _engine().utils.is_non_tn_fp8_gemm_supported()


def _copy(tensor, rowwise):
    if scaling(tensor) == "tensor":
        if rowwise or not _needs_transposes():
            data = None if tensor._data is None else matrix(tensor._data) if rowwise else matrix(tensor._data).T
        else:
            data = None if tensor._transpose is None or tensor._transpose_invalid else tensor._transpose.flatten(1)
        return None if data is None else _Copy(data, tensor._scale_inv, None)
    side = "rowwise" if rowwise else "columnwise"
    data, scales = getattr(tensor, f"_{side}_data"), getattr(tensor, f"_{side}_scale_inv")
    if data is None:
        return None
    if scaling(tensor) == "mx":  # Its column-wise copy is not transposed.
        return _Copy(matrix(data), scales, (1, 32)) if rowwise else _Copy(matrix(data).T, scales.T, (1, 32))
    codes = matrix(data) if rowwise else data.flatten(1)
    return _Copy(codes, scales, (128, 128)) if tensor._is_2D_scaled else _Copy(codes, scales.T, (1, 128))


def _for_each_value(scales, block, shape):
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def dequantized(tensor, rowwise):
    """[free, summed] in float32."""
    copy = _copy(tensor, rowwise)
    assert copy, f"the product needs the {'row' if rowwise else 'column'}-wise copy, which is missing"
    values, scales = copy.codes.view(TORCH_TYPES[tensor._fp8_dtype]).float(), copy.inverse_scales
    if scaling(tensor) == "mx":
        scales = (scales.float() - _E8M0_BIAS).exp2()
    return values.mul_(_for_each_value(scales, copy.block, values.shape) if copy.block else scales)


def create_empty_quantized_tensor(quantizer, shape, dtype, device=None, pin_memory=False):
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    shape, kind = list(shape), scaling(quantizer)
    used = {"rowwise": quantizer.rowwise_usage, "columnwise": quantizer.columnwise_usage}
    if kind == "tensor" and not _needs_transposes():
        used = {"rowwise": True, "columnwise": False}
    shapes = {"rowwise": shape, "columnwise": shape if kind == "mx" else shape[-1:] + shape[:-1]}
    data = {side: torch.empty(shapes[side], dtype=torch.uint8, device=device) if used[side] else None for side in used}
    fields = {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    fields |= {"fake_dtype": dtype} if quantizer.internal else {"shape": shape, "dtype": dtype, "device": device}
    if kind == "tensor":
        inverse = 1 / quantizer.scale.reshape(1) if hasattr(quantizer, "scale") else torch.ones(1, device=device)
        fields |= {"data": data["rowwise"], "data_transpose": data["columnwise"], "fp8_scale_inv": inverse}
    else:
        for side in used:
            size = quantizer.get_scale_shape(shape, side == "columnwise") if used[side] else None
            scales = size and torch.zeros(size, dtype=torch.uint8 if kind == "mx" else torch.float32, device=device)
            fields |= {f"{side}_data": data[side], f"{side}_scale_inv": scales}
        if kind == "mx":
            fields["with_gemm_swizzled_scales"] = False
        else:
            fields["is_2D_scaled"] = quantizer.block_scaling_dim == 2
    name = {"tensor": "Float8Tensor", "block": "Float8BlockwiseQTensor", "mx": "MXFP8Tensor"}[kind]
    return getattr(_engine(), name + "Storage" * quantizer.internal)(**fields)


def _encode(values, kind):
    limit = torch.finfo(kind).max  # CUDA's cast saturates.
    return values.clamp_(-limit, limit).to(kind).view(torch.uint8)


def _current_scale(amax, quantizer):
    amax = amax.clamp(min=quantizer.amax_epsilon)
    scale = (torch.finfo(TORCH_TYPES[quantizer.dtype]).max / amax).clamp(max=torch.finfo(torch.float32).max)
    if quantizer.force_pow_2_scales:
        scale = scale / (2 * scale.frexp().mantissa)
    return scale.where((amax > 0) & amax.isfinite(), 1.0)


def _cast_whole(values, quantizer, output):
    amax = values.abs().max().reshape(1) if values.numel() else values.new_zeros(1)
    if hasattr(quantizer, "scale"):  # The delayed recipe. Its kernel raises the recorded maximum, and never lowers it.
        scale = quantizer.scale
        quantizer.amax.data.copy_(amax.fmax(quantizer.amax))
    else:
        if quantizer.with_amax_reduction:
            group = quantizer._canonicalized_amax_reduction_group()
            torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, group)
        scale = _current_scale(amax, quantizer)
    codes = _encode(values * scale, TORCH_TYPES[quantizer.dtype])
    output._scale_inv.data.copy_(1 / scale)
    if output._data is not None:
        output._data.data.view(codes.shape).copy_(codes)
    if output._transpose is not None:
        output._transpose.data.view(codes.T.shape).copy_(codes.T)
    output._transpose_invalid = output._transpose is None


def _cast_blocks(values, quantizer, copy):
    kind = TORCH_TYPES[quantizer.dtype]
    amax = F.max_pool2d(values.abs()[None], copy.block, ceil_mode=True)[0]
    if scaling(quantizer) == "mx":
        assert values.shape[0] % 32 == values.shape[1] % 32 == 0, f"MXFP8 needs multiples of 32, not {values.shape}"
        exponent = (amax / torch.finfo(kind).max).log2().ceil().clamp(-_E8M0_BIAS, _E8M0_BIAS)
        scale, stored = (-exponent).exp2(), exponent + _E8M0_BIAS
    else:
        scale = _current_scale(amax, quantizer)
        stored = 1 / scale
    copy.codes.copy_(_encode(values * _for_each_value(scale, copy.block, values.shape), kind))
    copy.inverse_scales[: len(stored), : stored.shape[1]] = stored  # The rest is padding.


def quantize(tensor, quantizer, output=None, noop_flag=None):
    if quantizer is None:
        return tensor
    assert noop_flag is None
    for observe in observers:
        observe(tensor, quantizer)
    if output is None:
        output = create_empty_quantized_tensor(quantizer, tensor.shape, tensor.dtype, tensor.device)
    values = matrix(tensor).float()
    if scaling(quantizer) == "tensor":
        _cast_whole(values, quantizer, output)
    elif values.numel():
        for rowwise in (True, False):
            if copy := _copy(output, rowwise):
                _cast_blocks(values if rowwise else values.T, quantizer, copy)
    return output


def split_quantize(tensor, split_sections, quantizer_list, disable_bulk_allocation=False):
    return [quantize(*pair) for pair in zip(tensor.split(list(split_sections)), quantizer_list, strict=True)]


def bgrad_quantize(grad, quantizer):
    return matrix(grad).sum(0, dtype=torch.float32).to(grad.dtype), quantize(grad, quantizer)


def _written(result, out):
    return result.contiguous() if out is None else out.copy_(result.reshape(out.shape))


def fp8_transpose(data, dtype, out=None):
    return _written(data.movedim(-1, 0), out)


def swap_first_dims(tensor, out=None):
    return _written(tensor.transpose(0, 1), out)


def fused_amax_and_scale_update_after_reduction(reduced, histories, scales, algorithm, dtype, margin):
    """The delayed recipe's own update: new scales from the history, which then moves on by one."""
    limit = torch.finfo(TORCH_TYPES[dtype]).max / 2**margin
    for latest, history, scale in zip(reduced.split([len(each) for each in scales]), histories, scales, strict=True):
        history[0] = latest
        amax = history.amax(0) if algorithm == "max" else latest
        scale.copy_(torch.where((amax > 0) & amax.isfinite(), (limit / amax).nan_to_num(), scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0
