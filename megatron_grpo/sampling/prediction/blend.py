"""Learn how far to trust each kind of evidence about a prompt, from how well it foretold earlier groups."""

import msgspec
import numpy as np

from megatron_grpo.sampling.prediction.history import Recalled
from megatron_grpo.sampling.prediction.targets import TARGETS, Table

# A prompt's history enters once for each of these, and loses half its weight in so many versions of the policy. Their
# learnt coefficients then say how fast history fades in this run.
_HALF_LIVES = np.array([8, 64, 512])
# The places of the inputs. The first two kinds are in the target's units, and the others have no unit.
_SHARED = 0
_HISTORY = slice(1, 4)
_TRIED = 4  # Prompts that were chosen before differ from the rest.
_MIDDLING = 5
# Of each input's coefficient.
_PRIOR_MEANS = np.array([1.0, 0.2, 0.2, 0.2, 0.0, 0.0])
_PRIOR_DEVIATIONS = np.array([2.0, 0.3, 0.3, 0.3, 0.5, 0.5])
_INPUTS = len(_PRIOR_MEANS)
# The latest so many groups decide the coefficients, and the latest so many the level.
_SLOPE_GROUPS = 2000
_LEVEL_GROUPS = 64


def evidence(shared: np.ndarray, own: Recalled, middling: np.ndarray) -> np.ndarray:
    """[prompts, TARGETS, inputs] from the shared model's predictions and the prompts' history, both from one origin.

    `middling` is [prompts], from 0 for a reward at either end of the range to 1 in its middle.
    """
    trust = own.groups / (own.groups + 0.5)
    weights = trust[:, None] * 0.5 ** (own.ages[:, None] / _HALF_LIVES)
    inputs = np.empty((len(shared), TARGETS, _INPUTS))
    inputs[..., _SHARED] = shared
    inputs[..., _HISTORY] = np.nan_to_num(own.means - shared)[:, :, None] * weights[:, None, :]
    inputs[..., _TRIED] = weights[:, -1:]
    inputs[..., _MIDDLING] = middling[:, None]
    return inputs


class Blend(msgspec.Struct):
    """A ridge regression of each target on the evidence that there was before its group was generated.

    This is what makes predictions calibrated with no tuning. Where history or text tells nothing, its coefficient
    falls to 0, and prompts are chosen evenly. Slopes are learnt from the differences within a step, since all
    predictions also move together with the policy.
    """

    scatter: np.ndarray[tuple[int, int, int], np.dtype[np.float64]]
    """[TARGETS, inputs + 1, inputs + 1] Faded sums of products of deviations. The last input is the outcome."""
    level: Table
    """[TARGETS, inputs + 1] Recent means of the same."""
    slope_groups: float = 0.0
    level_groups: float = 0.0

    @classmethod
    def new(cls) -> "Blend":
        return cls(np.zeros((TARGETS, _INPUTS + 1, _INPUTS + 1)), np.zeros((TARGETS, _INPUTS + 1)))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """[prompts, TARGETS] from their `evidence`."""
        deviations = inputs - self.level[:, :-1]
        return self.level[:, -1] + (deviations * self._coefficients()).sum(axis=-1)

    def learn(self, inputs: np.ndarray, outcomes: np.ndarray) -> None:
        """Take in a step's groups: their `evidence`, and their outcomes, [groups, TARGETS]."""
        count = len(outcomes)
        joined = np.concatenate([inputs, outcomes[..., None]], axis=-1)
        means = joined.mean(axis=0)
        deviations = joined - means

        kept = 0.5 ** (count / _SLOPE_GROUPS)
        self.scatter = kept * self.scatter + np.einsum("gti,gtj->tij", deviations, deviations)
        self.slope_groups = kept * self.slope_groups + count - 1

        self.level_groups = self.level_groups * 0.5 ** (count / _LEVEL_GROUPS) + count
        self.level = self.level + (means - self.level) * count / self.level_groups

    def _coefficients(self) -> np.ndarray:
        """[TARGETS, inputs]"""
        variances = self.scatter[:, -1, -1] / max(1.0, self.slope_groups)
        variances[variances == 0] = 1.0  # Nothing has varied yet, so any penalty will do.
        penalties = variances[:, None] / _PRIOR_DEVIATIONS**2
        penalties[:, [_TRIED, _MIDDLING]] /= variances[:, None]  # Those inputs have no unit.
        # Where a target varies only by rounding, inputs that are multiples of each other would have no solution.
        penalties += 1e-9 * self.scatter.diagonal(axis1=1, axis2=2)[:, :-1]

        left = self.scatter[:, :-1, :-1] + penalties[:, :, None] * np.eye(_INPUTS)
        right = self.scatter[:, :-1, -1] + penalties * _PRIOR_MEANS
        return np.linalg.solve(left, right[..., None])[..., 0]
