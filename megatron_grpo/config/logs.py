"""Settings: further loggers, and the completions that a run keeps for people to read."""

import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from megatron_grpo.config.base import Natural, Positive, Section

if TYPE_CHECKING:
    from megatron_grpo.config.schema import Config

# By section, which is also the name of its module: the key that switches it on, its title, and what to install.
_LOGGERS = {
    "wandb": ("project", "Weights & Biases", "wandb"),
    "mlflow": ("experiment", "MLflow", "mlflow-skinny"),
    "swanlab": ("project", "SwanLab", "'swanlab>=0.10.7,<0.11' 'sentencepiece<0.2.3'"),
}


class CompletionsConfig(Section):
    """Training and evaluation completions, as Parquet files in `completions/`."""

    groups_per_step: Natural = 8
    """A step's first groups to keep. 0 keeps none."""
    eval_prompts: Natural = 1000
    """An evaluation's first prompts whose completions are kept. 0 keeps none."""
    max_gib: Positive = 1.0
    """Size of the folder, beyond which earlier steps are thinned out."""


class WandbConfig(Section):
    """Weights & Biases, as a further logger. It needs the extra `wandb`, and reads its key from the environment."""

    project: str | None = None
    """The project to log to. Without one, nothing is sent."""
    entity: str | None = None
    """The team. Default: your own."""
    name: str | None = None
    """The run's name. Default: that of `output_dir`."""


class MlflowConfig(Section):
    """MLflow, as a further logger. It needs the extra `mlflow`, and reads its credentials from the environment."""

    experiment: str | None = None
    """The experiment to log to, which is made if need be. Without one, nothing is sent."""
    tracking_uri: str | None = None
    """A server, a database or a folder. Default: `MLFLOW_TRACKING_URI`, or else `mlflow/mlruns` in `output_dir`."""
    name: str | None = None
    """The run's name. Default: that of `output_dir`."""
    tags: dict[str, str | int | float | bool] = {}
    """The run's tags."""


class SwanlabConfig(Section):
    """SwanLab, as a further logger. It needs the extra `swanlab`, and reads its key from the environment."""

    project: str | None = None
    """The project to log to. Without one, nothing is sent."""
    workspace: str | None = None
    """The organisation. Default: your own."""
    name: str | None = None
    """The run's name. Default: that of `output_dir`."""
    tags: list[str] = []
    """The run's tags."""
    mode: Literal["online", "offline"] | None = None
    """`offline` keeps files for `swanlab sync`. Default: `SWANLAB_MODE`, or online."""


def logger_errors(config: "Config") -> Iterator[str]:
    """A message for each logger that is switched on, but whose package is missing."""
    for section, (key, title, package) in _LOGGERS.items():
        if getattr(getattr(config, section), key) and not importlib.util.find_spec(section):
            yield f"{section}.{key} is set, but {title} is not installed: pip install {package}"


def logger_needs(config: "Config") -> Iterator[tuple[str, str, object]]:
    """For each logger: the pattern of its keys, the key that switches it on, and that key's value."""
    for section, (key, _, _) in _LOGGERS.items():
        yield f"{section}.*", f"{section}.{key}", getattr(getattr(config, section), key)
