"""Time what a run does with a large prompt file before its first step, and the memory that it then holds.

python benchmarks/prompts.py [ROWS]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

from megatron_grpo.config import load_config
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources.setup import load_prompts

QUICK_START = Path(__file__).resolve().parents[1] / "examples" / "quickstart" / "config.yaml"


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


if __name__ == "__main__":
    main()
