"""Count each of a library's kernels by what the real one does, and not by the operators of its stand-in."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from costs import h100
from costs.counter import Cost, Counter
from costs.shapes import byte_count

# (the counter, the kernel's name, its arguments, its result)
Rule = Callable[[Counter, str, tuple[Any, ...], Any], None]


def install(counter: Counter) -> None:
    """Call this before Transformer Engine and megatron-core are imported, as they keep the functions that they find."""
    extension = importlib.import_module("stand_in.extension")
    for name, function in list(vars(extension).items()):
        if hasattr(function, "__wrapped__"):
            setattr(extension, name, counted(counter, function, _RULES.get(name, _one_pass)))
    apex = importlib.import_module("stand_in.gemm")
    apex.wgrad_gemm_accum_fp32 = counted(counter, apex.wgrad_gemm_accum_fp32, _accumulating_product)
    permutation = importlib.import_module("stand_in.permutation")
    permutation.make_row_id_map = counted(counter, permutation.make_row_id_map, _row_map)
    permutation.permute_with_mask_map = counted(counter, permutation.permute_with_mask_map, _permute)
    permutation.unpermute_with_mask_map = counted(counter, permutation.unpermute_with_mask_map, _one_pass)
    deep_ep = importlib.import_module("stand_in.deep_ep").Buffer
    deep_ep.get_dispatch_layout = counted(counter, deep_ep.get_dispatch_layout, _one_pass)
    deep_ep.dispatch = counted(counter, deep_ep.dispatch, _deep_ep)
    deep_ep.combine = counted(counter, deep_ep.combine, _deep_ep)

    def compile_(function: Any = None, **_: Any) -> Any:
        return (
            counted(counter, function, _RULES.get(function.__name__, _one_pass), "compiled") if function else compile_
        )

    def synchronize(*_: Any) -> None:
        if counter.copies_in_flight:
            counter.add_host_sync("wait for copies")

    torch.compile = compile_
    cuda = importlib.import_module("stand_in.cuda")
    cuda.Stream.synchronize = synchronize
    cuda.synchronize = lambda *_: counter.add_host_sync("synchronize")


def install_attention(counter: Counter) -> None:
    varlen = importlib.import_module("megatron_grpo.model.layers.varlen")
    for kernel in vars(varlen).values():
        if isinstance(kernel, type) and {"forward", "backward"} <= vars(kernel).keys():
            kernel.forward = counted(counter, kernel.forward, _attention)
            kernel.backward = counted(counter, kernel.backward, _attention)


def counted(counter: Counter, function: Callable[..., Any], rule: Rule, inside: str = "kernel") -> Callable[..., Any]:
    """The function, counted by `rule`. Of the tensors that it makes, only its results take memory."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if counter.inside:
            return function(*args, **kwargs)
        with counter.setting(inside=inside):
            result = function(*args, **kwargs)
        counter.hold(result)
        rule(counter, function.__name__, (*args, *kwargs.values()), result)
        return result

    return launch


