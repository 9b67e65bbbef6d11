"""The caller's callbacks as the ranks see them."""

from dataclasses import dataclass
from pathlib import Path

from megatron_grpo.parallel.world import World
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.events import StepEvent, tell_launcher


@dataclass(frozen=True)
class Callbacks:
    """Takes an event to the callbacks, which run in the launcher's process, and brings their requests to all ranks.

    Under torchrun or srun, each rank has a launcher of its own: a copy of the user's script, with its own callbacks.
    """

    world: World
    launcher: Path | None
    """The folder of a launcher that has callbacks, on the one rank that talks to it."""
    stop_step: int | None = None
    """As in `Job`."""

    def have_stopped(self, steps_done: int) -> bool:
        """Whether any rank's callbacks have ended the run by this step, before a restart."""
        own = self.stop_step is not None and self.stop_step <= steps_done
        return any(self.world.all_gather_object(own, bool))

    def ask(self, event: StepEvent) -> set[str]:
        """What any rank's callbacks ask for. All ranks call this together."""
        requests: set[str] = set()
        if self.launcher is not None:
            with activity.phase("callbacks"):
                requests = tell_launcher(self.launcher, event)
        requests_by_rank = self.world.all_gather_object(requests, set[str])
        return set().union(*requests_by_rank)
