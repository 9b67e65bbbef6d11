"""A job that meets faults names each one, starts again by itself, and ends with the weights of an unbroken run."""

import ctypes
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

import megatron_grpo
from megatron_grpo.errors import InputError
from megatron_grpo.runtime import diagnosis
from megatron_grpo.runtime.faults import read_faults
from tests.checkpoint.test_resume import STATEFUL, assert_same_run
from tests.support import forked, skips
from tests.support.runs import (
    command,
    environment,
    free_port,
    merged,
    random_groups,
    replay_settings,
    run_command,
    train_on_stack,
    training_steps,
    weights_of,
)
from tests.support.stacks import on

TIMEOUT = 6
IMPATIENT = {"timeout": TIMEOUT}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def spin():
    while True:
        torch.ones(2).sum()


def keep_pythons_lock():
    while True:
        ctypes.PyDLL(None).pause()  # The signal for the stack ends one pause.


def crash():
    raise RuntimeError("a fault that may pass")


def refuse():
    raise InputError("a wrong input")


def dawdle():
    time.sleep(5)


def run_out_of_memory():
    torch.empty(2**46, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")


def inject(folder, faults):
    """Each of `faults` is (step, rank, function), and strikes once, in the midst of that step's update."""
    from megatron_grpo.training.learner import Learner
    from megatron_grpo.training.trained import TrainedModel

    learn = Learner.learn
    update = TrainedModel.step
    steps = []

    def learn_step(self, step, *arguments):
        steps.append(step)
        return learn(self, step, *arguments)

    def faulty_update(self, *arguments):
        for number, (step, rank, function) in enumerate(faults):
            marker = Path(folder, f"fault{number}")
            if (step, rank) == (steps[-1], int(os.environ["RANK"])) and not marker.exists():
                marker.touch()
                function()
        return update(self, *arguments)

    Learner.learn = learn_step
    TrainedModel.step = faulty_update


def run_with(settings, *faults):
    run = Path(settings["output_dir"])
    return run_command(settings, prepare=functools.partial(inject, run.parent, faults))


def named(run):
    return [(fault.kind, fault.step, fault.rank) for fault in read_faults(run) if fault.kind != "slow"]


def status_of(run):
    return json.loads((run / "status.json").read_text())


def six_steps(folder, model, **parallel):
    settings = replay_settings(folder, model, random_groups(6, 4, 2), **STATEFUL)
    return merged(settings, checkpoint={"save_steps": 1, "background": False}, parallel=parallel)


@pytest.fixture
def one_rank(tmp_path, tiny):
    return six_steps(tmp_path, tiny)


@pytest.fixture
def two_ranks(tmp_path, tiny):
    return six_steps(tmp_path, tiny, data=2)


@pytest.mark.slow
def test_each_kind_of_fault_is_named_and_the_run_ends_as_an_unbroken_one(two_ranks, tmp_path):
    unbroken = train_on_stack(merged(two_ranks, output_dir=tmp_path / "unbroken"))
    struck = [(1, 1, kill), (2, 0, crash), (3, 1, stop), (4, 0, spin), (6, 1, keep_pythons_lock)]
    result = run_with(merged(two_ranks, parallel=IMPATIENT), *struck)
    run = tmp_path / "run"
    assert result.returncode == 0, result.stderr
    assert named(run) == [("killed", 1, 1), ("error", 2, 0), ("stuck", 3, 1), ("stuck", 4, 0), ("stuck", 6, 1)]
    assert_same_run(run, unbroken)

    faults = [fault for fault in read_faults(run) if fault.kind != "slow"]
    assert {(fault.node, fault.phase) for fault in faults} == {(os.uname().nodename, "train")}
    assert all(fault.message in result.stderr for fault in faults)
    for fault, function, waiting in zip(faults[2:], ["stop", "spin", "keep_pythons_lock"], [0, 1, 0], strict=True):
        assert f" in {function}\n" in fault.message, "the stack"
        assert f"awaited by rank {waiting}." in fault.message and f"rank {waiting}: gloo:" in fault.message
    assert status_of(run)["state"] == "finished" and not (run / "logs" / "error.txt").exists()


@on("cuda", "te-image")
def test_a_gpus_only_rank_is_restarted_after_a_kill_a_hang_and_running_out_of_memory(stack, tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(3, 4, 4), checkpoint={"save_steps": 1})
    # With this epsilon the update is proportional to the gradient, so rounding cannot grow.
    settings = merged(settings, optimizer={"learning_rate": 0.05, "adam_epsilon": 1.0})
    unbroken = train_on_stack(merged(settings, output_dir=tmp_path / "unbroken"))
    # A card compiles in its first step.
    settings = merged(settings, parallel={"timeout": 40 if stack.cards else TIMEOUT})
    result = run_with(settings, (1, 0, kill), (2, 0, run_out_of_memory), (3, 0, spin))
    run = tmp_path / "run"
    assert result.returncode == 0, result.stderr
    assert named(run) == [("killed", 1, 0), ("out of memory", 2, 0), ("stuck", 3, 0)]

    (budget,) = [fault.budget for fault in read_faults(run) if fault.budget]
    tokens = training_steps(unbroken)[1]["train_tokens"]
    assert budget < tokens and f"max_tokens_per_microbatch: {budget}\n" in (run / "config.yaml").read_text()
    torch.testing.assert_close(weights_of(run / "hf"), weights_of(unbroken / "hf"), atol=1e-6, rtol=0)
    assert all((weight - weights_of(tiny)[name]).abs().max() > 1e-5 for name, weight in weights_of(run / "hf").items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "attempts", "status", "reason"),
    [
        (refuse, 1, 2, "a wrong input"),
        (crash, 2, 1, "the same error has come before at the same step"),
        (kill, 3, 1, "no new checkpoint in 2 restart(s)"),
    ],
)
def test_what_keeps_failing_is_given_up(function, attempts, status, reason, one_rank, tmp_path):
    result = run_with(merged(one_rank, parallel={"max_restarts": 2}), *[(2, 0, function)] * 5)
    assert len(list(tmp_path.glob("fault?"))) == attempts
    assert result.returncode == status and reason in result.stderr.rpartition("error: ")[2]
    assert reason in (tmp_path / "run" / "logs" / "error.txt").read_text()
    assert status_of(tmp_path / "run")["state"] == "failed"


