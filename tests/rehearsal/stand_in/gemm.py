"""Matrix products, which add up in float32. The checks are those of Transformer Engine's cublaslt_*.cu."""

import math

import torch

from stand_in.fp8 import TORCH_TYPES, dequantized, is_quantized, matrix, quantize, scaling

KERNELS = (
    "generic_gemm",
    "get_grouped_gemm_setup_workspace_size",
    "splits_to_offsets",
    "te_general_grouped_gemm",
    "te_general_grouped_gemm_for_discrete_in",
    "te_general_grouped_gemm_for_discrete_out",
)
_MOST_GROUPS = 64


def _operand(tensor, rowwise):
    """[free, summed] in float32."""
    if not is_quantized(tensor):
        assert tensor.is_contiguous(), "the kernel reads a tensor's memory as if it were contiguous"
        return (matrix(tensor) if rowwise else matrix(tensor).T).float()
    values = dequantized(tensor, rowwise)
    assert values.shape[1] % 16 == 0, f"an FP8 product sums over a multiple of 16, not {values.shape[1]}"
    assert scaling(tensor) != "block" or len(values) % 8 == 0, f"block scaling needs a multiple of 8, not {len(values)}"
    return values


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so `b` is on the left."""
    assert is_quantized(a) == is_quantized(b) and (is_quantized(a) or a.dtype == b.dtype)
    return _operand(b, not transpose_b) @ _operand(a, transpose_a).T


def _store(result, out, accumulate):
    result = result.view(out.shape)
    out.data.copy_(result.add_(out) if accumulate else result)


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, _bias_type, gelu, *rest, **options):
    _gelu_input, backward, _workspace, _workspace_size, accumulate, _split_accumulator = rest
    assert not gelu and options.get("comm_overlap") is None and options.get("alpha", 1) == 1
    result, bias_grad = _product(a, transpose_a, b, transpose_b), None
    if bias is not None and backward:
        bias_grad = _operand(b, not transpose_b).sum(1).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        shape = result.shape if transpose_b else (*b.size()[:-1], result.shape[1])
        out = quantize(result.view(shape).to(TORCH_TYPES.get(out_dtype) or a.dtype, copy=True), quantizer)
    else:
        assert TORCH_TYPES.get(out_dtype, out.dtype) == out.dtype
        _store(result, out, accumulate)
    return out, bias_grad, None, None


def te_general_grouped_gemm(lefts, transpose_a, rights, transpose_b, outs, _out_dtype, splits, biases, *rest):
    _bias_type, single_output, _gelu_inputs, backward, _workspaces, _workspace_size, accumulate, *_ = rest
    outs = outs[0].split(list(splits)) if single_output else outs
    for a, b, out, bias in zip(lefts, rights, outs, biases, strict=True):
        if backward and bias.numel():  # It then receives the bias's gradient.
            bias.copy_(_operand(b, not transpose_b).sum(1) if math.prod(b.size()) else torch.zeros(()))
        if math.prod(a.size()) and math.prod(b.size()):
            product = _product(a, transpose_a, b, transpose_b)
            _store(product + bias if bias.numel() and not backward else product, out, accumulate)
        elif backward and not accumulate:  # An expert that got no token
            out.zero_()
    return biases


def get_grouped_gemm_setup_workspace_size(num_tensors):
    return 128 * num_tensors


def splits_to_offsets(first_dims, logical_last_dim):
    assert first_dims.dtype == torch.int64 and first_dims.dim() == 1
    return torch.cat([first_dims.new_zeros(1), first_dims.cumsum(0)]) * logical_last_dim


def groups(grouped):
    """The matrices of a list, or of a grouped tensor, whose sizes and offsets are in the device's memory."""
    if isinstance(grouped, list):
        return grouped
    data, columns = grouped.rowwise_data, grouped.logical_shape[1]
    assert data.dtype == torch.bfloat16 and data.numel() and grouped.first_dims.device == data.device
    places = zip(grouped.tensor_offsets.tolist(), grouped.first_dims.tolist(), strict=False)
    return [data[start : start + rows * columns].view(rows, columns) for start, rows in places]


def _in_one_launch(lefts, transpose_a, rights, transpose_b, outs, bias, bias_scale, alpha, beta):
    assert bias is None and bias_scale is None and len(alpha) == len(beta) and len(groups(rights)) <= _MOST_GROUPS
    for a, b, out in zip(groups(lefts), groups(rights), groups(outs), strict=True):
        product = alpha[0] * _product(a, transpose_a, b, transpose_b)
        out.data.copy_(product + torch.where(beta[0] == 0, 0, beta[0] * out))  # With a beta of 0, cuBLAS reads nothing.
    return outs


def te_general_grouped_gemm_for_discrete_in(*arguments):
    return _in_one_launch(*arguments[:9])


def te_general_grouped_gemm_for_discrete_out(*arguments):
    return _in_one_launch(*arguments[:9])


def wgrad_gemm_accum_fp32(inputs, grad, total):
    """Apex's kernel, which adds a weight's gradient to its float32 total."""
    assert inputs.is_contiguous() and grad.is_contiguous() and inputs.device == grad.device == total.device
    total.data.addmm_(matrix(grad).T.float(), matrix(inputs).float())
