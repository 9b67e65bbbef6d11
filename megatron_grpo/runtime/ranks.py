"""A launcher's own ranks: start them, watch them from outside, and see that none outlives it."""

import contextlib
import os
import re
import signal
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from subprocess import Popen

import msgspec

from megatron_grpo.errors import StoppedError
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.children import ChildProcesses, process_state
from megatron_grpo.runtime.faults import node_name
from megatron_grpo.runtime.heartbeat import BEAT_SECONDS, STACK_SIGNAL, Beat, RankFiles
from megatron_grpo.runtime.placement import child_variables
from megatron_grpo.runtime.rank_error import RankError, rank_log

# A rank with one of these has finished, or has saved and stopped.
ORDERLY_STATUSES = (0, StoppedError.exit_status)
# A rank that is stopped, or that has done its work and only shuts down, gets no longer than this.
_SHORT_TIMEOUT_SECONDS = 60
# The launcher itself may have been suspended with its ranks, or in a callback. A longer gap counts as this much.
_LONGEST_GAP_SECONDS = 2.0
_INQUIRY_SECONDS = 3.0
_KILL_SECONDS = 45


class RankReport(msgspec.Struct, kw_only=True):
    """What a launcher knows of one of its ranks."""

    rank: int
    node: str
    beat: Beat = msgspec.field(default_factory=Beat)
    """Its latest."""
    exit_status: int | None = None
    """None while it runs. A negative number is the signal that killed it."""
    error: RankError | None = None
    killed_for_memory: bool = False
    """The kernel has killed a process for lack of memory, just as this one died of SIGKILL."""
    is_stopped: bool = False
    """By a signal such as SIGSTOP."""
    silent_seconds: float = 0.0
    """Since its last beat."""
    still_seconds: float = 0.0
    """Since it last made progress."""
    phase_seconds: float = 0.0
    stack: str = ""
    """Of its main thread, if the launcher has asked."""
    survived_kill: bool = False
    """As a process does that hangs in a driver or a file system."""
    told_to_stop: bool = False
    """Its launcher has got a signal to save and stop."""

    @property
    def has_failed(self) -> bool:
        return self.error is not None or self.exit_status not in (None, *ORDERLY_STATUSES)


class _Rank:
    """One child process, and the report that is kept on it."""

    def __init__(self, rank: int, process: Popen[bytes], files: RankFiles) -> None:
        self.process = process
        self.files = files
        self.report = RankReport(rank=rank, node=node_name())

    def update(self, seconds: float) -> None:
        """Look at the process, that many seconds after the last look."""
        report = self.report
        report.exit_status = self.process.poll()
        if report.error is None and self.files.error.exists():
            report.error = msgspec.json.decode(self.files.error.read_bytes(), type=RankError)

        beat = self.files.read_beat() or report.beat
        report.silent_seconds = report.silent_seconds + seconds if beat.number == report.beat.number else 0.0
        report.still_seconds = report.still_seconds + seconds if beat.progress == report.beat.progress else 0.0
        report.phase_seconds = report.phase_seconds + seconds if beat.phase_start == report.beat.phase_start else 0.0
        report.beat = beat
        report.is_stopped = report.exit_status is None and process_state(self.process.pid) == "frozen"


