"""A chat template, given each message in the form that it reads, and held to showing the model every message."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megatron_grpo.data.messages import (
    IMAGE_PART,
    REASONING_FIELDS,
    Message,
    image_parts,
    is_image,
    is_prefilled,
    reasoning_of,
    text_of,
    with_text_added,
    without_reasoning,
)
from megatron_grpo.data.tools import CallEntry, arguments_of
from megatron_grpo.errors import InputError

MARK = "zq7mark"
"""Text that no template writes, trims or escapes. Where it comes out shows what a template does with a field."""

# The end of a header, from a `<think>` or an unfinished tag on.
_OPEN_TAG = re.compile(r"<think>.*|<[^<>]*$", re.DOTALL)
_TAGS = re.compile(r"(<[^<>]+>)+")
_QUESTION = {"role": "user", "content": "(question)"}
_PROBE_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": "x", "parameters": _PROBE_SCHEMA}}


class _CallForm(NamedTuple):
    """How a template wants a message with calls. Most want neither of these, and DeepSeek's want one or both."""

    null_content: bool = False
    arguments_as_text: bool = False


_CALL_FORMS = (
    _CallForm(),
    _CallForm(arguments_as_text=True),
    _CallForm(null_content=True),
    _CallForm(null_content=True, arguments_as_text=True),
)


class ChatTemplate:
    """Renders messages with a model's chat template.

    Templates differ in where they look for reasoning, calls and roles, and most drop in silence what they do not
    know. So this finds out with made-up messages what the template reads, gives it each message in that form, and
    refuses a conversation of which the model would not see everything.
    """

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
        marked, call_of_mark = _with_marked_calls(messages)
        if not call_of_mark:
            return

        advice = "set data.chat_template to one that can, or write the call into the message's text"
        try:
            text = self.render_finished(marked, variables)
        except Exception as error:
            raise InputError(f"the chat template cannot show these tool calls ({error}): {advice}") from None
        for mark, call in call_of_mark.items():
            if mark not in text:
                raise InputError(f"the chat template cannot show the tool call of {call}: {advice}")

    @functools.cached_property
    def opening(self) -> str:
        """What the template writes into a new turn of the assistant's, such as `<think>`."""
        question = {"role": "user", "content": MARK}
        new_turn = self.render([question]).rpartition(MARK)[2]

        # What a new turn shares with an earlier one is only the assistant's header.
        with contextlib.suppress(Exception):  # A template for single turns may refuse this.
            conversation = self.render([question, {"role": "assistant", "content": "(said)"}, question])
            earlier_turn = conversation.split(MARK)[-2]
            before_text, found, _ = earlier_turn.partition("(said)")
            if found:
                header = os.path.commonprefix([new_turn, before_text])  # noqa: RUF071  # Not paths.
                return new_turn.removeprefix(_OPEN_TAG.sub("", header))

        _, tag, after_tag = new_turn.partition("<think>")
        return tag + after_tag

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
    def _image_text(self) -> str:
        """The tags that it writes for an image. If it knows none, those of the model's own template."""
        text = {"type": "text", "text": MARK}
        probe = [{"role": "user", "content": [text, IMAGE_PART, text]}]
        for written in (self._probe(probe), self._probe(probe, chat_template=None)):
            between = written.partition(MARK)[2].rpartition(MARK)[0]
            tags = _TAGS.search(between)
            if tags:
                return tags[0]
        raise InputError("the chat template does not show images: set data.chat_template to one that does")

    @functools.cached_property
    def _roles_with_images(self) -> set[str]:
        """Of `user` and `tool`, those in whose last message it writes an image's part."""
        roles = set()
        for *earlier, last in ([_QUESTION], tool_probe()):
            if self._image_text in self._probe([*earlier, last | {"content": [IMAGE_PART]}]):
                roles.add(last["role"])
        return roles

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether it reads a content only as a list of parts, as some that were written for images do."""
        as_text = self._probe([{"role": "user", "content": MARK}])
        as_parts = self._probe([{"role": "user", "content": [{"type": "text", "text": MARK}]}])
        return MARK in as_parts and MARK not in as_text

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """Whether the role means something to it. Many templates print any role, though their model never saw it."""
        known = self._probe([{"role": "developer", "content": MARK}, _QUESTION])
        invented = self._probe([{"role": "zq7role", "content": MARK}, _QUESTION])
        return MARK in known and known.lower() != invented.lower().replace("zq7role", "developer")

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template writes a call's arguments, and not as Python prints a dict."""
        question, message, _ = tool_probe()
        for form in _CALL_FORMS:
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

        image_text = self._image_text if image_parts(messages) else ""
        flat = [message | {"content": text_of(message, image_text)} for message in messages]
        text = apply(flat)
        if checked:
            _check_shows_all(flat, text, apply)

        # A template that reads these roles' images leaves one out on purpose, as some do with earlier screenshots.
        roles = {message["role"] for message in messages if image_parts([message])}
        if roles and roles <= self._roles_with_images:
            image_text = ""
        return _with_parts(messages, text, image_text, apply)

    def _adapted(self, message: Message) -> Message:
        """The message with the role, the field for reasoning and the form of calls that this template reads."""
        if self._needs_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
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


