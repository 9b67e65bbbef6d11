"""95% intervals for figures that vary from seed to seed."""

import math
from collections.abc import Callable

import mpmath
import numpy as np

RESAMPLES = 2000


def half_width(values: np.ndarray) -> float:
    """Of Student's interval for the mean."""
    freedom = len(values) - 1
    if not freedom:
        return math.nan

    def tails(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - 0.05

    quantile = float(mpmath.findroot(tails, (1.9, 13), solver="bisect"))
    return quantile * float(values.std(ddof=1)) / math.sqrt(len(values))


def mean_with_interval(values: np.ndarray) -> str:
    mean = values.mean()
    return f"{mean:.3f} ({mean - half_width(values):.3f} to {mean + half_width(values):.3f})"


def bootstrap(figure: Callable[[np.ndarray], float], seeds: int) -> tuple[float, float, float]:
    """A figure over all seeds, and the ends of its interval. `figure` takes the seeds' numbers, which may repeat."""
    resamples = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds))
    low, high = np.quantile([figure(resample) for resample in resamples], [0.025, 0.975], method="nearest")
    return figure(np.arange(seeds)), low, high
