"""The policy term of each loss type, token by token. docs/algorithms.md has the formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_grpo.config.functions import import_function
from megatron_grpo.config.objective import LossConfig
from megatron_grpo.errors import InputError
from megatron_grpo.objective.base import MAX_LOG_RATIO, Metrics
from megatron_grpo.objective.inputs import LossInputs

_VESPO_MIN_LOG_WEIGHT = math.log(1e-8)


@dataclass
class TermInputs:
    """Tensors are [tokens]."""

    settings: LossConfig
    tokens: LossInputs
    logprobs: Tensor
    old_logprobs: Tensor
    ratio: Tensor
    """Of the policy to the old policy, at the chosen level."""
    correction: Tensor
    """Of the old policy to the engine."""


# The term with its correction, and metrics whose mean is logged.
Term = tuple[Tensor, Metrics]


def _clipped(x: TermInputs) -> Term:
    low, high, advantages = 1 - x.settings.epsilon, 1 + x.settings.upper_epsilon, x.tokens.advantages
    ratio = x.ratio.clamp(max=x.settings.delta) if x.settings.delta else x.ratio
    loss = -torch.minimum(ratio * advantages, x.ratio.clamp(low, high) * advantages)
    if x.settings.dual_clip:
        loss = torch.where(advantages < 0, torch.minimum(loss, -x.settings.dual_clip * advantages), loss)
    below, above = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    metrics = {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}
    return loss * x.correction, metrics


def _cispo(x: TermInputs) -> Term:
    weight = x.ratio.detach().clamp(max=x.settings.upper_epsilon)
    clipped = (x.ratio > x.settings.upper_epsilon) & (x.tokens.advantages > 0)
    return -weight * x.tokens.advantages * x.logprobs * x.correction, {"cispo_clip_ratio": clipped}


def _sapo(x: TermInputs) -> Term:
    advantages = x.tokens.advantages
    temperature = torch.where(advantages > 0, x.settings.sapo_temperature_pos, x.settings.sapo_temperature_neg)
    gate = 4 / temperature * torch.sigmoid(temperature * (x.ratio - 1))
    return -gate * advantages * x.correction, {}


def _vespo(x: TermInputs) -> Term:
    """The correction goes inside the completion's weight, and tokens that it zeroes are left out."""
    settings, tokens, kept = x.settings, x.tokens, x.correction > 0
    drift = (x.logprobs.detach() - x.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    drift = drift + x.correction.log().clamp(_VESPO_MIN_LOG_WEIGHT, MAX_LOG_RATIO)
    log_weight = tokens.sequence_sum(drift * kept).clamp(_VESPO_MIN_LOG_WEIGHT, MAX_LOG_RATIO)
    power = torch.where(tokens.advantages >= 0, settings.vespo_k_pos, settings.vespo_k_neg)
    decay = torch.where(tokens.advantages >= 0, settings.vespo_lambda_pos, settings.vespo_lambda_neg)
    kernel = torch.exp(power * log_weight + decay * (1 - log_weight.exp()))
    return -kernel * tokens.advantages * x.logprobs * kept, {"vespo/phi_seq_mean": kernel}


def _custom(x: TermInputs) -> Term:
    spec = x.settings.function
    assert spec is not None
    if not len(x.logprobs):
        return x.logprobs, {}
    loss = import_function(spec)(
        logprobs=x.logprobs, old_logprobs=x.old_logprobs, advantages=x.tokens.advantages, sequence=x.tokens.sequence
    )
    if not isinstance(loss, Tensor) or loss.shape != x.logprobs.shape or not loss.requires_grad:
        raise InputError(f"loss.function {spec} should return a tensor computed from logprobs, with the same shape")
    return loss * x.correction, {}


_TERMS: dict[str, Callable[[TermInputs], Term]] = {"cispo": _cispo, "sapo": _sapo, "vespo": _vespo}


def policy_term(inputs: TermInputs) -> Term:
    settings = inputs.settings
    return (_custom if settings.function else _TERMS.get(settings.loss_type, _clipped))(inputs)
