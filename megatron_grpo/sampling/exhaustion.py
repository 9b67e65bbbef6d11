"""Stop a run whose prompts are unusable or give no signal, and say why."""

from collections.abc import Mapping, Sequence

from megatron_grpo.config.sampling import SamplingConfig
from megatron_grpo.sampling.controller import group_bound
from megatron_grpo.state import SavedState


class ExhaustionCheck:
    def __init__(self, settings: SamplingConfig, batch_size: int, max_rejected_rate: float) -> None:
        self._settings, self._batch_size, self._max_rejected_rate = settings, batch_size, max_rejected_rate
        self._empty_steps: list[dict[str, float]] = []
        """The sampling metrics of the latest steps in a row that had no useful group."""

    def state_dict(self) -> dict[str, object]:
        return {"empty_steps": self._empty_steps}

    def load_state_dict(self, saved: SavedState) -> None:
        self._empty_steps = saved.get("empty_steps", list[dict[str, float]])

    def observe(self, step: int, metrics: Mapping[str, float]) -> str | None:
        """The reason to stop after this step, if there is one."""
        settings, size = self._settings, self._batch_size
        if (rate := metrics.get("data/rejected_rate", 0)) > self._max_rejected_rate:
            return f"{rate:.1%} of the prompts were rejected, more than data.max_rejected_rate. The first is above."
        if not settings.dynamic:
            return None
        if metrics["sampling/exhausted"] and settings.on_exhausted == "error":
            found = f"step {step} found fewer than {size} useful groups among {group_bound(settings, size)}"
            return f"{found} (sampling.max_groups_per_step), and sampling.on_exhausted is error. {_diagnose([metrics])}"
        own = {name: value for name, value in metrics.items() if name.startswith("sampling/")}
        self._empty_steps = [] if metrics["sampling/groups_useful"] else [*self._empty_steps, own]
        if (count := len(self._empty_steps)) < settings.max_empty_steps:
            return None
        return f"no useful group in {count} steps in a row (sampling.max_empty_steps). {_diagnose(self._empty_steps)}"


def _diagnose(steps: Sequence[Mapping[str, float]]) -> str:
    kinds = "generated", "useful", "all_right", "all_wrong"
    total, useful, right, wrong = (int(sum(step[f"sampling/groups_{kind}"] for step in steps)) for kind in kinds)
    extremes = {step.get(f"sampling/reward_{end}") for step in steps for end in ("min", "max")} - {None}
    if not extremes:
        return "No reward applied to any completion: check the reward functions and their columns."
    if sum(step.get("sampling/groups_right_or_failed", 0) for step in steps) > total / 2:
        return "In most groups every completion was right or failed. Give a wrong answer a reward, and not an error."
    if sum(step.get("sampling/groups_masked", 0) for step in steps) > total / 2:
        return "In most groups every completion was truncated and masked: raise rollout.max_completion_length."
    counts = f"Of {total} groups, {right} were all right and {wrong} all wrong"
    if total - useful - right - wrong > max(right, wrong):
        return f"{counts}. Most were rejected by the bounds on pass rate or by sampling.filter_function."
    cause = "too easy" if right > wrong else "too hard"
    if len(extremes) == 1:
        return f"{counts}, all with the reward {extremes.pop():g}: the reward is constant, or the prompts are {cause}."
    if min(right, wrong) > total / 4:
        return f"{counts}: the reward is constant for each prompt. Check the function, or raise the temperature."
    return f"{counts}: the prompts are {cause}."
