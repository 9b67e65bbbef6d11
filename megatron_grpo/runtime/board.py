"""Where the launchers of a job leave each other notes: under srun or torchrun, each rank has a launcher of its own.

They may be on different nodes, and a fault takes the ranks' connections with it, so the notes are files in the run's
folder. A launcher that has all of the job's ranks needs no board.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from megatron_grpo.runtime.ranks import RankReport
from megatron_grpo.runtime.restarts import Verdict

_POLL_SECONDS = 0.05
_SLOWEST_POLL_SECONDS = 1.0
_ALARM = "alarm"
_VERDICT = "verdict"
_SURVEY = "survey-"
_LAST_REPORTS = "reports"


class Board:
    """The notes of one attempt. A note that cannot be written, as on a full disk, is one that the others miss."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self._folder = folder
        self._rank = rank
        self._size = size
        self._last_look = 0.0
        self._surveys: set[str] = set()
        with contextlib.suppress(OSError):
            (folder / _LAST_REPORTS).mkdir(parents=True, exist_ok=True)

    def look(self, own: RankReport) -> bool:
        """Answer any new survey. Returns whether a launcher has raised the alarm. It looks once a second."""
        if time.monotonic() - self._last_look < _SLOWEST_POLL_SECONDS:
            return False
        self._last_look = time.monotonic()

        names = _names(self._folder)
        for name in names - self._surveys:
            if name.startswith(_SURVEY):
                self._surveys.add(name)
                _post(self._folder / name / str(self._rank), own)
        return _ALARM in names or _VERDICT in names

    def survey(self, own: RankReport, seconds: float) -> list[RankReport]:
        """Ask for a report on each rank, while all go on."""
        folder = self._folder / f"{_SURVEY}{len(self._surveys)}"
        self._surveys.add(folder.name)
        with contextlib.suppress(OSError):
            folder.mkdir()
        reports = self._gather(folder, own, lambda: seconds)
        shutil.rmtree(folder, ignore_errors=True)
        return reports

    def raise_alarm(self) -> None:
        """Have all launchers end their ranks."""
        with contextlib.suppress(OSError):
            (self._folder / _ALARM).touch()

    def post_last_report(self, own: RankReport) -> bool:
        """Call once the rank is dead. Returns whether the note could be written."""
        return _post(self._folder / _LAST_REPORTS / str(self._rank), own)

    def last_reports(self, own: RankReport, patience: Callable[[], float]) -> list[RankReport]:
        """Those of all launchers that post one within `patience()` seconds."""
        return self._gather(self._folder / _LAST_REPORTS, own, patience)

    def post_verdict(self, verdict: Verdict, readers: int) -> None:
        """Tell the others, wait until that many have read it, and remove the board."""
        reports = self._folder / _LAST_REPORTS
        posted = len(_names(reports))
        if _post(self._folder / _VERDICT, verdict):
            all_have_read = _wait(lambda: len(_names(reports)) <= posted - readers, lambda: 30.0)
            if not all_have_read or readers < self._size - 1:  # A launcher that is late must still find it.
                return
        shutil.rmtree(self._folder, ignore_errors=True)

    def await_verdict(self, patience: Callable[[], float]) -> Verdict | None:
        """None if none comes within `patience()` seconds."""
        if not _wait(lambda: _VERDICT in _names(self._folder), patience):
            return None
        verdict = msgspec.json.decode((self._folder / _VERDICT).read_bytes(), type=Verdict)
        (self._folder / _LAST_REPORTS / str(self._rank)).unlink(missing_ok=True)  # That says that it was read.
        return verdict

    def _gather(self, folder: Path, own: RankReport, patience: Callable[[], float]) -> list[RankReport]:
        reports = {own.rank: own}

        def has_all() -> bool:
            for name in _names(folder):
                if name.isdecimal() and int(name) not in reports:
                    with contextlib.suppress(FileNotFoundError):
                        reports[int(name)] = msgspec.json.decode((folder / name).read_bytes(), type=RankReport)
            return len(reports) == self._size

        _wait(has_all, patience)
        return [reports[rank] for rank in sorted(reports)]


def _post(path: Path, note: Any) -> bool:
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.write_bytes(msgspec.json.encode(note))
        draft.replace(path)
    except OSError:
        return False
    return True


def _names(folder: Path) -> set[str]:
    """NFS lists a folder afresh, whereas it may remember for a minute that one file was absent."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def _wait(is_done: Callable[[], bool], patience: Callable[[], float]) -> bool:
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited > patience():
            return False
        time.sleep(min(_POLL_SECONDS + waited / 10, _SLOWEST_POLL_SECONDS))
    return True