def _one_pass(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """One launch, which reads each input once and writes each result once."""
    size = byte_count(args) + byte_count(result)
    if size:
        counter.add_pass(name, size)


def _no_launch(*_: Any) -> None:
    pass


def _adam(counter: Counter, name: str, args: tuple[Any, ...], _result: Any) -> None:
    """It reads the gradients, the weights and both moments, and writes the last three."""
    lists = args[2]
    counter.add_pass(name, byte_count(lists) + byte_count(lists[1:]))


def _cast(counter: Counter, name: str, values: Tensor, quantizer: Any, result: Any) -> None:
    """A scale from the tensor's own largest value takes a pass to find that, and a launch to turn it into a scale."""
    if quantizer is None or not values.numel():
        return
    if type(quantizer).__name__ == "Float8CurrentScalingQuantizer":
        counter.add_pass(name, 2 * byte_count(values) + byte_count(result), launches=3)
    else:
        counter.add_pass(name, byte_count(values) + byte_count(result))


def _quantize(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    _cast(counter, name, args[0], args[1], result)


def _split_quantize(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    parts = args[0].split(list(args[1]))
    for values, quantizer, quantized in zip(parts, args[2], result, strict=True):
        _cast(counter, name, values, quantizer, quantized)


def _norm(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """Only a scale that is known beforehand lets the norm write FP8 itself."""
    values = args[0]
    quantizer = args[4]
    if quantizer is None or type(quantizer).__name__ == "Float8Quantizer":
        _one_pass(counter, name, args, result)
    else:
        counter.add_pass(name, 2 * byte_count(values))
        _cast(counter, "quantize", values, quantizer, result[0])


def _product_shape(weight: Any, values: Any, transposed: bool) -> tuple[int, int, int]:
    """As Transformer Engine gives them to cuBLAS: `values` is on the left, and transposed for a weight's gradient."""
    rows = math.prod(values.size()[:-1])
    columns = values.size()[-1]
    m, k = (columns, rows) if transposed else (rows, columns)
    return m, math.prod(weight.size()) // max(1, k), k


def _product_type(operand: Any) -> str:
    kind = type(operand).__name__
    if kind.startswith("Float8"):
        return "fp8_block" if "Block" in kind else "fp8"
    return str(operand.dtype).removeprefix("torch.")


def _product(counter: Counter, name: str, args: tuple[Any, ...], _result: Any) -> None:
    counter.add_products(name, [_product_shape(args[0], args[2], args[3])], _product_type(args[0]), 1)


def _grouped_product(counter: Counter, name: str, args: tuple[Any, ...], _result: Any) -> None:
    """One call of cuBLAS for each expert."""
    shapes = [_product_shape(weight, values, args[3]) for weight, values in zip(args[0], args[2], strict=True)]
    counter.add_products(name, shapes, _product_type(args[0][0]), len(shapes))


def _single_launch_product(counter: Counter, name: str, args: tuple[Any, ...], _result: Any) -> None:
    """A kernel that lists the matrices, and one call of cuBLAS."""
    groups = importlib.import_module("stand_in.gemm").groups
    with counter.setting(inside="kernel"):
        pairs = list(zip(groups(args[0]), groups(args[2]), strict=True))
    counter.add_products(name, [_product_shape(weight, values, args[3]) for weight, values in pairs], "bfloat16", 2)


def _split_heads(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """Inductor schedules a kernel each for queries, keys and values. The first two both read the rotation."""
    counter.add_pass(name, byte_count(args) + byte_count(args[3]) + byte_count(result), launches=3)


def _head_gradients(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """The same three, and for each norm's weight a sum in two stages, which reads the heads and their gradients."""
    _split_heads(counter, name, args, result)
    counter.add_pass(name, 2 * byte_count(args[5:7]) + 2 * byte_count(args[3]), launches=4)


def _row_map(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """Three kernels. The first writes half of the map, the second reads and writes that, and the third sorts it."""
    counter.add_pass(name, byte_count(args) + 5 * byte_count(result) // 2, launches=3)


def _permute(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """To pad, it first fills each result with zeros."""
    _one_pass(counter, name, args, result)
    pads = args[4] is not None
    for tensor in result if pads else ():
        if tensor is not None:
            counter.add_pass("zeros", byte_count(tensor))


def _deep_ep(counter: Counter, name: str, args: tuple[Any, ...], result: Any) -> None:
    """A kernel in which the ranks meet, and one that moves the rows, priced as NCCL's all-to-all of as many.

    A dispatch that returns the experts' counts has waited for them.
    """
    buffer, rows = args[:2]
    counter.add_pass(name, 0)
    counter.add_collective("alltoall", max(byte_count(rows), byte_count(result[0])), buffer.group)
    if name == "dispatch" and result[3] is not None:
        counter.add_host_sync(name)


def _accumulating_product(counter: Counter, name: str, args: tuple[Any, ...], _result: Any) -> None:
    counter.add_products(name, [_product_shape(args[0], args[1], True)], _product_type(args[0]), 1)


def _attention(counter: Counter, direction: str, args: tuple[Any, ...], result: Any) -> None:
    kernel, call, *tensors = args
    query, _, value = tensors[1:4] if direction == "backward" else tensors[:3]
    lengths = zip(call.queries.lengths, call.keys.lengths, strict=True)
    pairs = sum(attended_pairs(queries, keys, call.causal, call.window) for queries, keys in lengths)
    # Forward, the scores and the output. Backward, the scores again and four gradients.
    widths = query.shape[2] + value.shape[2]
    if direction == "backward":
        widths = 3 * query.shape[2] + 2 * value.shape[2]
    flops = 2 * pairs * query.shape[1] * widths
    name = type(kernel).__name__.lstrip("_")
    for_hopper = name not in ("Flash2", "MemoryEfficient")
    shape = (len(query), max(call.keys.lengths), query.shape[1], query.shape[2])
    size = byte_count(tensors) + byte_count(result)
    seconds = max(flops / h100.attention_rate(for_hopper, direction, *shape), h100.memory_seconds(size))
    counter.add("attention", f"{name} {direction}", Cost(1, flops, size, seconds))


def attended_pairs(queries: int, keys: int, causal: bool, window: int | None) -> int:
    """The scores that are not masked. A causal mask lines up the last query with the last key."""
    if not causal:
        return queries * keys
    reach = min(window or keys, keys)
    first_sees = min(reach, keys - queries + 1)
    growing = reach - first_sees  # So many queries see fewer keys than `reach`.
    return queries * reach - growing * (growing + 1) // 2


_RULES: dict[str, Rule] = {
    "create_empty_quantized_tensor": _no_launch,
    "generic_gemm": _product,
    "te_general_grouped_gemm": _grouped_product,
    "te_general_grouped_gemm_for_discrete_in": _single_launch_product,
    "te_general_grouped_gemm_for_discrete_out": _single_launch_product,
    "get_grouped_gemm_setup_workspace_size": _no_launch,
    "split_heads": _split_heads,
    "head_gradients": _head_gradients,
    "multi_tensor_adam": _adam,
    "quantize": _quantize,
    "split_quantize": _split_quantize,
    "rmsnorm_fwd": _norm,
}
