"""Estimate a job's memory and a step's time from a model's config.json, and choose a layout. Nothing imports torch."""

from megatron_grpo.plan.hardware import GIB
from megatron_grpo.plan.planner import Plan, Planner

__all__ = ["GIB", "Plan", "Planner"]
