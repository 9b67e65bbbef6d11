"""Run the controller and the replicas together, so that every rank's copy of the controller decides alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron_grpo.parallel.world import World, as_tensor, from_frame, to_frame
from megatron_grpo.rollout.engine.replica import Replica
from megatron_grpo.rollout.environments.scheduler import NextTurn
from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.messages import Status
from megatron_grpo.serialization import decode_msgpack, encode_message

# A status travels in a frame of fixed size. Reports that do not fit wait for the next one.
_MAX_REPORTS = 32
_CLASSIFIED_SHARE = 1 / 8
_Check = Callable[[], bool]
_News = tuple[list[Status] | None, list[NextTurn]]


def _time_to_classify(statuses: list[Status], alone: bool) -> bool:
    """All engines stand still for the reward models. So wait for a batch, unless a replica has nothing else to do."""
    if any(status.unclassified and not status.load for status in statuses):
        return True
    return not alone and sum(_CLASSIFIED_SHARE * status.load - status.unclassified for status in statuses) < 0


@dataclass
class Times:
    """Seconds of generating one batch: all, those in the engine, and those in the controller."""

    whole: float = 0.0
    working: float = 0.0
    deciding: float = 0.0


class Coordinator:
    """All-gathers the replicas' statuses in the background, while the engines go on.

    A replica is a run of consecutive ranks, as in vLLM. Its first rank leads: it takes part in the
    exchange, and tells the others before each engine step whether news came, so all act at the same step.
    In `lockstep`, every engine step waits for the rewards and the exchange, so timing decides nothing.
    """

    def __init__(self, world: World, replica_size: int, lockstep: bool) -> None:
        self._lockstep = lockstep
        self.replica, self.replicas = world.rank // replica_size, world.size // replica_size
        self._leader = self.replica * replica_size
        self.leads = world.rank == self._leader
        self._leaders = dist.new_group(list(range(0, world.size, replica_size)), world.timeout, "gloo")
        self._members = None
        if replica_size > 1:
            self._members, _ = dist.new_subgroups(replica_size, timeout=world.timeout, backend="gloo")
        self._frames = [to_frame(None) for _ in range(self.replicas)]
        self._exchange: dist.Work | None = None

    def generate(
        self, controller: Controller, replica: Replica, times: Times, called: _Check = bool, alone: bool = False
    ) -> None:
        """Run until the controller has its batch, or the first rank is `called`.

        `alone`, each replica has a controller of its own, which knows no other replica. Afterwards it must go on
        calling `replica.classify` for as long as any other needs that.
        """
        entered = time.perf_counter()
        while True:
            own: _News = (None, [])
            if self._lockstep and not alone:
                replica.classify()
            if self.leads:
                own = self._poll(replica, called, alone), replica.next_turns(self._lockstep)
            statuses, next_turns = self._relay(own)
            start = time.perf_counter()
            orders = [] if statuses is None else controller.advance(statuses)
            decided = time.perf_counter()
            for next_turn in next_turns:
                replica.take(next_turn)
            for order in orders:
                if alone or order.replica == self.replica:
                    replica.follow(order)
            if statuses and _time_to_classify(statuses, alone):
                replica.classify()
            if controller.done:
                replica.pause()
            elif replica.busy:
                stepping = time.perf_counter()
                replica.step()
                times.working += time.perf_counter() - stepping
            times.deciding += decided - start
            if controller.done or (statuses and statuses[0].called):
                times.whole += time.perf_counter() - entered
                return

    def _poll(self, replica: Replica, called: _Check, alone: bool) -> list[Status] | None:
        """All replicas' statuses if an exchange has ended. Only a replica with nothing to generate waits for it."""
        if self._exchange is None:
            status = replica.status(_MAX_REPORTS, self._lockstep)
            status.called = called()
            if alone or self.replicas == 1:
                return [status]
            self._exchange = dist.all_gather(self._frames, to_frame(status), self._leaders, async_op=True)
        assert self._exchange is not None
        if replica.busy and not self._lockstep and not self._exchange.is_completed():
            return None
        self._exchange.wait()
        self._exchange = None
        return [from_frame(frame, Status) for frame in self._frames]

    def _relay(self, news: _News) -> _News:
        """Broadcast the leader's news within its replica."""
        if self._members is None:
            return news
        message = encode_message(news) if any(news) else b""
        size = torch.tensor(len(message))
        dist.broadcast(size, self._leader, self._members)
        if not size:
            return news
        content = as_tensor(message.ljust(int(size)))
        dist.broadcast(content, self._leader, self._members)
        return decode_msgpack(content.numpy().data, type=_News)
