"""A step's reward and sampling metrics. Each scored rollout counts once, trained on or not."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from megatron_grpo.checkpoint.resume import SavedRun
from megatron_grpo.config import Config
from megatron_grpo.objective.advantages import length_penalty
from megatron_grpo.rollout.records import GroupSummary, total_reward
from megatron_grpo.sampling.controller import Outcome
from megatron_grpo.sampling.filter import check_reward_key, filter_rewards, is_masked, uniform_verdict, useless_verdict
from megatron_grpo.sampling.messages import Verdict


def reward_metrics(summaries: Sequence[GroupSummary], config: Config) -> dict[str, float]:
    """A figure with nothing to average is left out."""
    weights = config.reward_weights
    series: dict[str, list[float]] = defaultdict(list)
    for summary in summaries:
        scored = [completion for completion in summary.completions if completion.rewards]
        totals = []
        for completion in scored:
            if (total := total_reward(completion.rewards, weights)) is not None:
                totals.append(total)
                series["reward_shaped"].append(total - length_penalty(completion, config))
            values = {f"rewards/{name}/mean": completion.rewards[name] for name in weights} | completion.extras
            for name, value in values.items():
                if value is not None and math.isfinite(value):
                    series[name].append(value)
            series["completions/mean_length"].append(completion.length)
            series["completions/clipped_ratio"].append(completion.truncated)
        series["reward"] += totals
        if scored:
            series["frac_reward_zero_std"].append(uniform_verdict(totals, config) is not None)

    metrics = {name: float(np.mean(values)) for name, values in series.items() if values}
    spreads = {"reward_std": "reward"} | {f"rewards/{name}/std": f"rewards/{name}/mean" for name in weights}
    for name, source in spreads.items():
        if len(series[source]) > 1:
            metrics[name] = float(np.std(series[source], ddof=1))
    if lengths := series["completions/mean_length"]:
        metrics |= {"completions/min_length": min(lengths), "completions/max_length": max(lengths)}
    if metrics.get("tools/call_frequency"):
        metrics["tools/failure_frequency"] = metrics["tools/failures"] / metrics["tools/call_frequency"]
    failures = sum(completion.failed for summary in summaries for completion in summary.completions)
    return metrics | {"rewards/scored": len(lengths), "rewards/failures": failures}


class Totals(msgspec.Struct):
    """Tokens over the whole run."""

    generated: int = 0
    trained: int = 0


class SamplingMetrics:
    def __init__(self, config: Config, saved: SavedRun | None = None) -> None:
        self._config = config
        self.totals: Totals = saved.part("tokens", Totals) if saved and saved.has("tokens") else Totals()
        self._key_checked = False

    def parts(self, rank: int) -> dict[str, Any]:
        """What this rank adds to a checkpoint."""
        return {"tokens": self.totals} if rank == 0 else {}

    def metrics(self, outcome: Outcome, summaries: dict[int, GroupSummary]) -> dict[str, float]:
        config = self._config
        counted = [summaries[position] for position in outcome.counted]
        if not self._key_checked:
            completions = [each for summary in counted for each in summary.completions]
            self._key_checked = check_reward_key(
                "sampling.filter_reward", config.sampling.filter_reward, completions, config
            )
        generated = _tokens(counted)
        self.totals.generated += generated
        self.totals.trained += _tokens([summaries[position] for position in outcome.fresh])
        staleness = [each.staleness for position in outcome.batch for each in summaries[position].completions]
        filtered = [[r for r in filter_rewards(each.completions, config) if r is not None] for each in counted]
        verdicts = [
            useless_verdict(values, each.completions, config) for values, each in zip(filtered, counted, strict=True)
        ]
        judged, fresh = list(zip(counted, verdicts, outcome.counted, strict=True)), set(outcome.fresh)
        figures = {
            "groups_generated": len(counted),
            "groups_trained": len(outcome.batch),
            "groups_useful": outcome.useful if config.sampling.dynamic else verdicts.count(None),
            "groups_all_right": verdicts.count(Verdict.ALL_RIGHT),
            "groups_all_wrong": verdicts.count(Verdict.ALL_WRONG),
            "groups_carried": outcome.carried,
            "groups_replayed": len(outcome.reused),
            "groups_expired": outcome.expired,
            "prompts_skipped": outcome.skipped_prompts,
            "exhausted": int(outcome.exhausted),
            "tokens_generated": generated,
            "tokens_useful": _tokens([o for o, v, p in judged if v is None and p in fresh]),
            "tokens_all_right": _tokens([o for o, v, _ in judged if v is Verdict.ALL_RIGHT]),
            "tokens_all_wrong": _tokens([o for o, v, _ in judged if v is Verdict.ALL_WRONG]),
            "trained_token_share": self.totals.trained / max(1, self.totals.generated),
            "staleness_max": max(staleness, default=0),
            "staleness_mean": sum(staleness) / max(1, len(staleness)),
        }
        if config.loss.mask_truncated_completions:
            figures["groups_masked"] = sum(is_masked(each.completions, config) for each in counted)
        if values := [value for group in filtered for value in group]:
            figures |= {"reward_min": min(values), "reward_max": max(values)}
        return reward_metrics(counted, config) | {f"sampling/{name}": value for name, value in figures.items()}


def _tokens(summaries: Sequence[GroupSummary]) -> int:
    return sum(completion.length for summary in summaries for completion in summary.completions)
