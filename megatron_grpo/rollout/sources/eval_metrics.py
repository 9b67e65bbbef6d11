"""avg@k, pass@k and maj@k, with standard errors over prompts."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from megatron_grpo.config import Config
from megatron_grpo.rollout.records import CompletionSummary, GroupSummary, named_reward, total_reward
from megatron_grpo.rollout.sources.metrics import reward_metrics
from megatron_grpo.sampling.filter import check_reward_key, passes


def pass_at(k: int, right: Sequence[bool]) -> float:
    """The chance that k of these completions, drawn without replacement, hold a right one (Chen et al., 2021)."""
    k = min(k, len(right))
    return 1 - math.comb(right.count(False), k) / math.comb(len(right), k)


def majority(right: Sequence[bool], votes: Sequence[str]) -> float:
    """Whether the commonest answer is right. A tie counts as the mean over the tied answers."""
    counts = Counter(votes)
    top = max(counts.values())
    return statistics.fmean(good for good, vote in zip(right, votes, strict=True) if counts[vote] == top)


def _deciding(completion: CompletionSummary, names: Sequence[str], config: Config) -> float | None:
    if not names:
        return total_reward(completion.rewards, config.reward_weights)
    return next((value for name in names if (value := named_reward(completion, name)) is not None), None)


def _figures(rewards: Sequence[float | None], votes: Sequence[str], config: Config) -> dict[str, float]:
    """One prompt's avg@k, maj@k and pass@n, over the completions that have a reward."""
    judged = [(passes(reward, config), vote) for reward, vote in zip(rewards, votes, strict=True) if reward is not None]
    if not judged:
        return {}
    k, right, cast = config.eval.num_generations, [good for good, _ in judged], [vote for _, vote in judged]
    figures = {f"avg@{k}": statistics.fmean(right), f"maj@{k}": majority(right, cast)}
    return figures | {f"pass@{n}": pass_at(n, right) for n in (*(2**i for i in range(k.bit_length())), k)}


def evaluation_metrics(results: Sequence[tuple[str, GroupSummary, Sequence[str]]], config: Config) -> dict[str, float]:
    """From each prompt's source, summary and votes. Completions without a reward are left out."""
    completions = [each for _, summary, _ in results for each in summary.completions]
    check_reward_key("eval.reward", config.eval.reward, completions, config)
    several = len({label for label, _, _ in results}) > 1
    deciding = config.deciding_rewards
    series: dict[str, list[float]] = defaultdict(list)
    for label, summary, votes in results:
        decided = [_deciding(each, deciding, config) for each in summary.completions]
        for name, value in _figures(decided, votes, config).items():
            series[name].append(value)
            if several:
                series[f"{label}/{name}"].append(value)
        for reward in config.reward_weights if len(config.rewards) > 1 else ():
            alone = [each.rewards.get(reward) for each in summary.completions]
            for name, value in _figures(alone, votes, config).items():
                series[f"rewards/{reward}/{name}"].append(value)

    metrics = reward_metrics([summary for _, summary, _ in results], config)
    metrics.pop("reward_shaped", None)
    for name, values in series.items():
        metrics[name] = statistics.fmean(values)
        if len(values) > 1:
            metrics[f"{name}_stderr"] = statistics.stdev(values) / math.sqrt(len(values))
    return {f"eval/{name}": value for name, value in {**metrics, "prompts": len(results)}.items()}
