"""An agent as the partner of one conversation: each of its calls to the endpoint asks for a turn."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.config.rollout import WorkerSettings
from megatron_grpo.data.messages import Message, is_prefilled, text_of
from megatron_grpo.environments.agents.protocol import ChatReply, ChatRequest, Refusal
from megatron_grpo.environments.agents.rendering import CallRenderer
from megatron_grpo.environments.agents.service import AgentExit
from megatron_grpo.environments.agents.session import Session
from megatron_grpo.environments.conversation import (
    Context,
    ContextLengthError,
    Conversation,
    Ending,
    LimitError,
    ModelTurn,
    Partner,
    Prefix,
    TurnRequest,
    Waiting,
)
from megatron_grpo.environments.given_images import ContentError
from megatron_grpo.environments.pool import CANNOT_START_AGAIN, StartAgainError
from megatron_grpo.environments.turns import TemplateCall, assistant_message
from megatron_grpo.errors import InputError
from megatron_grpo.runtime.causes import FirstOfEachKind, kind_of

_TOKEN_CHARACTERS = 128  # No text has more for each token, so a longer one is refused without being encoded.


class _LimitRefusal(Refusal):
    """A call is refused because the conversation has reached a limit, and not for a fault of the agent's."""


class _EarlierReply(NamedTuple):
    """One of the model's turns, and how to know it again when the agent sends it back in a later call."""

    prefix: Prefix
    message_index: int
    """Its place among the messages of a call that goes on from it."""
    gist: str
    """The `_gist` of the message that the agent got."""
    whole: bool
    """The agent got all that the model wrote. If not, no later call may have these tokens before it."""


