"""Held-out accuracy with each way to sample, given the same time, on reasoning-gym's chain_sum at its defaults.

python benchmarks/dynamic_sampling.py [--plot docs/dynamic_sampling.png] [--section.key VALUE ...]

The model is small_model.py's. It, the prompts and the finished runs are kept in `--folder`, so a second call goes on
where the first has stopped, and calls with different `--seeds` can run side by side.
"""

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

import contest
import numpy as np
from curves import ACCURACY, SECONDS, TOKENS, curve, plot
from markdown_table import print_table
from seeds import bootstrap, mean_with_interval

from megatron_grpo import StepEvent
from megatron_grpo.config import load_config
from megatron_grpo.integrations import reasoning_gym_rows

TRAINING_PROMPTS = 60_000
HELD_OUT_PROMPTS = 1000
EVALUATIONS = 4
END_TOKEN = 1
PLAIN_ARMS = {
    "plain, 16 groups": "--rollout.prompts_per_step 16",
    "plain, 48 groups": "--rollout.prompts_per_step 48 --optimizer.learning_rate 2e-4",
}
DYNAMIC = "--rollout.prompts_per_step 8 --sampling.dynamic true"
ARMS = PLAIN_ARMS | {
    "filter, 8 groups": f"{DYNAMIC} --sampling.predict false",
    "prediction, 16 groups": "--rollout.prompts_per_step 16 --sampling.predict true",
    "both, 8 groups": DYNAMIC,
}
FIRST_ARM = next(iter(ARMS))


def correct(completions: list[Any], completion_ids: list[list[int]], answer: list[str]) -> list[float]:
    """1 if the model finished, and the result of its last operation is the answer."""
    rewards = []
    for messages, ids, result in zip(completions, completion_ids, answer, strict=True):
        finished = ids[-1] == END_TOKEN
        rewards.append(float(finished and re.findall(r"= (-?\d+)$", messages[0]["content"]) == [result]))
    return rewards


def write_task(folder: Path) -> None:
    """Write the model and the prompts. These have no metadata, which would give their difficulty away."""
    if not (folder / "model").exists():
        from small_model import write_model

        write_model(folder / "model")
    if (folder / "train.jsonl").exists():
        return

    test_rows = reasoning_gym_rows("chain_sum", HELD_OUT_PROMPTS, split="test", system_prompt=None)
    held_out = {row["prompt"][0]["content"] for row in test_rows}
    candidates = reasoning_gym_rows("chain_sum", TRAINING_PROMPTS, system_prompt=None)
    train_rows = [row for row in candidates if row["prompt"][0]["content"] not in held_out]
    for name, rows in (("test", test_rows), ("train", train_rows)):
        lines = [json.dumps({"prompt": row["prompt"], "answer": row["answer"]}) + "\n" for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(lines))


def common_settings(folder: Path) -> dict[str, Any]:
    return {
        "max_steps": 10_000,
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {"path": str(folder / "train.jsonl")},
        "rewards": [{"function": f"{Path(__file__).resolve()}:correct"}],
        "scoring": {"workers": 1},
        "rollout": {"num_generations": 8, "max_completion_length": 64},
        "optimizer": {"learning_rate": 1e-4, "lr_scheduler_type": "constant"},
        "parallel": {"memory_trial": False},
        "eval": {"path": str(folder / "test.jsonl"), "num_generations": 1},
    }


class Clock:
    """A callback that gives a run's steps so many seconds, with evenly spaced marks in that time.

    It asks for an evaluation after the first step past each mark, and stops the run at the last.
    """

    def __init__(self, seconds: float) -> None:
        self._interval = seconds / EVALUATIONS
        self._spent = 0.0
        self._marks_passed = 0

    def __call__(self, event: StepEvent) -> None:
        self._spent += event.metrics.get("time/step", 0)
        marks_passed = int(self._spent / self._interval)
        if marks_passed > self._marks_passed:
            self._marks_passed = marks_passed
            event.evaluate()
        if marks_passed >= EVALUATIONS:
            event.stop()


