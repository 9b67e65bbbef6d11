"""SwanLab."""

from collections.abc import Mapping

from megatron_grpo.config.logs import SwanlabConfig
from megatron_grpo.config.redaction import redacted
from megatron_grpo.metrics.loggers.base import Logger, RunInfo, run_id
from megatron_grpo.runtime.status import Ending

_STATES = {"finished": "success", "stopped": "aborted", "failed": "crashed", "interrupted": "aborted"}


class SwanLab(Logger):
    """All jobs of a run log under one id, and send nothing about the machine."""

    title = "SwanLab"
    folder_name = "swanlab"
    delivery_seconds = 30

    def __init__(self, run: RunInfo, settings: SwanlabConfig) -> None:
        import swanlab

        folder = run.output_dir / self.folder_name
        # The probes and the terminal's proxy would send the command line and all output, which may hold a key.
        probes = dict.fromkeys(("hardware", "runtime", "requirements", "conda", "git", "swanlab", "monitor"), False)
        self._run = swanlab.init(
            project=settings.project,
            workspace=settings.workspace,
            name=settings.name or run.output_dir.name,
            tags=redacted(settings.tags) or None,
            mode=settings.mode,
            id=run_id(folder, run.resumed),
            resume="allow",
            log_dir=str(folder),
            config=run.settings,
            settings=swanlab.Settings(interactive=False, probe=probes, terminal={"proxy_type": "none"}),
        )

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def close(self, ending: Ending) -> None:
        # The error itself may quote the data, so it stays in the run's folder.
        error = "See `megatron-grpo status` of the run's folder." if ending == "failed" else None
        self._run.finish(_STATES[ending], error)
