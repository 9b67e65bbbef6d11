"""MLflow, SwanLab and Weights & Biases, through their real libraries, and loggers that fail or hang."""

import importlib.util
import io
import json
import math
import os
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

import megatron_grpo
from megatron_grpo import InputError
from megatron_grpo.config.rules import setting_errors
from megatron_grpo.config.unused import unused_settings
from megatron_grpo.metrics.loggers import abandoned
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.runtime.lock import folder_lock
from tests.support.runs import (
    free_port,
    make_config,
    merged,
    random_groups,
    replay_settings,
    run_command,
    training_steps,
    wait_until,
)

REWARDS = [{"name": "r", "kwargs": {"api_key": "open-sesame", "rubric (long)": "x" * 7000}}]


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"this needs {module}")


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    """No server or key of whoever runs the tests, and no variable of a logger's left behind."""
    before = dict(os.environ)
    for name in [name for name in before if name.startswith(("MLFLOW_", "SWANLAB_"))]:
        del os.environ[name]
    os.environ.update(HOME=str(tmp_path), DO_NOT_TRACK="1", no_proxy="127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)


def start(folder, steps_done=0, **sections):
    console = io.StringIO()
    reporter = Reporter(make_config(output_dir=folder, rewards=REWARDS, **sections), console, active=True)
    reporter.start("cpu", steps_done)
    return reporter, console


def job(folder, steps_done, metrics, ending="finished", **sections):
    """One step's logging. Returns the console's text."""
    reporter, console = start(folder, steps_done, **sections)
    reporter.step(steps_done + 1, {"time/step": 1} | metrics)
    reporter.finish("", ending)
    return console.getvalue()


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@needs("mlflow")
def test_mlflow_gets_one_run_across_a_resume_with_names_that_it_allows(tmp_path):
    from mlflow import MlflowClient

    settings = {"experiment": "test", "tags": {"seed": 3}}
    odd = {"eval/pass@8": 0.5, "../a//b (c)/": 2, "é" * 200 + "1": 3, "é" * 200 + "2": 4, "kl": math.nan}
    assert "warning" not in job(tmp_path, 0, {"loss": 1.5} | odd, mlflow=settings, max_steps=1)
    assert "warning" not in job(tmp_path, 1, {"loss": 2.5}, mlflow=settings, max_steps=2)
    client = MlflowClient((tmp_path / "mlflow" / "mlruns").as_uri())
    experiments = [client.get_experiment_by_name("test").experiment_id]
    (run,) = client.search_runs(experiments)
    assert (run.info.run_name, run.info.status) == (tmp_path.name, "FINISHED")
    assert [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "loss")] == [(1, 1.5), (2, 2.5)]
    metrics = run.data.metrics
    params = run.data.params
    tags = run.data.tags
    assert len(metrics) == len(odd) + 2 and metrics["eval/pass_at_8"] == 0.5 and math.isnan(metrics["kl"])
    assert (params["max_steps"], tags["resumed.max_steps"], tags["seed"]) == ("1", "2", "3")
    assert params["rewards.0.kwargs.rubric _long_"] == "x" * 6000 and b"open-sesame" not in all_bytes(tmp_path)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true" and not (tmp_path / "mlruns").exists()
    job(tmp_path, 0, {}, mlflow=settings)
    assert len(client.search_runs(experiments)) == 2


def mlflow_runs(folder):
    from mlflow import MlflowClient

    client = MlflowClient((folder / "mlflow" / "mlruns").as_uri())
    return client, client.search_runs([client.get_experiment_by_name("test").experiment_id])


def mlflow_statuses(folder):
    return [run.info.status for run in mlflow_runs(folder)[1]]


def close_abandoned(folder, ending, **sections):
    """Returns the warnings."""
    warnings = []
    abandoned.close_abandoned(make_config(output_dir=folder, rewards=REWARDS, **sections), ending, warnings.append)
    return warnings


