"""The reward `judge`, with its client's slow imports made while the worker loads and not in the first call."""

import openai

from megatron_grpo.rewards import judge_reward

__all__ = ["judge_reward"]

openai.OpenAI(base_url="http://127.0.0.1", api_key="none").chat.completions  # noqa: B018
