"""Show why completions failed, and stop a run in which too many fail or none gets a reward."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from megatron_grpo.config.rollout import ScoringConfig
from megatron_grpo.config.sampling import SamplingConfig
from megatron_grpo.errors import AbandonedError, GRPOError
from megatron_grpo.records import CompletionSummary, GroupSummary, is_scored
from megatron_grpo.rewards.pool import check_failure_rate
from megatron_grpo.runtime.causes import FirstOfEachKind, Tally, kind_of
from megatron_grpo.sampling.controller import Outcome
from megatron_grpo.state import SavedState

_MOST_KINDS_SHOWN = 10


class _History(msgspec.Struct):
    rewarded: bool = False
    """Whether any completion that the run has sampled for training got a reward."""
    steps_without: int = 0
    """The latest steps in a row that had completions, and no reward."""


class FailureWatch:
    """Shows why completions fail, and ends a run whose rewards fail too often or have ceased.

    It sees the summaries and causes of all ranks, so every rank's copy decides alike.
    """

    def __init__(
        self, scoring: ScoringConfig, sampling: SamplingConfig, needs_rewards: bool, notify: Callable[[str], None]
    ) -> None:
        self._scoring = scoring
        self._sampling = sampling
        self._notify = notify
        self._history = _History()
        self._notices = FirstOfEachKind(notify, _MOST_KINDS_SHOWN)
        self._needs_rewards = needs_rewards

    def state_dict(self) -> dict[str, object]:
        return {"rewarded": self._history}

    def load_state_dict(self, saved: SavedState) -> None:
        # A checkpoint without the record may hold a model that has learnt, which must not be thrown away.
        self._history = saved.get("rewarded", _History) or _History(rewarded=True)

    def check_rate(self, groups: Iterable[GroupSummary], causes: Tally) -> None:
        """Give up if too many of these completions have failed. An agent that ran into a limit is no fault."""
        completions = _finished(groups)
        faults = sum(completion.is_fault for completion in completions)
        commonest_cause = causes[0][0] if causes else "they failed before the run was resumed"
        try:
            check_failure_rate(faults, len(completions), self._scoring, commonest_cause)
        except GRPOError as error:
            raise AbandonedError(str(error), resumable=False) from None

    def show_new_kinds(self, causes: Iterable[str]) -> None:
        """Show each of these messages that is unlike all that were shown before."""
        for cause in causes:
            notice = f"{cause}\nCompletions that fail alone too count as wrong, and in rewards/failures."
            self._notices.show(notice, kind_of(cause))

    def check_step(self, outcome: Outcome, groups: Iterable[GroupSummary], causes: Tally, last: bool) -> str | None:
        """Take in the groups that a step counts. Returns the reason to save and stop, if rewards have ceased.

        A run that never had a reward has learnt nothing. It gets an error here, so that it leaves no model.
        """
        completions = _finished(groups)
        if _any_reward(completions):
            self._history = _History(rewarded=True)
            return None

        history = self._history
        if completions:
            history.steps_without += 1
        if not self._needs_rewards or not history.steps_without:
            return None

        sampling = self._sampling
        too_long = history.steps_without >= sampling.max_empty_steps
        exhausted = sampling.dynamic and outcome.exhausted and sampling.on_exhausted == "error"
        reasons = _reasons(completions, causes)
        if not history.rewarded and (too_long or exhausted or last):
            raise GRPOError(f"no completion has got a reward, so the run has nothing to learn from. {reasons}")
        if too_long:
            return (
                f"no completion got a reward in {history.steps_without} steps in a row (sampling.max_empty_steps). "
                f"{reasons}"
            )
        if exhausted and completions:
            return f"no completion of this step got a reward, and sampling.on_exhausted is error. {reasons}"
        return None

    def check_evaluation(self, groups: Iterable[GroupSummary], causes: Tally, steps_done: int, training: bool) -> None:
        """Raise if no held-out completion got a reward, unless that would throw away a run's training."""
        completions = _finished(groups)
        if _any_reward(completions):
            return

        problem = f"no completion of the evaluation got a reward. {_reasons(completions, causes)}"
        # Failures count as wrong, and training may cure them. Rewards that do not apply measure nothing at any step.
        measures_nothing = not any(completion.failed for completion in completions)
        if not training or (measures_nothing and steps_done == 0 and self._needs_rewards):
            raise GRPOError(problem)
        self._notify(f"warning: {problem}")


def _finished(groups: Iterable[GroupSummary]) -> list[CompletionSummary]:
    """These groups' completions, but for those that were dropped before they were scored."""
    return [completion for group in groups for completion in group.completions if completion.rewards]


def _any_reward(completions: Iterable[CompletionSummary]) -> bool:
    return any(is_scored(completion.rewards) for completion in completions)


def _reasons(completions: Sequence[CompletionSummary], causes: Tally) -> str:
    """Sentences that say why these completions have no reward."""
    total = len(completions)
    sentences = []

    unanswered = [completion for completion in completions if not completion.failed]
    if unanswered:
        names = ", ".join(unanswered[0].rewards)
        sentences.append(
            f"For {len(unanswered)} of the last {total}, every reward ({names}) was None or NaN: check "
            "that the functions return numbers, and that the data has the columns that they read, such as answer."
        )

    overruns = sum(completion.overran for completion in completions)
    if overruns:
        sentences.append(
            f"In {overruns} of the last {total}, the agent gave up at a limit: raise environment.max_turns, "
            "environment.max_length or rollout.max_completion_length."
        )

    faults = sum(completion.is_fault for completion in completions)
    if faults:
        sentences.append(f"{faults} of the last {total} failed.")
    if faults and causes:
        commonest_cause, _ = causes[0]
        sentences.append(f"Most often, {commonest_cause}")
    return " ".join(sentences)
