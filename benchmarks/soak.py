"""Run a config for many steps, and show whether memory, open files and step time stay flat.

python benchmarks/soak.py [CONFIG [--section.key VALUE ...]]

Without a config, it takes 1,000 steps on the tests' tiny model, with dynamic sampling's filter.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml
from markdown_table import print_header, print_row

PARTS = 5  # The table's rows


class Reading(NamedTuple):
    """What all the processes that a job has started hold together."""

    mib: float
    open_files: int
    processes: int


def tiny_config(folder: Path) -> Path:
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.support.runs import live_settings, make_model, merged

    settings = merged(
        live_settings(folder, make_model(folder / "model"), ("easy", "hard", "mixed")),
        max_steps=1000,
        rollout={"max_completion_length": 8},
        sampling={"dynamic": True, "predict": False},
        optimizer={"learning_rate": 1e-5},
        checkpoint={"save_steps": 100},
    )
    (folder / "soak.yaml").write_text(yaml.safe_dump(settings))
    return folder / "soak.yaml"


def watch(job: psutil.Popen, metrics: Path) -> dict[int, Reading]:
    """Take readings until the job ends. Returns the first after each step that was seen."""
    readings: dict[int, Reading] = {}
    while job.poll() is None:
        # The file may not be there yet, and a process may end while it is read.
        with contextlib.suppress(OSError, psutil.Error):
            step = metrics.read_bytes().count(b'"loss"')
            processes = job.children(recursive=True)
            mib = sum(process.memory_info().rss for process in processes) / 2**20
            open_files = sum(process.num_fds() for process in processes)
            readings.setdefault(step, Reading(mib, open_files, len(processes)))
        time.sleep(2)
    return readings


def print_medians(steps: list[dict[str, float]], readings: dict[int, Reading]) -> None:
    seen = [readings[int(step["step"])] for step in steps if step["step"] in readings]
    cells = [f"{steps[0]['step']} to {steps[-1]['step']}"]
    for column in zip(*seen, strict=True):
        cells.append(f"{statistics.median(column):.0f}")
    for name in ("time/step", "sampling/groups_generated"):
        cells.append(f"{statistics.median(step[name] for step in steps):.3g}")
    print_row(cells)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        words = sys.argv[1:] or [str(tiny_config(Path(folder)))]
        command = [sys.executable, "-m", "megatron_grpo", "train", *words, "--output_dir", str(run)]
        job = psutil.Popen(command, stdout=subprocess.DEVNULL)
        readings = watch(job, run / "metrics.jsonl")
        if job.returncode:
            sys.exit(job.returncode)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    steps = [line for line in lines if "loss" in line]
    print_header(["steps", "MiB", "open files", "processes", "s a step", "groups generated"])
    for part in range(PARTS):
        start = part * len(steps) // PARTS
        end = (part + 1) * len(steps) // PARTS
        print_medians(steps[start:end], readings)


if __name__ == "__main__":
    main()
