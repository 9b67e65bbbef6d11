"""MLflow, through its plain client: that has no autologging or tracing, and leaves a script's own active run alone."""

import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_grpo.config.logs import MlflowConfig
from megatron_grpo.config.redaction import redacted
from megatron_grpo.metrics.loggers.base import Logger, RunInfo, run_id
from megatron_grpo.runtime.status import Ending
from megatron_grpo.text import encodable

# MLflow's limits.
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000
# MLflow chooses a run's id itself, so ours is a tag by which a later job finds the run.
_ID_TAG = "megatron_grpo_id"
_STATUSES = {"finished": "FINISHED", "stopped": "SCHEDULED", "failed": "FAILED", "interrupted": "KILLED"}


class MLflow(Logger):
    """Logs to the server that the settings or MLflow's own variable name, and else to the run's folder."""

    title = "MLflow"
    folder_name = "mlflow"

    def __init__(self, run: RunInfo, settings: MlflowConfig) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        # The other local store is SQLite, whose locks are not safe on a cluster's shared disk.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        import mlflow

        folder = run.output_dir / self.folder_name
        our_id = run_id(folder, run.resumed)
        tracking_uri = settings.tracking_uri
        if not tracking_uri and not mlflow.is_tracking_uri_set():
            tracking_uri = (folder / "mlruns").as_uri()
        self._client = mlflow.MlflowClient(tracking_uri)

        experiment_id = self._experiment_id(settings.experiment)
        earlier = self._client.search_runs([experiment_id], f"tags.{_ID_TAG} = '{our_id}'")
        if earlier:
            mlflow_run = earlier[0]
            self._client.update_run(mlflow_run.info.run_id, status="RUNNING")
        else:
            tags = redacted(settings.tags) | {_ID_TAG: our_id}
            name = settings.name or run.output_dir.name
            mlflow_run = self._client.create_run(experiment_id, tags=tags, run_name=name)

        self._id = mlflow_run.info.run_id
        self._log_settings(dict(_flattened(run.settings)), mlflow_run.data.params)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = round(1000 * time.time())
        metrics = [Metric(_allowed_name(name), float(value), milliseconds, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _experiment_id(self, name: str | None) -> str:
        """The id of the experiment, which is made if need be."""
        from mlflow import MlflowException

        experiment = self._client.get_experiment_by_name(name)
        if experiment:
            return experiment.experiment_id

        try:
            return self._client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job of a sweep may have been faster.
                raise
            return self._client.get_experiment_by_name(name).experiment_id

    def _log_settings(self, settings: Mapping[str, str], logged: Mapping[str, str]) -> None:
        """A parameter cannot change, so a setting that a resumed run has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        params = []
        tags = []
        for key, value in settings.items():
            if key not in logged:
                params.append(Param(key, value))
            elif logged[key] != value:
                tags.append(RunTag(_allowed_name(f"resumed.{key}"), value))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each setting as a parameter, under its dotted name."""
    if key == "rewards":  # The only list whose items get parameters of their own
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else name)
    else:
        yield _allowed_name(key), encodable(str(value))[:_LONGEST_VALUE]


def _allowed_name(name: str) -> str:
    """A name that MLflow takes: it has few punctuation marks, is a plain relative path, and is short."""
    name = name.replace("@", "_at_")
    name = re.sub(r"[^/\w.\- :]", "_", name)
    # No part of the path may be empty or begin with a dot.
    parts = [re.sub(r"^\.|^$", "_", part) for part in name.split("/")]
    path = "/".join(parts).encode()
    if len(path) > _LONGEST_NAME:  # A checksum keeps apart long names that begin alike.
        checksum = b"_%08x" % zlib.crc32(path)
        path = path[: _LONGEST_NAME - len(checksum)] + checksum
    return path.decode(errors="ignore")
