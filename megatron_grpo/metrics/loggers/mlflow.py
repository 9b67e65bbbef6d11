"""MLflow, through its plain client: that has no autologging or tracing, and leaves a script's own active run alone."""

import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_grpo.config import Config
from megatron_grpo.config.redaction import redacted
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.metrics.loggers.base import Logger, run_id
from megatron_grpo.text import encodable

_LONGEST_NAME, _LONGEST_VALUE = 250, 6000
# MLflow chooses a run's id itself, so ours is a tag by which a later job finds the run.
_ID_TAG = "megatron_grpo_id"


class MLflow(Logger):
    title = "MLflow"

    def __init__(self, config: Config, steps_done: int) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        # The other local store is SQLite, whose locks are not safe on a cluster's shared disk.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        import mlflow

        settings, folder = public_settings(config), config.output_dir / "mlflow"
        own_id, named = run_id(folder, bool(steps_done)), config.mlflow.tracking_uri or mlflow.is_tracking_uri_set()
        self._client = mlflow.MlflowClient(config.mlflow.tracking_uri if named else (folder / "mlruns").as_uri())
        experiment = self._experiment(config.mlflow.experiment)
        if earlier := self._client.search_runs([experiment], f"tags.{_ID_TAG} = '{own_id}'"):
            run = earlier[0]
            self._client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags, name = redacted(config.mlflow.tags) | {_ID_TAG: own_id}, config.mlflow.name or config.output_dir.name
            run = self._client.create_run(experiment, tags=tags, run_name=name)
        self._id = run.info.run_id
        self._log_settings(dict(_flattened(settings)), run.data.params)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [Metric(_allowed(name), float(value), now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    def _experiment(self, name: str | None) -> str:
        """The id of the experiment, which is made if need be."""
        from mlflow import MlflowException

        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job of a sweep may have been faster.
                raise
            return self._client.get_experiment_by_name(name).experiment_id

    def _log_settings(self, settings: Mapping[str, str], logged: Mapping[str, str]) -> None:
        """A parameter cannot change, so a setting that a resumed run has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        new = [Param(key, value) for key, value in settings.items() if key not in logged]
        changed = {key: value for key, value in settings.items() if logged.get(key, value) != value}
        tags = [RunTag(_allowed(f"resumed.{key}"), value) for key, value in changed.items()]
        self._client.log_batch(self._id, params=new, tags=tags, synchronous=True)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each setting as a parameter, under its dotted name."""
    if key == "rewards":
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else name)
    else:
        yield _allowed(key), encodable(str(value))[:_LONGEST_VALUE]


def _allowed(name: str) -> str:
    """A name that MLflow takes: it has few punctuation marks, is a plain relative path, and is short."""
    parts = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_")).split("/")
    path = "/".join(re.sub(r"^\.|^$", "_", part) for part in parts).encode()
    if len(path) > _LONGEST_NAME:
        path = path[: _LONGEST_NAME - 9] + b"_%08x" % zlib.crc32(path)
    return path.decode(errors="ignore")