@needs("mlflow")
def test_mlflow_shows_how_each_job_ended_and_a_resumed_run_as_running(tmp_path):
    endings = {"stopped": "SCHEDULED", "failed": "FAILED", "interrupted": "KILLED", "finished": "FINISHED"}
    for steps_done, (ending, status) in enumerate(endings.items()):
        reporter, _ = start(tmp_path, steps_done, mlflow={"experiment": "test"})
        assert mlflow_statuses(tmp_path) == ["RUNNING"]
        reporter.finish("", ending)
        assert mlflow_statuses(tmp_path) == [status]


@pytest.mark.slow
@needs("mlflow")
def test_only_the_job_that_left_a_tracker_open_closes_it(tmp_path, monkeypatch):
    mlflow = {"experiment": "test"}
    with folder_lock(tmp_path, holds=True):
        assert close_abandoned(tmp_path, "failed", mlflow=mlflow) == [] and not (tmp_path / "mlflow").exists()
        job(tmp_path, 0, {}, mlflow=mlflow)
        assert close_abandoned(tmp_path, "failed", mlflow=mlflow) == [] and mlflow_statuses(tmp_path) == ["FINISHED"]

        start(tmp_path, 1, mlflow=mlflow)
        with monkeypatch.context() as another_job:
            another_job.setattr(socket, "gethostname", lambda: "another-node")
            assert close_abandoned(tmp_path, "failed", mlflow=mlflow) == []
        assert mlflow_statuses(tmp_path) == ["RUNNING"]
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write('{"step": 2, "loss": 7}\n{"step": 3, "lo')
        assert close_abandoned(tmp_path, "failed", mlflow=mlflow) == [] and mlflow_statuses(tmp_path) == ["FAILED"]
        assert mlflow_curve(tmp_path, "loss") == [(2, 7)]


def mlflow_curve(folder, name):
    client, (run,) = mlflow_runs(folder)
    return [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)]


@needs("mlflow")
def test_a_restart_sends_no_step_twice_but_another_job_sends_its_own(tmp_path):
    def train(steps, loss):
        reporter, _ = start(tmp_path, steps[0] - 1, mlflow={"experiment": "test"})
        for step in steps:
            reporter.step(step, {"time/step": 1, "loss": loss})
        return reporter

    with folder_lock(tmp_path, holds=True):
        train([1, 2, 3], loss=1)
        record = tmp_path / "mlflow" / "delivery.json"
        wait_until(lambda: json.loads(record.read_text())["delivered"][0] == 3, 20)
        restarted = train([2, 3], loss=2)
        restarted.evaluation(3, {"eval/prompts": 8})
        restarted.step(4, {"time/step": 1, "loss": 2})
        restarted.finish("", "stopped")
    assert mlflow_curve(tmp_path, "loss") == [(1, 1), (2, 1), (3, 1), (4, 2)]
    assert mlflow_curve(tmp_path, "eval/prompts") == [(3, 8)]

    train([4], loss=3).finish("", "finished")
    assert mlflow_curve(tmp_path, "loss")[3:] == [(4, 2), (4, 3)]


@needs("mlflow")
def test_a_resumed_job_sends_what_the_tracker_has_missed(tmp_path):
    job(tmp_path, 0, {"loss": 1}, mlflow={"experiment": "test"})
    unheard, _ = start(tmp_path, 1)
    unheard.reset(2, "of the entropy")
    for step in (2, 3, 4):
        unheard.step(step, {"time/step": 1, "loss": step, "kl": math.nan})
    unheard.finish("", "failed")

    job(tmp_path, 3, {"loss": 9}, mlflow={"experiment": "test"})
    assert mlflow_curve(tmp_path, "loss") == [(1, 1), (2, 2), (3, 3), (4, 9)]
    assert [math.isnan(value) for _, value in mlflow_curve(tmp_path, "kl")] == [True, True]


