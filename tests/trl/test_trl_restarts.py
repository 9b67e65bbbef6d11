"""A TRL script that meets faults loses only the steps since an automatic checkpoint, and sees none of those."""

import functools
import json
import os
import signal
from pathlib import Path

import pytest
import transformers

from megatron_grpo import cli
from megatron_grpo.errors import GRPOError, StoppedError
from megatron_grpo.runtime.faults import read_faults
from megatron_grpo.runtime.job_record import EXIT_FILE, launch_name
from megatron_grpo.runtime.status import RunStatus, write_status
from megatron_grpo.trl import GRPOConfig, GRPOTrainer
from megatron_grpo.trl.folders import checkpoint_before_restart
from megatron_grpo.trl.state import rewind
from tests.runtime.test_restarts import inject, kill
from tests.support import forked
from tests.support.runs import training_steps
from tests.trl.test_trl import Recorder, replayed


def prepare(folder, automatic_steps, faults):
    from megatron_grpo.training import checkpoints

    checkpoints._KEPT_EVERY_SECONDS = 0
    checkpoints.Checkpoints._is_due_by_cost = lambda self: self.step in automatic_steps
    inject(folder, faults)


def signal_own_rank():
    os.kill(os.getpid(), signal.SIGTERM)


def make_trainer(folder, model, callbacks, **changes):
    def r(): ...

    fields = replayed(folder, 9)
    fields["settings"]["checkpoint"] = {"background": False}
    args = GRPOConfig(**fields, save_steps=3, **changes)
    return GRPOTrainer(str(model), r, args, [{"prompt": "7"}] * 4, callbacks=callbacks)


def links(output):
    return sorted(path.name for path in output.glob("checkpoint-*"))


def steps_of(recorder, wanted):
    return [step for hook, step in recorder.calls if hook == wanted]


def assert_state_fits_the_run(state, run):
    steps = training_steps(run)
    logged = [(entry["step"], entry["grad_norm"]) for entry in state.log_history if "loss" in entry]
    assert logged == [(step["step"], pytest.approx(step["grad_norm"])) for step in steps]
    assert state.total_flos == pytest.approx(sum(step["train_flops"] for step in steps))


class StopAtEight(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 8
        assert set(links(Path(args.output_dir))) <= {"checkpoint-3", "checkpoint-6"}


@pytest.mark.slow
def test_restarts_use_automatic_checkpoints_that_the_script_does_not_see(tmp_path, tiny, monkeypatch, capsys):
    faults = [(3, 0, kill), (6, 0, kill), (7, 0, kill)]
    monkeypatch.setattr(forked.Rank, "prepare", functools.partial(prepare, tmp_path, (1, 4, 7), faults))
    recorder = Recorder()
    trainer = make_trainer(tmp_path, tiny, [recorder, StopAtEight])
    assert trainer.train().global_step == 8

    output = tmp_path / "out"
    assert [(fault.step, fault.saved_step) for fault in read_faults(output / "run-1")] == [(3, 1), (6, 4), (7, 6)]
    assert steps_of(recorder, "step_end") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert steps_of(recorder, "save") == [3, 6, 8]
    assert links(output) == ["checkpoint-3", "checkpoint-6", "checkpoint-8"]
    assert len(list(output.glob("run-1/checkpoints/iter_*"))) == 3
    assert_state_fits_the_run(trainer.state, output / "run-1")

    capsys.readouterr()
    assert cli.main(["status", str(output), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["fault_counts"]) == ("finished", {"killed": 3})


@pytest.mark.slow
@pytest.mark.parametrize("requeued", [False, True])
def test_a_resume_takes_an_automatic_checkpoint_and_a_stop_saves_an_ordinary_one(requeued, tmp_path, tiny, monkeypatch):
    if requeued:
        monkeypatch.setenv(EXIT_FILE, str(tmp_path / "exit"))
    faults = [(6, 0, kill), (7, 0, signal_own_rank)]
    monkeypatch.setattr(forked.Rank, "prepare", functools.partial(prepare, tmp_path, (4,), faults))
    output = tmp_path / "out"
    changes = {"save_total_limit": 1, "parallel": {"max_restarts": 0}}
    with pytest.raises(GRPOError, match="max_restarts is 0"):
        make_trainer(tmp_path, tiny, [], **changes).train()
    assert transformers.trainer_utils.get_last_checkpoint(output) == str(output / "checkpoint-3")

    status = output / "run-1" / "status.json"
    status.write_text(json.dumps(json.loads(status.read_text()) | {"pid": 1}))  # The script runs in a new process.
    recorder = Recorder()
    resumed = make_trainer(tmp_path, tiny, [recorder], **changes)
    with pytest.raises(StoppedError, match="has saved step 7"):
        resumed.train(resume_from_checkpoint=not requeued)
    assert steps_of(recorder, "step_end") == [5, 6, 7]
    assert steps_of(recorder, "save") == [6, 7]
    assert links(output) == ["checkpoint-7"]
    assert_state_fits_the_run(resumed.state, output / "run-1")


@pytest.mark.parametrize(
    ("runs", "resumed"),
    [
        ([("ours", "running", 1)], "run-1"),
        ([("other", "finished", 1), ("ours", "running", 1), ("ours", "running", 2)], "run-3"),
        ([("other", "running", 1)], None),
        ([("ours", "finished", 1), ("ours", "running", 2)], None),
        ([("ours", "failed", 1), ("ours", "running", 1)], None),
    ],
)
def test_after_torchruns_restart_only_a_scripts_one_run_goes_on_unasked(runs, resumed, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    for number, (launch, state, pid) in enumerate(runs, start=1):
        run = tmp_path / f"run-{number}"
        (run / "checkpoints" / "iter_0000005").mkdir(parents=True)
        name = launch_name() if launch == "ours" else launch
        write_status(run, RunStatus(state=state, time=0, node="n1", pid=pid, launch=name))
    expected = tmp_path / resumed / "checkpoints" / "iter_0000005" if resumed else None
    assert checkpoint_before_restart(tmp_path) == expected


def test_going_back_finds_the_best_evaluation_and_checkpoint_until_then(tmp_path):
    run = tmp_path / "run-1"
    for step, automatic in {1: False, 2: True, 4: False}.items():
        checkpoint = run / "checkpoints" / f"iter_{step:07}"
        checkpoint.mkdir(parents=True)
        manifest = {"format_version": 2, "step": step, "score": None, "files": {}, "automatic": automatic}
        (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    log = [{"step": step, "eval_reward": reward} for step, reward in {2: 0.3, 4: 0.5, 6: 0.4, 8: 0.9}.items()]
    state = transformers.TrainerState(log_history=log, best_metric=0.9, best_global_step=8)

    args = GRPOConfig(str(tmp_path), bf16=False, metric_for_best_model="reward")
    rewind(state, args, run, step=3, updates_per_step=2)
    assert (state.log_history, state.best_metric, state.best_global_step) == (log[:3], 0.5, 4)
    assert state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
