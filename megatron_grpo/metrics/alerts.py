"""Warnings that a step's metrics call for. The console shows each once, and the report shows them for a run's end."""

from collections.abc import Iterator, Mapping

_MOST_MASKED, _LEAST_EFFECTIVE = 0.1, 0.7


def alerts(metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    """Each one's kind and text."""
    masked, effective = metrics.get("rollout/masked_share", 0), metrics.get("rollout/effective_sample_share", 1)
    if masked > _MOST_MASKED or effective < _LEAST_EFFECTIVE:
        left = f"masks {masked:.0%} of the tokens, and leaves an effective sample size of {effective:.0%} of the batch"
        fix = "loss.vllm_importance_sampling_mode: token_truncate, higher precision, or a lower sampling.max_staleness"
        yield "correction", f"The importance-sampling correction {left}. Use {fix}."
    groups, generated = metrics.get("sampling/groups_masked", 0), metrics.get("sampling/groups_generated", 0)
    if groups > generated / 4:
        cause = f"In {groups / generated:.0%} of the groups every completion is truncated"
        effect = "loss.mask_truncated_completions leaves nothing of them to train on"
        yield "masked groups", f"{cause}, so {effect}. Raise rollout.max_completion_length."
