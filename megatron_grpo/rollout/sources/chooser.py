"""`sampling.predict` in a live run: draw candidates, choose among them on all ranks alike, and learn from groups."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec

from megatron_grpo.data.prompts import Prompts
from megatron_grpo.parallel.world import World
from megatron_grpo.sampling.controller import Outcome
from megatron_grpo.sampling.prediction.choice import CANDIDATES, Chosen, Contender, choose
from megatron_grpo.sampling.prediction.estimates import Calibration, DatasetReward
from megatron_grpo.sampling.prediction.predictor import Observed, Predictor
from megatron_grpo.sampling.state import Slot
from megatron_grpo.state import SavedState

# Prefixes of settings. Under other values, groups give other rewards than those that were learnt.
_SCORING_SETTINGS = ("rewards", "sampling.filter_reward", "/")  # An edited file goes by its path.


class _State(msgspec.Struct):
    """A checkpoint's record `prediction`."""

    prompts: str
    """A digest of the rows, which the rest names by number."""
    rounds: int = 0
    """Calls of `choose` so far."""
    predictor: Predictor = msgspec.field(default_factory=Predictor)
    dataset_reward: DatasetReward = msgspec.field(default_factory=DatasetReward)
    calibration: Calibration = msgspec.field(default_factory=Calibration)
    unusable: list[int] = []
    """Prompts that were chosen and rejected. The predictor has yet to learn that they give nothing."""


class _SkippingController(msgspec.Struct):
    version: int = 0
    no_signal: dict[int, int] = {}
    """Its keys are the prompts whose latest group had equal rewards."""


class _SkippingRun(msgspec.Struct):
    """What the record `sampling` has of prompts' history, if a run wrote it with `sampling.skip_probability`."""

    controller: _SkippingController
    prompts: str


class PromptChooser:
    """Gives the controller prompts that are predicted to teach. All ranks make the same calls.

    Every rank learns from every group. Candidates are many more, so each rank reads a share of them, and all choose
    from the gathered forecasts. That also keeps ranks alike whose processors round the predictor's sums differently.
    """

    def __init__(self, prompts: Prompts, draw: Callable[[], int], digest: str, seed: int, world: World) -> None:
        """`draw` gives the number of the next row in the run's stream, and `digest` is that of the rows."""
        self._prompts = prompts
        self._draw = draw
        self._seed = seed
        self._world = world
        self._state = _State(digest)
        self._seconds = 0.0
        self._passed_over = 0
        """Both since the last step's metrics."""

    def choose(self, count: int, waiting: set[int]) -> list[Chosen]:
        """Choose so many prompts, and return those that are usable. The `waiting` ones are seldom among them."""
        start = time.perf_counter()
        state = self._state
        drawn = [self._draw() for _ in range(count * CANDIDATES)]
        contenders = self._world.share_out(drawn, self._forecast, Contender)
        chosen = choose(contenders, waiting, random.Random(f"{self._seed}/choice/{state.rounds}"))
        state.rounds += 1
        self._passed_over += len(drawn) - count
        self._seconds += time.perf_counter() - start

        usable = []
        for place, (prompt, choice) in enumerate(chosen):
            upcoming = functools.partial(_prompts_after, chosen, place)
            # With its whole weight, one bad row that was chosen blindly could end the run.
            is_usable = self._prompts.check_drawn(prompt, upcoming, min(1.0, choice.weight))
            state.dataset_reward.note(choice, is_usable)
            if is_usable:
                usable.append(chosen[place])
            else:
                state.unusable.append(prompt)
        return usable

    def learn(self, outcome: Outcome, observed: Mapping[int, Observed], filters: bool) -> dict[str, float]:
        """Take in a step's groups, and return the metrics of prediction.

        `observed` has the judged groups and the expired useful ones, by position. `filters` is `sampling.dynamic`.
        """
        start = time.perf_counter()
        state = self._state
        groups = [observed[slot.position] for slot in outcome.judged]
        prompts = [slot.prompt for slot in outcome.judged] + state.unusable
        candidates = [self._prompts.candidate(prompt) for prompt in prompts]
        state.predictor.learn(candidates, groups + [Observed()] * len(state.unusable), outcome.version)
        state.unusable = []

        metrics = self._calibration_metrics(outcome.judged, groups)
        scored = []
        for slot in _fair_sample(outcome, filters):
            reward = observed[slot.position].reward
            if reward is not None:
                scored.append((slot.choice, reward))
            elif slot.choice is not None:
                state.dataset_reward.note_unscored(slot.choice)
        if scored:
            metrics["dataset_reward"] = state.dataset_reward.estimate(scored)

        metrics["sampling/prompts_skipped"] = self._passed_over
        metrics["time/predict"] = self._seconds + time.perf_counter() - start
        self._passed_over = 0
        self._seconds = 0.0
        return metrics

    def state_dict(self) -> dict[str, object]:
        return {"prediction": self._state}

    def load_state_dict(self, saved: SavedState) -> None:
        """What was learnt holds only for the same prompts and rewards."""
        if any(name.startswith(_SCORING_SETTINGS) for name in (*saved.changes, *saved.edited)):
            return
        state = saved.get("prediction", _State)
        if state is not None:
            if state.prompts == self._state.prompts:
                self._state = state
            return

        earlier = saved.get("sampling", _SkippingRun)
        if earlier is not None and earlier.prompts == self._state.prompts:
            self._state.predictor.assume_flat(list(earlier.controller.no_signal), earlier.controller.version)

    def _forecast(self, prompts: Sequence[int]) -> list[Contender]:
        candidates = [self._prompts.candidate(prompt) for prompt in prompts]
        contenders = []
        for candidate, forecast in zip(candidates, self._state.predictor.forecast(candidates), strict=True):
            contenders.append(Contender(candidate.prompt, candidate.source, forecast))
        return contenders

    def _calibration_metrics(self, slots: Sequence[Slot], groups: Sequence[Observed]) -> dict[str, float]:
        calibration = self._state.calibration
        chances = []
        for slot, group in zip(slots, groups, strict=True):
            if slot.choice is not None:
                calibration.note(slot.choice.chance, group.useful)
                chances.append(slot.choice.chance)
        if not chances:
            return {}
        return {
            "sampling/predicted_useful_share": statistics.fmean(chances),
            "sampling/calibration_error": calibration.error,
        }


def _fair_sample(outcome: Outcome, filters: bool) -> list[Slot]:
    """The step's groups whose place among these does not depend on their own rewards."""
    slots = outcome.judged
    # A step that fills its batch stops at a useful group. Without that one, the others are fair (Haldane, 1945).
    if filters and not outcome.exhausted and outcome.useful > 1:
        slots = slots[:-1]
    # Only groups that may be useful start again, so each slot counts with its first finished group.
    return [slot for slot in slots + outcome.expired_useful if not slot.is_repeat]


def _prompts_after(chosen: list[Chosen], place: int, count: int) -> list[int]:
    return [each.prompt for each in chosen[place + 1 : place + 1 + count]]
