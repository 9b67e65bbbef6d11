"""Time a step's phases, and note the memory that each took."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch


class PhaseTimer:
    _host_peak = 0.0

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._peaks: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._reset_peaks()
        start = time.perf_counter()
        with torch.profiler.record_function(phase):
            yield
        self._peaks[f"memory/{phase}_gib"] = _device_peak() if torch.cuda.is_available() else _host_peak()
        self._seconds[f"time/{phase}"] = time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        self._reset_peaks()
        total = {"time/step": time.perf_counter() - self._start, "memory/peak_host_gib": PhaseTimer._host_peak}
        return self._seconds | self._peaks | total

    def _reset_peaks(self) -> None:
        PhaseTimer._host_peak = max(PhaseTimer._host_peak, _host_peak())
        with contextlib.suppress(OSError):  # Without it, a phase's peak is the highest so far.
            Path("/proc/self/clear_refs").write_text("5")
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()


def _host_peak() -> float:
    found = re.findall(r"Vm(?:HWM|RSS):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return max(map(int, found)) / 2**20


def _device_peak() -> float:
    """As the driver sees it, since torch counts a sleeping engine's memory, and not NCCL's."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return (total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()) / 2**30
