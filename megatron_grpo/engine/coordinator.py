"""Run the controller and the replicas together, so that every rank's copy of the controller decides alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_grpo.config.rollout import RolloutConfig
from megatron_grpo.engine.outage_watch import MEETING_SECONDS, OutageWatch
from megatron_grpo.engine.replica import Replica
from megatron_grpo.engine.request import Generated
from megatron_grpo.environments.scheduler import NextTurn
from megatron_grpo.parallel.world import World, as_tensor, from_frame, to_frame
from megatron_grpo.runtime import activity
from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.messages import Status
from megatron_grpo.serialization import decode_msgpack, encode_message

# A status travels in a frame of fixed size. Reports that do not fit wait for the next one.
_MAX_REPORTS = 32
# The sharded reward models run once the completions that wait for them exceed this share of those under way.
_CLASSIFIED_SHARE = 1 / 8
# An expert group agrees on what to do next once in this many steps, which keeps our collectives out of most of them.
_EXPERT_GROUP_STEPS = 4


class _News(NamedTuple):
    """What a replica's leader has learnt since the last engine step, and all its ranks must act on."""

    statuses: list[Status] | None
    """Of all replicas, if an exchange has ended."""
    next_turns: list[NextTurn]


def _time_to_classify(statuses: list[Status]) -> bool:
    """All engines stand still for the reward models. So wait for a batch, unless a replica has nothing else to do."""
    if any(status.unclassified and not status.load for status in statuses):
        return True
    unclassified = sum(status.unclassified for status in statuses)
    load = sum(status.load for status in statuses)
    return unclassified > _CLASSIFIED_SHARE * load