def freeze_at_shutdown():
    from megatron_grpo.training.residency import Residency

    Residency.close = lambda self: stop()


@pytest.mark.slow
def test_a_rank_that_freezes_at_shutdown_is_ended_and_the_run_has_finished(one_rank, tmp_path):
    settings = merged(one_rank, max_steps=1, checkpoint={"save": False}, parallel=IMPATIENT)
    result = run_command(settings, prepare=freeze_at_shutdown)
    assert result.returncode == 0 and "rank 0 is stuck" in result.stderr and "'shutdown'" in result.stderr
    assert weights_of(tmp_path / "run" / "hf") and status_of(tmp_path / "run")["state"] == "finished"


@pytest.mark.slow
def test_a_slow_rank_is_named_long_before_the_timeout(two_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis, "_SLOW_SECONDS", 3)
    result = run_with(two_ranks, (5, 1, dawdle))
    assert result.returncode == 0 and named(tmp_path / "run") == []
    (slow,) = [fault for fault in read_faults(tmp_path / "run") if fault.step == 5]
    assert slow.rank == 1 and f"warning: {slow.message}" in result.stderr
    assert "step 5 is slow" in slow.message and "wait for rank 1" in slow.message and "in dawdle" in slow.message


def kill_in_the_export(folder):
    from megatron_grpo.training.checkpoints import Checkpoints

    inject(folder, [(4, 0, kill)])
    if Path(folder, "fault0").exists() and not Path(folder, "exported").exists():
        Path(folder, "exported").touch()
        Checkpoints.export = lambda *_, **__: kill()


@pytest.mark.slow
def test_callbacks_hear_of_each_step_once_and_their_stop_outlasts_a_restart(one_rank, tmp_path, monkeypatch):
    heard = []

    def callback(event):
        heard.append(event.step)
        if event.step == 2:
            event.save()
        if event.step == 5:
            event.stop()

    monkeypatch.setattr(forked.Rank, "prepare", functools.partial(kill_in_the_export, tmp_path))
    run = megatron_grpo.train(merged(one_rank, checkpoint={"save_steps": None}), callbacks=[callback])
    assert [(fault.step, fault.saved_step) for fault in read_faults(run) if fault.kind != "slow"] == [(4, 2), (5, 5)]
    assert heard == [step["step"] for step in training_steps(run)] == [1, 2, 3, 4, 5]


