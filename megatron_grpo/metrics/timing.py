"""Time a step's phases, note the memory that each took, and record profiler traces."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from megatron_grpo.config.training import ProfileConfig
from megatron_grpo.parallel.world import World
from megatron_grpo.runtime import activity


class PhaseTimer:
    """Measures one step. `with timer("train"):` gives the metrics `time/train` and `memory/train_gib`."""

    _process_peak_gib = 0.0
    """The most host memory since the process began. Linux's own record of that is reset for each phase."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._peaks: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._reset_peaks()
        start = time.perf_counter()
        with activity.phase(phase), torch.profiler.record_function(phase):
            yield
        peak_gib = _device_peak_gib() if torch.cuda.is_available() else _host_peak_gib()
        self._peaks[f"memory/{phase}_gib"] = peak_gib
        self._seconds[f"time/{phase}"] = time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        """Each phase's seconds and peak, and the seconds since the timer was made."""
        self._reset_peaks()
        return {
            **self._seconds,
            **self._peaks,
            "time/step": time.perf_counter() - self._start,
            "memory/peak_host_gib": PhaseTimer._process_peak_gib,
        }

    def _reset_peaks(self) -> None:
        PhaseTimer._process_peak_gib = max(PhaseTimer._process_peak_gib, _host_peak_gib())
        with contextlib.suppress(OSError):  # Without it, a phase's peak is the highest so far.
            Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()


def _host_peak_gib() -> float:
    """The process's most resident memory since the last reset."""
    sizes_kib = re.findall(r"Vm(?:HWM|RSS):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return max(map(int, sizes_kib)) / 2**20


def _device_peak_gib() -> float:
    """As the driver sees it, since torch counts a sleeping engine's memory, and not NCCL's."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    released_since_peak = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return (total - free + released_since_peak) / 2**30


@contextlib.contextmanager
def tracing(settings: ProfileConfig, output_dir: Path, world: World, step: int) -> Iterator[None]:
    """Profile the block, if the settings name this step and this rank.

    It writes a trace for Perfetto or chrome://tracing, and a table of the operators that took longest.
    """
    if step not in settings.steps or world.rank not in settings.ranks:
        yield
        return

    with torch.profiler.profile() as profiler:
        yield

    path = output_dir / "profile" / f"step{step}-rank{world.rank}"
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(f"{path}.json.gz")
    order = "self_device_time_total" if world.device.type == "cuda" else "self_cpu_time_total"
    path.with_suffix(".txt").write_text(profiler.key_averages().table(sort_by=order, row_limit=30))