@pytest.mark.slow
@needs("mlflow")
def test_a_server_that_has_gone_costs_the_jobs_end_only_a_warning(tmp_path, monkeypatch):
    with folder_lock(tmp_path, holds=True):
        start(tmp_path, mlflow={"experiment": "test"})
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    gone = {"experiment": "test", "tracking_uri": f"http://me:open-sesame@127.0.0.1:{free_port()}"}
    (warning,) = close_abandoned(tmp_path, "failed", mlflow=gone)
    assert "MLflow was not told" in warning and "<redacted>@127.0.0.1" in warning and "open-sesame" not in warning

    monkeypatch.setattr(abandoned, "_PATIENCE", 0.1)
    (warning,) = close_abandoned(tmp_path, "failed", mlflow=gone)
    assert "has not answered in 0.1 s" in warning


@needs("mlflow")
def test_a_restart_before_the_first_checkpoint_leaves_no_second_run(tmp_path):
    with folder_lock(tmp_path, holds=True):
        start(tmp_path, mlflow={"experiment": "test"})
        job(tmp_path, 0, {}, mlflow={"experiment": "test"})
    assert mlflow_statuses(tmp_path) == ["FINISHED"]


@needs("mlflow")
def test_a_logger_that_cannot_start_refuses_a_new_run_but_not_a_resumed_one(tmp_path):
    os.environ.update(MLFLOW_TRACKING_URI=f"http://me:open-sesame@127.0.0.1:{free_port()}")
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    with pytest.raises(InputError, match=r"cannot log to MLflow: .*<redacted>@127.0.0.1"):
        start(tmp_path, mlflow={"experiment": "test"})
    console = job(tmp_path, 1, {}, mlflow={"experiment": "test"})
    assert console.count("warning: MLflow failed") == 1 and "step 2/" in console and "open-sesame" not in console


@needs("mlflow")
def test_a_logger_that_fails_later_is_dropped_with_one_warning(tmp_path):
    reporter, console = start(tmp_path, mlflow={"experiment": "test", "tracking_uri": str(tmp_path / "store")})
    shutil.rmtree(tmp_path / "store")
    wait_until(lambda: reporter.step(1, {"time/step": 1}) or "MLflow failed" in console.getvalue(), 20)
    reporter.finish("", "finished")
    assert console.getvalue().count("warning") == 1


def shorten_the_wait_for_loggers():
    import mlflow  # noqa: F401  (so that the time goes to waiting for the server)

    from megatron_grpo.metrics.loggers import background

    background._PATIENCE = 0.2


@pytest.mark.slow
@needs("mlflow")
def test_a_server_that_never_answers_costs_no_checkpoint(tmp_path, tiny):
    with socket.create_server(("127.0.0.1", 0)) as server:
        mlflow = {"experiment": "test", "tracking_uri": f"http://127.0.0.1:{server.getsockname()[1]}"}
        settings = replay_settings(tmp_path, tiny, random_groups(2, 2, 2), mlflow=mlflow)
        result = run_command(settings, prepare=shorten_the_wait_for_loggers)
        server.settimeout(0)
        with server.accept()[0] as connection:
            assert b"/api/2.0/mlflow/" in connection.recv(200)
    assert result.returncode == 0 and result.stdout.count("warning: MLflow has not answered") == 2
    assert (tmp_path / "run" / "checkpoints" / "iter_0000002").is_dir()


