"""Try an optional kernel against the plain one, before a run trusts it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Computation = Callable[[], Sequence[Tensor]]

left_out: dict[str, str] = {}
"""The kernels that failed their trial in this process, by name, with the reason. The start-up line reports them."""


def passes_trial(name: str, optional: Computation, plain: Computation, tolerance: float) -> bool:
    """Whether each of `optional`'s results is within `tolerance` of `plain`'s, relative to that one's norm."""
    expected = plain()
    try:
        pairs = zip(optional(), expected, strict=True)
        errors = [(got.float() - wanted.float()).norm() / wanted.float().norm() for got, wanted in pairs]
        error = torch.stack(errors).max().item()
    except Exception as failure:
        left_out[name] = f"it raised {type(failure).__name__}: {failure}"
        return False
    if not error <= tolerance:  # Also where it is NaN.
        left_out[name] = f"it differs from the plain kernel by {error:.2g} of the result's norm"
        return False
    return True