class AgentPartner(Partner):
    """Answers an agent's calls one after another. The conversation ends when the agent's function does.

    An agent keeps the history itself, and may edit it or go back in it. So each call is compared with all earlier
    replies, to find the tokens that it goes on from.
    """

    _call: ChatRequest
    """The one that is being answered."""

    def __init__(
        self,
        conversation: Conversation,
        session: Session,
        renderer: CallRenderer,
        notices: FirstOfEachKind,
        workers: WorkerSettings,
        release: Callable[[], None],
        may_start_again: Callable[[], bool],
    ) -> None:
        """`release` frees the session, once its agent has ended."""
        self._conversation = conversation
        self._session = session
        self._renderer = renderer
        self._notices = notices
        self._secrets = workers.secrets
        self._reward_is_listed = any(reward.function == "environment" for reward in workers.rewards)
        self._release = release
        self._may_start_again = may_start_again
        self._earlier: list[_EarlierReply] = []
        self._unmet: TurnRequest | None = None
        """The model's last turn did not meet the call's `tool_choice`, so this is asked again."""
        self._last_answer: ChatReply | Refusal | None = None

    def speak(self) -> Waiting[Context | Ending]:
        if self._unmet is not None:
            return self._context(self._unmet)

        while True:
            event = yield self._session.next_event()
            if isinstance(event, AgentExit):
                return self._end(event)
            self._call = event.request
            try:
                return self._context(self._turn_request(self._call))
            except Refusal as refusal:
                self._answer(refusal)
            except ContentError as error:
                self._answer(Refusal(str(error)))

    def hear(self, turn: ModelTurn) -> list[TemplateCall]:
        request = turn.context.request
        choice = self._call.tool_choice

        unreadable = sum(bool(call.error) for call in turn.said.reply.calls)
        self._conversation.count_tool_calls(len(turn.calls), failures=unreadable)
        if unreadable:  # The agent gets the message as text.
            turn = turn._replace(said=request.reader.without_calls(turn.said, request.messages), calls=[])
        calls = choice.permitted(turn.calls)
        content = turn.said.reply.text if calls else turn.said.content

        gist = _gist(assistant_message(content, calls))
        whole = not turn.shortened and calls == turn.calls
        self._earlier.append(_EarlierReply(turn.as_prefix(), request.reply_index, gist, whole))

        # Sample until a reply meets `tool_choice`. Forcing its tokens would train on what the model did not choose.
        if not calls and not turn.cut_off and (choice.must_call or turn.calls):
            self._unmet = request._replace(new_messages=[])
            return calls

        if is_prefilled(request.messages):
            content = content.removeprefix(text_of(request.messages[-1]))
        self._answer(ChatReply(content, calls, turn.cut_off, len(turn.context.token_ids), len(turn.token_ids)))
        return calls

    def hear_refusal(self, limit: LimitError) -> None:
        code = "context_length_exceeded" if isinstance(limit, ContextLengthError) else "rollout_limit_reached"
        self._answer(_LimitRefusal(str(limit), code))

    def _answer(self, answer: ChatReply | Refusal) -> None:
        self._unmet = None
        self._last_answer = answer
        self._session.answer(answer)

    def _turn_request(self, call: ChatRequest) -> TurnRequest:
        """Render a call. Raises `Refusal` if the chat template rejects it."""
        conversation = self._conversation
        max_length = conversation.limits.max_length
        for notice in call.notices:
            self._notices.show(notice)
        conversation.check_turn_is_left()
        if len(call.messages) > max_length:
            raise ContextLengthError(max_length)

        messages = self._with_written_content(call.messages)
        reader, rendered = self._renderer.render(conversation.reader, call, messages)
        if len(rendered.text) > _TOKEN_CHARACTERS * max_length:
            raise ContextLengthError(max_length)
        if sum(image.tokens for image in rendered.images) >= max_length:
            raise ContextLengthError(max_length)

        new_messages = _after_last_reply(messages) if self._earlier else []
        return TurnRequest(messages, rendered, new_messages, reader, call.tool_choice.may_call, call.limits)

    def _with_written_content(self, messages: list[Message]) -> list[Message]:
        """Put the model's tool calls back into the text of its messages, for a template that would not show them."""
        written = {reply.gist: reply.prefix.said.content for reply in self._earlier}
        restored = []
        for message in messages:
            if message.get("tool_calls"):
                message = message | {"content": written.get(_gist(message), message["content"])}
            restored.append(message)
        return restored

    def _context(self, request: TurnRequest) -> Context:
        return self._conversation.context_for(request, self._prefixes_in(self._call.messages))

    def _prefixes_in(self, messages: list[Message]) -> Iterator[Prefix]:
        """The model's turns that stand unchanged in these messages, with the latest first."""
        for reply in reversed(self._earlier):
            index = reply.message_index
            if reply.whole and index < len(messages) and _gist(messages[index]) == reply.gist:
                yield reply.prefix

    def _end(self, agent_exit: AgentExit) -> Ending:
        """Judge how the agent's function has ended. Raises for what would go wrong in every rollout."""
        self._release()
        if agent_exit.starts_again:
            if self._may_start_again():
                raise StartAgainError
            return Ending(failure=self._failure(CANNOT_START_AGAIN))
        if agent_exit.misuse:
            raise InputError(f"environment.agent {agent_exit.error}")
        if agent_exit.reward is not None and not self._reward_is_listed:
            raise InputError(
                "the agent returns a reward: add `environment` to rewards, with weight 0 if it is not to count"
            )

        first_refusal = self._session.refusal
        if not self._earlier:
            reason = self._last_answer or first_refusal or "it made none"
            cause = f"{agent_exit.error or ''}\nthe model answered none of its calls: {reason}"
            return Ending(agent_exit.reward, self._failure(cause.strip()))

        if agent_exit.error:
            failure = self._failure(agent_exit.error)
            # A reply that was cut off is an answer like any other, so an error after it is the agent's own.
            overran = isinstance(self._last_answer, _LimitRefusal)
            if overran:  # It is not among the failures that the run shows, but may hide a fault.
                self._notices.show(
                    f"{failure}\n"
                    "It raised after a call was refused at a limit. That counts as wrong, and in rewards/overruns.",
                    kind_of(agent_exit.error),
                )
            return Ending(agent_exit.reward, failure, overran)

        if first_refusal and not isinstance(first_refusal, _LimitRefusal):
            self._notices.show(f"warning: the agent went on after a call was refused: {first_refusal}")
        return Ending(agent_exit.reward)

    def _failure(self, cause: str) -> str:
        return f"the agent failed: {scrubbed(cause, self._secrets)}"


def _after_last_reply(messages: list[Message]) -> list[Message]:
    """The messages that the agent has added since the assistant's last."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return messages[index + 1 :]
    return messages


def _gist(message: Message) -> str:
    """What must be the same for a message to count as one that the model wrote. Clients change the rest."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message["role"], text_of(message).strip(), calls], sort_keys=True)
