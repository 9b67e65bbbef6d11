"""A micro-batch's share of the loss.

Every denominator is counted once over the whole update, so micro-batches and ranks only add up.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_grpo.config.objective import LossConfig
from megatron_grpo.objective.terms import MAX_LOG_RATIO, Inputs, policy_term
from megatron_grpo.objective.tokens import Tokens


@dataclass(frozen=True)
class Update:
    """What holds for all micro-batches of one update, on all ranks."""

    sequences: int
    """Completions, masked ones included."""
    tokens: int
    """Tokens in the loss."""
    max_completion_length: int
    beta: float
    chosen_tokens: int = 0
    """Of those, the ones in DPO's chosen completions."""
    entropy_threshold: float = -math.inf
    entropy_tokens: int | None = None
    """Tokens at or above the threshold, where there is one."""


def microbatch_loss(
    settings: LossConfig, update: Update, tokens: Tokens, logprobs: Tensor, entropy: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """logprobs and entropy [tokens] -> this share of the loss, and its shares of the update's logged means."""
    old_logprobs = logprobs.detach() if tokens.old_logprobs is None else tokens.old_logprobs
    log_ratio = logprobs - old_logprobs
    by_sequence = settings.importance_sampling_level == "sequence"
    ratio = _exp(tokens.sequence_mean(log_ratio) if by_sequence else log_ratio)
    correction = engine_correction(settings, tokens, old_logprobs)
    term, term_metrics = policy_term(Inputs(settings, tokens, logprobs, old_logprobs, ratio, correction))

    uncertain = entropy.detach() >= update.entropy_threshold
    kept = uncertain
    if settings.off_policy_mask_threshold is not None:
        drift = tokens.sequence_mean(tokens.engine_logprobs - logprobs.detach())
        kept = kept & ((tokens.advantages >= 0) | (drift <= settings.off_policy_mask_threshold))
    term = torch.where(kept, term * tokens.weights, 0.0)

    per_token, per_sequence = 1 / max(1, update.tokens), tokens.share / update.sequences
    metrics = {"entropy": entropy * per_token, "rollout/correction_mean": correction * per_token}
    term_weight = per_sequence if by_sequence or settings.loss_type == "vespo" else per_token
    metrics.update({name: values * term_weight for name, values in term_metrics.items()})
    if tokens.reference_logprobs is not None:
        kl = kl_estimate(tokens.reference_logprobs, logprobs)
        if settings.use_bias_correction_kl:
            kl = kl * _exp(log_ratio)
        term = term + update.beta * kl
        metrics["kl"] = kl * per_token

    weight: Tensor | float = per_token
    if settings.loss_type in ("grpo", "sapo"):
        weight = per_sequence
    elif settings.loss_type == "dr_grpo":
        weight = 1 / (update.sequences * update.max_completion_length)
    elif settings.loss_type == "luspo":
        weight = 1 / update.sequences
    loss = (term * weight).sum()
    if settings.entropy_coef:
        metrics["policy_loss"] = loss
        loss = loss - settings.entropy_coef * (entropy * uncertain).sum() / (
            update.entropy_tokens or update.tokens or 1
        )
    return loss, {name: values.detach().sum() for name, values in {"loss": loss, **metrics}.items()}


def kl_estimate(reference_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    gap = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return torch.expm1(gap) - gap


def engine_correction(settings: LossConfig, tokens: Tokens, old_logprobs: Tensor) -> Tensor:
    """[tokens] Weights that make tokens sampled by the engine count as the old policy's.

    Stale tokens are always corrected, one by one: over a long completion, a product of their
    ratios would be near 0. The vLLM correction covers the others.
    """
    gap = old_logprobs - tokens.engine_logprobs
    stale = _exp(gap).clamp(max=settings.staleness_clip_max)
    if not settings.vllm_importance_sampling_correction:
        return torch.where(tokens.stale, stale, 1.0)
    level, treatment = settings.vllm_importance_sampling_mode.split("_")
    ratio = _exp(tokens.sequence_sum(gap * ~tokens.stale) if level == "sequence" else gap)
    limited = ratio.clamp(
        settings.vllm_importance_sampling_clip_min or 0.0, settings.vllm_importance_sampling_clip_max or math.inf
    )
    fresh = limited if treatment == "truncate" else torch.where(limited == ratio, ratio, 0.0)
    return torch.where(tokens.stale, stale, fresh)


def old_policy_sums(tokens: Tokens, settings: LossConfig) -> dict[str, float]:
    """Sums and counts behind the mismatch, `logit_margin`, and the correction's masked share and effective size."""
    old = tokens.old_logprobs
    assert old is not None
    sums = {"mismatch": (old - tokens.engine_logprobs).abs()[~tokens.stale], "mismatch/count": ~tokens.stale}
    weights = engine_correction(settings, tokens, old).double()
    sums |= {"masked": weights == 0, "masked/count": torch.ones_like(weights)}
    # A completion counts once, spread over its tokens.
    sums |= {"weight": weights * tokens.share, "weight/count": tokens.share, "square": weights.square() * tokens.share}
    sign = tokens.standing[tokens.sequence]
    for side, chosen in (("above", sign > 0), ("below", sign < 0)):
        sums[side], sums[f"{side}/count"] = (old * tokens.share)[chosen], tokens.share[chosen]
    return {name: float(values.sum()) for name, values in sums.items()}


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()
