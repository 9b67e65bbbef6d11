"""Held-out accuracy after the same steps, for TRL and this trainer.

python benchmarks/learning.py

Finished runs are kept in `--folder`, so a second call goes on where the first has stopped.
"""

import argparse
import functools
from pathlib import Path

import contest
import numpy as np
from markdown_table import print_table
from seeds import mean_with_interval

from megatron_grpo.config import load_config

COMMON = "--rollout.prompts_per_step 4 --optimizer.lr_scheduler_type constant --eval.num_generations 1"


def train(trainer: str, seed: int, arguments: argparse.Namespace) -> contest.Lines:
    """One run's metrics, with an evaluation after its last step."""
    steps = arguments.steps
    config = load_config(
        contest.QUICK_START, f"{COMMON} --seed {seed} --max_steps {steps} --eval.steps {steps}".split()
    )
    if trainer == "TRL":
        name = "TRL with vLLM" if arguments.trl_vllm else "TRL"
        run = functools.partial(contest.trl, config, arguments)
    else:
        name = trainer
        run = functools.partial(contest.ours, config.changed("eval", on_start=False))
    return contest.kept(arguments.folder, f"{name} seed {seed} {steps} steps", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contest.add_arguments(parser)
    parser.add_argument("--folder", type=Path, default=contest.ROOT / "build" / "learning")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()

    rows = []
    accuracies = {}
    for trainer in ("megatron-grpo", "TRL"):
        runs = [train(trainer, seed, arguments) for seed in arguments.seeds]
        accuracies[trainer] = np.array([lines[-1]["eval/reward"] for lines in runs])
        rewards = np.array([[step["reward"] for step in contest.steps_of(lines)] for lines in runs])
        by_seed = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies[trainer])
        rows.append([trainer, mean_with_interval(accuracies[trainer]), by_seed, mean_with_interval(rewards.mean(1))])

    print_table(["trainer", "final accuracy", "by seed", "mean reward in training"], rows)
    print(f"Ours minus TRL's: {mean_with_interval(accuracies['megatron-grpo'] - accuracies['TRL'])}")


if __name__ == "__main__":
    main()
