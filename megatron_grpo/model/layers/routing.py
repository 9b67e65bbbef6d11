"""DeepSeek-V3's choice of experts.

megatron-core's own would go on moving the bias in each step, and scores a group by another number of its experts.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_grpo.model.families.parts.mlp import Experts


def route_by_sigmoid(router: Any, part: Experts) -> None:
    """Give megatron's router a frozen bias, and this rule in place of its own."""
    router.expert_bias = torch.nn.Parameter(torch.zeros(part.count), requires_grad=False)
    router.routing = functools.partial(_route, router, part)


def _route(router: Any, part: Experts, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """logits [tokens, 1, E] -> the chosen experts' weights and the choice, [tokens, E] each."""
    assert part.sigmoid
    groups, chosen_groups = part.sigmoid.groups, part.sigmoid.chosen_groups
    scores = logits.view(-1, part.count).sigmoid()
    merit = (scores.detach() + router.expert_bias).view(len(scores), groups, -1)
    if chosen_groups < groups:  # A group counts by its two best experts.
        best = _best(merit.topk(2).values.sum(2), chosen_groups)
        merit = merit.masked_fill(~best.unsqueeze(2), -torch.inf)
    chosen = _best(merit.flatten(1), part.per_token)
    return expert_weights(part, logits.view(-1, part.count), chosen), chosen


def expert_weights(part: Experts, logits: Tensor, chosen: Tensor) -> Tensor:
    """[tokens, E] The weights of the chosen experts, whether or not they are the best, and 0 for the others."""
    if not part.sigmoid:
        return logits.masked_fill(~chosen, -torch.inf).softmax(1) if part.normalize else logits.softmax(1) * chosen
    weights = logits.sigmoid() * chosen
    if part.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * part.sigmoid.factor


def _best(values: Tensor, count: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, values.topk(count).indices, True)
