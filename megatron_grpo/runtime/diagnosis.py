"""From the reports on all ranks to the one that is at fault, and a message that names it.

When one rank dies or hangs, all others fail or hang too, and their errors and stacks point at healthy code.
"""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_grpo.runtime.activity import BETWEEN_PHASES
from megatron_grpo.runtime.causes import kind_of
from megatron_grpo.runtime.faults import Fault, FaultKind
from megatron_grpo.runtime.rank_error import DISK_FULL, ErrorKind, disk_full, rank_log
from megatron_grpo.runtime.ranks import RankReport

# A rank whose heartbeat has been silent for this long runs no Python.
_SILENT_SECONDS = 2.0
_MOST_NAMED_RANKS = 8
_MOST_FRAMES = 25
# A process brings these on itself, so it may well do so again at the same place.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
# A phase is slow if it takes this many times as long as usual, and some seconds more.
_SLOW_FACTOR = 3
_SLOW_SECONDS = 10


class Diagnosis(NamedTuple):
    """Why the ranks have ended."""

    fault: Fault
    culprit: RankReport | None = None
    error_kind: ErrorKind | None = None
    """Where the fault is an error of that rank."""


def diagnose(reports: Sequence[RankReport], size: int, logs: Path) -> Diagnosis:
    """The first cause of the failure of a job of `size` ranks. Those of a launcher that is lost have no report."""
    errors = [report for report in reports if report.error is not None and report.error.kind != "echo"]
    errors.sort(key=lambda report: report.error.time if report.error else 0)
    if errors and errors[0].error and errors[0].error.kind in ("refusal", "final"):
        return _of_error(errors[0], logs)

    lost = _of_lost_node(reports, size)
    if lost is not None:
        return lost

    # A rank that died recorded nothing, so the errors are its echo, whatever they say. But NCCL and gloo also abort
    # a rank whose peer has failed.
    dead = [report for report in reports if report.has_failed and report.error is None]
    dead.sort(key=lambda report: report.exit_status == -signal.SIGABRT)
    if dead and not (errors and dead[0].exit_status == -signal.SIGABRT):
        return _of_death(dead[0], logs)
    if errors:
        return _of_error(errors[0], logs)

    echoes = [report for report in reports if report.error is not None]
    awaited = _awaited(reports)
    if echoes and not (awaited and awaited[0].still_seconds > _SILENT_SECONDS):  # The network has failed.
        return _of_error(echoes[0], logs)
    return _of_hang(reports, awaited, logs)


def is_slow(report: RankReport, timeout: float) -> bool:
    """Whether the rank's phase takes far longer than usual, or it has stood still for a good part of the timeout."""
    beat = report.beat
    if report.exit_status is not None or not beat.step or beat.ending is not None:
        return False
    if report.still_seconds > timeout / 4:
        return True
    if beat.usual_step_seconds is None:
        return False

    usual = beat.usual_phase_seconds
    if usual is None and beat.phase != BETWEEN_PHASES:  # Such as the first evaluation
        return False
    limit = max(_SLOW_FACTOR * (usual or 0), (usual or 0) + beat.usual_step_seconds)
    return report.phase_seconds > limit + _SLOW_SECONDS


def explain_slowness(slow: RankReport, reports: Sequence[RankReport], size: int) -> Fault:
    """Say that the phase of the rank `slow` takes long, and which rank holds it up."""
    beat = slow.beat
    message = f"step {beat.step} is slow: its phase '{beat.phase}' has taken {slow.phase_seconds:.0f} s so far"
    if beat.usual_step_seconds is not None:
        message += f", and a whole step usually takes {beat.usual_step_seconds:.3g} s"

    missing = _missing(reports, size)
    if missing:
        message += f". The launcher of {_ranks(missing)} does not answer"
        return Fault(kind="slow", step=beat.step, rank=missing[0], message=message)

    # The ranks of a slow job still move. The one that holds it up is the one that hardly ever waits.
    most_waiting = max(report.beat.waiting for report in reports)
    busy = [report for report in reports if _is_frozen(report)]
    if not busy and (size == 1 or most_waiting > 0.5):
        busy = [report for report in reports if report.beat.waiting <= most_waiting / 3]
    if not busy or len(busy) == size > 1:
        message += f". No rank holds up the others. Rank {slow.rank} is at {beat.place}"
        return Fault(kind="slow", step=beat.step, phase=beat.phase, message=message)

    culprit = busy[0]
    who = "The others wait for rank" if size > 1 else "It is rank"
    message += f". {who} {culprit.rank}, {_where(culprit)}"
    message += ", which is stopped" if culprit.is_stopped else f", at {culprit.beat.place}"
    if len(busy) > 1:
        message += f", and for {_ranks([report.rank for report in busy[1:]])}"
    return _fault("slow", culprit, message)


def _of_error(report: RankReport, logs: Path) -> Diagnosis:
    error = report.error
    assert error is not None
    out_of_memory = error.kind in ("gpu memory", "host memory")
    message = error.summary
    if error.trace:
        what = f"failed with {error.summary.partition(':')[0]}"
        if out_of_memory:
            what = "ran out of GPU memory" if error.kind == "gpu memory" else "ran out of memory"
        elif error.kind == "echo":
            what = "lost its connection to another rank"
        log = rank_log(logs, report.rank)
        message = f"rank {report.rank} {what}, {_where(report)}. Its log is {log}\n{error.trace}"

    fault = _fault("out of memory" if out_of_memory else "error", report, message.rstrip())
    if error.kind != "echo":
        fault.signature = kind_of(error.trace or error.summary)
    return Diagnosis(fault, report, error.kind)


