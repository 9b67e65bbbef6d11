"""What the chosen prompts' groups say about all prompts, and about the predictions."""

from collections.abc import Sequence

import msgspec

from megatron_grpo.sampling.prediction.choice import Choice

_BINS = 5
# A group counts half as much in the calibration after so many later ones.
_HALF_LIFE_GROUPS = 256


class DatasetReward(msgspec.Struct):
    """Estimates the mean reward of all usable prompts, of which the chosen ones are no fair sample.

    This is the doubly robust estimator (Dudík et al., 2011): the candidates' mean prediction, plus the errors of the
    predictions for the chosen, each divided by the probability of its choice. Bad predictions add noise, but no bias.
    """

    usable: int = 0
    """The run's choices that gave a usable prompt."""
    unusable_excess: float = 0.0
    """The sum of 1 - `Choice.weight` over its other choices."""
    correction: float = 0.0
    """For the next usable choice."""

    def note(self, choice: Choice, is_usable: bool) -> None:
        """Take in each choice as it is made. A usable one is given the correction for the unusable before it."""
        if is_usable:
            self.usable += 1
            choice.correction = self.correction
            self.correction = 0.0
        else:
            self.unusable_excess += 1 - choice.weight
            self.correction += choice.weight * (choice.mean_reward - choice.reward)

    def note_unscored(self, choice: Choice) -> None:
        """Take back a usable choice, as no reward has applied to its group."""
        self.usable -= 1
        self.correction += choice.correction
        self.note(choice, is_usable=False)

    def estimate(self, groups: Sequence[tuple[Choice | None, float]]) -> float:
        """From each group's choice and mean reward. A group without a choice was drawn blindly."""
        predicted = 0.0
        errors = 0.0
        for choice, reward in groups:
            if choice is None:
                predicted += reward
            else:
                predicted += choice.mean_reward
                errors += choice.weight * (reward - choice.reward) + choice.correction

        # The usable choices' mean weight, which is 1 unless there are others. The bound is for a run's first few.
        mean_weight = max(0.25, 1 + self.unusable_excess / max(1, self.usable))
        return (predicted + errors / mean_weight) / len(groups)


class Calibration(msgspec.Struct):
    """Compares the predicted chances of recent groups with how many of them were useful."""

    groups: float = 0.0
    surpluses: list[float] = msgspec.field(default_factory=lambda: [0.0] * _BINS)
    """For each range of chances, how many more groups were useful than predicted."""

    def note(self, chance: float, useful: bool) -> None:
        kept = 0.5 ** (1 / _HALF_LIFE_GROUPS)
        self.groups = kept * self.groups + 1
        self.surpluses = [kept * surplus for surplus in self.surpluses]
        self.surpluses[min(int(chance * _BINS), _BINS - 1)] += useful - chance

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between a range's predicted and real share of useful groups."""
        return sum(map(abs, self.surpluses)) / self.groups
