"""Held-out accuracy with and without dynamic sampling, given the same time, on reasoning-gym's chain_sum.

python benchmarks/dynamic_sampling.py [--dtype bfloat16] [--plot docs/dynamic_sampling.png] [--section.key VALUE ...]
"""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import contest
import numpy as np
from learning import curve, plot, time_to_reach

from megatron_grpo import StepEvent
from megatron_grpo.config import load_config
from megatron_grpo.integrations import reasoning_gym_rows

TASK = {"min_terms": 2, "max_terms": 3, "min_digits": 1, "max_digits": 2, "system_prompt": None}
TRAINING_PROMPTS, HELD_OUT_PROMPTS, EVALUATIONS = 64, 200, 6
COMMON = (
    "--max_steps 1000 --rollout.max_completion_length 16 --optimizer.learning_rate 3e-5"
    " --optimizer.lr_scheduler_type constant --eval.num_generations 1"
)
DYNAMIC = "--sampling.dynamic true --sampling.lookahead 0"
SMALL = f"{DYNAMIC} --rollout.prompts_per_step 3"  # About as many useful groups as a plain step has
POLICIES = "--sampling.screen_generations 4 --sampling.buffer_size 8 --sampling.buffer_share 0.34"
ARMS = {
    "plain, 8 groups": "",
    "dynamic, 8 groups": DYNAMIC,
    "dynamic, 3 groups": SMALL,
    "dynamic, 3 groups, policies": f"{SMALL} {POLICIES} --sampling.skip_probability 0.75",
}


def correct(completions: list[Any], completion_ids: list[list[int]], answer: list[str], end_token: int) -> list[float]:
    """1 if the model finished, and its last number is the answer. It is too small for the task's `<answer>` tags."""
    return [
        float(ids[-1] == end_token and re.findall(r"-?\d+", messages[0]["content"])[-1:] == [result])
        for messages, ids, result in zip(completions, completion_ids, answer, strict=True)
    ]


def write_task(folder: Path) -> dict[str, Any]:
    """Write the prompts, and return the settings for them. No held-out prompt is among those for training."""
    train = reasoning_gym_rows("chain_sum", TRAINING_PROMPTS, **TASK)
    test = reasoning_gym_rows("chain_sum", 2 * HELD_OUT_PROMPTS, split="test", **TASK)
    test = [row for row in test if all(row["prompt"] != each["prompt"] for each in train)][:HELD_OUT_PROMPTS]
    for name, rows in (("train", train), ("test", test)):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {"data.path": folder / "train.jsonl", "eval.path": folder / "test.jsonl"}


class Clock:
    """A callback that evaluates after the first step past each of even marks in time, and stops at the last."""

    def __init__(self, seconds: float) -> None:
        self._interval, self._spent, self._marks = seconds / EVALUATIONS, 0.0, 0

    def __call__(self, event: StepEvent) -> None:
        self._spent += event.metrics.get("time/step", 0)
        if (marks := int(self._spent / self._interval)) > self._marks:
            self._marks = marks
            event.evaluate()
        if marks >= EVALUATIONS:
            event.stop()


def run(task: dict[str, Any], words: str, seconds: float) -> contest.Lines:
    paths = [str(word) for key, path in task.items() for word in (f"--{key}", path)]
    config = load_config(contest.ROOT / "examples" / "quickstart" / "config.yaml", [*words.split(), *paths])
    reward = config.rewards[0].model_copy(update={"function": f"{Path(__file__).resolve()}:correct"})
    return contest.ours(config.model_copy(update={"rewards": [reward]}), [Clock(seconds)])


def at_marks(points: list[list[float]], seconds: float) -> np.ndarray:
    """A curve's tokens and accuracy at the clock's marks, on straight lines between its evaluations."""
    marks, columns = np.linspace(0, seconds, EVALUATIONS + 1), np.array(points).T
    return np.stack([np.interp(marks, columns[0], column) for column in columns], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=72, help="for each run's steps")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--only", nargs="+", default=list(ARMS), choices=list(ARMS), metavar="RUN")
    parser.add_argument("--plot", type=Path)
    arguments, settings = parser.parse_known_args()
    names = arguments.only
    curves, steps = {name: [] for name in names}, {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder))
        for seed in range(arguments.seeds):
            before = None  # All arms start from one model, which is scored once.
            for name in names:
                own = f"--seed {seed} --model.dtype {arguments.dtype} --eval.on_start {before is None}"
                lines = run(task, f"{COMMON} {ARMS[name]} {own} {' '.join(settings)}", arguments.seconds)
                before = lines[0]["eval/reward"] if before is None else before
                points = curve(lines, before)
                curves[name].append(at_marks(points, arguments.seconds))
                steps[name] += contest.steps_of(lines)
                print(json.dumps({"arm": name, "seed": seed, "curve": points}), flush=True)

    curves = {name: np.array(each) for name, each in curves.items()}
    goal, rows = curves[names[0]][:, -1, 2].mean(), []
    for name, each in curves.items():
        (_, tokens, accuracy), finals = each[:, -1].mean(0), each[:, -1, 2]
        flat = statistics.fmean(step["frac_reward_zero_std"] for step in steps[name])
        result = f"{accuracy:.2f} ({finals.min():.2f} to {finals.max():.2f})"
        counts = f"{len(steps[name]) / arguments.seeds:.0f}", f"{tokens:,.0f}", f"{flat:.0%}"
        phases = [sum(step[f"time/{phase}"] for step in steps[name]) for phase in ("generate", "train")]
        seconds = ", ".join(f"{total / arguments.seeds:.0f}" for total in phases)
        rows.append([name, result, time_to_reach(each.mean(0), goal), *counts, seconds])
    header = ["run", "final accuracy", "seconds to the first run's", "steps", "generated tokens", "flat groups"]
    print(contest.table([*header, "s generating, training"], rows))
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
