"""Held-out accuracy against time and generated tokens, for TRL and this trainer.

python benchmarks/learning.py [--plot learning.png]
"""

import argparse
import itertools
import json
from pathlib import Path

import contest
import numpy as np

from megatron_grpo.config import load_config

ARMS = {
    "TRL": "--eval.steps 3",  # Its evaluation takes longer than a step.
    "megatron-grpo": "--eval.steps 2",
}
COMMON = "--rollout.prompts_per_step 4 --optimizer.lr_scheduler_type constant --eval.num_generations 1"


def curve(lines: contest.Lines, before: float) -> list[list[float]]:
    """Seconds, generated tokens and accuracy at each evaluation. Start-up and evaluation take no part in them."""
    points, seconds, tokens = [[0.0, 0.0, before]], 0.0, 0.0
    for line in lines:
        seconds += line.get("time/step", 0)
        tokens += line.get("sampling/tokens_generated", 0)
        if "eval/reward" in line and line["step"]:
            points.append([seconds, tokens, line["eval/reward"]])
    return points


def time_to_reach(mean: np.ndarray, goal: float) -> str:
    """At the first evaluation that does, with nothing interpolated."""
    return next((f"{seconds:.0f}" for seconds, _, accuracy in mean if accuracy >= goal - 1e-9), "not reached")


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for (column, label), (name, runs) in itertools.product(enumerate(["seconds", "generated tokens"]), curves.items()):
        x, accuracy = runs[..., column].mean(0), runs[..., 2]
        axes[column].plot(x, accuracy.mean(0), "o-", markersize=3, label=name)
        axes[column].fill_between(x, accuracy.min(0), accuracy.max(0), alpha=0.15)
        axes[column].set_xlabel(label)
        axes[column].locator_params("x", nbins=5)
    axes[0].set_ylabel("held-out accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=len(curves))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contest.add_arguments(parser)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--plot", type=Path)
    arguments, runs = parser.parse_args(), {name: [] for name in ARMS}
    for seed in range(arguments.seeds):
        before = None  # All arms start from one model, which is scored once.
        for name in reversed(ARMS):
            words = (
                f"{COMMON} {ARMS[name]} --seed {seed} --max_steps {arguments.steps} --eval.on_start {before is None}"
            )
            config = load_config(contest.ROOT / "examples" / "quickstart" / "config.yaml", words.split())
            lines = contest.trl(config, arguments) if name == "TRL" else contest.ours(config)
            before = lines[0]["eval/reward"] if before is None else before
            runs[name].append(curve(lines, before))
            print(json.dumps({"arm": name, "seed": seed, "curve": runs[name][-1]}), flush=True)

    curves = {name: np.array(each) for name, each in runs.items()}
    goal, rows = curves["TRL"][:, -1, 2].mean(), []
    for name, each in curves.items():
        (seconds, tokens, accuracy), finals = each[:, -1].mean(0), each[:, -1, 2]
        result = f"{accuracy:.2f} ({finals.min():.2f} to {finals.max():.2f})"
        rows.append([name, result, f"{seconds:.0f}", f"{tokens:,.0f}", time_to_reach(each.mean(0), goal)])
    print(contest.table(["trainer", "final accuracy", "seconds", "tokens", "seconds to TRL's final accuracy"], rows))
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
