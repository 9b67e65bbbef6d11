"""CPU kernels for torch's variable-length attention operators and for FlashAttention-3's, from the formulas.

The dispatcher holds the calls to the operators' schemas, and torch's meta kernels give the shapes of the results.
"""

import importlib.machinery
import importlib.util
import itertools
import sys

import torch

from stand_in import cuda

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


def _sequences(query, key, value, bounds, longest, causal, scale):
    """Each sequence's rows among the queries and among the keys, and its masked scores [heads, queries, keys].

    `causal` may be the size of a window, which ends at the last key.
    """
    assert all(each.stride(-1) == 1 and each.dtype == query.dtype for each in (query, key, value))
    for cumulative, most, tensor in zip(bounds, longest, (query, key), strict=True):
        assert cumulative.dtype == torch.int32 and cumulative[0] == 0 and cumulative[-1] == len(tensor)
        assert cumulative.diff().min() > 0 and cumulative.diff().max() <= most
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    spans = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in bounds)
    for queries, keys in zip(*spans, strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[queries].float(), key[keys].float()) * scale
        if type(causal) is int:
            behind = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)
            scores.masked_fill_((behind < 0) | (behind >= causal), -torch.inf)
        elif causal:
            assert scores.shape[1] == scores.shape[2], "the two kernels align the mask differently"
            scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
        yield queries, keys, scores


def _forward(query, key, value, *layout):
    """The output, and each sequence's log-sum-exp [heads, queries]."""
    wide = value.float().repeat_interleave(query.shape[1] // value.shape[1], 1)
    output, sums = query.new_empty(*query.shape[:2], value.shape[2]), []
    for queries, keys, scores in _sequences(query, key, value, *layout):
        output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(2), wide[keys])
        sums.append(scores.logsumexp(2))
    return output, sums


def _backward(grad, query, key, value, output, sums, *layout):
    """FlashAttention's backward pass (Dao 2023, algorithm 2), which trusts the output and sums that it is given."""
    copies = query.shape[1] // key.shape[1]
    wide_key, wide_value = (each.float().repeat_interleave(copies, 1) for each in (key, value))
    by_query, by_key, by_value = torch.empty_like(query), torch.empty_like(wide_key), torch.empty_like(wide_value)
    grad = grad.float()
    for (queries, keys, scores), log_sum in zip(_sequences(query, key, value, *layout), sums, strict=True):
        weights = (scores - log_sum[:, : scores.shape[1], None]).exp()
        centre = (grad[queries] * output[queries]).sum(2).T[..., None]
        by_score = weights * (torch.einsum("qhd,khd->hqk", grad[queries], wide_value[keys]) - centre)
        by_score *= layout[-1]
        by_query[queries] = torch.einsum("hqk,khd->qhd", by_score, wide_key[keys])
        by_key[keys] = torch.einsum("hqk,qhd->khd", by_score, query[queries].float())
        by_value[keys] = torch.einsum("hqk,qhd->khd", weights, grad[queries])
    return by_query, *(each.unflatten(1, (-1, copies)).sum(2).to(key.dtype) for each in (by_key, by_value))


def _flash_options(query, causal, scale=None, window_size_left=None, window_size_right=None):
    """A query sees `window_size_left` keys before its own."""
    assert window_size_left is None or (causal and window_size_right == 0)
    return causal if window_size_left is None else window_size_left + 1, scale or query.shape[2] ** -0.5


def _efficient_options(query, mask, scale=None, window_size=None):
    """Mask 1 is causal from the top left, and 2 from the bottom right. The window includes the query's own key."""
    assert (mask == 2) == bool(window_size)
    return window_size or bool(mask), scale or query.shape[3] ** -0.5


def _empty_results(operator, *arguments):
    results = operator(*(each.to("meta") if torch.is_tensor(each) else each for each in arguments))
    return [torch.empty_like(each, device="cpu") if torch.is_tensor(each) else each for each in results]


@torch.library.impl(_LIBRARY, "_flash_attention_forward", "CPU")
def _flash_forward(*arguments, **options):
    query, key, value, *bounds, longest_query, longest_key, dropout, causal, debug = arguments
    assert query.dtype == torch.bfloat16 and query.shape[2] % 8 == 0 and not dropout and not debug
    assert query.shape[2] == key.shape[2] == value.shape[2] <= 256
    _, log_sums, *rest = _empty_results(aten._flash_attention_forward, *arguments)
    output, sums = _forward(
        query, key, value, bounds, (longest_query, longest_key), *_flash_options(query, causal, **options)
    )
    assert log_sums.shape == torch.cat(sums, 1).shape
    return output, torch.cat(sums, 1), *rest


@torch.library.impl(_LIBRARY, "_flash_attention_backward", "CPU")
def _flash_backward(grad, query, key, value, output, log_sums, *arguments, **options):
    *bounds, longest_query, longest_key, dropout, causal, generator, _unused = arguments
    assert grad.dtype == output.dtype == query.dtype == torch.bfloat16 and not dropout
    assert log_sums.is_contiguous() and log_sums.dtype == torch.float32 and generator.dtype == torch.uint64
    sums = log_sums.split(bounds[0].diff().tolist(), 1)
    return _backward(
        grad,
        query,
        key,
        value,
        output,
        sums,
        bounds,
        (longest_query, longest_key),
        *_flash_options(query, causal, **options),
    )


@torch.library.impl(_LIBRARY, "_efficient_attention_forward", "CPU")
def _efficient_forward(*arguments, **options):
    query, key, value, bias, *bounds, longest_query, longest_key, dropout, mask, with_sums = arguments
    assert len(query) == 1 and query.shape[2] == key.shape[2] and bias is None and not dropout and with_sums
    _, log_sums, *rest = _empty_results(aten._efficient_attention_forward, *arguments)
    output, sums = _forward(
        query[0], key[0], value[0], bounds, (longest_query, longest_key), *_efficient_options(query, mask, **options)
    )
    for padded, each in zip(log_sums.fill_(torch.nan), sums, strict=True):
        padded[:, : each.shape[1]] = each
    return output[None], log_sums, *rest


