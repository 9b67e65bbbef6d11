"""Direct preference optimisation (Rafailov et al., 2023), on each group's best and worst completion."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_grpo.objective.advantages import Array
from megatron_grpo.objective.loss import Update, kl_estimate
from megatron_grpo.objective.tokens import Tokens


def choose_pair(advantages: Array, eligible: list[int]) -> list[int]:
    """The chosen and the rejected member, or neither if they would be equally good."""
    if not eligible or np.ptp(advantages[eligible]) == 0:
        return []
    return [eligible[int(advantages[eligible].argmax())], eligible[int(advantages[eligible].argmin())]]


def dpo_loss(
    update: Update, tokens: Tokens, logprobs: Tensor, entropy: Tensor, is_likeliest: Tensor, mean_logit: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """As `microbatch_loss`, on completions that are chosen and rejected in turn. The figures have TRL's names."""
    assert tokens.reference_logprobs is not None
    pairs, chosen = max(1, update.sequences // 2), tokens.sequence % 2 == 0
    sums = tokens.totals(logprobs).view(-1, 2)
    rewards = update.beta * tokens.totals(logprobs - tokens.reference_logprobs).view(-1, 2)
    margins = rewards[:, 0] - rewards[:, 1]
    loss = -F.logsigmoid(margins).sum() / pairs
    metrics = {
        "loss": loss,
        "entropy": entropy / max(1, update.tokens),
        "kl": kl_estimate(tokens.reference_logprobs, logprobs) / max(1, update.tokens),
        "rewards/margins": margins / pairs,
        "rewards/accuracies": (margins > 0) / pairs,
        "mean_token_accuracy": is_likeliest[chosen] / max(1, update.chosen_tokens),
        "logits/chosen": mean_logit[chosen] / max(1, update.chosen_tokens),
        "logits/rejected": mean_logit[~chosen] / max(1, update.tokens - update.chosen_tokens),
    }
    for column, side in enumerate(("chosen", "rejected")):
        metrics |= {f"rewards/{side}": rewards[:, column] / pairs, f"logps/{side}": sums[:, column] / pairs}
    return loss, {name: torch.sum(values.detach()) for name, values in metrics.items()}
