"""Log-probs and entropy from hidden states, a block of the vocabulary at a time.

Blocks run along the vocabulary, so each part of the weight's gradient is written once, and other
ranks' shards are only more blocks. The backward pass computes a block's logits again, but for the last blocks.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_grpo.model.layers.elementwise import fused

# Logits in a block: what keeps a GPU busy, and what stays near a CPU's cache.
_GPU_BLOCK, _CPU_BLOCK = 2**26, 2**20
_MIN_BLOCK_WIDTH = 256
# Logits that wait for the backward pass. On a GPU they fit the memory of one block.
_SAVED_LOGITS = _GPU_BLOCK


class Scores(NamedTuple):
    """[targets] each. The last two have no gradient."""

    logprobs: Tensor
    entropy: Tensor
    is_likeliest: Tensor
    mean_logit: Tensor


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    vocab: int,
    group: dist.ProcessGroup | None,
    total: Tensor | None = None,
    kept: Tensor | None = None,
) -> Scores:
    """From hidden [n, h], this rank's rows of the output layer [v, h], and targets [n].

    Rows past `vocab` are padding and take no part. The gradient of `hidden` is this rank's share. That of
    `weight` is added to `total`, if given, which spares a tensor of its size. With `kept` [n, k], as in
    `Pack`, each log-prob is normalised over its kept set. The entropy is always that of the whole vocabulary.
    """
    first = group.rank() * len(weight) if group else 0
    real_rows = max(0, min(len(weight), vocab - first))
    saves = torch.is_grad_enabled() and weight.requires_grad  # With LoRA, memory counts for more than time.
    options = temperature, real_rows, group, total, _SAVED_LOGITS if saves else 0
    columns = None if kept is None else kept.long() - first
    logprobs, entropy, likeliest, logit_sum, logits = _LogProbs.apply(
        hidden, weight, targets - first, columns, *options
    )
    if kept is not None:
        within = logits.masked_fill(kept < 0, torch.finfo(logits.dtype).min).log_softmax(1)[:, 0]
        logprobs = torch.where(kept[:, 0] < 0, logprobs, within)
    return Scores(logprobs, entropy, likeliest, logit_sum / vocab)


def _blocks(hidden: Tensor, real_rows: int) -> list[slice]:
    """The output layer's rows in each block."""
    elements = _GPU_BLOCK if hidden.is_cuda else _CPU_BLOCK
    width = max(_MIN_BLOCK_WIDTH, elements // max(1, len(hidden)) // 128 * 128)
    return [slice(start, min(start + width, real_rows)) for start in range(0, real_rows, width)]


def _inside(columns: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Columns of this rank's logits as columns of a block, clamped, and whether each is inside it."""
    clamped = columns.clamp(rows.start, rows.stop - 1)
    return clamped - rows.start, clamped == columns


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float().div_(temperature)


@fused
def block_statistics(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """[5, n] as `_merge` takes them. This may overwrite the logits."""
    logits, column = _tempered(logits, temperature), columns.clamp(0, logits.shape[1] - 1)
    chosen = logits.gather(1, column.unsqueeze(1)).squeeze(1) * (column == columns)
    peak, logit_sum = logits.amax(1), logits.sum(1)
    odds = logits.sub_(peak.unsqueeze(1)).exp()
    mass = odds.sum(1)
    expected = odds.mul_(logits).sum(1) / mass
    return torch.stack([peak.double() + mass.log(), peak.double() + expected, chosen, peak, logit_sum])


@fused
def block_gradient(logits: Tensor, columns: Tensor, temperature: float, *by_target: Any) -> Tensor:
    """d logprob / d logit = onehot - p, and d entropy / d logit = p (expected logit - logit)."""
    normalizer, expected, by_logprob, by_entropy = by_target
    dtype, logits, column = logits.dtype, _tempered(logits, temperature), columns.clamp(0, logits.shape[1] - 1)
    factor = by_logprob.unsqueeze(1) / -temperature
    if by_entropy is not None:
        factor = factor + (expected.unsqueeze(1) - logits) * (by_entropy.unsqueeze(1) / temperature)
    grad = logits.sub_(normalizer.unsqueeze(1)).exp_().mul_(factor)
    at_target = by_logprob / temperature * (column == columns)
    return grad.scatter_add_(1, column.unsqueeze(1), at_target.unsqueeze(1)).to(dtype)


def _merge(parts: Tensor) -> Tensor:
    """[parts, 5, n] -> [5, n]: log-sum-exp, the expected, target's and largest logit, and their sum."""
    normalizer = parts[:, 0].logsumexp(0)
    expected = ((parts[:, 0] - normalizer).exp() * parts[:, 1]).sum(0)
    return torch.stack([normalizer, expected, parts[:, 2].sum(0), parts[:, 3].amax(0), parts[:, 4].sum(0)])


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, *options: Any) -> tuple[Tensor, ...]:
        kept, temperature, real_rows, group, total, room = options
        # Float64 keeps the rounding of hundreds of merges out of the entropy.
        merged = hidden.new_zeros(5, len(hidden), dtype=torch.float64)
        merged[0] = merged[3] = torch.finfo(torch.float32).min
        kept_logits = hidden.new_zeros(0 if kept is None else kept.shape, dtype=torch.float32)
        ctx.logits = {}
        for rows in _blocks(hidden, real_rows):
            logits, columns = hidden @ weight[rows].T, targets - rows.start
            if len(hidden) * (real_rows - rows.start) <= room:  # The statistics overwrite logits in float32.
                ctx.logits[rows.start] = logits.clone() if logits.dtype == torch.float32 else logits
            if kept is not None:
                places, inside = _inside(kept, rows)
                kept_logits += logits.gather(1, places) * inside
            merged = _merge(torch.stack([merged, block_statistics(logits, columns, temperature)]))
        if group and group.size() > 1 and len(hidden):
            shards = [torch.empty_like(merged) for _ in range(group.size())]
            dist.all_gather(shards, merged, group=group)
            merged = _merge(torch.stack(shards))
            if kept is not None:
                dist.all_reduce(kept_logits, group=group)
        normalizer, expected, chosen, peak, logit_sum = merged
        ctx.save_for_backward(hidden, weight, targets, kept, normalizer.float(), expected.float())
        ctx.temperature, ctx.real_rows, ctx.total = temperature, real_rows, total
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(notes := ((chosen >= peak).float(), logit_sum.float())))
        return (chosen - normalizer).float(), (normalizer - expected).float(), *notes, kept_logits / temperature

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        hidden, weight, targets, kept, normalizer, expected = ctx.saved_tensors
        by_logprob, by_entropy, *_, by_kept = grads
        by_logprob = torch.zeros_like(normalizer) if by_logprob is None else by_logprob
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.zeros_like(weight) if ctx.total is None and ctx.needs_input_grad[1] else ctx.total
        for rows in reversed(_blocks(hidden, ctx.real_rows)):
            logits = ctx.logits.pop(rows.start) if rows.start in ctx.logits else hidden @ weight[rows].T
            columns = targets - rows.start
            grad = block_gradient(logits, columns, ctx.temperature, normalizer, expected, by_logprob, by_entropy)
            if by_kept is not None:
                places, inside = _inside(kept, rows)
                grad.scatter_add_(1, places, (by_kept * inside / ctx.temperature).to(grad.dtype))
            _add_product(grad_hidden, grad, weight[rows])
            if grad_weight is not None:
                _add_product(grad_weight[rows], grad.T, hidden)
        return grad_hidden.to(hidden.dtype), grad_weight if ctx.total is None else None, *[None] * 7


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        total += left @ right
