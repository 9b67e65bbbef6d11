"""Where the ranks that generate learn of each other's outages, tell the user, and decide together to give up."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_grpo.errors import AbandonedError, InputError
from megatron_grpo.parallel.world import World
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.outages import OutageReport, Outages

MEETING_SECONDS = 1.0
_LATE_FAILURE_SECONDS = 60.0


class _RankNews(NamedTuple):
    outages: list[OutageReport]
    stop_cause: str | None
    error: str | None
    wrong_input: bool


class OutageWatch:
    """Every wait for a reward or a partner ends after a moment in a meeting of all ranks, and then goes on.

    So no rank stands in a collective for as long as an outage lasts, where it would time out or pass for stuck.
    """

    def __init__(
        self,
        world: World,
        wait_minutes: float,
        stop_cause: Callable[[], str | None],
        notify: Callable[[str], None],
        on_waiting: Callable[[], None],
    ) -> None:
        """`stop_cause` says why the job cannot wait. All ranks call `on_waiting` together, about once a second."""
        self.outages = Outages()
        self._world = world
        self._wait_minutes = wait_minutes
        self._stop_cause = stop_cause
        self._notify = notify
        self._on_waiting = on_waiting
        self._announced: dict[str, float] = {}
        """The services that the user knows to be down, each with the seconds that this has lasted."""
        self._back_since: dict[str, float] = {}

    def wait_for(self, is_ready: Callable[[float], bool]) -> None:
        """Return once `is_ready` holds on all ranks. It may block for the seconds that it is given."""
        while self.meet(waiting=not is_ready(MEETING_SECONDS)):
            pass

    def meet(self, waiting: bool) -> bool:
        """A collective. Returns whether any rank is `waiting`, or raises `AbandonedError` on all of them."""
        activity.advance()
        flags = torch.tensor([waiting, self.outages.has_news], dtype=torch.uint8)
        if self._world.size > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._world.host_group)
        any_waiting, any_news = flags.bool().tolist()

        if any_news:
            self._share_news()
        if any_waiting or any_news:
            self._on_waiting()
        return any_waiting

    def _share_news(self) -> None:
        error = self.outages.error
        own = _RankNews(
            outages=self.outages.take_news(),
            stop_cause=self._stop_cause(),
            error=str(error) if error else None,
            wrong_input=isinstance(error, InputError),
        )
        by_rank = self._world.all_gather_object(own, _RankNews)
        reports = [report for news in by_rank for report in news.outages]
        under_way = [report for report in reports if not report.is_over]
        self._announce(reports, still_down={report.service for report in under_way})

        for news in by_rank:
            if news.error is not None:
                raise AbandonedError(news.error, resumable=False, wrong_input=news.wrong_input)
        if not under_way:
            return

        longest = max(under_way, key=lambda report: report.seconds)
        outage = f"{longest.service} has been down for {_duration(longest.seconds)} ({longest.problem})"
        for news in by_rank:
            if news.stop_cause:
                raise AbandonedError(f"{news.stop_cause} and {outage}", resumable=True)
        if longest.seconds >= 60 * self._wait_minutes:
            raise AbandonedError(f"{outage}, which is over scoring.outage_minutes", resumable=True)

    def _announce(self, reports: list[OutageReport], still_down: set[str]) -> None:
        """Say once for the whole job that a service is down, and once that it is back."""
        for report in reports:
            if report.service in self._announced:
                self._announced[report.service] = max(self._announced[report.service], report.seconds)
            # A call that stalled in one outage may fail only after others have found that outage over.
            elif report.since > self._back_since.get(report.service, 0.0) or report.seconds > _LATE_FAILURE_SECONDS:
                self._announced[report.service] = report.seconds
                self._announce_start(report)

        for service in sorted(self._announced.keys() - still_down):
            self._notify(f"After {_duration(self._announced.pop(service))}, {service} is back.")
            self._back_since[service] = time.time()

    def _announce_start(self, report: OutageReport) -> None:
        message = f"{report.service} is down: {report.problem}"
        action = f"The run waits for up to {self._wait_minutes:g} min (scoring.outage_minutes)"
        self._notify(f"warning: {message}. {action}, and no completion fails for it.")
        if self._world.rank == 0:
            activity.note_fault("outage", message, f"{action}.")


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
