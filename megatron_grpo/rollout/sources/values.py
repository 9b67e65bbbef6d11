"""Estimate the value before each step of a batch's completions, from continuations by the engine."""

import functools
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from megatron_grpo.config import Config
from megatron_grpo.objective.advantages import length_penalty
from megatron_grpo.objective.values import step_starts
from megatron_grpo.rollout.engine.coordinator import Coordinator, Times
from megatron_grpo.rollout.engine.replica import Replica, RolloutResources, Task
from megatron_grpo.rollout.records import Completion, Group, total_reward
from megatron_grpo.sampling.controller import plain_controller
from megatron_grpo.sampling.filter import keep_all


def estimate_values(
    config: Config,
    task: Task,
    equipment: RolloutResources,
    link: Coordinator,
    source: Replica,
    positions: Sequence[int],
    step: int,
) -> dict[str, float]:
    """Each replica continues its own groups, whose prefixes it may have cached. Returns this rank's costs."""
    began = time.perf_counter()
    states: dict[tuple[int, tuple[int, ...]], int] = {}  # Completions of a group that begin alike share a state.
    steps: list[tuple[Completion, list[tuple[int, int]]]] = []
    text_of = functools.cache(lambda token: equipment.tokenizer.decode([token]))
    for position in filter(source.groups.__contains__, positions):
        for completion in source.groups[position].completions:
            ids = completion.token_ids
            starts = step_starts(list(map(text_of, ids)), config.advantage)
            steps.append(
                (completion, [(n, states.setdefault((position, tuple(ids[:n])), len(states))) for n in starts])
            )
    if not states:
        return {}
    controller = plain_controller(config, len(states), config.advantage.continuations)
    rows, prefixes = [source.rows[position] for position, _ in states], [list(ids) for _, ids in states]
    seed = f"{task.seed}/values/{step}/{link.replica}"
    replica = Replica(replace(task, rows=rows, prefixes=prefixes, seed=seed, judge=keep_all), equipment)
    replica.resume(step - 1, 0)
    link.generate(controller, replica, Times(), alone=True)
    if not link.leads:
        return {}

    values = [_mean_reward(replica.groups[state], config) for state in range(len(states))]
    for completion, places in steps:
        # A step whose continuations all lack a reward joins the step before it.
        known = [(start, value) for start, state in places if (value := values[state]) is not None]
        if total_reward(completion.rewards, config.reward_weights) is not None:
            known = known or [(0, _mean_reward(Group(0, [], [completion]), config) or 0.0)]
            completion.values = known if known[0][0] == 0 else [(0, known[0][1]), *known]
    continuations = [each for group in replica.groups.values() for each in group.completions]
    return {
        "values/continuations": len(continuations),
        "values/failures": sum(each.failed for each in continuations),
        "values/tokens": sum(len(each.logprobs) for each in continuations),
        "time/values": (time.perf_counter() - began) / link.replicas,
    }


def _mean_reward(group: Group, config: Config) -> float | None:
    totals = [(total_reward(each.rewards, config.reward_weights), each) for each in group.summary().completions]
    shaped = [total - length_penalty(each, config) for total, each in totals if total is not None]
    return statistics.fmean(shaped) if shaped else None
