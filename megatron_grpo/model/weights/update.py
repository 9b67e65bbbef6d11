"""What the trainer hands to an engine at a weight sync."""

from collections.abc import Iterable

from torch import Tensor

WeightUpdate = Iterable[tuple[str, Tensor]]
