"""A chat template, given each message in the form that it reads, and held to showing the model every message."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megatron_grpo.data.messages import (
    REASONING_FIELDS,
    Message,
    is_prefilled,
    reasoning_of,
    text_of,
    with_text_added,
    without_reasoning,
)
from megatron_grpo.data.tools import Call, arguments_of
from megatron_grpo.errors import InputError

MARK = "zq7mark"
"""Text that no template writes, trims or escapes. Where it comes out shows what a template does with a field."""
_OPEN_TAG = re.compile(r"<think>.*|<[^<>]*$", re.DOTALL)
_QUESTION = {"role": "user", "content": "(question)"}
_PROBE_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": "x", "parameters": _PROBE_SCHEMA}}


class _CallForm(NamedTuple):
    """How a template wants a message with calls. Most want neither of these, and DeepSeek's want one or both."""

    null_content: bool = False
    arguments_as_text: bool = False


class ChatTemplate:
    def __init__(self, apply: Callable[..., str]) -> None:
        """`apply` is transformers' `apply_chat_template`, with the template's variables."""
        self._apply = apply

    def render(self, messages: list[Message], variables: Mapping[str, Any] | None = None) -> str:
        """Text that ends in the assistant's turn: a new one, or its last message continued."""
        continues = is_prefilled(messages)
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        return self._render(messages, {**(variables or {}), **options}, checked=True)

    def render_new_turn(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Text that ends in a new turn of the assistant's, even if the last message is its own."""
        return self._render(messages, {**variables, "add_generation_prompt": True}, checked=True)

    def render_finished(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Text that ends with the last message. No model is prompted with it, so it may lack earlier messages."""
        return self._render(messages, {**variables, "add_generation_prompt": False}, checked=False)

    def check_calls(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        """Refuse a row's conversation if the template does not write out each of its calls."""
        names: dict[str, str] = {}
        marked = []
        for number, message in enumerate(messages, start=1):
            calls = []
            for call in message.get("tool_calls") or ():
                function = call["function"]
                mark = f"{MARK}{len(names)}x"
                names[mark] = f"{function['name']} in message {number}"
                calls.append(call | {"function": function | {"arguments": {"x": mark}}})
            marked.append(message | {"tool_calls": calls})
        if not names:
            return
        advice = "set data.chat_template to one that can, or write the call into the message's text"
        try:
            text = self.render_finished(marked, variables)
        except Exception as error:
            raise InputError(f"the chat template cannot show these tool calls ({error}): {advice}") from None
        for mark, name in names.items():
            if mark not in text:
                raise InputError(f"the chat template cannot show the tool call of {name}: {advice}")

    @functools.cached_property
    def opening(self) -> str:
        """What the template writes into a new turn of the assistant's, such as `<think>`."""
        question = {"role": "user", "content": MARK}
        new = self.render([question]).rpartition(MARK)[2]
        with contextlib.suppress(Exception):  # A template for single turns may refuse this.
            earlier = self.render([question, {"role": "assistant", "content": "(said)"}, question]).split(MARK)[-2]
            header = os.path.commonprefix([new, earlier.partition("(said)")[0]])  # noqa: RUF071  # Not paths.
            if "(said)" in earlier:
                return new.removeprefix(_OPEN_TAG.sub("", header))
        return new[new.find("<think>") :] if "<think>" in new else ""

    @functools.cached_property
    def shows_calls(self) -> bool:
        """Whether it writes out a message's `tool_calls`. If not, they must stay in the message's text."""
        return "(argument)" in self.render(tool_probe())

    @functools.cached_property
    def reasoning_field(self) -> str | None:
        """The field of the assistant's message from which it takes reasoning, if there is one."""
        for field in REASONING_FIELDS:
            if MARK in self._probe([_QUESTION, {"role": "assistant", "content": "(said)", field: MARK}]):
                return field
        return None

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """Whether the role means something to it. Many templates print any role, though their model never saw it."""
        known = self._probe([{"role": "developer", "content": MARK}, _QUESTION])
        invented = self._probe([{"role": "zq7role", "content": MARK}, _QUESTION])
        return MARK in known and known.lower() != invented.lower().replace("zq7role", "developer")

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        question, message, _ = tool_probe()
        for form in itertools.starmap(_CallForm, itertools.product((False, True), repeat=2)):
            text = self._probe([question, _with_calls_as(form, message)], tools=[_PROBE_TOOL])
            prints_python = "{'x': '(argument)'}" in text
            if "(argument)" in text and not prints_python:
                return form
        return _CallForm()

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """The template's text for made-up messages, which is empty if it rejects them."""
        try:
            return self._apply(messages, add_generation_prompt=False, **variables)
        except Exception:
            return ""

    def _render(self, messages: list[Message], options: Mapping[str, Any], checked: bool) -> str:
        """If `checked`, a message that the template leaves out is refused."""

        def apply(conversation: list[Message]) -> str:
            return self._apply([self._adapted(message) for message in conversation], **options)

        flat = [message | {"content": text_of(message)} for message in messages]
        text = apply(flat)
        for number, message in enumerate(flat if checked else ()):
            # Templates may leave out what stands beside a call. They may also trim or escape, which spares the mark.
            if message["content"].strip() not in text and not message.get("tool_calls"):
                marked = [*flat[:number], with_text_added(message, MARK), *flat[number + 1 :]]
                if MARK not in apply(marked):
                    left_out = f"the chat template leaves out message {number + 1}, of the role {message['role']}"
                    raise InputError(f"{left_out}: change the role, or set data.chat_template")
        return _with_parts(messages, text, apply)

    def _adapted(self, message: Message) -> Message:
        """The message with the role, the field for reasoning and the form of calls that this template reads."""
        if message["role"] == "developer" and not self._knows_developer:
            return message | {"role": "system"}
        reasoning = reasoning_of(message)
        message = without_reasoning(message)
        if reasoning:
            message[self.reasoning_field or REASONING_FIELDS[0]] = reasoning
        if message.get("tool_calls"):
            return _with_calls_as(self._call_form, message)
        message.pop("tool_calls", None)  # Some templates take an empty list for a call.
        return message


def tool_probe() -> list[Message]:
    """A conversation with one call, whose argument is `(argument)` and whose result is `(result)`."""
    call = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": {"x": "(argument)"}}}
    return [
        dict(_QUESTION),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "(result)"},
    ]


def _with_calls_as(form: _CallForm, message: Message) -> Message:
    def in_form(call: Call) -> Call:
        arguments = arguments_of(call)
        if arguments is None:  # A model may write anything in a conversation. Such a call is never a target.
            return call
        written = json.dumps(arguments, ensure_ascii=False) if form.arguments_as_text else arguments
        return call | {"function": call["function"] | {"arguments": written}}

    message = message | {"tool_calls": [in_form(call) for call in message["tool_calls"]]}
    if form.null_content and not message["content"]:
        message["content"] = None
    return message


def _with_parts(messages: list[Message], flat_text: str, apply: Callable[[list[Message]], str]) -> str:
    """Content in parts goes to a template that reads parts. Any other would drop it, fail, or print the list."""
    parts = [part["text"] for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    if parts:
        with contextlib.suppress(Exception):
            text = apply(messages)
            prints_list = any(text.count(key) > flat_text.count(key) for key in ("'text'", '"text"'))
            if not prints_list and all(text.count(part.strip()) >= flat_text.count(part.strip()) for part in parts):
                return text
    return flat_text
