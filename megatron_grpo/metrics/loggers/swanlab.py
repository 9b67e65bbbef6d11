"""SwanLab."""

from collections.abc import Mapping

from megatron_grpo.config import Config
from megatron_grpo.config.redaction import redacted
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.metrics.loggers.base import Logger, run_id


class SwanLab(Logger):
    title = "SwanLab"

    def __init__(self, config: Config, steps_done: int) -> None:
        import swanlab

        settings, folder = public_settings(config), config.output_dir / "swanlab"
        # The probes and the terminal's proxy would send the command line and all output, which may hold a key.
        probes = dict.fromkeys(("hardware", "runtime", "requirements", "conda", "git", "swanlab", "monitor"), False)
        self._run = swanlab.init(
            project=config.swanlab.project,
            workspace=config.swanlab.workspace,
            name=config.swanlab.name or config.output_dir.name,
            tags=redacted(config.swanlab.tags) or None,
            mode=config.swanlab.mode,
            id=run_id(folder, bool(steps_done)),
            resume="allow",
            log_dir=str(folder),
            config=settings,
            settings=swanlab.Settings(interactive=False, probe=probes, terminal={"proxy_type": "none"}),
        )

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def close(self) -> None:
        self._run.finish()
