"""Which rank is blamed, and what follows, for faults that are hard to stage: on many ranks, or of GPUs."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.runtime.diagnosis import diagnose, explain_slowness, is_slow
from megatron_grpo.runtime.faults import FAULTS_FILE, Fault, read_faults, record_fault
from megatron_grpo.runtime.heartbeat import Beat
from megatron_grpo.runtime.rank_error import RankError, describe_error
from megatron_grpo.runtime.ranks import RankReport
from megatron_grpo.runtime.restarts import Circumstances, decide

LOGS = Path("run/logs")
USUAL = Circumstances(max_restarts=3, budget=4096)


def report(rank, waits=False, still=100.0, tokens=0, phase="train", on_gpu=True, **fields):
    beat = Beat(step=7, phase=phase, waits_now=waits, waiting=float(waits), microbatch_tokens=tokens, on_gpu=on_gpu)
    return RankReport(rank=rank, node=f"gpu{rank // 8}", beat=beat, still_seconds=still, **fields)


def error(kind, time=0.0):
    trace = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nRuntimeError: text'
    return RankError(kind, "RuntimeError: text", trace, time)


# What the one rank at fault looks like, and the kind of fault that this is
CULPRITS = [
    ({"exit_status": -signal.SIGKILL}, "killed"),
    ({"exit_status": -signal.SIGSEGV}, "killed"),
    ({"exit_status": 3}, "killed"),
    ({"exit_status": -signal.SIGKILL, "killed_for_memory": True}, "out of memory"),
    ({"exit_status": 1, "error": error("unexpected", time=-1)}, "error"),
    ({"exit_status": 1, "error": error("gpu memory", time=-1)}, "out of memory"),
    ({"survived_kill": True}, "node lost"),
]
STUCK_CULPRITS = [{}, {"is_stopped": True, "waits": True}, {"silent_seconds": 50, "waits": True}]
# What the others may look like meanwhile: they wait, or have lost their connection
BYSTANDERS = [{"waits": True, "still": 900}, {"exit_status": 1, "error": error("echo", time=-2)}]
# After a death, NCCL also aborts them or raises what it likes, and some have not noticed yet.
MOURNERS = [*BYSTANDERS, {"exit_status": -signal.SIGABRT}, {"exit_status": 1, "error": error("unexpected")}, {}]


@given(st.sampled_from(CULPRITS), st.lists(st.sampled_from(MOURNERS), max_size=20), st.integers(0, 20))
def test_the_rank_that_died_is_blamed_whatever_became_of_the_others(culprit, others, place):
    fields, kind = culprit
    rank = min(place, len(others))
    reports = [report(number, **each) for number, each in enumerate([*others[:rank], fields, *others[rank:]])]
    fault = diagnose(reports, len(reports), LOGS).fault
    assert (fault.kind, fault.rank, fault.node, fault.step) == (kind, rank, f"gpu{rank // 8}", 7)


@given(st.sampled_from(STUCK_CULPRITS), st.lists(st.sampled_from(BYSTANDERS), max_size=20), st.integers(0, 20))
def test_the_rank_that_hangs_is_blamed_and_not_those_that_wait_longer(fields, others, place):
    rank = min(place, len(others))
    reports = [report(number, **each) for number, each in enumerate([*others[:rank], fields, *others[rank:]])]
    fault = diagnose(reports, len(reports), LOGS).fault
    assert (fault.kind, fault.rank) == ("stuck", rank) and fault.message.startswith(f"rank {rank} is stuck")


def test_where_all_ranks_wait_none_is_blamed_and_the_odd_collective_comes_first():
    reports = [report(rank, waits=True) for rank in range(12)]
    for each in reports:
        each.beat.collectives = ["nccl:broadcast number 5" if each.rank == 9 else "nccl:all_reduce number 5"]
    fault = diagnose(reports, 12, LOGS).fault
    assert fault.rank is None and fault.message.splitlines()[1:] == [
        "Unfinished collectives:",
        "  rank 9: nccl:broadcast number 5",
        "  ranks 0, 1, 2, 3, 4, 5, 6, 7 and 3 more: nccl:all_reduce number 5",
    ]


def test_ranks_that_send_no_report_are_lost():
    fault = diagnose([report(0, waits=True), report(1, waits=True)], 4, LOGS).fault
    assert (fault.kind, fault.rank) == ("node lost", 2) and "ranks 2, 3" in fault.message


@pytest.mark.parametrize(("seconds", "slow"), [(300, False), (609, False), (611, True)])
def test_a_phase_is_slow_at_three_times_its_usual_time_and_ten_seconds(seconds, slow):
    working = report(0, still=0, phase_seconds=seconds)
    working.beat.usual_phase_seconds = 200
    working.beat.usual_step_seconds = 260
    assert is_slow(working, timeout=1800) == slow


def test_without_a_usual_time_standing_still_for_a_quarter_of_the_timeout_is_slow():
    assert [is_slow(report(0, still=seconds), timeout=1800) for seconds in (449, 451)] == [False, True]


def test_no_rank_is_blamed_for_a_step_in_which_all_work():
    reports = [report(rank, still=0) for rank in range(3)]
    assert explain_slowness(reports[0], reports, 3).rank is None


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), "gpu memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "gpu memory"),
        (MemoryError(), "host memory"),
        (RuntimeError("[pair.cc:547] Connection closed by peer [127.0.0.1]:5"), "echo"),
        (ConnectionResetError("Connection reset by peer"), "unexpected"),
        (ValueError("a name with half a pair: \udc80"), "unexpected"),
    ],
)
def test_errors_are_told_apart(raised, kind):
    described = describe_error(raised, LOGS)
    assert described.kind == kind and described.trace.encode()


def verdicts(faults, circumstances=USUAL):
    """For each (the rank's report, the step of the latest checkpoint) in turn, until the job ends."""
    earlier = []
    found = []
    for failed, saved_step in faults:
        diagnosis = diagnose([failed], 1, LOGS)
        diagnosis.fault.saved_step = saved_step
        found.append(decide(diagnosis, earlier, circumstances))
        earlier.append(diagnosis.fault)
        circumstances = replace(circumstances, budget=found[-1].budget or circumstances.budget)
        if found[-1].outcome != "restart":
            break
    return found


KILLED = report(0, exit_status=-signal.SIGKILL)


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(0, 4))
def test_a_job_ends_at_the_first_fault_too_many_since_its_last_new_checkpoint(has_saved, most):
    saved_steps = [sum(has_saved[: number + 1]) for number in range(len(has_saved))]
    found = verdicts([(KILLED, step) for step in saved_steps], replace(USUAL, max_restarts=most))

    expected = []
    in_a_row = 0
    for saved in has_saved:
        in_a_row = 1 if saved else in_a_row + 1
        expected.append("restart" if in_a_row <= most else "failed")
        if in_a_row > most:
            break
    assert [verdict.outcome for verdict in found] == expected


