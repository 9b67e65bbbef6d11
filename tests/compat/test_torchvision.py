"""A torchvision whose compiled operators do not load, as PyPI's beside a torch for CPUs."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import environment

RESIZE = "import torch, torchvision; torchvision.transforms.functional.resize(torch.ones(3, 4, 4), [2, 2])"


def broken_torchvision(folder):
    """Link the installed one into `folder`, as its makers ship it, but with a library that cannot be loaded."""
    installed = Path(importlib.util.find_spec("torchvision").origin).parent
    package = folder / "torchvision"
    package.mkdir()
    for path in installed.iterdir():
        if path.name not in ("extension.py", "__pycache__") and path.suffix != ".so":
            (package / path.name).symlink_to(path)
    (package / "_C.so").write_text("for CUDA")

    last_line = "\n_check_cuda_version()\n"
    (package / "extension.py").write_text((installed / "extension.py").read_text().partition(last_line)[0] + last_line)
    return package


@pytest.mark.slow
def test_once_it_is_mended_it_works_in_programs_that_do_not_know_this_package(tmp_path):
    package = broken_torchvision(tmp_path)
    in_cache = tmp_path / "cached.py"
    in_cache.hardlink_to(package / "extension.py")
    before = in_cache.read_text()

    def python(*words):
        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        return subprocess.run([sys.executable, *words], env=environment(PYTHONPATH=path), capture_output=True)

    assert b"operator torchvision::nms does not exist" in python("-c", RESIZE).stderr
    assert python("-m", "megatron_grpo.compat.torchvision_ops").returncode == 0
    assert python("-c", RESIZE).returncode == 0
    assert in_cache.read_text() == before
