"""CPU kernels for torch's variable-length attention operators, from the formulas.

The dispatcher holds the calls to the operators' schemas, and torch's meta kernels give the shapes of the results.
"""

import itertools

import torch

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
    output, sums = torch.empty_like(query), []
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
