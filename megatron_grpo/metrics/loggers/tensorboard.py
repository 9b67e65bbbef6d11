"""TensorBoard."""

from collections.abc import Mapping

from megatron_grpo.metrics.loggers.base import Logger, RunInfo
from megatron_grpo.runtime.status import Ending


class TensorBoard(Logger):
    """Writes to the run's folder, and is always on."""

    title = "TensorBoard"
    folder_name = "tensorboard"
    step_wait = 1  # Its files then keep up with the checkpoints.

    def __init__(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what earlier jobs logged from this step on.
        first_step = run.steps_done + 1 if run.steps_done else 0
        self._writer = SummaryWriter(run.output_dir / self.folder_name, purge_step=first_step)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, text, step)

    def close(self, ending: Ending) -> None:
        self._writer.close()