def out_of_memory(tokens, kind="gpu memory", **fields):
    return report(0, tokens=tokens, exit_status=1, error=error(kind), **fields), 0


def test_the_budget_halves_until_one_sequence_is_too_long_and_that_uses_up_no_restart():
    found = verdicts([out_of_memory(tokens) for tokens in (4096, 2000, 1000, 500, 300, 300)])
    assert [verdict.budget for verdict in found] == [2048, 1000, 500, 250, None, None]
    assert [verdict.outcome for verdict in found] == ["restart"] * 5 + ["failed"]
    assert "model.recompute" in found[-1].message


@pytest.mark.parametrize(
    ("fault", "budget"),
    [
        (out_of_memory(4096, phase="memory trial"), 2048),
        (out_of_memory(4096, phase="generate"), None),
        (out_of_memory(4096, "host memory"), None),
        (out_of_memory(4096, "host memory", on_gpu=False), 2048),
    ],
)
def test_the_budget_shrinks_only_for_memory_that_it_decides(fault, budget):
    (verdict,) = verdicts([fault])
    assert (verdict.outcome, verdict.budget) == ("restart", budget)


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"can_resume": False}, "failed"),
        ({"must_stop": True}, "stopped"),
        ({"torchrun_restarts_left": 0}, "failed"),
        ({"torchrun_restarts_left": 1, "max_restarts": 0, "must_stop": True}, "torchrun restarts"),
    ],
)
def test_what_else_decides_on_a_restart(changes, outcome):
    assert verdicts([(KILLED, 5)], replace(USUAL, **changes))[0].outcome == outcome


def test_a_line_that_a_kill_cut_short_costs_no_other_fault(tmp_path):
    record_fault(tmp_path, Fault(kind="killed", message="first"))
    with (tmp_path / FAULTS_FILE).open("ab") as file:
        file.write(b'{"time":1,"kind":"stu')
    record_fault(tmp_path, Fault(kind="stuck", message="second\nwith a stack"))
    assert [fault.message for fault in read_faults(tmp_path)] == ["first", "second\nwith a stack"]
