"""When a job fails for good, all its ranks end, the cause is shown once, and no process is left."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import megatron_grpo
from megatron_grpo.errors import InputError
from megatron_grpo.runtime.placement import Placement, prepare_rank
from megatron_grpo.training.learner import Learner
from tests.support.runs import (
    FUNCTIONS,
    command,
    free_port,
    is_running,
    live_settings,
    merged,
    random_groups,
    replay_settings,
    run_command,
    training_steps,
    wait_until,
)


def children(pid):
    """Without the shells that lead process groups."""
    return [child.pid for child in psutil.Process(pid).children() if child.name() != "sh"]


@pytest.fixture
def start(background, tmp_path):
    """Start a long job, and return its launcher and its ranks once it has logged a step."""

    def launch(settings, **variables):
        launcher = background(settings, **variables)
        wait_until(lambda: (tmp_path / "run" / "metrics.jsonl").exists() or launcher.status is not None)
        assert launcher.status is None, launcher.wait()
        return launcher, children(launcher.pid)

    return launch


@pytest.fixture
def long_replay(tmp_path, tiny):
    return replay_settings(tmp_path, tiny, random_groups(2000, 2, 2), parallel={"data": 2, "max_restarts": 0})


def torchruns_variables(rank, size, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {name: str(value) for name, value in variables.items()} | {"MASTER_ADDR": "127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("has_launcher", [True, False], ids=["our launcher", "as under torchrun"])
def test_one_ranks_error_is_shown_once(has_launcher, background, tmp_path, tiny):
    loss = {"function": f"{FUNCTIONS}:raises_on_rank_one"}
    parallel = {"data": 2, "max_restarts": 0}
    settings = replay_settings(tmp_path, tiny, random_groups(1, 4, 2), parallel=parallel, loss=loss)
    if has_launcher:
        processes = [background(settings)]
    else:
        port = free_port()
        processes = [background(settings, **torchruns_variables(rank, 2, port)) for rank in range(2)]

    errors = "".join(process.wait() for process in processes)
    assert {process.status for process in processes} == {1}
    assert errors.count("RuntimeError: a fault on one rank") == errors.count("error: rank") == 1
    assert "error: rank 1 failed" in errors


@pytest.mark.slow
def test_a_killed_rank_ends_the_job(start, long_replay):
    launcher, ranks = start(long_replay)
    os.kill(ranks[1], signal.SIGKILL)
    assert "rank 1 was killed by SIGKILL" in launcher.wait()
    assert launcher.status == 1 and not any(map(is_running, ranks))


@pytest.mark.slow
def test_a_stuck_replica_ends_the_job_within_the_timeout(start, tmp_path, tiny):
    parallel = {"data": 2, "timeout": 12, "max_restarts": 0}
    launcher, ranks = start(live_settings(tmp_path, tiny, max_steps=9999, parallel=parallel))
    workers = [worker for rank in ranks for worker in children(rank)]
    os.kill(ranks[1], signal.SIGSTOP)
    assert "error: rank 1 is stuck" in launcher.wait()
    assert workers
    wait_until(lambda: not any(map(is_running, ranks + workers)))


@pytest.mark.slow
@pytest.mark.parametrize("torchrun_ranks", [None, 2], ids=["alone", "torchrun"])
def test_no_rank_outlives_a_killed_launcher(torchrun_ranks, long_replay, tmp_path):
    """With the real command. A rank opens its log before it imports the libraries, so this does not wait for those."""
    logs = [tmp_path / "run" / "logs" / f"rank{rank}.log" for rank in range(2)]
    with subprocess.Popen(command(long_replay, ranks=torchrun_ranks)) as launcher:
        try:
            wait_until(lambda: all(log.exists() for log in logs) or launcher.poll() is not None)
            ranks = children(launcher.pid)
            everything = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
        finally:
            launcher.kill()

    assert len(ranks) == 2
    wait_until(lambda: not any(map(is_running, everything)), seconds=30)
    assert not (tmp_path / "run" / "logs" / "error.txt").exists()  # They did not go on, and fail for another reason.
    assert not (tmp_path / "run" / "hf").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["Ctrl-C", "rank killed", "launcher killed"])
def test_programs_that_users_functions_started_end_with_the_job(fault, start, tmp_path, tiny):
    folder = tmp_path / "programs"
    folder.mkdir()
    rewards = [{"name": "r", "function": f"{FUNCTIONS}:reward_with_program"}]
    advantage = {"function": f"{FUNCTIONS}:advantage_with_program"}
    settings = live_settings(tmp_path, tiny, max_steps=9999, rewards=rewards, advantage=advantage)
    settings = merged(settings, parallel={"max_restarts": 0})
    launcher, (rank,) = start(settings, PROGRAMS=str(folder))
    programs = [int(path.name) for path in folder.iterdir()]
    assert list(map(is_running, programs)) == [True, True]  # The worker's and the rank's.

    everything = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    victim = rank if fault == "rank killed" else launcher.pid
    os.kill(victim, signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, everything)), seconds=30)


@pytest.mark.slow
def test_ranks_take_their_place_from_slurm(background, tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(1, 2, 2))
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    tasks = [background(settings, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step) for rank in "01"]
    errors = [task.wait() for task in tasks]
    assert [task.status for task in tasks] == [0, 0], errors
    assert len(training_steps(tmp_path / "run")) == 1
    assert "  data: 2\n" in (tmp_path / "run" / "config.yaml").read_text()


def test_a_first_node_without_an_address_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "no such node", "MASTER_PORT": "9", "VLLM_HOST_IP": "127.0.0.1"})
    with pytest.raises(InputError, match=r"no such node has no address .*set MASTER_ADDR"):
        prepare_rank(Placement(0, 2, 0, 1))


@pytest.mark.parametrize("local_size", [2, 1], ids=["one node", "two nodes"])
def test_vllm_gets_an_address_and_sends_no_reports(local_size, monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"})
    prepare_rank(Placement(0, 2, 0, local_size))
    assert (os.environ["VLLM_HOST_IP"], os.environ["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")


@pytest.mark.slow
def test_a_killed_engine_ends_the_job_and_nothing_saved_is_lost(start, tmp_path, tiny):
    settings = live_settings(
        tmp_path, tiny, max_steps=9999, rollout={"engine_devices": 1}, checkpoint={"save_steps": 1}
    )
    launcher, ranks = start(merged(settings, parallel={"max_restarts": 0}))
    workers = children(ranks[1])
    tracker = tmp_path / "run" / "checkpoints" / "latest_checkpointed_iteration.txt"
    wait_until(tracker.exists)
    assert listening(ranks) == {"127.0.0.1"}
    os.kill(ranks[1], signal.SIGKILL)
    assert "rank 1 was killed by SIGKILL" in launcher.wait()
    wait_until(lambda: not any(map(is_running, ranks + workers)))
    saved = int(tracker.read_text())
    assert f"Resuming after step {saved}" in run_command(merged(settings, max_steps=saved + 1)).stdout


def listening(processes):
    sockets = [each for pid in processes for each in psutil.Process(pid).net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
def test_ctrl_c_ends_all_ranks(start, long_replay):
    launcher, ranks = start(long_replay)
    os.kill(launcher.pid, signal.SIGINT)
    assert launcher.wait() == "interrupted\n"
    assert launcher.status == 130 and not any(map(is_running, ranks))


@pytest.mark.slow
def test_the_rendezvous_of_one_node_is_on_loopback_and_a_port_in_use_is_named(background, start, long_replay):
    settings = merged(long_replay, parallel={"data": 1})
    with socket.create_server(("127.0.0.1", 0)) as other:
        refused = background(settings, **torchruns_variables(0, 1, other.getsockname()[1]))
        errors = refused.wait()
    assert refused.status == 2 and "Address already in use" in errors and "MASTER_PORT" in errors

    # A process that another test forked meanwhile may still hold that port.
    launcher, ranks = start(settings, **torchruns_variables(0, 1, free_port()))
    assert listening([launcher.pid, *ranks]) == {"127.0.0.1"}


@pytest.mark.slow
def test_two_jobs_share_a_machine(background, tmp_path, tiny, untied):
    sections = {"max_steps": 2, "parallel": {"tensor": 2}, "rollout": {"vllm_tensor_parallel_size": 2}}
    jobs = {}
    for model in (tiny, untied):
        folder = tmp_path / model.name
        folder.mkdir()
        jobs[folder] = background(live_settings(folder, model, **sections))

    for folder, job in jobs.items():
        errors = job.wait()
        assert job.status == 0, errors
        assert [step["rollout/logprob_mismatch"] < 1e-3 for step in training_steps(folder / "run")] == [True, True]


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill_the_disk_in_step_two():
    learn = Learner.learn

    def filling(self, step, *arguments):
        if step == 2:
            with contextlib.suppress(OSError):
                Path(os.environ["FILLER"]).write_bytes(bytes(2**26))
        return learn(self, step, *arguments)

    Learner.learn = filling


@pytest.mark.slow
@pytest.mark.parametrize("save_steps", [1, 99], ids=["in a save", "in a log"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(
    save_steps, small_disk, tmp_path, tiny, monkeypatch
):
    monkeypatch.setenv("FILLER", str(small_disk / "filler"))
    settings = replay_settings(tmp_path, tiny, random_groups(8, 2, 2), output_dir=str(small_disk / "run"))
    megatron_grpo.train(merged(settings, max_steps=1))
    result = run_command(merged(settings, checkpoint={"save_steps": save_steps}), prepare=fill_the_disk_in_step_two)
    assert result.returncode == 1 and "No space left on device" in result.stderr
    (small_disk / "filler").unlink()
    assert "Resuming after step 1" in run_command(settings).stdout
    assert [step["step"] for step in training_steps(small_disk / "run")] == list(range(1, 9))