def slurm_tasks(background, settings, faults, **variables):
    variables |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    prepare = functools.partial(inject, Path(settings["output_dir"]).parent, faults)
    return [
        background(settings, prepare=prepare, SLURM_PROCID=rank, SLURMD_NODENAME=f"gpu{rank}", **variables)
        for rank in "01"
    ]


@pytest.mark.slow
def test_under_srun_the_tasks_agree_on_each_fault_and_restart_together(background, two_ranks, tmp_path):
    unbroken = train_on_stack(merged(two_ranks, output_dir=tmp_path / "unbroken"))
    tasks = slurm_tasks(background, merged(two_ranks, parallel=IMPATIENT), [(2, 0, kill), (3, 1, spin), (5, 1, crash)])
    errors = [task.wait() for task in tasks]
    run = tmp_path / "run"
    assert [task.status for task in tasks] == [0, 0], errors
    assert named(run) == [("killed", 2, 0), ("stuck", 3, 1), ("error", 5, 1)]
    assert "rank 1 is stuck, on node gpu1, in the phase 'train' of step 3" in errors[0] and " in spin\n" in errors[0]
    assert errors[1] == "" and not list((run / "logs").glob(".*"))
    assert_same_run(run, unbroken)


def kill_the_launcher():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_under_srun_a_lost_task_ends_the_job_to_be_requeued(lost, background, two_ranks, tmp_path):
    exit_file = tmp_path / "exit"
    tasks = slurm_tasks(
        background,
        merged(two_ranks, parallel=IMPATIENT),
        [(3, lost, kill_the_launcher)],
        MEGATRON_GRPO_EXIT_FILE=str(exit_file),
    )
    other = tasks[1 - lost]
    assert f"the launcher of rank {lost} does not answer" in other.wait()
    assert other.status == 75 and exit_file.read_text() == "75" and named(tmp_path / "run") == [("node lost", 3, lost)]


@pytest.mark.slow
def test_a_job_that_vanishes_is_requeued_only_if_it_has_saved_and_the_next_one_says_so(background, one_rank, tmp_path):
    exit_file = tmp_path / "exit"
    variables = {"MEGATRON_GRPO_EXIT_FILE": str(exit_file), "SLURM_JOB_ID": "7"}
    pause = functools.partial(time.sleep, 2.5)  # Until the launcher has looked at the checkpoints again
    faults = [(1, 0, kill_the_launcher), (3, 0, pause), (3, 0, kill_the_launcher)]
    prepare = functools.partial(inject, tmp_path, faults)

    exit_statuses = []
    for _ in range(3):
        background(one_rank, prepare=prepare, **variables).wait()
        exit_statuses.append(exit_file.read_text() if exit_file.exists() else None)
    assert exit_statuses == [None, "75", "0"]
    assert [fault.kind for fault in read_faults(tmp_path / "run")] == ["node lost"] * 2


def give_up_on_every_batch():
    from megatron_grpo.errors import AbandonedError
    from megatron_grpo.rollout.sources.replay import ReplaySource

    def collect(self, step):
        raise AbandonedError("the judge is down", resumable=True)

    ReplaySource.collect = collect


@pytest.mark.slow
def test_jobs_that_keep_stopping_without_a_new_checkpoint_are_not_requeued_for_ever(background, one_rank, tmp_path):
    exit_file = tmp_path / "exit"
    variables = {"MEGATRON_GRPO_EXIT_FILE": str(exit_file), "SLURM_JOB_ID": "7"}
    settings = merged(one_rank, parallel={"max_restarts": 1})
    first = background(settings, prepare=give_up_on_every_batch, **variables)
    assert (first.wait(), exit_file.read_text()) == ("", "75")
    second = background(settings, prepare=give_up_on_every_batch, **variables)
    assert "not requeued" in second.wait() and exit_file.read_text() == "1"


@pytest.mark.slow
def test_a_callback_that_exits_leaves_the_run_failed(one_rank, tmp_path):
    with pytest.raises(SystemExit):
        megatron_grpo.train(one_rank, callbacks=[sys.exit])
    assert status_of(tmp_path / "run")["state"] == "failed"


