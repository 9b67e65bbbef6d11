"""One agent's rollout: each of its calls is a turn, which extends an earlier one's tokens where it can."""

import functools
import json
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from megatron_grpo.data.messages import Message, is_prefilled, text_of
from megatron_grpo.data.rows import Row
from megatron_grpo.data.template import tool_probe
from megatron_grpo.rollout.environments.agents.pool import AgentPool
from megatron_grpo.rollout.environments.agents.protocol import ChatReply, ChatRequest, Refusal
from megatron_grpo.rollout.environments.agents.session import Call, Ending
from megatron_grpo.rollout.environments.conversation import Script
from megatron_grpo.rollout.environments.turns import Said, TurnReader, forked, new_counts, structured_calls
from megatron_grpo.rollout.records import Completion, FinishReason, Group, Turn
from megatron_grpo.serialization import Ints

_TOKEN_CHARACTERS = 128  # No text has more for each token, so a longer one is refused without being encoded.


class _LimitError(Refusal):
    """The rollout counts as truncated, unless a later call is answered in full."""


class _Answered(NamedTuple):
    """An earlier call."""

    rendered: str
    said: Said
    ids: Ints
    """Its context, and what the model wrote."""
    place: int
    """Of its reply among the messages of a call that extends it."""
    echo: str
    """That message's `_gist`."""


class AgentConversations:
    def __init__(self, pool: AgentPool, turns: TurnReader, max_length: int, max_turns: int) -> None:
        self.pool, self._turns, self._max_length, self._max_turns = pool, turns, max_length, max_turns
        self._reader = functools.lru_cache(64)(self._reader_for)

    def script(self, key: str, row: Row, group: Group, completion: Completion, max_tokens: int) -> Script:
        """Answer the agent's calls until it ends. The caller adds each turn and each reply to `completion`."""
        session, earlier, refusal = self.pool.start(key, row), list[_Answered](), None
        completion.extras, truncated = dict(new_counts()), False
        while isinstance(event := (yield session.next_event()), Call):
            try:
                if len(earlier) == self._max_turns or len(completion.token_ids) >= max_tokens:
                    limits = "environment.max_turns or rollout.max_completion_length"
                    raise _LimitError(f"this rollout has reached {limits}", "rollout_limit_reached")
                reply = yield from self._answer(event.request, earlier, group, completion)
                session.answer(reply)
                truncated = reply.truncated
            except Refusal as error:
                session.answer(refusal := error)
                truncated |= isinstance(error, _LimitError)
        ending: Ending = event
        self.pool.discard(key)
        self.pool.check(ending)
        completion.environment_reward = ending.reward
        # Any agent that raises counts as wrong. One that gives up at a limit is no fault, and does not end the run.
        completion.failed = not earlier or bool(ending.error)
        completion.overran = bool(earlier and ending.error and truncated)
        if completion.failed:
            cause = ending.error or f"the model answered none of its calls: {refusal or 'it made none'}"
            self.pool.note_failure(key, cause)
        if not earlier:  # A completion needs tokens.
            yield Turn(0, np.array(self._turns.tokenizer.encode(row["prompt"]), np.int32), "nothing")
            completion.messages = [{"role": "assistant", "content": ""}]
        return "length" if truncated else "stop"

    def _answer(
        self, request: ChatRequest, earlier: list[_Answered], group: Group, completion: Completion
    ) -> Generator[Turn, FinishReason, ChatReply]:
        reader, messages, rendered = self._render(request, earlier)
        turn = self._next_turn(request.messages, rendered, earlier, group, len(completion.token_ids))
        context = turn.context(completion.context(group.prompt_ids), group.prompt_ids)
        if len(context) >= self._max_length:
            raise self._too_long()
        ending = yield turn
        own, counts = completion.token_ids[turn.start :], completion.extras
        may_call = bool(request.tools) and request.tool_choice != "none" and ending == "stop"
        said = reader.read(own.tolist(), messages, may_call)
        calls = structured_calls(said.reply, int(counts["tools/call_frequency"]))
        counts["tools/call_frequency"] += len(calls)
        if unreadable := sum(bool(call.error) for call in said.reply.calls):  # The agent gets the message as text.
            said, calls = reader.read(own.tolist(), messages, False), []
        counts["tools/failures"] += unreadable
        counts["environment/turns"] += 1
        counts["environment/rows"] += bool(earlier) and turn.follows != "history"

        new = next((n for n in range(len(messages), 0, -1) if messages[n - 1]["role"] == "assistant"), 0)
        message: Message = {"role": "assistant", "content": said.text, **({"tool_calls": calls} if calls else {})}
        completion.messages += [*(messages[new:] if earlier else ()), message]
        whole = said.reply.text if calls else said.content
        place, echo = len(messages) - is_prefilled(messages), _gist(message | {"content": whole})
        earlier.append(_Answered(rendered, said, np.concatenate([context, own]), place, echo))
        content = whole.removeprefix(text_of(messages[-1])) if is_prefilled(messages) else whole
        return ChatReply(content, calls, ending == "length", len(context), len(own))

    def _render(self, request: ChatRequest, earlier: list[_Answered]) -> tuple[TurnReader, list[Message], str]:
        """The reader for a call's tools, its messages as the template takes them, and its text."""
        if len(request.messages) > self._max_length:
            raise self._too_long()
        contents = {each.echo: each.said.content for each in earlier}  # Where calls must stay in the message's text
        messages = [
            each | {"content": contents.get(_gist(each), each["content"])} if each.get("tool_calls") else each
            for each in request.messages
        ]
        try:
            reader = self._reader(json.dumps(request.tools or []))
            rendered = reader.tokenizer.template.render(messages)
        except Exception as error:
            raise Refusal(f"the chat template rejects this call: {error!s:.500}") from None
        if len(rendered) > _TOKEN_CHARACTERS * self._max_length:
            raise self._too_long()
        return reader, messages, rendered

    def _reader_for(self, schemas: str) -> TurnReader:
        if not (tools := json.loads(schemas)):
            return self._turns
        tokenizer = self._turns.tokenizer.with_tools(tools)
        shown = tokenizer.template.render(tool_probe())
        if any(tool["function"]["name"] not in shown for tool in tools):
            raise ValueError("it does not show the model its tools: set data.chat_template")
        return self._turns._replace(tokenizer=tokenizer)

    def _next_turn(
        self, messages: list[Message], rendered: str, earlier: list[_Answered], group: Group, start: int
    ) -> Turn:
        for call in reversed(earlier):
            echoed = len(messages) > call.place and _gist(messages[call.place]) == call.echo
            if echoed and (added := self._turns.added(call.rendered, call.said, rendered)) is not None:
                if call is earlier[-1]:
                    return Turn(start, added)
                return forked(start, np.concatenate([call.ids, added]), group.prompt_ids)
        ids = self._turns.encode(rendered)
        return forked(start, ids, group.prompt_ids) if earlier else Turn(0, ids, "nothing")

    def _too_long(self) -> Refusal:
        limit = f"This model's maximum context length is {self._max_length} tokens (environment.max_length)"
        return _LimitError(f"{limit}, and these messages leave no room", "context_length_exceeded")


def _gist(message: Message) -> str:
    """What must be the same for a message to count as one that the model wrote. Clients change the rest."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message["role"], text_of(message).strip(), calls], sort_keys=True)
