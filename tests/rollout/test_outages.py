"""Live runs whose judge goes down: they wait or save and stop, and end with the weights of an unbroken run."""

import copy
import json
import os
import signal
import threading

import pytest
import torch

from megatron_grpo.records import Group
from megatron_grpo.rollout.sources.engine_activity import await_trainer
from megatron_grpo.rollout.sources.snapshot import snapshot
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.faults import read_faults
from megatron_grpo.serialization import encode_state
from tests.rewards.servers import judge_server, judge_settings
from tests.runtime.striking import SERVICES, orders  # noqa: F401
from tests.support.runs import (
    USER_CODE,
    ints,
    live_settings,
    make_completion,
    merged,
    read_lines,
    run_command,
    training_steps,
    wait_until,
    weights_of,
)


def steps_logged(run):
    return len(training_steps(run)) if (run / "metrics.jsonl").exists() else 0


def test_a_snapshot_stays_as_it_was():
    completion = make_completion([1, 2])
    records = {"groups-0": {3: Group(0, ints([1]), [completion])}, "other": {"a": [1]}}
    expected = encode_state(copy.deepcopy(records))
    kept = snapshot(records)

    completion.extend(make_completion([3]))
    completion.extras |= {"a": 1.0}
    completion.messages.append({})
    records["groups-0"][3].completions.append(completion)
    records["other"]["a"].append(2)
    assert encode_state(kept) == expected


@pytest.mark.slow
def test_a_run_that_waits_for_its_judge_or_stops_for_it_has_the_weights_of_an_unbroken_one(tmp_path, tiny):
    """Two replicas, with groups carried from step to step."""
    with judge_server() as server:
        rollout = {"deterministic": True, "prompts_per_step": 2, "max_completion_length": 6}
        sections = {"rollout": rollout, "parallel": {"data": 2}, "sampling": {"dynamic": True, "max_staleness": 1}}
        settings = live_settings(tmp_path, tiny, rewards=judge_settings(server.url), **sections)
        assert run_command(merged(settings, output_dir=str(tmp_path / "unbroken"))).returncode == 0

        run = tmp_path / "run"
        is_back = threading.Event()

        def fault(said):
            if steps_logged(run) == 0 and not is_back.is_set():
                if read_faults(run):
                    is_back.set()
                return 503
            return 500 if steps_logged(run) == 2 else None

        server.fault = fault
        stopped = run_command(merged(settings, scoring={"outage_minutes": 0.1}))
        assert stopped.returncode == 75, stopped
        assert (stopped.stdout.count("is down: it answers"), stopped.stdout.count("is back")) == (2, 1), stopped
        assert f"Saved and stopped after step 2, because the judge at {server.url} has been down" in stopped.stdout
        assert [(fault.kind, fault.step) for fault in read_faults(run)] == [("outage", 1), ("outage", 3)]

        server.fault = lambda said: None
        assert run_command(settings).returncode == 0

    expected = weights_of(tmp_path / "unbroken" / "hf")
    assert all(torch.equal(tensor, expected[name]) for name, tensor in weights_of(run / "hf").items())
    assert read_lines(run / "rollouts.jsonl") == read_lines(tmp_path / "unbroken" / "rollouts.jsonl")


@pytest.mark.slow
def test_engines_on_other_devices_tell_the_trainer_of_an_outage_and_it_saves(tmp_path, tiny):
    run = tmp_path / "run"
    with judge_server() as server:
        sections = {"rollout": {"engine_devices": 1}, "sampling": {"dynamic": True, "max_staleness": 1}}
        settings = live_settings(tmp_path, tiny, max_steps=20, rewards=judge_settings(server.url), **sections)
        server.fault = lambda said: 503 if steps_logged(run) else None
        stopped = run_command(merged(settings, scoring={"outage_minutes": 0.05}))
    assert stopped.returncode == 75 and stopped.stdout.count("is down") == 1, stopped
    assert (run / "checkpoints" / f"iter_{steps_logged(run):07}").is_dir()
    assert not any(step["rewards/failures"] for step in training_steps(run))
    assert [(fault.kind, fault.phase, fault.step) for fault in read_faults(run)] == [
        ("outage", "generate", steps_logged(run) + 1)
    ]


def test_an_engine_that_waits_for_the_trainer_does_not_stand_still(orders):  # noqa: F811
    bell = threading.Event()
    engine = threading.Thread(target=await_trainer, args=(bell, 7), daemon=True)
    engine.start()
    wait_until(lambda: activity.current.advances > 3, 60)
    assert (activity.current.phase, activity.current.step) == ("wait for the trainer", 7)
    bell.set()
    engine.join()


