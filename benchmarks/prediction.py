"""The share of useful groups that `sampling.predict` reaches on a tiny model, where a quarter of the prompts are.

PYTHONPATH=. python benchmarks/prediction.py
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import contest
from markdown_table import print_table

from megatron_grpo.config import load_config

GROUPS = 8
LEARNING_STEPS = 30
COUNTED_STEPS = 20
TELLING_WORD = "7"
# Each has its number of prompts, and whether the useful ones have the word.
TASKS = {
    "only history tells": (200, False),
    "a word tells, on a first pass": (20_000, True),
}


def is_useful(prompt: str) -> bool:
    """A quarter of all prompts, by a rule that no word and no length gives away."""
    return random.Random(prompt).random() < 0.25


def reward(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
    """A toss of a coin for a useful prompt. Of the others, half are solved and half are too hard."""
    rewards = []
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        is_right = sum(ids) % 2 if is_useful(prompt) else int(prompt.split()[0]) % 2
        rewards.append(float(is_right))
    return rewards


def write_prompts(path: Path, count: int, word_tells: bool) -> None:
    """Prompts of 20 random words, of which exactly a quarter are useful."""
    rng = random.Random(0)
    rows: list[dict[str, str]] = []
    while len(rows) < count:
        words = [str(rng.randrange(20, 200)) for _ in range(20)]
        wants_useful = len(rows) % 4 == 0
        if word_tells and wants_useful:
            words[rng.randrange(1, 19)] = TELLING_WORD
        if is_useful(" ".join(words)) == wants_useful:
            rows.append({"prompt": " ".join(words)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def counted_steps(folder: Path, seed: int) -> contest.Lines:
    settings = {
        "seed": seed,
        "max_steps": LEARNING_STEPS + COUNTED_STEPS,
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {"path": str(folder / "prompts.jsonl")},
        "rewards": [{"function": f"{Path(__file__).resolve()}:reward"}],
        "scoring": {"workers": 1},
        "rollout": {"prompts_per_step": GROUPS, "num_generations": 8, "max_completion_length": 2},
        "sampling": {"predict": True},
    }
    return contest.steps_of(contest.ours(load_config(settings)))[LEARNING_STEPS:]


def main() -> None:
    from tests.support.runs import make_model  # The reward's worker imports this file too, and needs none of that.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model")
        for task, (count, word_tells) in TASKS.items():
            write_prompts(folder / "prompts.jsonl", count, word_tells)
            useful = []
            predicted = []
            for seed in range(arguments.seeds):
                steps = counted_steps(folder, seed)
                useful.append(statistics.fmean(step["sampling/groups_useful"] for step in steps) / GROUPS)
                predicted += [step["sampling/predicted_useful_share"] for step in steps]
            by_seed = ", ".join(f"{share:.0%}" for share in useful)
            rows.append([task, f"{count:,}", by_seed, f"{statistics.fmean(predicted):.0%}"])

    print_table(["task", "prompts", "useful, by seed", "predicted"], rows)


if __name__ == "__main__":
    main()
