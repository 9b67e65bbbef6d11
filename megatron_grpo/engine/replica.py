"""One engine replica's work: follow the controller's orders, have what finishes scored, and report."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

from megatron_grpo.data.rows import Row
from megatron_grpo.engine.guests import Guests
from megatron_grpo.engine.prompts import PromptEncoder
from megatron_grpo.engine.request import Decoding, Generated, StopStrings
from megatron_grpo.engine.resources import RolloutResources
from megatron_grpo.engine.scoring import GroupScorer
from megatron_grpo.environments.scheduler import ConversationScheduler, NextTurn, Place
from megatron_grpo.environments.turns import TurnLimits, forked
from megatron_grpo.records import NO_IDS, Completion, FinishReason, Group, TokenData
from megatron_grpo.runtime.causes import Tally
from megatron_grpo.sampling.messages import Cache, Order, Report, Status

_IDLE_WAIT_SECONDS = 0.02
_CACHED_STOP_STRINGS = 64


@dataclass(frozen=True)
class Task:
    """What to generate: training's groups, evaluation's, or the continuations that estimate values."""

    rows: Sequence[Row]
    decoding: Decoding
    seed: str
    judge: Callable[[int, Group], Report]
    """Gives the verdict on the scored group at a position."""
    max_steps: int
    """Of the run, for reward functions."""
    prefixes: Sequence[TokenData] = ()
    """For each row, tokens with which its completions begin."""


class Replica:
    """The groups that one engine replica holds for a task, from the controller's order until they are released.

    All ranks of a replica generate in lockstep, so each has the same groups and gives its engine the same requests.
    Only the first scores, talks to environments, and reports. A completion that has not ended is running in the engine,
    between two turns, away in another replica, or else paused, as a partial rollout.
    """

    def __init__(self, task: Task, resources: RolloutResources) -> None:
        self.task = task
        self.resources = resources
        self.groups: dict[int, Group] = {}
        """By their position in the controller's order of issue."""
        self.rows: dict[int, Row] = {}
        """Each group's row, by the same."""
        self._engine = resources.engine
        self._prompts = PromptEncoder(resources.tokenizer)
        self._steps_done = 0

        self._running: dict[str, Place] = {}
        """By the name of each one's request to the engine."""
        self._between_turns: set[Place] = set()
        """Conversations that wait for their partner."""
        self._away: set[Place] = set()
        """Members of split groups that another replica writes, or that have no replica yet."""
        self._guests = Guests()

        self._turn_limits: dict[Place, TurnLimits] = {}
        """Of each conversation's latest turn. They hold when it goes on after a weight sync."""
        make_stop_strings = functools.partial(StopStrings, decode=resources.tokenizer.decode)
        self._stop_strings = functools.lru_cache(_CACHED_STOP_STRINGS)(make_stop_strings)
        self._scheduler = None
        if resources.conversations is not None:
            self._scheduler = ConversationScheduler(resources.conversations, task.seed, task.decoding.max_tokens)
        self._scorer = GroupScorer(self.groups, resources, task.max_steps, self._scheduler)

        self._tokens_reported = self._engine.tokens_written
        self._finished = 0
        """Completions since the last status."""

    @property
    def busy(self) -> bool:
        """Whether the engine has requests."""
        return bool(self._running or self._guests)

    def resume(self, steps_done: int) -> None:
        """Go on with the partial rollouts, under the weights that the engine has now."""
        self._steps_done = steps_done
        # A run that is resumed from a checkpoint has no counts from before it, and must admit groups alike.
        self._restart_counts()

        under_way = {*self._running.values(), *self._between_turns, *self._away}
        for position, group in sorted(self.groups.items()):
            for member, completion in enumerate(group.completions):
                if completion.finish_reason is None and (position, member) not in under_way:
                    self._submit((position, member))

    def adopt(self, position: int, prompt: int, group: Group, steps_done: int) -> None:
        """Take a group from a checkpoint. Awaited scores are asked for again, and open conversations start again."""
        self.groups[position] = group
        self.rows[position] = self.task.rows[prompt]
        self._steps_done = steps_done
        group.settle_failures()
        # No token of the group may be among these, whether the earlier job's engine has sampled it or this one will.
        group.suppressed_ids = [token for token in group.suppressed_ids if token in self._engine.suppressed_ids]

        for member, completion in enumerate(group.completions):
            if self.resources.multi_turn and not completion.finish_reason:
                self._begin_anew((position, member))
        self._scorer.submit_if_finished(position, self.rows[position], steps_done)

    def pause(self) -> None:
        """Empty the engine. Unfinished completions keep their tokens, as partial rollouts."""
        for generated in self._engine.abort():
            self._receive(generated)

    def step(self) -> None:
        """Run one step of the engine, and take in what has finished."""
        for generated in self._engine.step():
            self._receive(generated)

    def follow(self, order: Order) -> None:
        """Start the completions that the controller has ordered from this replica."""
        if order.home is not None:
            self._write_split_member(order, order.home)
            return

        if order.position not in self.groups:
            row = self.task.rows[order.prompt]
            # A conversation's prompt is known only after its environment's reset.
            group = Group(0, NO_IDS, []) if self.resources.multi_turn else self._prompts.new_group(row)
            group.suppressed_ids = self._engine.suppressed_ids
            self.rows[order.position] = row
            self.groups[order.position] = group

        for _ in range(order.count):
            place = self._add_member(order.position)
            if self.task.prefixes:
                self._completion(place).extend(self.task.prefixes[order.prompt])
            if self.resources.multi_turn:
                self._begin_conversation(place)
            else:
                self._submit(place)
        for _ in range(order.later):
            self._away.add(self._add_member(order.position))

    def take_parcels(self) -> dict[int, list[Generated]]:
        """What this replica has written for the groups of others, by the replica to send it to."""
        return self._guests.take_parcels()

    def unpack(self, parcel: list[Generated]) -> None:
        """Take in what another replica wrote for this one's groups. What it had to abort goes on here."""
        for generated in parcel:
            place = _place_of(generated.request)
            self._away.remove(place)
            self._extend(place, generated)
            if not generated.finish_reason:
                self._submit(place)

    def settle(self, seconds: float) -> bool:
        """Wait for all rewards and partners. Returns False if one of them takes longer than `seconds`."""
        with self.resources.outages.keeping_errors():
            if self._scheduler is not None and not self._scheduler.settle(seconds):
                return False
        return not wait(self._scorer.pending.values(), seconds).not_done

    def next_turns(self) -> list[NextTurn]:
        """On the first rank, the conversations that go on or have ended. Every rank must then `take` each."""
        if self._scheduler is not None:
            with self.resources.outages.keeping_errors():
                return self._scheduler.next_turns()
        return []

    def take(self, next_turn: NextTurn) -> None:
        """Give a conversation's next turn to the engine, or finish its completion."""
        place = (next_turn.position, next_turn.member)
        self._between_turns.remove(place)
        if next_turn.starts_again:
            self._begin_anew(place)
            return
        turn = next_turn.turn
        if turn is None:
            self._finish(place, next_turn.finish_reason)
            return

        group = self.groups[next_turn.position]
        is_first_turn = turn.start == 0
        if is_first_turn:
            # The first conversation to begin sets the group's prompt. The others share it if they begin with it.
            if len(group.prompt_ids) == 0:
                group.prompt_ids = turn.token_ids
                group.images = turn.images
            turn = forked(0, turn.token_ids, turn.images, group)
        # A first turn that reads just the prompt needs no record.
        if not is_first_turn or len(turn.token_ids) > 0:
            self._completion(place).turns.append(turn)

        self._turn_limits[place] = next_turn.limits
        self._submit(place)

    def status(self, max_reports: int, idle: bool, reserve: int) -> Status:
        """The replica's load, and the verdicts on groups that have been scored since the last call.

        If the engine is `idle`, this waits a moment for a reward or an environment. `reserve` is the controller's.
        """
        if idle:
            self._wait_a_moment()

        reports = []
        with self.resources.outages.keeping_errors():
            for position in self._scorer.ready()[:max_reports]:
                self._scorer.collect(position)
                reports.append(self.task.judge(position, self.groups[position]))

        load = len(self._running) + len(self._between_turns) + len(self._guests)
        return Status(
            load,
            reports,
            unclassified=self._scorer.unclassified,
            cache=self._report_cache(reserve),
            has_parcels=self._guests.parcels_are_due(load),
            has_news=self.resources.outages.has_news,
        )

    def classify(self) -> bool:
        """Run the sharded reward models, with all other ranks. Returns whether any of them had groups waiting."""
        return self._scorer.classify()

    def await_scores(self, positions: Sequence[int], seconds: float) -> bool:
        """Give those of these groups that are being scored their rewards. Returns False after `seconds`."""
        pending = self._scorer.pending
        if wait([pending[position] for position in positions if position in pending], seconds).not_done:
            return False
        with self.resources.outages.keeping_errors():
            for position in positions:
                self._scorer.collect(position)
        return True

    def causes(self, positions: Iterable[int]) -> Tally:
        """Why completions of these groups have failed."""
        return self._scorer.causes(positions)

    def release(self, positions: Iterable[int]) -> None:
        """Forget those of these groups that are here, and end their conversations."""
        for position in positions:
            if position not in self.groups:
                continue
            del self.rows[position]
            group = self.groups.pop(position)
            for member in range(len(group.completions)):
                place = (position, member)
                self._turn_limits.pop(place, None)
                self._between_turns.discard(place)
                self._scorer.forget(place)
                if self._scheduler is not None:
                    self._scheduler.drop(place)

    def _completion(self, place: Place) -> Completion:
        position, member = place
        return self.groups[position].completions[member]

    def _add_member(self, position: int) -> Place:
        completions = self.groups[position].completions
        completions.append(Completion.started())
        return position, len(completions) - 1

    def _begin_conversation(self, place: Place) -> None:
        position, _ = place
        self._between_turns.add(place)
        if self._scheduler is not None:
            self._scheduler.begin(place, self.rows[position], self.groups[position])

    def _begin_anew(self, place: Place) -> None:
        position, member = place
        self.groups[position].completions[member] = Completion.started()
        self._begin_conversation(place)

    def _write_split_member(self, order: Order, home: int) -> None:
        """Start one completion of a split group, which may be this replica's own."""
        place = (order.position, order.member)
        if home == order.replica:
            self._away.remove(place)
            self._submit(place)
        else:
            group = self._prompts.new_group(self.task.rows[order.prompt])
            request = self._add_request(place, group, Completion.started())
            self._guests.admit(request, home)

    def _submit(self, place: Place) -> None:
        """Have the engine go on with a completion of one of this replica's groups."""
        position, _ = place
        request = self._add_request(place, self.groups[position], self._completion(place))
        self._running[request] = place

    def _add_request(self, place: Place, group: Group, completion: Completion) -> str:
        """Ask the engine to continue a completion, as far as every limit allows. Returns the request's name."""
        request = _request_name(place)
        written = len(completion.token_ids)
        turn_start = completion.turns[-1].start if completion.turns else 0
        written_in_turn = written - turn_start
        context = completion.context(group.prompt_ids)

        # Each completion has its own seed, whichever replica samples it, and a new one when it is resumed.
        seed_key = f"{self.task.seed}/{request}/{written}"
        seed = int.from_bytes(hashlib.blake2b(seed_key.encode(), digest_size=7).digest())

        limits = self._turn_limits.get(place, TurnLimits())
        max_tokens = min(self.task.decoding.max_tokens - written, self.resources.max_length - len(context))
        if limits.max_tokens is not None:
            max_tokens = min(max_tokens, limits.max_tokens - written_in_turn)
        decoding = replace(self.task.decoding, max_tokens=max_tokens)
        stop = self._stop_strings(limits.stop) if limits.stop else None

        images = completion.context_images(group.images)
        self._engine.add(request, context, decoding, seed, written_in_turn, stop, images)
        return request

    def _receive(self, generated: Generated) -> None:
        """Take in a request that has left the engine."""
        if generated.request in self._guests:
            self._guests.pack(generated)
        else:
            self._extend(self._running.pop(generated.request), generated)

    def _extend(self, place: Place, generated: Generated) -> None:
        position, _ = place
        generated.add_to(self.groups[position], self._completion(place))
        if not generated.finish_reason:  # It was aborted.
            return

        if self.resources.multi_turn:
            self._between_turns.add(place)
            if self._scheduler is not None:
                self._scheduler.go_on(place, generated.finish_reason)
        else:
            self._finish(place, generated.finish_reason)

    def _finish(self, place: Place, finish_reason: FinishReason | None) -> None:
        position, _ = place
        self._completion(place).finish_reason = finish_reason
        self._finished += 1
        self._scorer.submit_if_finished(position, self.rows[position], self._steps_done)

    def _wait_a_moment(self) -> None:
        """Until a reward or a partner answers, so that an idle replica does not spin."""
        awaited: list[Future[Any]] = list(self._scorer.pending.values())
        if self._scheduler is not None:
            awaited += self._scheduler.awaited.values()
        if awaited:
            wait(awaited, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def _report_cache(self, reserve: int) -> Cache:
        """The cache's state for the controller, which expects each completion to reach `reserve` tokens."""
        room = self._engine.free_cache_tokens()
        for request, written in self._engine.written().items():
            if written < reserve and request in self._running:
                # The engine does not count what a completion wrote before this request.
                written += len(self._completion(self._running[request]).token_ids)
            room -= max(0, reserve - written)
        for place in self._between_turns:  # vLLM counts their blocks as free, but they will be back.
            room -= max(reserve, len(self._completion(place).token_ids))

        prompt_tokens = sum(len(group.prompt_ids) for group in self.groups.values())
        mean_prompt_tokens = prompt_tokens // max(1, len(self.groups))
        cache = Cache(room, mean_prompt_tokens, self._engine.tokens_written - self._tokens_reported, self._finished)
        self._restart_counts()
        return cache

    def _restart_counts(self) -> None:
        self._tokens_reported = self._engine.tokens_written
        self._finished = 0


def _request_name(place: Place) -> str:
    position, member = place
    return f"{position}.{member}"


def _place_of(request: str) -> Place:
    position, member = request.split(".")
    return int(position), int(member)
