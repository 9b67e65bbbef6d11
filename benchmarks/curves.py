"""Held-out accuracy against the seconds and the tokens that a run has spent."""

from pathlib import Path

import contest
import numpy as np

# The columns of a curve.
SECONDS = 0
TOKENS = 1
ACCURACY = 2


def curve(lines: contest.Lines) -> list[list[float]]:
    """Seconds, generated tokens and accuracy at each evaluation. Start-up and evaluation take no part in them."""
    points = []
    seconds = 0.0
    tokens = 0.0
    for line in lines:
        seconds += line.get("time/step", 0)
        tokens += line.get("sampling/tokens_generated", 0)
        if "eval/reward" in line:
            points.append([seconds, tokens, line["eval/reward"]])
    return points


def plot(curves_by_arm: dict[str, np.ndarray], path: Path) -> None:
    """Draw each arm's mean accuracy and its range over the seeds. Curves are [seeds, evaluations, 3]."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, label in ((SECONDS, "seconds"), (TOKENS, "generated tokens")):
        for name, curves in curves_by_arm.items():
            spent = curves[..., column].mean(0)
            accuracy = curves[..., ACCURACY]
            axes[column].plot(spent, accuracy.mean(0), "o-", markersize=3, label=name)
            axes[column].fill_between(spent, accuracy.min(0), accuracy.max(0), alpha=0.15)
        axes[column].set_xlabel(label)
        axes[column].locator_params("x", nbins=5)

    axes[0].set_ylabel("held-out accuracy")
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=100)
