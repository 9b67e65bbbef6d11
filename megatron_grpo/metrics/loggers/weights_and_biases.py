"""Weights & Biases."""

import os
from collections.abc import Mapping

from megatron_grpo.config.logs import WandbConfig
from megatron_grpo.metrics.loggers.base import Logger, RunInfo, run_id
from megatron_grpo.runtime.status import Ending

# W&B's own library reports Ctrl-C as 255.
_EXIT_CODES = {"finished": 0, "stopped": 75, "failed": 1, "interrupted": 255}


class WeightsAndBiases(Logger):
    """Charts follow our `step`, which after a resume goes back to the checkpoint's."""

    title = "Weights & Biases"
    folder_name = "wandb"
    delivery_seconds = 30

    def __init__(self, run: RunInfo, settings: WandbConfig) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Those reports would go to a third party.
        import wandb

        self._run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or run.output_dir.name,
            id=run_id(run.output_dir / self.folder_name, run.resumed),
            resume="allow",
            dir=run.output_dir,
            config=run.settings,
            # It would also send the command line, all output and the git remote's URL, any of which may hold a key.
            settings=wandb.Settings(console="off", x_disable_meta=True, save_code=False, disable_git=True),
        )
        self._run.define_metric("*", step_metric="step")

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, ending: Ending) -> None:
        if ending == "stopped":  # An exit code other than 0 then means "preempted", and not "failed".
            self._run.mark_preempting()
        self._run.finish(_EXIT_CODES[ending])
