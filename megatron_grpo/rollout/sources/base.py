"""What the training loop asks of a source."""

import abc
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from megatron_grpo.rollout.records import Batch


class BatchSource(abc.ABC):
    """All of the trainer's ranks make the same calls. The defaults suit a source that has no engine."""

    @abc.abstractmethod
    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        """The step's batch, and its reward and sampling metrics."""

    @abc.abstractmethod
    def parts(self) -> dict[str, Any]:
        """What this rank adds to a checkpoint."""

    def evaluate(self, steps_done: int) -> dict[str, float]:
        return {}

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Either all ranks read the stream to its end, or none starts it."""

    def sleep(self) -> None:
        """Give up device memory, until the next `load_weights`."""

    def close(self) -> None:
        """End its processes."""
