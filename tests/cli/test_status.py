"""`megatron-grpo status`, on folders as live, killed and released jobs leave them."""

import contextlib
import fcntl
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from megatron_grpo import cli
from megatron_grpo.cli.status import liveness
from megatron_grpo.cli.status.liveness import find_liveness
from megatron_grpo.runtime import lock
from megatron_grpo.runtime.faults import Fault, record_fault
from megatron_grpo.runtime.lock import folder_lock
from megatron_grpo.runtime.status import RunStatus, write_status
from tests.support.runs import ROOT, write_lines

HERE = socket.gethostname()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """40 steps of 100, with a checkpoint at 30. A step takes 50 s, and every tenth has an evaluation of 100 s."""
    monkeypatch.setattr(liveness, "_WATCH_SECONDS", 0.3)
    lines = [{"step": 0, "eval/reward": 0, "time/eval": 100}]
    for step in range(1, 41):
        lines.append({"step": step, "loss": None, "time/step": 50})
        if step % 10 == 0:
            lines += [{"step": step, "time/eval": 100}, {"step": step, "reset": "of the entropy"}]
    with write_lines(tmp_path / "metrics.jsonl", lines).open("a") as file:
        file.write('{"step": 41, "lo')
    for name in ("iter_0000020", "iter_0000030", "iter_0000040.partial"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    (tmp_path / ".lock").touch()
    return tmp_path


@pytest.fixture
def ask(capsys):
    def ask(folder):
        assert cli.main(["status", str(folder), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


def say(folder, age=0, **fields):
    """Write the record of a job that is in step 41. It is `age` seconds old by every clock."""
    written = time.time() - age
    defaults = {"state": "running", "time": written, "node": HERE, "pid": os.getpid(), "step": 41, "steps": 100}
    write_status(folder, RunStatus(**defaults | fields))
    os.utime(folder / "status.json", (written, written))


@contextlib.contextmanager
def held_by(folder, node):
    with (folder / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(f"process {os.getpid()} on {node}", file=file, flush=True)
        yield


def test_a_live_run_says_where_it_is_and_what_went_wrong(run, capsys):
    for step in range(1, 8):
        record_fault(run, Fault(kind="worker", step=step, message=f"worker {step} died"))
    message = "rank 3 is stuck\x1b[2J\nTraceback"
    record_fault(
        run, Fault(kind="stuck", step=33, rank=3, node="n7", phase="train", message=message, action="restarted")
    )

    with lock.folder_lock(run, holds=True):
        say(run, slurm_job="77", phase="generate", phase_seconds=12, deadline=time.time() + 1800)
        before = {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}
        assert cli.main(["status", str(run)]) == 0
        assert before == {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:6] == [
        "state running",
        f"job process {os.getpid()} on {HERE}, SLURM job 77",
        "step 41 of 100",
        "phase generate, for 12 s",
        "checkpoint step 30",
        "time left 60 min, at 60 s a step",
    ]
    assert lines[6].endswith("in 30 min: the run will need another job") and lines[7] == "faults 7 worker, 1 stuck"
    assert lines[-4].endswith("stuck: step 33, train, rank 3, on n7")
    assert lines[-3:-1] == ["rank 3 is stuck[2J", "-> restarted"]
    assert "worker 4 died" in lines and "worker 3 died" not in lines


@pytest.mark.parametrize(
    ("node", "locked", "age", "state", "waits"),
    [
        (HERE, True, 5, "running", False),
        (HERE, False, 5, "dead", False),
        (HERE, True, 900, "unresponsive", True),
        ("far", False, 5, "running", False),  # Its lock may be seen only there.
        ("far", False, 100, "dead", True),
        ("far", False, -900, "dead", True),
        ("far", False, 900, "dead", False),
    ],
)
def test_the_lock_and_the_records_age_tell_whether_the_job_lives(node, locked, age, state, waits, run, capsys):
    say(run, age, node=node)
    with held_by(run, node) if locked else contextlib.nullcontext():
        assert cli.main(["status", str(run), "--json"]) == 0
    output = capsys.readouterr()
    assert (json.loads(output.out)["state"], "Waiting" in output.err) == (state, waits)


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_a_job_whose_clock_is_hours_off_is_seen_to_live(skew, run, ask, monkeypatch):
    monkeypatch.setattr(liveness, "_WATCH_SECONDS", 20)
    say(run, node="far", time=time.time() + skew)
    threading.Timer(0.3, say, [run], {"node": "far", "time": time.time() + skew + 10}).start()
    assert ask(run)["state"] == "running"


def test_a_killed_job_is_dead_since_its_last_record_and_has_lost_its_unsaved_steps(run, ask, capsys):
    say(run, age=3 * 3600)
    assert ask(run)["seconds_left"] == 70 * 60
    assert cli.main(["status", str(run)]) == 0
    state = capsys.readouterr().out.splitlines()[0]
    assert "dead: its job was killed" in state and state.endswith("(3 h ago)")


@pytest.mark.parametrize("ending", ["finished", "stopped", "failed", "interrupted"])
def test_an_ending_holds_until_another_job_takes_the_folder(ending, run, ask, capsys):
    say(run, age=900, state=ending, node="far", message="the cause\nand more")
    assert cli.main(["status", str(run)]) == 0
    state, cause, *_ = capsys.readouterr().out.splitlines()
    assert state.split()[1] == f"{ending}:" and cause.split(maxsplit=1) == ["cause", "the cause"]
    with lock.folder_lock(run, holds=True):
        answer = ask(run)
    assert (answer["state"], answer["node"], answer["step"]) == ("running", None, 40)


def test_asking_keeps_no_job_from_starting(run):
    done = threading.Event()

    def keep_asking():
        while not done.wait(0.001):
            lock.is_locked(run)

    asker = threading.Thread(target=keep_asking)
    asker.start()
    try:
        for _ in range(200):
            with lock.folder_lock(run, holds=True):
                assert lock.is_locked(run)
    finally:
        done.set()
        asker.join()


@pytest.mark.parametrize(("name", "step"), [("format_1/live", 2), ("format_1/replay", 2), ("format_2/run", 1)])
def test_a_released_versions_folder_gives_its_checkpoint(name, step, ask):
    answer = ask(ROOT / "tests" / name)
    assert (answer["state"], answer["step"], answer["checkpoint_step"]) == ("unknown", step, step)
    assert answer["fault_counts"] == {} and cli.main(["status", str(ROOT / "tests" / name)]) == 0


def test_without_a_record_the_settings_and_the_history_tell_the_rest(run, ask):
    (run / "config.yaml").write_text("max_steps: 50")
    (run / "checkpoints" / "latest_checkpointed_iteration.txt").write_text("20")
    answer = ask(run)
    assert (answer["state"], answer["steps"], answer["seconds_left"]) == ("unknown", 50, 30 * 60)
    (run / "run_history.json").write_text('{"stages": [], "export": {"step": 40, "finished": true}}')
    assert ask(run)["state"] == "finished"


def test_a_folder_that_is_no_run_is_refused(run, capsys):
    (run / "empty").mkdir()
    causes = {"missing": "No such file", "metrics.jsonl": "Not a directory", "empty": "is no run's folder"}
    for name, cause in causes.items():
        assert cli.main(["status", str(run / name)]) == 2 and cause in capsys.readouterr().err
    (run / "empty" / "first" / "checkpoints").mkdir(parents=True)
    assert cli.main(["status", str(run / "empty")]) == 2 and "empty/first" in capsys.readouterr().err


def test_a_trl_scripts_output_dir_stands_for_the_run_that_was_last_at_work(tmp_path, ask):
    for name, age in {"run-1": 300, "run-2": 100, "run-3": 200, "eval-1": 0}.items():
        folder = tmp_path / "out" / name
        folder.mkdir(parents=True)
        say(folder, state="stopped")
        os.utime(folder / "status.json", (time.time() - age,) * 2)
    assert ask(tmp_path / "out")["run"] == str(tmp_path / "out" / "run-2")


@pytest.mark.parametrize("name", ["status.json", "faults.jsonl", "metrics.jsonl", "config.yaml", "run_history.json"])
def test_a_damaged_file_is_done_without(name, run, capsys):
    far_future = b'{"state": "failed", "kind": "error", "message": "", "time": 1e300, "node": "", "pid": 1}'
    for content in (b"", b"\0" * 99, b'{"message": "\xff"}', b'{"step": "1"}', b"[1]", b'{"a":' * 99999, far_future):
        (run / name).write_bytes(content)
        assert cli.main(["status", str(run)]) == 0 and "step 30" in capsys.readouterr().out


def test_a_message_is_shown_on_a_terminal_that_has_only_ascii(run):
    record_fault(run, Fault(kind="error", message="no café"))
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        assert cli.main(["status", str(run)]) == cli.main(["status", str(run), "--json"]) == 0
    assert b"no caf?" in terminal.buffer.getvalue() and b"no caf\\u00e9" in terminal.buffer.getvalue()


def test_it_imports_no_torch_and_reads_only_the_end_of_the_metrics(run):
    metrics = (run / "metrics.jsonl").read_bytes()
    with (run / "metrics.jsonl").open("wb") as file:
        file.write(b'{"step": 1, "time/step": 9999}\n')
        file.seek(2**26)
        file.write(b"\n" + metrics)
    command = [sys.executable, "-X", "importtime", "-m", "megatron_grpo", "status", run, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["seconds_per_step"] == 60 and " torch\n" not in result.stderr


def test_a_live_job_is_shown_where_slurm_names_its_node_otherwise_than_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "gpu-017")
    with folder_lock(tmp_path, holds=True):
        write_status(tmp_path, RunStatus(state="running", time=time.time(), node="gpu-017", pid=os.getpid(), step=7))
        monkeypatch.delenv("SLURMD_NODENAME")  # The question comes from a login shell.
        liveness = find_liveness(tmp_path, print)
    assert liveness.state == "running" and liveness.status.step == 7
