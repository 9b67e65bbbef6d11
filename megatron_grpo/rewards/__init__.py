"""The built-in rewards. Each has TRL's signature, and takes its arguments by keyword. `python` is a tool."""

from typing import TYPE_CHECKING, Any

from megatron_grpo.rewards.judge import judge_reward
from megatron_grpo.rewards.programs.running import code_reward, python
from megatron_grpo.rewards.text import environment_reward, exact_match, format_reward, none_reward, regex_reward

if TYPE_CHECKING:
    from megatron_grpo.rewards.maths import math_reward

__all__ = ["code_reward", "environment_reward", "exact_match", "format_reward", "judge_reward", "math_reward"]
__all__ += ["none_reward", "python", "regex_reward"]


def __getattr__(name: str) -> Any:
    if name != "math_reward":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from megatron_grpo.rewards.maths import math_reward  # On demand: it imports SymPy.

    return math_reward
