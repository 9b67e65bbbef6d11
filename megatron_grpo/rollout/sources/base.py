"""What the training loop asks of a source of batches."""

import abc
from collections.abc import Iterable

from megatron_grpo.config.schema import RunLength
from megatron_grpo.model.weights.update import WeightUpdate
from megatron_grpo.records import Batch
from megatron_grpo.rollout.limits import GroupLimits
from megatron_grpo.state import Stateful


class BatchSource(Stateful, abc.ABC):
    """Gives the training loop a scored batch for each step, and evaluates.

    All of the trainer's ranks make the same calls. The defaults suit a source that has no engine. `collect` and
    `evaluate` may raise `AbandonedError`.
    """

    length: RunLength
    digest: str
    """Of the rows or the file that the batches come from."""
    limits: GroupLimits

    @abc.abstractmethod
    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        """The step's batch, and its reward and sampling metrics."""

    def evaluate(self, steps_done: int) -> dict[str, float]:
        """The metrics of the engine's current weights on the held-out prompts."""
        return {}

    def held_out(self) -> Iterable[Batch]:
        """For a supervised objective, the batches whose loss is the evaluation."""
        return ()

    def update_weights(self, update: WeightUpdate) -> None:
        """The weight sync: give the engine a version of the policy."""

    def sleep(self) -> None:
        """Give up device memory, until the next `update_weights`."""

    def close(self) -> None:
        """End the engine and the worker processes."""
