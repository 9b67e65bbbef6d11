"""Each example's settings can run where the example runs them. test_plan.py checks that their layouts fit."""

import os
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import ImageDraw

from megatron_grpo import cli
from megatron_grpo.config import load_config
from megatron_grpo.config.functions import function_errors
from megatron_grpo.config.rules import setting_errors
from tests.support.runs import ROOT

EXAMPLES = ROOT / "examples"
GPU_SCRIPTS = sorted(path for path in EXAMPLES.glob("slurm/*.sbatch") if "--gpus-per-node" in path.read_text())


def srun_words(script, variables, settings, folder):
    """What a batch script would have srun start. This srun only prints it."""
    for name, body in {"scontrol": "echo node", "srun": 'printf "%s\\n" "$@"'}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)

    job = {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "HF_HOME": str(folder),
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "node",
        "SLURM_JOB_END_TIME": "1",
    }
    output = subprocess.check_output(["bash", script, *settings], cwd=ROOT, env=job | variables, text=True)
    return output.splitlines()


@pytest.mark.parametrize("script", GPU_SCRIPTS, ids=lambda path: path.stem)
def test_a_batch_script_gives_its_config_what_it_needs(script, tmp_path):
    """As it stands, and as its header says to submit it with no container."""
    text = script.read_text()
    options = dict(re.findall(r"#SBATCH --([\w-]+)=(\S+)", text))
    assert options["ntasks-per-node"] == options["gpus-per-node"]
    ranks = int(options["nodes"]) * int(options["ntasks-per-node"])

    submissions = [({}, [])]
    for settings in re.findall(r"CONTAINER= sbatch \S+(.*)", text.replace("\\\n#", "")):
        submissions.append(({"CONTAINER": ""}, shlex.split(settings)))

    for variables, settings in submissions:
        words = srun_words(script, variables, settings, tmp_path)
        arguments = cli.build_parser().parse_args(words[words.index("megatron-grpo") + 1 :])
        config = load_config(ROOT / arguments.config, arguments.settings)
        assert [*setting_errors(config), *function_errors(config)] == []
        assert (ranks - config.rollout.engine_devices) % config.parallel.model_ranks == 0
        in_image = "--container-image" in words or "apptainer" in words
        assert in_image or not config.model.fp8, "only the image has Transformer Engine"


def test_the_other_examples_need_no_gpu_libraries():
    """They run on a CPU, and after `pip install ".[gpu]"`."""
    paths = [path for path in EXAMPLES.rglob("*.yaml") if path.with_suffix(".sbatch") not in GPU_SCRIPTS]
    assert len(paths) > 5
    for path in paths:
        config = load_config(path)
        assert [*setting_errors(config), *function_errors(config)] == [], path
        assert not config.uses_fp8 or config.model.fp8_emulate, path


def test_the_calculators_prompts_are_current(tmp_path):
    folder = EXAMPLES / "calculator"
    subprocess.run([sys.executable, folder / "calculator.py", tmp_path], check=True)
    assert (tmp_path / "train.jsonl").read_bytes() == (folder / "train.jsonl").read_bytes()


def count_patches(picture):
    """The connected areas that are not white, each of which is painted over in turn."""
    picture = picture.convert("L")
    count = 0
    while len(places := np.argwhere(np.array(picture) < 255)):
        ImageDraw.floodfill(picture, tuple(places[0][::-1].tolist()), 255)
        count += 1
    return count


def test_the_shapes_have_as_many_circles_as_their_answers_say():
    task = runpy.run_path(str(EXAMPLES / "shapes" / "task.py"))
    train, test = (list(task["rows"](split, 24)) for split in ("train", "test"))
    for row in train + test:
        assert count_patches(row["image"]) == int(row["answer"])
    assert len({row["image"].tobytes() for row in train + test}) == 48

    replies = [[{"content": text}] for text in (" 3.", "There are three circles", "13", "2 or 3", "Many")]
    assert task["correct"](replies, ["3"] * 5) == [1, 1, 0, 0, 0]