def _of_death(report: RankReport, logs: Path) -> Diagnosis:
    status = report.exit_status
    assert status is not None
    if status == DISK_FULL:
        return Diagnosis(_fault("error", report, disk_full(logs)), report, "final")

    what = f"ended with exit status {status}"
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        what = f"was killed by {names.get(-status, f'signal {-status}')}"
    if report.killed_for_memory:
        what += ", as its node or its job ran out of memory"

    message = f"rank {report.rank} {what}, {_where(report)}. Its log is {rank_log(logs, report.rank)}"
    if report.killed_for_memory:
        return Diagnosis(_fault("out of memory", report, message), report, "host memory")
    fault = _fault("killed", report, message)
    if status > 0 or -status in _CRASHES:
        fault.signature = what
    return Diagnosis(fault, report)


def _of_lost_node(reports: Sequence[RankReport], size: int) -> Diagnosis | None:
    missing = _missing(reports, size)
    if missing:
        message = f"the launcher of {_ranks(missing)} does not answer: it was killed, or its node is down or frozen"
        step = max(report.beat.step for report in reports)
        return Diagnosis(Fault(kind="node lost", step=step, rank=missing[0], message=message))

    for report in reports:
        if report.survived_kill:
            message = f"rank {report.rank} cannot be killed, {_where(report)}: it hangs in a driver or a file system"
            return Diagnosis(_fault("node lost", report, message), report)
    return None


def _of_hang(reports: Sequence[RankReport], awaited: list[RankReport], logs: Path) -> Diagnosis:
    running = [report for report in reports if report.exit_status is None]
    if not awaited:
        longest = max(running, key=lambda report: report.still_seconds)
        lines = [
            f"all ranks wait for one another, in step {longest.beat.step}, and have made no progress for "
            f"{longest.still_seconds:.0f} s (parallel.timeout). Their stacks are in {logs}"
        ]
        lines += _collective_lines(running)
        fault = Fault(kind="stuck", step=longest.beat.step, phase=longest.beat.phase, message="\n".join(lines))
        return Diagnosis(fault)

    culprit = awaited[0]
    state = "has made no progress"
    if culprit.is_stopped:
        state = "has been stopped, as by SIGSTOP,"
    elif _is_frozen(culprit):
        state = "has run no Python"
    first_line = (
        f"rank {culprit.rank} is stuck, {_where(culprit)}: it {state} for {culprit.still_seconds:.0f} s "
        "(parallel.timeout)."
    )
    if len(awaited) > 1:
        first_line += f" The same goes for {_ranks([report.rank for report in awaited[1:]])}."
    waiting = [report.rank for report in running if report not in awaited and report.beat.waits_now]
    if waiting:
        first_line += f" It is awaited by {_ranks(waiting)}."

    lines = [f"{first_line} Its log is {rank_log(logs, culprit.rank)}"]
    if culprit.stack:
        lines += ["Its stack, with the latest call first:", *culprit.stack.splitlines()[:_MOST_FRAMES]]
    elif culprit.beat.place:
        lines.append(f"It answers no signal. It was last seen at {culprit.beat.place}")
    lines += _collective_lines(running)
    return Diagnosis(_fault("stuck", culprit, "\n".join(lines)), culprit)


def _awaited(reports: Sequence[RankReport]) -> list[RankReport]:
    """The ranks that run and do not wait for others, with the one that has stood still longest first."""
    running = [report for report in reports if report.exit_status is None and report.error is None]
    awaited = [report for report in running if _is_frozen(report)]
    if not awaited:
        awaited = [report for report in running if not report.beat.waits_now]
        # A rank that still works, such as an asynchronous engine, holds up nobody for long.
        standing = [report for report in awaited if report.still_seconds > _SILENT_SECONDS]
        awaited = standing or awaited
    if not awaited and len(running) == 1:
        awaited = running
    return sorted(awaited, key=lambda report: (not report.is_stopped, -report.still_seconds))


def _collective_lines(reports: Sequence[RankReport]) -> list[str]:
    """What the flight recorders say, with the ranks that are in one collective on one line."""
    ranks_by_collective: dict[str, list[int]] = {}
    for report in reports:
        for collective in report.beat.collectives or ():
            ranks_by_collective.setdefault(collective, []).append(report.rank)
    if not ranks_by_collective:
        return []

    # The collectives in which few ranks are come first: those ranks are the odd ones.
    rarest = sorted(ranks_by_collective.items(), key=lambda item: len(item[1]))[:_MOST_NAMED_RANKS]
    return ["Unfinished collectives:", *(f"  {_ranks(ranks)}: {collective}" for collective, ranks in rarest)]


def _is_frozen(report: RankReport) -> bool:
    return report.is_stopped or (report.exit_status is None and report.silent_seconds > _SILENT_SECONDS)


def _missing(reports: Sequence[RankReport], size: int) -> list[int]:
    return sorted(set(range(size)) - {report.rank for report in reports})


def _fault(kind: FaultKind, report: RankReport, message: str) -> Fault:
    beat = report.beat
    return Fault(kind=kind, step=beat.step, rank=report.rank, node=report.node, phase=beat.phase, message=message)


def _where(report: RankReport) -> str:
    beat = report.beat
    where = f"on node {report.node}, in the phase '{beat.phase}'"
    return f"{where} of step {beat.step}" if beat.step else where


def _ranks(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    named = ", ".join(map(str, numbers[:_MOST_NAMED_RANKS]))
    others = len(numbers) - _MOST_NAMED_RANKS
    return f"ranks {named} and {others} more" if others > 0 else f"ranks {named}"
