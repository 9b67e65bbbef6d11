"""The launcher's work: run a job's ranks, and start them again after a fault until the job ends.

Started alone, one launcher has all ranks. Under srun or torchrun, each rank has its own, and the first of those decides
for all. torch's elastic agent restarts after any error alike and sees no hang, so it serves only where the user has
started it: under torchrun, a launcher decides whether a restart is of use, and leaves the restart to torchrun.
"""

import contextlib
import itertools
import math
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from megatron_grpo.errors import GRPOError, InputError, StoppedError
from megatron_grpo.runtime.board import Board
from megatron_grpo.runtime.diagnosis import diagnose, explain_slowness, is_slow
from megatron_grpo.runtime.events import Callback, Callbacks, CallbackServer
from megatron_grpo.runtime.faults import Fault, node_name, read_faults, record_fault
from megatron_grpo.runtime.first_process import from_first_process
from megatron_grpo.runtime.placement import Placement
from megatron_grpo.runtime.rank_error import disk_full
from megatron_grpo.runtime.ranks import LocalRanks, RankReport
from megatron_grpo.runtime.restarts import (
    REQUEUE_FILE,
    Circumstances,
    Outcome,
    Verdict,
    decide,
    launch_name,
    torchrun_restarts_left,
    under_torchrun,
)
from megatron_grpo.runtime.signals import received_signal
from megatron_grpo.runtime.status import STATUS_FILE, STATUS_SECONDS, Ending, RunStatus, write_status
from megatron_grpo.text import printable

_POLL_SECONDS = 0.02
# Long enough for the rank whose death another has noticed to be seen dead.
_SETTLE_SECONDS = 1.0
_SURVEY_SECONDS = 5.0
_STATUS_SECONDS = STATUS_SECONDS / 5
# For the other launchers' reports. It covers a rank that takes its time to die.
_PATIENCE_SECONDS = 70.0
# torchrun kills a worker 30 s after its SIGTERM, and by default so does SLURM.
_HURRIED_PATIENCE_SECONDS = 8.0
_ENDING_OF_OUTCOME: dict[str, Ending] = {
    "finished": "finished",
    "stopped": "stopped",
    "requeue": "stopped",
    "refused": "failed",
    "failed": "failed",
}


@dataclass(frozen=True)
class Attempt:
    """One start of a job's ranks."""

    number: int
    """From 0."""
    name: str
    """The same for all of the job's launchers, and apart from that of any other attempt or job."""
    budget: int
    """`parallel.max_tokens_per_microbatch`, which shrinks after running out of memory."""
    stop_step: int | None
    """The step after which a callback has asked an earlier attempt to stop."""


@dataclass(frozen=True)
class Supervised:
    """A job as its launcher sees it."""

    module: str
    """What a rank runs."""
    payload: Callable[[Attempt], bytes]
    """Makes the job's file for the ranks."""
    size: int
    placement: Placement | None
    """Under srun or torchrun, that of this launcher's one rank."""
    output_dir: Path
    logs: Path
    training: bool
    saves: bool
    """Whether it writes checkpoints."""
    saved_step: Callable[[], int]
    """The step of the run's latest checkpoint, or 0."""
    close_loggers: Callable[[Ending, Callable[[str], None]], None]
    """Tells the trackers that the ranks have left open how the job has ended. It gets a function for warnings."""
    timeout: float
    max_restarts: int
    budget: int
    """`parallel.max_tokens_per_microbatch`"""
    has_own_loss: bool
    stop_time: float
    """From when a restart is of no use, as the job's time is nearly over. In seconds since the epoch."""
    deadline: float


class _Launch(msgspec.Struct):
    """What the first launcher tells the others as the job starts."""

    name: str
    job: str
    """Apart from that of any other job, also of the same launch."""
    budget: int
    earlier_end: RunStatus | None
    """Of the job that torchrun has started again, if that has ended for good."""


def error_file(logs: Path) -> Path:
    """The message of the error that ended the latest job."""
    return logs / "error.txt"


