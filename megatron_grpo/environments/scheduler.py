"""The conversations under way on a replica's first rank."""

from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_grpo.data.rows import Row
from megatron_grpo.environments.conversation import Conversation, ConversationLimits, Outcome, Script
from megatron_grpo.environments.pool import PartnerPool, StartAgainError
from megatron_grpo.environments.turns import LimitedTurn, TurnLimits, TurnReader
from megatron_grpo.records import FinishReason, Group, Turn

# Names one completion: its group's position, and its own number in that group.
Place = tuple[int, int]


@dataclass(frozen=True)
class Conversations:
    """What all of a replica's conversations share, in training and in evaluation."""

    pool: PartnerPool
    reader: TurnReader
    max_length: int
    max_turns: int

    def script(self, key: str, row: Row, group: Group, member: int, max_tokens: int) -> Script:
        """Begin the conversation of one of a group's completions. `key` names it in the pool."""
        limits = ConversationLimits(self.max_turns, max_tokens, self.max_length)
        conversation = Conversation(row, group, group.completions[member], self.reader, limits)
        return conversation.play(self.pool.partner(key, conversation))


class NextTurn(NamedTuple):
    """From a replica's first rank to all its ranks: a conversation goes on with a turn, or has ended."""

    position: int
    member: int
    turn: Turn | None
    finish_reason: FinishReason | None = None
    limits: TurnLimits = TurnLimits()
    starts_again: bool = False
    """In place of either, all that it has so far is thrown away."""


class ConversationScheduler:
    """Runs many conversations on the thread that steps the engine, so that none has to wait for another's partner.

    Each runs until it waits for its partner or for the model. The turns that they ask for are collected, as all ranks
    of the replica must give them to the engine at the same step.
    """

    def __init__(self, conversations: Conversations, name: str, max_tokens: int) -> None:
        """`name` tells these conversations from those of other schedulers in the same pool."""
        self._conversations = conversations
        self._name = name
        self._max_tokens = max_tokens
        self._scripts: dict[Place, Script] = {}
        self._next_turns: list[NextTurn] = []
        self._failures: dict[Place, str] = {}
        self.awaited: dict[Place, Future[Any]] = {}
        """For each conversation that waits for its partner, the answer to come."""

    def begin(self, place: Place, row: Row, group: Group) -> None:
        _, member = place
        self._scripts[place] = self._conversations.script(self._key(place), row, group, member, self._max_tokens)
        self.go_on(place, None)

    def go_on(self, place: Place, result: Any) -> None:
        """Give a conversation what it has waited for, and run it until it waits again or ends."""
        position, member = place
        try:
            needed = self._scripts[place].send(result)
        except StartAgainError:
            self._start_again(place)
            return
        except StopIteration as end:
            outcome: Outcome = end.value
            del self._scripts[place]
            if outcome.failure is not None:
                self._failures[place] = outcome.failure
            self._next_turns.append(NextTurn(position, member, None, outcome.finish_reason))
            return

        if isinstance(needed, LimitedTurn):
            self._next_turns.append(NextTurn(position, member, needed.turn, limits=needed.limits))
        else:
            self.awaited[place] = needed

    def settle(self, seconds: float) -> bool:
        """Run all conversations until none waits for its partner, in an order that does not depend on timing.

        Returns False if a partner takes longer than `seconds`. A later call goes on from there.
        """
        while self.awaited:
            if wait(self.awaited.values(), seconds).not_done:
                return False
            self._go_on_with(sorted(self.awaited))
        return True

    def next_turns(self) -> list[NextTurn]:
        """The turns and endings since the last call."""
        while True:
            ready = sorted(place for place, future in self.awaited.items() if future.done())
            if not ready:
                break
            self._go_on_with(ready)

        next_turns = self._next_turns
        self._next_turns = []
        return next_turns

    def failure(self, place: Place) -> str | None:
        """Why a conversation has failed, if it has."""
        return self._failures.get(place)

    def drop(self, place: Place) -> None:
        """Forget a conversation, whether it has ended or not."""
        self._failures.pop(place, None)
        self._conversations.pool.forget_new_starts(self._key(place))
        self._next_turns = [turn for turn in self._next_turns if (turn.position, turn.member) != place]
        self.awaited.pop(place, None)
        if place in self._scripts:
            del self._scripts[place]
            self._conversations.pool.discard(self._key(place))

    def _go_on_with(self, answered: list[Place]) -> None:
        for place in answered:
            future = self.awaited.pop(place)
            if isinstance(future.exception(), StartAgainError):
                self._start_again(place)
            else:
                self.go_on(place, future.result())

    def _start_again(self, place: Place) -> None:
        position, member = place
        del self._scripts[place]
        self._conversations.pool.discard(self._key(place))
        self._next_turns.append(NextTurn(position, member, None, starts_again=True))

    def _key(self, place: Place) -> str:
        return f"{self._name}/{place}"
