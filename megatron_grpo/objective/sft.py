"""Supervised fine-tuning."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from megatron_grpo.model.layers.logprobs import Scores
from megatron_grpo.objective.base import Metrics, Objective, Unit, Update
from megatron_grpo.objective.inputs import LossInputs
from megatron_grpo.records import CompletionSummary


class SFT(Objective):
    def select(self, completions: Mapping[int, CompletionSummary], advantages: np.ndarray) -> list[Unit]:
        return [{member: 1.0} for member in completions]

    def loss(self, update: Update, inputs: LossInputs, scores: Scores) -> tuple[Tensor, Metrics]:
        """The mean of -log p over all of the assistant's tokens in the update, with TRL's metrics."""
        tokens = max(1, update.tokens)
        metrics = {"entropy": scores.entropy / tokens, "mean_token_accuracy": scores.is_likeliest / tokens}
        return -scores.logprobs.sum() / tokens, metrics

    def old_policy_metrics(self, sums: Mapping[str, float], completions: int) -> dict[str, float]:
        return {}