def _with_marked_calls(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages with a mark of its own as each call's argument, and for each mark the words that name its call."""
    marked = []
    call_of_mark: dict[str, str] = {}
    for number, message in enumerate(messages, start=1):
        calls = []
        for call in message.get("tool_calls") or ():
            mark = f"{MARK}{len(call_of_mark)}x"
            call_of_mark[mark] = f"{call['function']['name']} in message {number}"
            calls.append(_with_arguments(call, {"x": mark}))
        marked.append(message | {"tool_calls": calls})
    return marked, call_of_mark


def _with_calls_as(form: _CallForm, message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = arguments_of(call)
        if arguments is None:  # A model may write anything in a conversation. Such a call is never a target.
            calls.append(call)
        elif form.arguments_as_text:
            calls.append(_with_arguments(call, json.dumps(arguments, ensure_ascii=False)))
        else:
            calls.append(_with_arguments(call, arguments))

    message = message | {"tool_calls": calls}
    if form.null_content and not message["content"]:
        message["content"] = None
    return message


def _with_arguments(call: CallEntry, arguments: dict[str, Any] | str) -> CallEntry:
    function = call["function"] | {"arguments": arguments}
    return call | {"function": function}


def _check_shows_all(messages: list[Message], text: str, apply: Callable[[list[Message]], str]) -> None:
    """Refuse a conversation if the template's `text` for it lacks a message."""
    for index, message in enumerate(messages):
        # Templates may leave out what stands beside a call.
        if message["content"].strip() in text or message.get("tool_calls"):
            continue

        # They may also trim or escape a text, which spares the mark.
        marked = list(messages)
        marked[index] = with_text_added(message, MARK)
        if MARK not in apply(marked):
            raise InputError(
                f"the chat template leaves out message {index + 1}, of the role {message['role']}: "
                "change the role, or set data.chat_template"
            )


def _with_parts(messages: list[Message], flat_text: str, image_text: str, apply: Callable[[list[Message]], str]) -> str:
    """The text for content in parts, if the template reads parts. Any other would drop them, fail, or print the list.

    `flat_text` is its text for the messages with their parts joined, in which `image_text` stands for each image.
    If that is empty, the template may drop images.
    """
    parts = []
    for message in messages:
        if isinstance(message.get("content"), list):
            parts += [part["text"].strip() for part in message["content"] if not is_image(part)]
    if image_text:
        parts.append(image_text)
    if not parts and not image_parts(messages):
        return flat_text

    try:
        text = apply(messages)
    except Exception:
        return flat_text
    prints_list = any(text.count(key) > flat_text.count(key) for key in ("'text'", '"text"'))
    drops_part = any(text.count(part) < flat_text.count(part) for part in parts)
    if prints_list or drops_part:
        return flat_text
    return text
