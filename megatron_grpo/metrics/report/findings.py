"""What a run's metrics say: warnings, and where its tokens and its time went."""

import statistics
from collections.abc import Iterator

from megatron_grpo.metrics.alerts import alerts
from megatron_grpo.metrics.report.runs import Record


def warnings(run: Record) -> Iterator[str]:
    """Each compares the last fifth of the steps with a limit, or with the first fifth."""
    if (ends := _ends(run, "entropy")) and ends[1] < ends[0] / 4:
        fix = "Unless the task is solved, lower the learning rate, raise loss.epsilon_high, or set guards.entropy_floor"
        yield f"Entropy has collapsed, from {ends[0]:.3g} to {ends[1]:.3g}. {fix}."
    if (ends := _ends(run, "rollout/logprob_mismatch")) and ends[1] > max(3 * ends[0], 1e-3):
        fix = "Use loss.vllm_importance_sampling_mode: token_truncate, or higher precision"
        yield f"The mismatch between engine and trainer is rising, from {ends[0]:.2g} to {ends[1]:.2g}. {fix}."
    if (ends := _ends(run, "completions/clipped_ratio")) and ends[1] > 0.25:
        fix = "Raise rollout.max_completion_length, or set advantage.overlong_buffer_length"
        yield f"Many completions are truncated: {ends[1]:.0%}. {fix}."
    useful, generated = _ends(run, "sampling/groups_useful"), _ends(run, "sampling/groups_generated")
    if useful and generated and useful[1] < generated[1] / 4:
        fix = "Use prompts nearer to the model's level, or dynamic sampling with sampling.skip_probability"
        yield f"Few groups are useful: {useful[1] / generated[1]:.0%} have rewards that differ. {fix}."
    latest = {name: ends[1] for name in run.series if (ends := _ends(run, name))}
    yield from (text for _, text in alerts(latest))
    if rejected := run.total("data/rejected_prompts"):
        yield f"{rejected:.0f} prompts were skipped, as the template rejects them. The run's output shows the first."
    if failures := run.total("rewards/failures"):
        yield f"{failures:.0f} completions counted as wrong, because a function failed. The run's output shows why."
    if overruns := run.total("rewards/overruns"):
        yield f"{overruns:.0f} rollouts counted as wrong, because the agent gave up at a limit on turns or tokens."
    if skipped := run.total("skipped_updates"):
        yield f"{skipped:.0f} updates were skipped, because their gradient was not finite."


def tokens(run: Record) -> dict[str, float]:
    names = {"trained, with a signal": "useful", "all right": "all_right", "all wrong": "all_wrong"}
    parts = {label: run.total(f"sampling/tokens_{name}") for label, name in names.items()}
    rest = run.total("sampling/tokens_generated") - sum(parts.values())
    return parts | {"expired, rejected or left over": rest, "value estimates": run.total("values/tokens")}


def seconds(run: Record) -> dict[str, float]:
    names = {"training": "train", "generating, or waiting for it": "generate", "weight sync": "sync"}
    parts = {label: run.total(f"time/{name}") for label, name in names.items()}
    return parts | {"evaluation": run.total("time/eval"), "other": max(0, run.total("time/step") - sum(parts.values()))}


def _ends(run: Record, name: str) -> tuple[float, float] | None:
    values = run.values(name)
    fifth = max(1, len(values) // 5)
    return (statistics.fmean(values[:fifth]), statistics.fmean(values[-fifth:])) if values else None
