"""Estimate the value before each step of a batch's completions, from continuations by the engine."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from megatron_grpo.config.objective import AdvantageConfig
from megatron_grpo.config.rollout import RolloutConfig
from megatron_grpo.data.rows import Row
from megatron_grpo.objective.advantages import step_starts
from megatron_grpo.rollout.engine.coordinator import Coordinator
from megatron_grpo.rollout.engine.replica import Replica
from megatron_grpo.rollout.records import NO_IDS, Completion, CompletionSummary, Group, TokenData
from megatron_grpo.sampling.controller import plain_controller
from megatron_grpo.sampling.filter import keep_all


@dataclass
class ValueEstimator:
    settings: AdvantageConfig
    rollout: RolloutConfig
    coordinator: Coordinator
    reward: Callable[[CompletionSummary], float | None]

    def estimate(self, holder: Replica, positions: Sequence[int], step: int) -> dict[str, float]:
        """Set `values` in the groups of this replica, which may have their prefixes cached. Returns its costs."""
        began, rows, prefixes = time.perf_counter(), list[Row](), []
        states: dict[tuple[int, bytes], int] = {}  # Completions of a group that begin alike share a state.
        steps: list[tuple[Completion, dict[int, int]]] = []
        text_of = functools.cache(lambda token: holder.resources.tokenizer.decode([token]))
        for position in filter(holder.groups.__contains__, positions):
            for completion in holder.groups[position].completions:
                steps.append((completion, places := dict[int, int]()))
                for n in step_starts(list(map(text_of, completion.token_ids.tolist())), self.settings):
                    places[n] = states.setdefault((position, completion.token_ids[:n].tobytes()), len(states))
                    if places[n] == len(rows):
                        rows.append(holder.rows[position])
                        prefixes.append(TokenData(completion.token_ids[:n], completion.logprobs[:n]))
        controller = plain_controller(self.rollout, len(states), self.settings.continuations)
        seed = f"{holder.task.seed}/values/{step}/{self.coordinator.replica}"
        decoding = replace(holder.task.decoding, trained=False)
        task = replace(holder.task, decoding=decoding, rows=rows, prefixes=prefixes, seed=seed, judge=keep_all)
        replica = Replica(task, holder.resources)
        replica.resume(step - 1, 0)
        self.coordinator.generate_alone(controller, replica)
        if not states or not self.coordinator.leads:
            return {}

        groups = [replica.groups[state].completions for state in range(len(states))]
        values = list(map(self._mean_reward, groups))
        for completion, places in steps:
            # A step whose continuations all lack a reward joins the step before it.
            known = [(start, value) for start, state in places.items() if (value := values[state]) is not None]
            if (own := self._mean_reward([completion])) is not None:
                known = known or [(0, own)]
                completion.values = known if known[0][0] == 0 else [(0, known[0][1]), *known]
        added = [len(c.token_ids) - len(p.token_ids) for p, group in zip(prefixes, groups, strict=True) for c in group]
        return {
            "values/continuations": len(added),
            "values/failures": sum(each.failed for group in groups for each in group),
            "values/tokens": sum(added),
            "time/values": (time.perf_counter() - began) / self.coordinator.replicas,
        }

    def _mean_reward(self, completions: list[Completion]) -> float | None:
        rewards = [r for r in map(self.reward, Group(0, NO_IDS, completions).summary().completions) if r is not None]
        return statistics.fmean(rewards) if rewards else None
