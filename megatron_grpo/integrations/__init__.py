"""Adapters for environments that others wrote. Each needs the optional extra of its library."""

from megatron_grpo.integrations.reasoning_gym import reasoning_gym_reward, reasoning_gym_rows
from megatron_grpo.integrations.verifiers import VerifiersEnvironment

__all__ = ["VerifiersEnvironment", "reasoning_gym_reward", "reasoning_gym_rows"]
