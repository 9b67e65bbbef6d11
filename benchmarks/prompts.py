"""Time what a run does with a large prompt file before its first step and to predict, and the memory it takes.

python benchmarks/prompts.py [ROWS]
"""

import argparse
import json
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil

from megatron_grpo.config import load_config
from megatron_grpo.data.prompts import Prompts
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources.chooser import PromptChooser
from megatron_grpo.rollout.sources.setup import load_prompts
from megatron_grpo.rollout.sources.snapshot import snapshot
from megatron_grpo.sampling.controller import Outcome
from megatron_grpo.sampling.prediction.history import MOST_PROMPTS
from megatron_grpo.sampling.prediction.predictor import Observed
from megatron_grpo.sampling.state import Slot

QUICK_START = Path(__file__).resolve().parents[1] / "examples" / "quickstart" / "config.yaml"
GROUPS = 512
STEPS = 5


def own_mib() -> float:
    """This process's memory without mapped files, which all of a node's ranks share."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def write_prompts(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for number in range(rows):
            question = f"What is {number} + {number}? Work it out step by step, and put the answer in a box."
            row = {"prompt": [{"role": "user", "content": question}], "answer": str(2 * number)}
            print(json.dumps(row), file=file)


def measure_prediction(prompts: Prompts, world: World) -> str:
    """The cost of prediction on one rank that reads all candidates itself, once the history is as large as it gets."""
    stream = prompts.stream(True, 0)
    stream.draw()  # The order of the rows is there without prediction too.
    tracemalloc.start()
    chooser = PromptChooser(prompts, stream.draw, "", 0, world)
    history = chooser.state_dict()["prediction"].predictor.history
    known = min(len(prompts), MOST_PROMPTS - GROUPS)
    history.tried = np.stack([np.linspace(0, len(prompts) - 1, known, dtype=np.int32), np.zeros(known, np.int32)])
    history.outcomes = np.ones((len(history.outcomes), known), np.float32)

    def step(number: int) -> tuple[float, float]:
        """The seconds of choosing, which the ranks share, and of the rest, which each of them does."""
        start = time.perf_counter()
        before = snapshot(chooser.state_dict())
        copied = time.perf_counter()
        slots = [Slot(prompt, prompt, choice=choice) for prompt, choice in chooser.choose(GROUPS, set())]
        chosen = time.perf_counter()
        observed = {slot.position: Observed(slot.prompt % 4 == 0, 0.5, 0.5, 1000) for slot in slots}
        chooser.learn(Outcome(number, exhausted=False, judged=slots), observed, filters=False)
        del before
        return chosen - copied, time.perf_counter() - start - (chosen - copied)

    step(0)
    step(1)  # The history overflows here.
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    choosing, rest = zip(*map(step, range(2, 2 + STEPS)), strict=True)
    seconds = f"{statistics.median(choosing):.2f} s to choose and {statistics.median(rest):.2f} s to learn"
    return f"Predicting {GROUPS} groups a step: {seconds}, at most {peak_bytes / len(prompts):.0f} bytes a prompt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="?", default=1_000_000)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        write_prompts(path, arguments.rows)
        job = prepare_job(load_config(QUICK_START, ["--data.path", str(path), "--output_dir", folder]))
        job.logs.mkdir()
        tokenizer = load_tokenizer(job.tokenizer, {})
        world = World(0, 1, None, None, None)

        mib_before = own_mib()
        start = time.perf_counter()
        prompts, _ = load_prompts(job, 512, tokenizer, world, print)
        prompts.digest()
        stream = prompts.stream(True, 0)
        prompts.next_usable(stream.draw)
        seconds = time.perf_counter() - start

        file_mib = path.stat().st_size / 2**20
        print(f"{len(prompts):,} prompts, {file_mib:.0f} MiB: {seconds:.1f} s, {own_mib() - mib_before:.0f} MiB held")
        print(measure_prediction(prompts, world))


if __name__ == "__main__":
    main()
