"""What the trainer hands to an engine at a weight sync."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from megatron_grpo.model.weights.slices import WeightSlice


class WeightUpdate(NamedTuple):
    slices: Iterator[WeightSlice]
    """What this rank's engine needs, in the model's order.

    Reading it moves the weights, a bucket at a time. So either all ranks read it to its end, or none starts. That
    includes trainer ranks with no engine beside them, for which it is empty.
    """
    version: int
    """Of the policy that these weights are: the number of steps that had a batch. The engine marks its tokens so."""
    has_base: bool = True
    """If not, it has only the adapter, and perhaps the tower."""
    tower: Iterator[tuple[str, Tensor]] | None = None
    """The vision tower's whole tensors, under their names in the model's files. All ranks read this after `slices`."""
