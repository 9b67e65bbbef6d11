"""What a worker process does alike for an environment and for an agent."""

import contextlib
import math
import numbers
import resource
from typing import Any


def allow_many_open_files() -> None:
    """Raise this process's limit as far as it may go: each of hundreds of conversations holds pipes or sockets."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def as_reward(result: Any) -> float | None:
    """What the user's function has returned, as a reward. The caller puts the function's name before a `ValueError`."""
    if getattr(result, "ndim", None) == 0:  # NumPy's or torch's
        result = result.item()
    if result is None:
        return None
    if isinstance(result, numbers.Real):
        with contextlib.suppress(OverflowError):  # An integer may be too large for a float.
            if math.isfinite(result):
                return float(result)
    raise ValueError(f"should return a finite number or None, not {result!r:.80}")
