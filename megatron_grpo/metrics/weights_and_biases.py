"""Weights & Biases."""

import os
import uuid
from typing import Any

from megatron_grpo.config import Config
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.errors import InputError


def start_wandb(config: Config, resumed: bool) -> Any:
    """A resumed run goes on under its id. Charts follow our `step`, which goes back to the checkpoint's."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Those reports would go to a third party.
    import wandb

    record = config.output_dir / "wandb" / "id.txt"
    if not (resumed and record.exists()):
        record.parent.mkdir(exist_ok=True)
        record.write_text(uuid.uuid4().hex)
    try:
        run = wandb.init(
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=config.wandb.name or config.output_dir.name,
            id=record.read_text().strip(),
            resume="allow",
            dir=config.output_dir,
            config=public_settings(config),
            # It would also send the command line and all output, either of which may hold a key.
            settings=wandb.Settings(console="off", x_disable_meta=True, save_code=False),
        )
    except wandb.Error as error:
        raise InputError(f"cannot log to wandb.project {config.wandb.project}: {error}") from None
    run.define_metric("*", step_metric="step")
    return run
