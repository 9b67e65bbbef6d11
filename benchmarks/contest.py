"""Run this trainer or TRL on the same settings, each in processes of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_grpo
from megatron_grpo.config import Config
from megatron_grpo.runtime.events import Callback
from megatron_grpo.runtime.placement import disable_telemetry

ROOT = Path(__file__).resolve().parents[1]
QUICK_START = ROOT / "examples" / "quickstart" / "config.yaml"

# The lines of a run's metrics.jsonl.
Lines = list[dict[str, float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trl-python", default=sys.executable, help="by default this one, with tools/fetch_sources.sh's TRL"
    )
    parser.add_argument("--trl-microbatch", type=int, default=4, help="sequences")
    parser.add_argument(
        "--trl-vllm", action=argparse.BooleanOptionalAction, default=True, help="TRL generates with vLLM"
    )


def ours(config: Config, callbacks: Sequence[Callback] = ()) -> Lines:
    """Train, and return the metrics. They gain `time/between`: all that lies between two steps, logging included."""
    with tempfile.TemporaryDirectory() as folder:
        settings = config.changed("checkpoint", save=False).model_dump(mode="json") | {"output_dir": folder}
        run = megatron_grpo.train(settings, callbacks=callbacks)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        for profile in run.glob("profile/*.txt"):
            print(profile.read_text())

        # TensorBoard notes when each step was logged.
        events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
        end_times = [event.wall_time for event in events]

    for line, previous_end, end in zip(steps_of(lines)[1:], end_times, end_times[1:], strict=False):
        line["time/between"] = end - previous_end - line["time/step"]
    return lines


def trl(config: Config, arguments: argparse.Namespace) -> Lines:
    """Train with TRL, through trl_side.py, and return its metrics under our names."""
    disable_telemetry()
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "build" / "sources" / "trl"), str(ROOT)]),
    }
    settings = config.model_dump(mode="json") | {"microbatch": arguments.trl_microbatch, "vllm": arguments.trl_vllm}

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.json").write_text(json.dumps(settings))
        command = [arguments.trl_python, ROOT / "benchmarks" / "trl_side.py", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
        return json.loads(Path(folder, "results.json").read_text())


def kept(folder: Path, name: str, run: Callable[[], Lines]) -> Lines:
    """The metrics of the run of that name, which is made only if the folder does not hold them yet."""
    file = folder / f"{name.replace('/', '_')}.json"
    if not file.exists():
        lines = run()
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(lines))
    return json.loads(file.read_text())


def steps_of(lines: Lines) -> Lines:
    """The lines of training steps, without those of evaluations."""
    return [line for line in lines if "time/step" in line]
