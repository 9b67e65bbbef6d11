"""Set up a rank for generating: its prompts, its workers and its engine."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

from megatron_grpo.data.prompts import Prompts
from megatron_grpo.data.template import tool_probe
from megatron_grpo.data.tokenizer import Tokenizer, load_tokenizer
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.parallel.world import World
from megatron_grpo.rewards.pool import RewardPool
from megatron_grpo.rollout.engine.coordinator import Coordinator
from megatron_grpo.rollout.engine.replica import RolloutResources
from megatron_grpo.rollout.engine.vllm_engine import Engine
from megatron_grpo.rollout.environments.conversation import Conversations
from megatron_grpo.rollout.environments.pool import EnvironmentPool
from megatron_grpo.rollout.sources.prompts import load_prompts


def set_up(
    job: Job, world: World, coordinator: Coordinator, watchdog: Watchdog, notify: Callable[[str], None]
) -> tuple[RolloutResources, Prompts, Prompts]:
    """This rank's resources, and the training and held-out prompts. The engine starts last, after all checks."""
    config, multi_turn = job.config, job.config.environment.active
    rewards = RewardPool(config.workers, job.reward_functions) if coordinator.leads else None
    environments = EnvironmentPool(config.environment, config.workers) if coordinator.leads and multi_turn else None
    tools = world.all_gather_object(environments.schemas if environments else [], list[dict[str, Any]])[0]
    tokenizer = _tokenizer(job, tools)

    room = max(config.rollout.max_completion_length, config.eval.max_completion_length or 0)
    context = min(job.architecture.context, config.environment.max_length) if multi_turn else job.architecture.context
    limit = min(config.data.max_prompt_length or context, context - (1 if multi_turn else room))
    load = functools.partial(load_prompts, job=job, limit=limit, tokenizer=tokenizer, world=world, notify=notify)
    prompts = load("train")
    held_out = load("test")

    max_length = context if multi_turn else max(prompts.longest, held_out.longest) + room
    stop_ids = {i for i in (*job.architecture.stop_ids, tokenizer.end_id) if i is not None}
    name = f"{world.from_first_rank(lambda: uuid.uuid4().hex, str)}-{coordinator.replica}-"
    engine = Engine(job, max_length, stop_ids, watchdog, name)
    turns = config.environment.max_turns
    conversations = Conversations(environments, tokenizer, stop_ids, max_length, turns) if environments else None
    return RolloutResources(engine, tokenizer, max_length, multi_turn, rewards, conversations), prompts, held_out


def _tokenizer(job: Job, tools: list[dict[str, Any]]) -> Tokenizer:
    variables = job.config.data.template_options | ({"tools": tools} if tools else {})
    tokenizer = load_tokenizer(job.tokenizer, variables, job.architecture.stop_ids)
    if tools:
        try:
            text = tokenizer.template.render(tool_probe())
        except Exception as error:
            raise InputError(
                f"the chat template cannot show a tool's result ({error}): set data.chat_template"
            ) from None
        if any(tool["function"]["name"] not in text for tool in tools):
            raise InputError(
                "the chat template does not show the model its tools and their results: set data.chat_template"
            )
    return tokenizer