@pytest.mark.slow
@needs("swanlab")
def test_swanlab_gets_one_id_across_a_resume_and_nothing_about_the_machine(tmp_path):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.proto.swanlab.run.v1.run_pb2 import RunState
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    settings = {"project": "test", "mode": "offline", "name": "mine", "tags": ["a"]}
    for steps_done, ending in enumerate(["stopped", "failed"]):
        assert "warning" not in job(tmp_path, steps_done, {"eval/pass@8": steps_done / 2}, ending, swanlab=settings)
    records = []
    for path in sorted(tmp_path.glob("swanlab/run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        records += map(Record.FromString, reader)
        reader.close()
    first, second = [(x.start.id, x.start.name, list(x.start.tags)) for x in records if x.HasField("start")]
    assert first == second and first[1:] == ("mine", ["a"])
    states = [RunState.Name(x.finish.state) for x in records if x.HasField("finish")]
    assert sorted(states) == ["RUN_STATE_ABORTED", "RUN_STATE_CRASHED"]
    assert [(x.scalar.step, x.scalar.value.number) for x in records if x.scalar.key == "eval/pass@8"] == [
        (1, 0),
        (2, 0.5),
    ]
    content = all_bytes(tmp_path / "swanlab")
    assert b"<redacted>" in content and b"open-sesame" not in content and sys.executable.encode() not in content
    assert not any(x.HasField("log") for x in records)
    with pytest.raises(InputError, match=r"(?s)cannot log to SwanLab: .*project.name"):
        start(tmp_path, swanlab=settings | {"project": "no spaces"})


@pytest.mark.parametrize(("section", "key"), [("wandb", "project"), ("mlflow", "experiment"), ("swanlab", "project")])
def test_a_missing_package_and_settings_without_effect_are_named(monkeypatch, section, key):
    monkeypatch.setitem(sys.modules, section, None)
    errors = setting_errors(make_config(**{section: {key: "test"}}))
    assert any(error.startswith(f"{section}.{key} is set") and "pip install" in error for error in errors)
    expected = f"{section}.name has no effect without {section}.{key}"
    assert list(unused_settings(make_config(**{section: {"name": "a"}}))) == [expected]


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_and_one_id_across_a_resume(tmp_path, tiny, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = replay_settings(tmp_path, tiny, random_groups(2, 2, 2), wandb={"project": "test"})
    megatron_grpo.train(merged(settings, max_steps=1))
    files = list(Path(megatron_grpo.train(settings), "wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert all(b"grad_norm" in file.read_bytes() and b"logit_margin" in file.read_bytes() for file in files)


def wandb_records(path):
    """The file is a LevelDB log. Within its first block, each record has a header of 7 bytes, as has the file."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    assert len(content) < 2**15
    start = 7
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : end])
        start = end


@pytest.mark.slow
@needs("wandb")
def test_weights_and_biases_hears_that_a_stopped_job_was_preempted(tmp_path):
    os.environ.update(WANDB_MODE="offline")
    (tmp_path / "wandb").mkdir()
    with folder_lock(tmp_path, holds=True):
        left_open = {"opened_by": f"process {os.getpid()} on {socket.gethostname()}", "delivered": [0, False]}
        (tmp_path / "wandb" / "delivery.json").write_text(json.dumps(left_open))
        (tmp_path / "wandb" / "id.txt").write_text("earlier")
        assert close_abandoned(tmp_path, "stopped", wandb={"project": "test"}) == []
    (path,) = tmp_path.glob("wandb/offline-run-*/run-earlier.wandb")
    records = list(wandb_records(path))
    assert any(record.HasField("preempting") for record in records)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [75]


def end_the_loggers_in_step_two():
    """SLURM's SIGTERM reaches every process of a job: the rank, W&B's own, and whatever reads the console."""
    from megatron_grpo.training.learner import Learner

    learn = Learner.learn
    reader, writer = os.pipe()
    os.dup2(writer, 1)

    def signalled(self, step, *arguments):
        if step == 2:
            services = [child for child in psutil.Process().children() if "wandb" in child.name()]
            assert services
            for process in (psutil.Process(), *services):
                process.terminate()
            psutil.wait_procs(services)
            os.close(reader)
        return learn(self, step, *arguments)

    Learner.learn = signalled


@pytest.mark.slow
def test_no_logger_that_fails_costs_the_checkpoint(tmp_path, tiny, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = replay_settings(tmp_path, tiny, random_groups(3, 2, 2), wandb={"project": "test"})
    result = run_command(settings, prepare=end_the_loggers_in_step_two)
    assert (result.returncode, result.stderr) == (75, "")
    assert (tmp_path / "run" / "checkpoints" / "iter_0000002").is_dir() and len(training_steps(tmp_path / "run")) == 2
