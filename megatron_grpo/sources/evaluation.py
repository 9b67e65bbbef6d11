"""avg@k, pass@k and maj@k, with standard errors over prompts."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from megatron_grpo.config import Config
from megatron_grpo.rollout.records import Outline, total_reward
from megatron_grpo.sampling.filter import passes
from megatron_grpo.sources.tally import reward_metrics


def pass_at(k: int, right: Sequence[bool]) -> float:
    """The chance that k of these completions, drawn without replacement, hold a right one (Chen et al., 2021)."""
    k = min(k, len(right))
    return 1 - math.comb(right.count(False), k) / math.comb(len(right), k)


def majority(right: Sequence[bool], votes: Sequence[str]) -> float:
    """Whether the commonest answer is right. A tie counts as the mean over the tied answers."""
    counts = Counter(votes)
    top = max(counts.values())
    return statistics.fmean(good for good, vote in zip(right, votes, strict=True) if counts[vote] == top)


def evaluation_metrics(results: Sequence[tuple[str, Outline, Sequence[str]]], config: Config) -> dict[str, float]:
    """From each prompt's source, outline and votes. Completions without a reward are left out."""
    k = config.eval.num_generations
    several = len({label for label, _, _ in results}) > 1
    series: dict[str, list[float]] = defaultdict(list)
    for label, outline, votes in results:
        rewards = [
            total_reward(each.rewards, config.reward_weights, config.eval.reward) for each in outline.completions
        ]
        judged = [(passes(r, config), vote) for r, vote in zip(rewards, votes, strict=True) if r is not None]
        if not judged:
            continue
        right, cast = [good for good, _ in judged], [vote for _, vote in judged]
        figures = {f"avg@{k}": statistics.fmean(right), f"maj@{k}": majority(right, cast)}
        figures |= {f"pass@{n}": pass_at(n, right) for n in (*(2**i for i in range(k.bit_length())), k)}
        for name, value in figures.items():
            series[name].append(value)
            if several:
                series[f"{label}/{name}"].append(value)

    metrics = reward_metrics([outline for _, outline, _ in results], config)
    metrics.pop("reward_shaped", None)
    for name, values in series.items():
        metrics[name] = statistics.fmean(values)
        if len(values) > 1:
            metrics[f"{name}_stderr"] = statistics.stdev(values) / math.sqrt(len(values))
    return {f"eval/{name}": value for name, value in {**metrics, "prompts": len(results)}.items()}
