"""`doctor`, on this installation and on a broken one."""

import importlib.util
import subprocess
import sys

import pytest

from tests.cli.packages import fake_package
from tests.compat.test_torchvision import broken_torchvision
from tests.support.runs import (
    environment,
    free_port,
)
from tests.support.stacks import ENGINE_DEVICE


@pytest.mark.slow
def test_doctor_passes_here():
    result = subprocess.run([sys.executable, "-m", "megatron_grpo", "doctor"], capture_output=True, text=True)
    assert result.returncode == 0 and "over 2 ranks with gloo" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_doctor_gives_each_fault_its_fix(tmp_path):
    fake_package(tmp_path, "apex", "0.9.10")
    fake_package(tmp_path, "megatron_core", "0.12.0")
    broken_torchvision(tmp_path)
    (tmp_path / "vllm.py").write_text("raise RuntimeError('built for another torch')")
    alone = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    line = [sys.executable, "-m", "megatron_grpo", "doctor", "--timeout", "1"]
    result = subprocess.run(line, env=environment(PYTHONPATH=str(tmp_path), **alone), capture_output=True, text=True)
    assert result.returncode == 1 and "found 4 fault(s)" in result.stderr, result.stdout
    for text in ("megatron-core is 0.12.0", "run tools/install.sh", "pip uninstall apex", "NCCL_SOCKET_IFNAME"):
        assert text in result.stdout
    assert "python -m megatron_grpo.compat.torchvision_ops" in result.stdout


def test_doctor_shows_the_engines_silent_fallbacks():
    pytest.importorskip("vllm")
    from megatron_grpo.cli.doctor.checks import _engine_kernels

    flashinfer, deep_gemm = _engine_kernels()
    assert (flashinfer.fix == "vllm download-kernels") != bool(importlib.util.find_spec("flashinfer_cubin"))
    assert "DeepGEMM" in deep_gemm.text and (deep_gemm.level == "note" or ENGINE_DEVICE == "cuda")
