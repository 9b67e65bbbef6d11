"""From one turn of a conversation to the next, in tokens. What the model wrote is never encoded again."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_grpo.data.messages import Message
from megatron_grpo.data.template import tool_probe
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.data.tool_calls import Reply
from megatron_grpo.environments.placeholders import Placeholders, Rendered
from megatron_grpo.records import Group, Image, Turn
from megatron_grpo.serialization import Ints

# A tool call as chat templates take it: {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}.
TemplateCall = dict[str, Any]


class TurnLimits(NamedTuple):
    """What ends one turn, beside the run's own limits."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


class LimitedTurn(NamedTuple):
    """A turn for the engine to write."""

    turn: Turn
    limits: TurnLimits


class Said(NamedTuple):
    """One of the model's turns, as text."""

    text: str
    """All of it, without the end token."""
    reply: Reply
    """The same, parted into tool calls and the text around them."""
    closed: bool
    """It wrote an end token. Else a stop string or a limit has ended the turn."""
    structured: bool
    """It made calls, and the template writes those in a layout of its own."""
    content: str
    """Its message's content, for the template."""


class TurnReader(NamedTuple):
    """Reads the model's turns, and finds the tokens that the chat template puts between them."""

    tokenizer: Tokenizer
    stop_ids: Collection[int]
    placeholders: Placeholders | None = None
    """Set if the model reads images."""

    def render(self, messages: list[Message]) -> Rendered:
        """Raises what the chat template raises, or `ContentError`."""
        if self.placeholders is None:
            return Rendered(self.tokenizer.template.render(messages), [])
        return self.placeholders.render(self.tokenizer.template.render, messages)

    def encode(self, rendered: str, images: Sequence[Image]) -> Ints:
        if self.placeholders is None:
            return np.array(self.tokenizer.encode_rendered(rendered), np.int32)
        return self.placeholders.encode(rendered, images)

    def escaped(self, value: Any) -> Any:
        """Text as `render` hands it to the template."""
        return value if self.placeholders is None else self.placeholders.escaped(value)

    def read(self, ids: list[int], history: list[Message], may_call: bool) -> Said:
        """The turn that the model wrote after `history`."""
        closed = ids[-1] in self.stop_ids
        if not closed:
            ids = [*ids, self._end_id]
        text = self.tokenizer.decode(ids[:-1])
        reply = self.tokenizer.read_reply(ids, history) if may_call else Reply(text, [])
        return self._said(text, reply, closed, history)

    def read_shortened(self, text: str, history: list[Message], may_call: bool) -> Said:
        """The beginning of a turn, as if the model had written no more. It is encoded only to find its calls."""
        reply = Reply(text, [])
        if may_call:
            ids = [*self.tokenizer.encode_rendered(text), self._end_id]
            parsed = self.tokenizer.read_reply(ids, history)
            if parsed.calls:
                reply = parsed
        return self._said(text, reply, closed=False, history=history)

    def without_calls(self, said: Said, history: list[Message]) -> Said:
        """The same turn, with its tool calls left as text."""
        return self._said(said.text, Reply(said.text, []), said.closed, history)

    def before_stop(self, ids: list[int], last_read: int, stop: Sequence[str]) -> str | None:
        """A turn's text up to the first of these strings, or None if it has none.

        It is searched as it follows the token `last_read`, since a tokenizer may drop the space at the start of a text.
        """
        decode = self.tokenizer.decode
        in_context = decode([last_read, *ids]).removeprefix(decode([last_read]))
        starts = [in_context.index(string) for string in stop if string in in_context]
        if not starts:
            return None
        # The two decodings may differ at their start, so the cut is counted from the end.
        characters_cut = len(in_context) - min(starts)
        return decode(ids)[:-characters_cut]

    def added(self, old: Rendered, said: Said, new: Rendered) -> Ints | None:
        """The tokens after the model's own, from the rendered conversation before its turn and before the next.

        None if the history has changed. A template's own layout of calls is no change: the model's tokens stay.
        """
        if not new.text.startswith(old.text) or new.images[: len(old.images)] != old.images:
            return None
        rest = new.text.removeprefix(old.text).lstrip()
        images = new.images[len(old.images) :]
        text = self.escaped(said.text).strip()
        # If it has closed its turn, the model has written the template's end token, or one like it.
        end_tokens_written = 1 if said.closed else 0

        reasoning_dropped = "</think>" in text and "</think>" not in rest
        if said.structured and not reasoning_dropped:
            # The template has the calls in other words than the model's, so only the end token shows where they end.
            ids = self.encode(rest, images)
            for index, token in enumerate(ids):
                if images and token == images[0].placeholder_id:  # An image was put into the model's message.
                    return None
                if token in self.stop_ids:
                    return ids[index + end_tokens_written :]
            return None

        if not rest.startswith(text):
            return None
        ids = self.encode(rest.removeprefix(text).lstrip(), images)
        if len(ids) == 0 or ids[0] not in self.stop_ids:
            return None
        return ids[end_tokens_written:]

    @property
    def _end_id(self) -> int:
        return self.tokenizer.end_id or min(self.stop_ids)

    def _said(self, text: str, reply: Reply, closed: bool, history: list[Message]) -> Said:
        structured = bool(reply.calls) and self.tokenizer.template.shows_calls
        content = reply.text if structured else self.tokenizer.opening(history) + text
        return Said(text, reply, closed, structured, content)


def structured_calls(reply: Reply, earlier_calls: int) -> list[TemplateCall]:
    """A reply's calls as templates take them. Those without an id are numbered through the conversation."""
    calls = []
    for number, call in enumerate(reply.calls, start=earlier_calls + 1):
        # Mistral's templates insist on ids of nine letters and digits.
        call_id = call.id or f"call{number % 10**5:05}"
        function = {"name": call.name, "arguments": call.arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def assistant_message(content: str, calls: list[TemplateCall]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = calls
    return message


def shows_tools(tokenizer: Tokenizer, schemas: list[dict[str, Any]]) -> bool:
    """Whether the chat template names each of these tools, which `tokenizer` has. Raises what the template raises."""
    rendered = tokenizer.template.render(tool_probe())
    return all(schema["function"]["name"] in rendered for schema in schemas)


def forked(start: int, ids: Ints, images: Sequence[Image], group: Group) -> Turn:
    """A turn that starts a new sequence with these `ids`, whose placeholders stand for `images`.

    It shares the group's prompt if it begins with the same tokens and the same images.
    """
    prompt_length = len(group.prompt_ids)
    prompt_images = len(group.images)
    if np.array_equal(ids[:prompt_length], group.prompt_ids) and list(images[:prompt_images]) == group.images:
        return Turn(start, ids[prompt_length:], "prompt", list(images[prompt_images:]))
    return Turn(start, ids, "nothing", list(images))
