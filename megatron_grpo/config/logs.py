"""Settings: further loggers, and the completions that a run keeps for people to read."""

from megatron_grpo.config.base import Natural, Positive, Section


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
    """The experiment to log to. Without one, nothing is sent."""


class SwanlabConfig(Section):
    """SwanLab, as a further logger. It needs the extra `swanlab`, and reads its key from the environment."""

    project: str | None = None
    """The project to log to. Without one, nothing is sent."""