class LocalRanks:
    """Runs `python -m module FOLDER RANK LAUNCHER_PID` for each of these ranks. Call `kill` in any case."""

    def __init__(self, module: str, folder: Path, ranks: Sequence[int], logs: Path, timeout: float) -> None:
        """`folder` is private to the launcher. `timeout` is how long a rank may stand still."""
        self._module = module
        self._folder = folder
        self._numbers = ranks
        self._logs = logs
        self._timeout = timeout
        self._group = ChildProcesses()
        self._ranks: list[_Rank] = []
        self._last_look = time.monotonic()
        self._oom_kills = deque([_oom_kills()], maxlen=40)
        """The kernel's count at the latest looks. A large process takes seconds to die."""

    @property
    def reports(self) -> list[RankReport]:
        return [rank.report for rank in self._ranks]

    def start(self) -> None:
        environment = child_variables()
        threads_per_rank = max(1, len(os.sched_getaffinity(0)) // len(self._numbers))
        environment.setdefault("OMP_NUM_THREADS", str(threads_per_rank))
        for number in self._numbers:
            files = RankFiles(self._folder, number)
            files.create()
            process = self._group.start(self._module, (self._folder, number), environment)
            self._ranks.append(_Rank(number, process, files))

    def update(self) -> None:
        """Bring the reports up to date. Between beats, this only sees whether a rank has ended."""
        now = time.monotonic()
        one_has_ended = any(rank.process.poll() != rank.report.exit_status for rank in self._ranks)
        if now - self._last_look < BEAT_SECONDS and not one_has_ended:
            return

        seconds = min(now - self._last_look, _LONGEST_GAP_SECONDS)
        self._last_look = now
        self._oom_kills.append(_oom_kills())
        for rank in self._ranks:
            if rank.report.exit_status is not None:
                continue
            rank.update(seconds)
            if rank.report.exit_status == -signal.SIGKILL:
                rank.report.killed_for_memory = self._oom_kills[-1] > self._oom_kills[0]

    @property
    def have_ended(self) -> bool:
        return all(report.exit_status is not None for report in self.reports)

    @property
    def in_trouble(self) -> bool:
        """Whether a rank has failed, or has stood still for too long."""
        return any(report.has_failed or self._is_stuck(report) for report in self.reports)

    def send_signal(self, number: int) -> None:
        """To one rank, which tells the others."""
        for rank in self._ranks:
            if rank.process.poll() is None:
                rank.process.send_signal(number)
                return

    def inquire(self) -> None:
        """Add the stack and the unfinished collectives of each rank that runs to its report, and to its log.

        A stopped rank must be woken for that, so call this only when the ranks are about to be killed.
        """
        running = [rank for rank in self._ranks if rank.report.exit_status is None and rank.report.error is None]
        for rank in running:
            with contextlib.suppress(OSError):
                rank.files.inquiry.touch()

        # The ranks that wait answer first, since waking a stopped rank may end their wait.
        awake = [rank for rank in running if not rank.report.is_stopped]
        stopped = [rank for rank in running if rank.report.is_stopped]
        for ranks in (awake, stopped):
            for rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    rank.process.send_signal(STACK_SIGNAL)
                    rank.process.send_signal(signal.SIGCONT)
            self._collect_answers(ranks)

    def kill(self) -> None:
        """End all ranks, and what they have started."""
        self._group.kill(patience=_KILL_SECONDS)
        for rank in self._ranks:
            rank.report.survived_kill = rank.process.poll() is None
            rank.files.close()

    def _is_stuck(self, report: RankReport) -> bool:
        if report.exit_status is not None:
            return False
        if report.is_stopped:
            return report.silent_seconds > min(self._timeout, _SHORT_TIMEOUT_SECONDS)
        if any(each.beat.ending for each in self.reports):  # The job only shuts down.
            return report.still_seconds > _SHORT_TIMEOUT_SECONDS
        if report.beat.phase == activity.START_UP:  # Loading one library may take longer than a short timeout.
            return report.still_seconds > max(self._timeout, _SHORT_TIMEOUT_SECONDS)
        return report.still_seconds > self._timeout

    def _collect_answers(self, ranks: list[_Rank]) -> None:
        deadline = time.monotonic() + _INQUIRY_SECONDS
        unanswered = list(ranks)
        while unanswered and time.monotonic() < deadline:
            time.sleep(0.05)
            for rank in list(unanswered):
                beat = rank.files.read_beat()
                if beat is not None and beat.collectives is not None:
                    if not rank.report.is_stopped:  # Once woken, it has gone on to other collectives.
                        rank.report.beat.collectives = beat.collectives
                    unanswered.remove(rank)
                elif rank.process.poll() is not None:
                    unanswered.remove(rank)

        for rank in ranks:
            with contextlib.suppress(OSError):
                stacks = rank.files.stack.read_text(errors="replace").strip()
                # faulthandler lists the oldest thread last, under a line with its number.
                rank.report.stack = stacks.rpartition("\n\n")[2].partition("\n")[2]
                with rank_log(self._logs, rank.report.rank).open("a") as log:
                    print("The launcher ends this rank. Its threads and unfinished collectives:", file=log)
                    print(stacks, *(rank.report.beat.collectives or ()), sep="\n", file=log)


def _oom_kills() -> int:
    """The processes that this node's kernel has killed for lack of memory, also within a control group's limit."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:  # Some containers hide it.
        return 0
    return int(found[1]) if found else 0
