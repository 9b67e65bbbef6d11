"""Run this trainer or TRL on the same settings, each in processes of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_grpo
from megatron_grpo.config import Config
from megatron_grpo.launch.placement import disable_telemetry

ROOT = Path(__file__).resolve().parents[1]
Lines = list[dict[str, float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trl-python", help="a Python that has TRL (default: one is installed in .venv-trl)")
    parser.add_argument("--trl-microbatch", type=int, default=4, help="sequences")
    parser.add_argument("--trl-vllm", action="store_true", help="TRL generates with vLLM, which its Python must have")


def ours(config: Config) -> Lines:
    """The lines of metrics.jsonl. `time/between` is all that lies between two steps, logging included."""
    with tempfile.TemporaryDirectory() as folder:
        settings = config.changed("checkpoint", save=False).model_dump(mode="json") | {"output_dir": folder}
        run = megatron_grpo.train(settings)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        ends = [event.wall_time for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")]
    for line, before, end in zip(steps_of(lines)[1:], ends, ends[1:], strict=False):
        line["time/between"] = end - before - line["time/step"]
    return lines


def trl(config: Config, arguments: argparse.Namespace) -> Lines:
    disable_telemetry()
    engine = {"VLLM_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "2"}
    settings = config.model_dump(mode="json") | {"microbatch": arguments.trl_microbatch, "vllm": arguments.trl_vllm}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.json").write_text(json.dumps(settings))
        command = [arguments.trl_python or _install_trl(), ROOT / "benchmarks" / "trl_side.py", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | engine)
        return json.loads(Path(folder, "results.json").read_text())


def steps_of(lines: Lines) -> Lines:
    return [line for line in lines if "time/step" in line]


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _install_trl() -> Path:
    import torch
    import transformers

    python = ROOT / ".venv-trl" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", ROOT / ".venv-trl"], check=True)
    same = [f"torch=={torch.__version__}", f"transformers=={transformers.__version__}"]
    pip = [python, "-m", "pip", "--quiet", "install"]
    if subprocess.run([*pip, same[0]], stderr=subprocess.DEVNULL).returncode:
        subprocess.run([*pip, same[0], "--index-url", "https://download.pytorch.org/whl/cpu"], check=True)
    subprocess.run([*pip, *same, "trl==1.20.0"], check=True)
    return python