class Supervisor:
    """Runs a job to its end. It owns the attempts, `status.json`, and the record of the faults that end ranks."""

    def __init__(self, job: Supervised, callbacks: Sequence[Callback] = ()) -> None:
        self._job = job
        self._callbacks = Callbacks(callbacks)
        self._ranks = list(range(job.size)) if job.placement is None else [job.placement.rank]
        self._decides = self._ranks[0] == 0
        self._first_report: RankReport | None = None
        self._status_time = -math.inf

    def run(self) -> None:
        """Returns if the job has finished. Raises `StoppedError` if it is to be resumed, and else its error."""
        job = self._job
        self._launch = msgspec.convert(from_first_process(self._begin, job.logs, job.timeout), _Launch)
        earlier_end = self._launch.earlier_end
        if earlier_end is not None:
            outcome: Outcome = "stopped" if earlier_end.state == "stopped" else "failed"
            self._raise(Verdict(outcome, f"torchrun's restart is of no use: {earlier_end.message}"))

        self._budget = self._launch.budget
        try:
            for number in itertools.count():
                name = f"{self._launch.job}-{number}"
                verdict = self._attempt(Attempt(number, name, self._budget, self._callbacks.stop_step))
                if verdict.outcome != "restart":
                    break
                self._budget = verdict.budget or self._budget
        except KeyboardInterrupt:
            self._end("interrupted", "interrupted")
            raise

        if self._callbacks.error is not None:
            raise self._callbacks.error
        self._raise(verdict)

    def _begin(self) -> dict[str, object]:
        """On the first launcher, find out what earlier jobs of the same launch have left. Returns a `_Launch`."""
        job = self._job
        name = launch_name()
        budgets = [job.budget]
        earlier_end = None
        if job.training:
            budgets += [fault.budget for fault in self._faults_of(name) if fault.budget]
            earlier_end = self._end_before_torchruns_restart(name)
        if earlier_end is None:
            error_file(job.logs).unlink(missing_ok=True)
        return msgspec.to_builtins(_Launch(name, uuid.uuid4().hex[:12], min(budgets), earlier_end))

    def _end_before_torchruns_restart(self, launch: str) -> RunStatus | None:
        """torchrun starts its workers again after any status but 0, so they must find out why they have ended."""
        status = self._read_status()
        if not under_torchrun() or status is None:
            return None
        is_restart = status.launch == launch and status.pid != os.getpid()
        return status if is_restart and status.state in ("failed", "stopped") else None

    def _read_status(self) -> RunStatus | None:
        try:
            return msgspec.json.decode((self._job.output_dir / STATUS_FILE).read_bytes(), type=RunStatus)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    def _attempt(self, attempt: Attempt) -> Verdict:
        """Start the ranks once. Returns when they are dead and all launchers know what follows."""
        job = self._job
        board = None
        if len(self._ranks) < job.size:
            board = Board(job.logs / f".attempt-{attempt.name}", self._ranks[0], job.size)

        with contextlib.ExitStack() as cleanup:
            temporary = tempfile.TemporaryDirectory(prefix="megatron-grpo-", ignore_cleanup_errors=True)
            folder = Path(cleanup.enter_context(temporary))
            (folder / "job").write_bytes(job.payload(attempt))
            server = CallbackServer(folder, self._callbacks)
            cleanup.callback(server.close)
            ranks = LocalRanks(job.module, folder, self._ranks, job.logs, job.timeout)
            cleanup.callback(ranks.kill)
            ranks.start()
            self._watch(ranks, server, board)

        reports = ranks.reports
        for report in reports:
            report.told_to_stop = received_signal() is not None
        if board is None:
            return self._judge(reports)
        return self._agree(board, reports[0])

    def _watch(self, ranks: LocalRanks, server: CallbackServer, board: Board | None) -> None:
        """Run the callbacks and pass on a signal to stop, until the ranks have ended or the job is in trouble."""
        signal_was_passed_on = False
        slow_step = 0
        while True:
            ranks.update()
            self._first_report = ranks.reports[0]
            if ranks.in_trouble or (board is not None and board.look(ranks.reports[0])):
                break
            if ranks.have_ended:
                return

            received = received_signal()
            if received and not self._job.saves:
                return
            if received and not signal_was_passed_on:
                ranks.send_signal(received)
                signal_was_passed_on = True

            if self._decides:
                self._keep_status_fresh()
                slow_step = self._warn_if_slow(ranks.reports, board, slow_step)
            server.answer(_POLL_SECONDS)

        if board is not None:
            board.raise_alarm()
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not _has_first_cause(ranks.reports) and not ranks.have_ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            ranks.update()
        if not _has_first_cause(ranks.reports):
            ranks.inquire()

    def _warn_if_slow(self, reports: list[RankReport], board: Board | None, warned_step: int) -> int:
        """Warn at most once in a step. Returns the last step that has had a warning."""
        job = self._job
        slow = [report for report in reports if report.beat.step > warned_step and is_slow(report, job.timeout)]
        if not slow:
            return warned_step

        if board is not None:
            reports = board.survey(reports[0], _SURVEY_SECONDS)
        fault = explain_slowness(slow[0], reports, job.size)
        self._record(fault)
        _say(f"warning: {fault.message}")
        return slow[0].beat.step

    def _agree(self, board: Board, own: RankReport) -> Verdict:
        """Share the last reports with the other launchers, and come to one verdict."""
        if not board.post_last_report(own) and own.beat.ending is None:
            return self._conclude(Verdict("failed", disk_full(self._job.logs)))

        if not self._decides:
            # The first launcher has its own patience, and may then wait for the trackers.
            verdict = board.await_verdict(lambda: self._patience() + (60 if received_signal() is None else 5))
            if verdict is not None:
                return verdict
            reports = board.last_reports(own, lambda: 0.0)
            self._decides = reports[0] is own
            if not self._decides:
                return board.await_verdict(self._patience) or self._judge(reports)
        else:
            reports = board.last_reports(own, self._patience)

        verdict = self._judge(reports)
        board.post_verdict(verdict, readers=len(reports) - 1)
        return verdict

    def _patience(self) -> float:
        if received_signal() == signal.SIGTERM:
            return _HURRIED_PATIENCE_SECONDS
        return min(_PATIENCE_SECONDS, max(self._job.timeout, _HURRIED_PATIENCE_SECONDS))

    def _judge(self, reports: list[RankReport]) -> Verdict:
        """Decide what follows from the last reports on the ranks, and record any fault."""
        job = self._job
        statuses = {report.exit_status for report in reports}
        if len(reports) == job.size and statuses <= {0, StoppedError.exit_status}:
            return self._conclude(Verdict("finished" if statuses == {0} else "stopped", reports[0].beat.last_words))

        received = received_signal()
        if received and not job.saves:
            self._end("interrupted", f"it got {received.name}")
            return Verdict("failed", f"the job got {received.name}")

        diagnosis = diagnose(reports, job.size, job.logs)
        fault = diagnosis.fault
        fault.saved_step = job.saved_step()
        last_beat = max((report.beat for report in reports), key=lambda beat: beat.ending is not None)
        if last_beat.ending is not None and diagnosis.error_kind not in ("refusal", "final"):
            fault.action = "The job had done its work, and only its shutdown has failed."
            self._record(fault)
            self._announce(f"warning: {fault.message}\n{fault.action}")
            outcome: Outcome = "failed" if last_beat.ending == "interrupted" else last_beat.ending
            return self._conclude(Verdict(outcome, last_beat.last_words))

        circumstances = Circumstances(
            max_restarts=job.max_restarts if self._callbacks.error is None else 0,
            budget=self._budget,
            can_resume=job.saves,
            must_stop=any(report.told_to_stop for report in reports) or time.time() > job.stop_time,
            torchrun_restarts_left=torchrun_restarts_left(),
            has_own_loss=job.has_own_loss,
        )
        verdict = decide(diagnosis, self._faults_of(self._launch.name), circumstances)
        if verdict.outcome != "refused":
            self._record(fault)
        if verdict.outcome in ("restart", "stopped", "requeue"):
            self._announce(f"warning: {verdict.message}")
        return self._conclude(verdict)

    def _conclude(self, verdict: Verdict) -> Verdict:
        """If the verdict ends the job, say so in its folder and to its trackers."""
        ending = _ENDING_OF_OUTCOME.get(verdict.outcome)
        if ending is None or not self._decides:
            return verdict

        if verdict.outcome in ("refused", "failed"):
            with contextlib.suppress(OSError):
                error_file(self._job.logs).write_text(verdict.message, "utf-8")
        if verdict.outcome == "requeue" and os.environ.get(REQUEUE_FILE):
            with contextlib.suppress(OSError):
                Path(os.environ[REQUEUE_FILE]).touch()

        error = self._callbacks.error
        if error is not None:
            self._end("failed", f"a callback raised {type(error).__name__}")
        else:
            self._end(ending, "" if ending == "finished" else verdict.message)
        return verdict

    def _end(self, ending: Ending, message: str) -> None:
        if self._decides and self._job.training:
            self._write_status(ending, message)
            self._job.close_loggers(ending, _say)

    def _raise(self, verdict: Verdict) -> None:
        """Raise the error that the verdict stands for, unless the job has finished."""
        if verdict.outcome == "finished":
            return
        if verdict.outcome in ("stopped", "requeue"):
            raise StoppedError("the run saved and stopped early. The same call resumes it")
        error = InputError(verdict.message) if verdict.outcome == "refused" else GRPOError(verdict.message)
        error.is_echo = not self._decides
        raise error

    def _faults_of(self, launch: str) -> list[Fault]:
        """Those that have ended the launch's ranks."""
        return [fault for fault in read_faults(self._job.output_dir) if fault.launch == launch and fault.kind != "slow"]

    def _record(self, fault: Fault) -> None:
        fault.launch = self._launch.name
        if self._decides and self._job.training:
            record_fault(self._job.output_dir, fault)

    def _announce(self, text: str) -> None:
        if self._decides:
            _say(text)

    def _keep_status_fresh(self) -> None:
        if self._job.training and time.monotonic() - self._status_time > _STATUS_SECONDS:
            self._status_time = time.monotonic()
            self._write_status("running", "")

    def _write_status(self, state: Literal["running"] | Ending, message: str) -> None:
        job = self._job
        report = self._first_report or RankReport(rank=0, node="")
        status = RunStatus(
            state=state,
            time=time.time(),
            node=node_name(),
            pid=os.getpid(),
            slurm_job=os.environ.get("SLURM_JOB_ID", ""),
            launch=self._launch.name,
            step=report.beat.step,
            steps=report.beat.steps,
            phase=report.beat.phase,
            phase_seconds=report.phase_seconds,
            deadline=job.deadline if math.isfinite(job.deadline) else None,
            message=message,
        )
        write_status(job.output_dir, status)


def _has_first_cause(reports: list[RankReport]) -> bool:
    """Whether a rank has failed by itself, and not because another has."""
    return any(report.has_failed and (report.error is None or report.error.kind != "echo") for report in reports)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The console may be gone.
        print(printable(text), file=sys.stderr, flush=True)
