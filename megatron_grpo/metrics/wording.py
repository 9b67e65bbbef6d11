"""Times and faults in words, as the console, `status` and the report give them."""

import time

from megatron_grpo.runtime.faults import Fault
from megatron_grpo.text import shortened

_LONGEST_LINE = 300


def duration(seconds: float) -> str:
    """In the largest unit of which it has two or more, as in `1.5 s`, `45 min` or `3.2 days`."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{_rounded(seconds / size)} {unit}"
    return f"{_rounded(seconds)} s"


def clock_time(seconds: float) -> str:
    """Seconds since the epoch, as this machine's local time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):  # It comes from a damaged file.
        return "an unknown time"


def first_line(message: str) -> str:
    """Of a long line, only the two ends."""
    line, _, _ = message.strip().partition("\n")
    return shortened(line, _LONGEST_LINE)


def fault_place(fault: Fault) -> str:
    """Its step, phase, rank and node, as far as they are known."""
    parts = [f"step {fault.step}" if fault.step else "before the job's first step"]
    if fault.phase:
        parts.append(fault.phase)
    if fault.rank is not None:
        parts.append(f"rank {fault.rank}")
    if fault.node:
        parts.append(f"on {fault.node}")
    return ", ".join(parts)


def _rounded(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"
