"""TensorBoard."""

from collections.abc import Mapping

from megatron_grpo.config import Config
from megatron_grpo.metrics.loggers.base import Logger


class TensorBoard(Logger):
    title = "TensorBoard"
    step_wait = 1  # Its files then keep up with the checkpoints.

    def __init__(self, config: Config, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(config.output_dir / "tensorboard", purge_step=steps_done + 1 if steps_done else 0)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, text, step)

    def close(self) -> None:
        self._writer.close()