def train(arm: str, seed: int, arguments: argparse.Namespace, overrides: list[str]) -> contest.Lines:
    """One run's metrics, from the folder if it has run before."""
    # All arms of a seed start with the same evaluation, so the first makes it for all.
    words = [*ARMS[arm].split(), "--seed", str(seed), "--eval.on_start", str(arm == FIRST_ARM), *overrides]
    config = load_config(common_settings(arguments.folder), words)
    name = " ".join([arm, f"seed {seed}", f"{arguments.seconds:g} s", *overrides])
    return contest.kept(arguments.folder, name, lambda: contest.ours(config, [Clock(arguments.seconds)]))


def at_marks(lines: contest.Lines, seconds: float) -> np.ndarray:
    """[evaluations, 3] A run's curve at the clock's marks, on straight lines between its evaluations."""
    marks = np.linspace(0, seconds, EVALUATIONS + 1)
    columns = np.array(curve(lines)).T
    return np.stack([np.interp(marks, columns[SECONDS], column) for column in columns], 1)


def spent_until(curves: np.ndarray, goal: float, column: int) -> float:
    """The seconds or tokens at which the mean of these seeds' curves first reaches the goal, or infinity."""
    mean = curves.mean(0)
    for before, after in itertools.pairwise(mean):
        if after[ACCURACY] >= goal:
            between = np.array([before, after])
            return float(np.interp(goal, between[:, ACCURACY], between[:, column]))
    return np.inf


def share_of_plain(curves: np.ndarray, plain_curves: np.ndarray, column: int) -> str:
    """What an arm spends to reach the plain arm's best accuracy, as a share of what that one spends on it."""

    def share(seeds: np.ndarray) -> float:
        goal = plain_curves[seeds].mean(0)[1:, ACCURACY].max()
        return spent_until(curves[seeds], goal, column) / spent_until(plain_curves[seeds], goal, column)

    value, low, high = (f"{each:.2f}" if each < np.inf else "not reached" for each in bootstrap(share, len(curves)))
    return f"{value} ({low} to {high})"


def summary(curves: np.ndarray, plain_curves: np.ndarray, steps: contest.Lines) -> list[str]:
    """The table's cells for one arm, as means over its seeds."""

    def total(metric: str) -> float:
        return sum(step.get(metric, 0) for step in steps) / len(curves)

    return [
        mean_with_interval(curves[:, -1, ACCURACY]),
        share_of_plain(curves, plain_curves, SECONDS),
        share_of_plain(curves, plain_curves, TOKENS),
        f"{len(steps) / len(curves):.0f}",
        f"{total('sampling/groups_useful') / total('sampling/groups_generated'):.0%}",
        f"{total('sampling/tokens_generated'):,.0f}",
        f"{total('time/generate'):.0f}, {total('time/train'):.0f}, {total('time/predict'):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=contest.ROOT / "build" / "dynamic_sampling")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8))
    parser.add_argument("--seconds", type=float, default=80, help="for each run's steps")
    parser.add_argument("--only", nargs="+", default=list(ARMS), choices=list(ARMS), metavar="RUN")
    parser.add_argument("--plot", type=Path)
    arguments, overrides = parser.parse_known_args()
    arguments.folder = arguments.folder.resolve()
    write_task(arguments.folder)

    runs: dict[str, list[contest.Lines]] = {arm: [] for arm in arguments.only}
    for seed in arguments.seeds:
        start = train(FIRST_ARM, seed, arguments, overrides)[0]
        for arm in arguments.only:
            lines = train(arm, seed, arguments, overrides)
            runs[arm].append(lines if arm == FIRST_ARM else [start, *lines])
    curves = {arm: np.array([at_marks(lines, arguments.seconds) for lines in runs[arm]]) for arm in runs}

    plain_arms = [arm for arm in curves if arm in PLAIN_ARMS] or arguments.only
    better_plain = max(plain_arms, key=lambda arm: curves[arm][:, -1, ACCURACY].mean())
    rows = []
    for arm in runs:
        steps = [step for lines in runs[arm] for step in contest.steps_of(lines)]
        rows.append([arm, *summary(curves[arm], curves[better_plain], steps)])

    print(f"Accuracy starts at {curves[better_plain][:, 0, ACCURACY].mean():.3f}. Shares are of: {better_plain}")
    header = ["run", "final accuracy", "share of the time", "share of the tokens", "steps", "useful groups"]
    print_table([*header, "generated tokens", "s generating, training, predicting"], rows)
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