def _never() -> bool:
    return False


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
    In a `deterministic` run, every engine step waits for the rewards and the exchange, so timing decides nothing.

    The replicas of an expert group share each forward pass. So they vote on whether news came and on whether to
    step: one that went on to another collective alone would leave the others waiting for its experts.
    """

    def __init__(self, world: World, rollout: RolloutConfig, watch: OutageWatch) -> None:
        replica_size = rollout.vllm_tensor_parallel_size
        self._world = world
        self.watch = watch
        self._replica_size = replica_size
        self._deterministic = rollout.deterministic
        self.replica = world.rank // replica_size
        """The number of this rank's replica."""
        self.replicas = world.size // replica_size
        self._leader = self.replica * replica_size
        self.leads = world.rank == self._leader

        self._leaders = dist.new_group(list(range(0, world.size, replica_size)), world.timeout, "gloo")
        self._members = None
        """The ranks of this replica, if it has several."""
        if replica_size > 1:
            self._members, _ = dist.new_subgroups(replica_size, timeout=world.timeout, backend="gloo")
        self._peers = None
        """The ranks at this one's place in each replica of its expert group."""
        if rollout.lockstep_replicas > 1:
            # [expert groups, replicas of each, ranks of each]
            ranks = torch.arange(world.size).view(-1, rollout.lockstep_replicas, replica_size)
            peer_ranks = ranks.transpose(1, 2).flatten(0, 1).tolist()
            self._peers, _ = dist.new_subgroups_by_enumeration(peer_ranks, world.timeout, "gloo")

        self._frames = [to_frame(None) for _ in range(self.replicas)]
        """Where the exchange puts each replica's status."""
        self._exchange: dist.Work | None = None

    def generate(
        self, controller: Controller, replica: Replica, times: Times, called: Callable[[], bool] = _never
    ) -> None:
        """Run until the controller has its batch, or the first rank is `called`. The time is added to `times`."""
        entered = time.perf_counter()
        (busy,) = self.vote(replica.busy)
        while True:
            activity.advance()  # An idle replica waits only for calls that have their own limits.
            if self._deterministic:
                replica.classify()
                self.watch.wait_for(replica.settle)

            news = _News(None, [])
            if self.leads:
                statuses = self._poll(replica, controller, called, busy)
                news = _News(statuses, replica.next_turns())
            news = self._relay(news)
            self._act_on(news, controller, replica, times)
            if controller.done:
                replica.pause()
                break

            (busy,) = self.vote(replica.busy)
            if busy:
                times.working += self._step(replica)
            if news.statuses and news.statuses[0].called:
                break
        times.whole += time.perf_counter() - entered

    def generate_alone(self, controller: Controller, replica: Replica) -> None:
        """Generate with a controller for each replica, which knows no other replica. All replicas must call this."""
        is_waiting = True
        while True:
            if is_waiting:
                is_waiting = self._work_alone(controller, replica)
            if self.watch.meet(is_waiting):
                continue
            # The reward models are sharded over all replicas, so one that is done serves the others until they are.
            if not replica.classify():
                return
            is_waiting = True

    def vote(self, *flags: bool) -> list[bool]:
        """For each flag, whether any replica of this expert group has it set."""
        if self._peers is None:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._peers)
        return votes.bool().tolist()

    def _work_alone(self, controller: Controller, replica: Replica) -> bool:
        """Generate until this expert group is done or needs the reward models, or else until it must meet all ranks.

        Returns True in the last case: it has news for them, or waits for a reward.
        """
        (busy,) = self.vote(replica.busy)
        while True:
            activity.advance()
            if self._deterministic and not self._settle_alone(replica):
                return True

            news = _News(None, [])
            if self.leads:
                news = _News([self._status(replica, controller, busy)], [])
            statuses = self._relay(news).statuses
            assert statuses
            for order in controller.advance(statuses):
                replica.follow(order)

            (status,) = statuses
            votes = self.vote(replica.busy, not controller.done, status.unclassified > 0, status.has_news)
            busy, unfinished, unclassified, has_news = votes
            if not unfinished:
                return False
            if busy:
                self._step(replica)
            elif unclassified:
                return False
            if has_news:
                return True

    def _settle_alone(self, replica: Replica) -> bool:
        """Whether all rewards of this expert group have come within a moment, on all of its ranks."""
        is_late = torch.tensor(not replica.settle(MEETING_SECONDS), dtype=torch.uint8)
        if self._members is not None:
            dist.broadcast(is_late, self._leader, self._members)
        (any_late,) = self.vote(bool(is_late))
        return not any_late

    def _act_on(self, news: _News, controller: Controller, replica: Replica, times: Times) -> None:
        for next_turn in news.next_turns:
            replica.take(next_turn)
        if news.statuses is None:
            return
        if any(status.has_news for status in news.statuses):
            self.watch.meet(waiting=False)

        start = time.perf_counter()
        orders = controller.advance(news.statuses)
        times.deciding += time.perf_counter() - start
        for order in orders:
            if order.replica == self.replica:
                replica.follow(order)

        # Both are collectives. Every rank has the same statuses, so all of them enter, or none.
        if any(status.has_parcels for status in news.statuses):
            self._deliver(replica)
        if _time_to_classify(news.statuses):
            replica.classify()

    def _deliver(self, replica: Replica) -> None:
        """Send the completions of split groups from the leaders to all ranks of the replicas that have those groups."""
        parcels = replica.take_parcels()
        if not self.leads:  # Its leader has the same.
            parcels = {}
        outgoing = [parcels.get(rank // self._replica_size, []) for rank in range(self._world.size)]
        for parcel in self._world.all_to_all_object(outgoing, list[Generated]):
            replica.unpack(parcel)

    def _step(self, replica: Replica) -> float:
        """Step the engine. Returns the seconds spent on the replica's own requests, and not on dummy passes."""
        steps = 1 if self._peers is None else _EXPERT_GROUP_STEPS
        working = 0.0
        for _ in range(steps):
            had_work = replica.busy
            start = time.perf_counter()
            replica.step()
            if had_work:
                working += time.perf_counter() - start
        return working

    def _status(self, replica: Replica, controller: Controller, busy: bool) -> Status:
        return replica.status(_MAX_REPORTS, idle=not busy, reserve=controller.reserve)

    def _poll(
        self, replica: Replica, controller: Controller, called: Callable[[], bool], busy: bool
    ) -> list[Status] | None:
        """All replicas' statuses if an exchange has ended. Only an engine that is not `busy` waits for it."""
        if self._exchange is None:
            status = self._status(replica, controller, busy)
            status.called = called()
            if self.replicas == 1:
                return [status]
            self._exchange = dist.all_gather(self._frames, to_frame(status), self._leaders, async_op=True)
        assert self._exchange is not None

        if busy and not self._deterministic:
            (arrived,) = self.vote(self._exchange.is_completed())
            if not arrived:
                return None
        self._exchange.wait()
        self._exchange = None
        return [from_frame(frame, Status) for frame in self._frames]

    def _relay(self, news: _News) -> _News:
        """Broadcast the leader's news within its replica."""
        if self._members is None:
            return news

        # Most steps have no news, and then only the size travels.
        message = b""
        if news.statuses or news.next_turns:
            message = encode_message(news)
        size = torch.tensor(len(message))
        dist.broadcast(size, self._leader, self._members)
        if size == 0:
            return news

        # On the other ranks, the padding makes a buffer of the right size.
        content = as_tensor(message.ljust(int(size)))
        dist.broadcast(content, self._leader, self._members)
        return decode_msgpack(content.numpy().data, type=_News)