@torch.library.impl(_LIBRARY, "_efficient_attention_backward", "CPU")
def _efficient_backward(grad, query, key, value, bias, output, *arguments, **options):
    *bounds, longest_query, longest_key, log_sums, dropout, _seed, _offset, mask, _bias_grad = arguments
    assert query.shape[2] == key.shape[2] and longest_query <= query.shape[1] and longest_key <= key.shape[1]
    assert log_sums.is_contiguous() and log_sums.shape[2] % 32 == 0 and output.is_contiguous()
    assert bias is None and not dropout
    inputs = (each[0] for each in (grad, query, key, value, output))
    layout = bounds, (longest_query, longest_key), *_efficient_options(query, mask, **options)
    return *(each[None] for each in _backward(*inputs, log_sums, *layout)), None


# FlashAttention-3 3.0.0. These are the arguments that the product gives, so the dispatcher refuses any other.
_FLASH3_OPTIONS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None, "
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1"
)
_FLASH3_SCHEMAS = [
    f"fwd(Tensor q, Tensor k, Tensor v, *, {_FLASH3_OPTIONS}, int num_splits=0) -> (Tensor, Tensor, Tensor, Tensor)",
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
    f"Tensor(a!)? dq=None, Tensor(b!)? dk=None, Tensor(c!)? dv=None, *, {_FLASH3_OPTIONS}) -> ()",
]
_FLASH3 = torch.library.Library("flash_attn_3", "FRAGMENT")


def _check_flash3(given, *others):
    """What `mha_fwd` and `mha_bwd` check, and the alignment to 16 bytes that Hopper's tensor copies need."""
    query, key, value = given["q"], given["k"], given["v"]
    assert cuda.get_device_capability()[0] == 9
    for each in (query, key, value, *others):
        assert each.dtype == torch.bfloat16 and each.dim() == 3 and each.stride(2) == 1
        assert each.storage_offset() % 8 == each.stride(0) % 8 == each.stride(1) % 8 == 0
    size, value_size = query.shape[2], value.shape[2]
    assert size % 8 == value_size % 8 == 0 and size <= 256
    assert size == value_size or (128 < size <= 192 and 96 < value_size <= 128)
    assert key.shape == (*value.shape[:2], size) and query.shape[1] % key.shape[1] == 0
    for bounds in (given["cu_seqlens_q"], given["cu_seqlens_k"]):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous() and len(bounds) == len(given["cu_seqlens_q"])


def _flash3_layout(given):
    """Its causal mask ends at the last key, and a window that reaches over the longest keys is dropped."""
    longest, left = (given["max_seqlen_q"], given["max_seqlen_k"]), given["window_size_left"]
    assert given["is_causal"] or left == -1, "this window would be open to the right"
    window = left + 1 if 0 <= left < longest[1] - 1 else longest[1]
    scale = given["softmax_scale"] or given["q"].shape[2] ** -0.5
    return (given["cu_seqlens_q"], given["cu_seqlens_k"]), longest, given["is_causal"] and window, scale


def flash3_forward(given):
    query, key, value = given["q"], given["k"], given["v"]
    _check_flash3(given)
    if query.is_meta:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    else:
        output, sums = _forward(query, key, value, *_flash3_layout(given))
        log_sums = torch.cat(sums, 1)
    return output, log_sums, None, None


def flash3_backward(given):
    """It writes into the gradients that it is given, and reads the log-sum-exp as if it were contiguous."""
    grad, query, key, value, output, log_sums = (given[name] for name in ("dout", "q", "k", "v", "out", "softmax_lse"))
    gradients = given["dq"], given["dk"], given["dv"]
    _check_flash3(given, grad, output, *gradients)
    assert grad.shape == output.shape == (*query.shape[:2], value.shape[2])
    assert [each.shape for each in gradients] == [query.shape, key.shape, value.shape]
    assert log_sums.dtype == torch.float32 and log_sums.is_contiguous() and log_sums.T.shape == query.shape[:2]
    if not query.is_meta:
        sums = log_sums.split(given["cu_seqlens_q"].diff().tolist(), 1)
        found = _backward(grad, query, key, value, output, sums, *_flash3_layout(given))
        for gradient, values in zip(gradients, found, strict=True):
            gradient.copy_(values)


def _register_flash3(name, kernel):
    """`kernel` takes the operator's arguments by name. The real schema serves too, where the package came first."""
    schema = getattr(torch.ops.flash_attn_3, name).default._schema

    def call(*arguments, **options):
        given = {each.name: each.default_value for each in schema.arguments}
        given |= dict(zip(given, arguments, strict=False)) | options
        return kernel(given) or (None,) * len(schema.returns) or None

    for device in ("CPU", "Meta"):
        _FLASH3.impl(name, call, device)


def _install_flash3():
    """Pose as the package, unless the rehearsal is without it."""
    if "flash_attn_3" not in sys.modules:
        for name in ("flash_attn_3", "flash_attn_3._C"):
            spec = importlib.machinery.ModuleSpec(name, None, is_package=name == "flash_attn_3")
            sys.modules[name] = importlib.util.module_from_spec(spec)
    if not hasattr(torch.ops.flash_attn_3, "fwd"):
        for schema in _FLASH3_SCHEMAS:
            _FLASH3.define(schema)
    _register_flash3("fwd", flash3_forward)
    _register_flash3("bwd", flash3_backward)


_install_flash3()
