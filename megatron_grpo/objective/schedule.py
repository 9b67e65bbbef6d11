"""The learning rate of each update."""

import math

from megatron_grpo.config.training import OptimizerConfig


def learning_rate(settings: OptimizerConfig, update: int, updates: int) -> float:
    """The rate for `update`, counted from 0, of `updates` in all. As in transformers, warm-up starts at 0."""
    if update < settings.warmup_steps:
        return settings.learning_rate * update / settings.warmup_steps
    progress = (update - settings.warmup_steps) / (updates - settings.warmup_steps)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * factors.get(settings.lr_scheduler_type, 1.0)