def sweep_the_temporary_folder():
    shutil.rmtree(Path(os.environ["SWEPT"]))
    time.sleep(1)


@pytest.mark.slow
def test_a_job_outlives_the_sweeping_of_its_temporary_folder(one_rank, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    forked.call(os.getpid)  # This starts the fork server, which must not have its own files there.
    monkeypatch.setenv("SWEPT", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    prepare = functools.partial(inject, tmp_path, [(2, 0, sweep_the_temporary_folder)])
    monkeypatch.setattr(forked.Rank, "prepare", prepare)
    run = megatron_grpo.train(one_rank)
    assert len(training_steps(run)) == 6 and named(run) == []


def edit_the_loss():
    Path(os.environ["LOSS_FILE"]).write_text(PLAIN_LOSS.replace("-advantages", "-2 * advantages"))
    kill()


PLAIN_LOSS = "def loss(logprobs, old_logprobs, advantages, sequence):\n    return -advantages * logprobs\n"


@pytest.mark.slow
def test_a_restart_says_that_it_runs_code_that_was_edited_meanwhile(one_rank, tmp_path, monkeypatch):
    (tmp_path / "own_loss.py").write_text(PLAIN_LOSS)
    monkeypatch.setenv("LOSS_FILE", str(tmp_path / "own_loss.py"))
    result = run_with(merged(one_rank, loss={"function": f"{tmp_path}/own_loss.py:loss"}), (3, 0, edit_the_loss))
    assert result.returncode == 0 and "loss.function was edited" in result.stdout


LOSS = """
import os, pathlib, signal
from megatron_grpo.errors import InputError
from megatron_grpo.runtime import activity

def loss(logprobs, old_logprobs, advantages, sequence):
    marker = pathlib.Path(os.environ["MARKER"])
    if activity.current.step == 2 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if activity.current.step == 3:
        with marker.open("a") as file:
            print("refused", file=file)
        raise InputError("a wrong input")
    return -logprobs
"""


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_gains_nothing_on_a_wrong_input(tmp_path, tiny):
    (tmp_path / "faulty.py").write_text(LOSS)
    settings = replay_settings(tmp_path, tiny, random_groups(3, 2, 2), loss={"function": f"{tmp_path}/faulty.py:loss"})
    settings = merged(settings, checkpoint={"save_steps": 1, "background": False}, profile={"peak_tflops": 1})
    line = command(settings, ranks=1)
    line.insert(3, "--max-restarts=2")
    marker = tmp_path / "marker"
    result = subprocess.run(line, env=environment(MARKER=str(marker)), capture_output=True, text=True, timeout=600)

    assert "torchrun starts the job again, after step 1" in result.stderr and "Resuming after step 1" in result.stdout
    assert result.returncode == 1 and "torchrun's restart is of no use" in result.stderr
    assert marker.read_text() == "refused\n" and len(training_steps(tmp_path / "run")) == 2


def hold_up_the_gpu_before_a_collective(meeting):
    from megatron_grpo.runtime import flight_recorder

    os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
    torch.distributed.init_process_group("nccl", f"file://{meeting}", world_size=1, rank=0)
    values = torch.ones(8, device="cuda")
    torch.distributed.all_reduce(values)
    torch.cuda._sleep(4 * 10**9)  # Cycles, so about two seconds
    torch.distributed.all_reduce(values, async_op=True)
    time.sleep(0.5)
    during = flight_recorder.waits_in_nccl(), flight_recorder.unfinished_collectives(on_gpu=True)
    torch.cuda.synchronize()
    time.sleep(0.5)
    after = flight_recorder.waits_in_nccl(), flight_recorder.unfinished_collectives(on_gpu=True)
    torch.distributed.destroy_process_group()
    return during, after


@on("cuda")
def test_nccls_flight_recorder_tells_a_busy_gpu_from_one_that_waits(stack, tmp_path):
    if not stack.cards:
        skips.hardware_lacks("a GPU, for NCCL")
    during, after = forked.call(hold_up_the_gpu_before_a_collective, tmp_path / "meeting")
    assert during == (False, ["nccl:all_reduce number 2 of group 0 (default_pg), which its GPU has not reached"])
    assert after == (False, [])
