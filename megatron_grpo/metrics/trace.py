"""Profiler traces of chosen steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from megatron_grpo.config.training import ProfileConfig
from megatron_grpo.parallel.world import World


@contextlib.contextmanager
def tracing(settings: ProfileConfig, output_dir: Path, world: World, step: int) -> Iterator[None]:
    """Writes a trace for Perfetto or chrome://tracing, and a table of the operators that took longest."""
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