@pytest.mark.slow
@pytest.mark.parametrize("engine_devices", [0, 1])
def test_a_run_whose_time_runs_out_in_an_outage_stops_and_its_next_jobs_wait_as_they_start(
    tmp_path, tiny, monkeypatch, engine_devices
):
    monkeypatch.setenv("ORDERS", str(tmp_path))
    run = tmp_path / "run"
    rollout = {"engine_devices": engine_devices, "prompts_per_step": 1, "num_generations": 2}
    sections = {"environment": {"factory": f"{SERVICES}:Booked", "workers": 1}, "rollout": rollout}
    sections["parallel"] = {"data": 1 if engine_devices else 2}
    rewards = ["environment", f"{SERVICES}:counts"]
    settings = live_settings(tmp_path, tiny, max_steps=1, rewards=rewards, **sections)

    (tmp_path / "reward is down").touch()
    stopped = run_command(merged(settings, checkpoint={"time_limit_minutes": 60, "margin_minutes": 59.5}))
    assert stopped.returncode == 75, stopped
    assert "because its time limit is near and the oracle has been down" in stopped.stdout

    (tmp_path / "reward is down").rename(tmp_path / "building is down")

    def once_it_waits(action):
        earlier = len(read_faults(run))

        def act():
            wait_until(lambda: len(read_faults(run)) > earlier)
            action()

        threading.Thread(target=act, daemon=True).start()

    once_it_waits(lambda: os.kill(int((tmp_path / "rank").read_text()), signal.SIGUSR1))
    stopped = run_command(settings)
    assert stopped.returncode == 75 and "warning: the oracle is down" in stopped.stdout, stopped
    assert "before the job's first step, because it got SIGUSR1 and the oracle has been down" in stopped.stdout
    assert json.loads((run / "status.json").read_text())["state"] == "stopped"
    if engine_devices:
        once_it_waits((tmp_path / "building is down").unlink)
        finished = run_command(settings)
        assert finished.returncode == 0 and "the oracle is back" in finished.stdout, finished
    else:
        refused = run_command(merged(settings, environment={"tools": [f"{USER_CODE / 'user_functions.py'}:double"]}))
        assert refused.returncode == 2 and "cannot connect to the oracle" in refused.stderr, refused


@pytest.mark.slow
def test_conversations_that_cannot_be_replayed_start_again(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("ORDERS", str(tmp_path))
    (tmp_path / "wipe").touch()
    sections = {"environment": {"factory": f"{SERVICES}:Chatty", "workers": 1}, "rewards": ["environment"]}
    rollout = {"prompts_per_step": 2, "num_generations": 2, "max_completion_length": 200}
    result = run_command(live_settings(tmp_path, tiny, max_steps=1, rollout=rollout, **sections))
    assert result.returncode == 0, result
    (step,) = training_steps(tmp_path / "run")
    assert (step["rewards/failures"], step["environment/turns"], step["reward"]) == (0, 3, 3)
    assert step["rollout/logprob_mismatch"] < 1e-3
    assert [fault.kind for fault in read_faults(tmp_path / "run")] == ["worker"]


@pytest.mark.slow
def test_a_signal_ends_the_wait_of_an_evaluation_and_a_job_that_only_evaluates_gives_up(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("ORDERS", str(tmp_path))
    (tmp_path / "evaluation is down").touch()
    held_out = {"path": str(tmp_path / "prompts.jsonl"), "max_prompts": 2, "on_start": False, "num_generations": 1}
    settings = live_settings(tmp_path, tiny, max_steps=1, rewards=[f"{SERVICES}:down_in_evaluation"], eval=held_out)
    run = tmp_path / "run"

    def signal_the_rank():
        wait_until(lambda: read_faults(run))
        os.kill(int((tmp_path / "rank").read_text()), signal.SIGUSR1)

    threading.Thread(target=signal_the_rank, daemon=True).start()
    stopped = run_command(settings)
    assert stopped.returncode == 75, stopped
    assert "after step 1, because it got SIGUSR1 and the oracle has been down" in stopped.stdout

    alone = merged(settings, output_dir=str(tmp_path / "alone"), scoring={"outage_minutes": 0})
    result = run_command(alone, "eval")
    assert result.returncode == 1 and "the evaluation was given up, because the oracle" in result.stderr, result
