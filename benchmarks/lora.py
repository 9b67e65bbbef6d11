"""The quick start's training phase with LoRA and without: time, peak memory and a checkpoint's size.

Both replay the same rollouts, so neither has an engine. Memory is the peak resident size of the whole run's process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / "examples" / "quickstart" / "config.yaml"
RUNS = {"LoRA": "--lora.r 8 --lora.lora_alpha 32 --optimizer.learning_rate 2e-4", "all weights": ""}


def train(folder: Path, steps: int, *settings: str) -> float:
    """Returns the largest process's peak memory in GiB."""
    words = ["train", str(CONFIG), "--output_dir", str(folder), "--max_steps", str(steps), "--eval.path", "null"]
    job = subprocess.Popen([sys.executable, "-m", "megatron_grpo", *words, *settings], stdout=sys.stderr)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("the run failed")
    return usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--replay", type=Path, help="a rollouts.jsonl of the quick start, which is otherwise made")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (replay := given.replay):
            train(Path(scratch, "live"), given.steps, "--rollout.save", "true", "--checkpoint.save", "false")
            replay = Path(scratch, "live", "rollouts.jsonl")
        print("| | a step's training | peak memory | a checkpoint |\n|---|---|---|---|")
        for name, settings in RUNS.items():
            run = Path(scratch, name)
            # A save in the background would first copy the state, which is no part of training.
            more = ["--rollout.replay", str(replay.resolve()), "--checkpoint.background", "false"]
            peak = train(run, given.steps, *more, *settings.split())
            lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            seconds = statistics.median(line["time/train"] for line in lines if "time/train" in line)
            size = sum(file.stat().st_size for file in run.glob("checkpoints/iter_*/*")) / 2**20
            print(f"| {name} | {seconds:.1f} s | {peak:.2f} GiB | {size:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
