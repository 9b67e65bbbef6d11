"""Chat messages as data sets spell them, brought into the form that chat templates read."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import PIL.Image

from megatron_grpo.data.cells import parse_cell, without_nulls
from megatron_grpo.data.image_cells import source_in
from megatron_grpo.data.tools import CallEntry, read_calls
from megatron_grpo.errors import InputError

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")
IMAGE_PART = {"type": "image"}
"""Where an image stands in a message's content. A part that brings its own has that under the key `image` too."""

# The usual name of each role that data sets use.
_ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the assistant's call.
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}  # ShareGPT has `from` and `value`.
_BODY_KEYS = ("tool_calls", "function_call", "refusal", *REASONING_FIELDS)  # These may stand in for content.
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
# How a list of messages begins, in JSON or in Python.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""", re.IGNORECASE)


def read_messages(value: Any, padded: bool = False) -> list[Message] | None:
    """The messages that a cell holds, as a list or as its text, or None if it holds something else.

    `padded` says that they were stored in Arrow, which gives every object the keys of all, with nulls.
    """
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value)
    if not (isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value)):
        return None

    if padded:
        value = without_nulls(value)
    given = [_with_usual_keys(entry) for entry in value]
    if not all(map(_is_message, given)):
        return None
    return _read_conversation(given)


def is_prefilled(messages: list[Message]) -> bool:
    """Whether the last message is the beginning of the assistant's turn, which the model continues."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def is_trained(message: Message) -> bool:
    """Whether it is the assistant's, and is not marked as mere context, as OpenAI, ms-swift or axolotl mark it."""
    if message["role"] != "assistant":
        return False
    for key in ("weight", "loss", "train", "training"):
        flag = message.get(key, 1)
        if flag not in (0, 1):
            raise InputError(f"a message's {key} should be 0 or 1, not {flag!r:.40}")
        if not flag:
            return False
    return True


def text_of(message: Message, image_text: str = "") -> str:
    """The message's content, with its parts joined if it has them. `image_text` stands for each image."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(image_text if is_image(part) else part["text"] for part in content)


def image_parts(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """The parts of these messages that are images, in order."""
    parts: list[dict[str, Any]] = []
    for message in messages:
        if isinstance(message.get("content"), list):
            parts += filter(is_image, message["content"])
    return parts


def with_pictures_in(messages: list[Message], pictures: Sequence[Any]) -> list[Message]:
    """The messages as TRL has them: each image's part holds the next of these pictures, under the key `image`."""
    remaining = iter(pictures)
    filled = []
    for message in messages:
        if image_parts([message]):
            content = [IMAGE_PART | {"image": next(remaining)} if is_image(p) else p for p in message["content"]]
            message = message | {"content": content}
        filled.append(message)
    return filled


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def reasoning_of(message: Message) -> str:
    """The reasoning that a message has in a field of its own, under any of that field's names."""
    for field in REASONING_FIELDS:
        if isinstance(message.get(field), str) and message[field].strip():
            return message[field]
    return ""


def without_reasoning(message: Message) -> Message:
    """The message without its fields for reasoning. Any `<think>` in its content stays."""
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS}


def with_text_added(message: Message, text: str) -> Message:
    """The message with this text after its content."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + text}
    return message | {"content": [*content, {"type": "text", "text": text}]}


def _read_conversation(given: list[Message]) -> list[Message]:
    """Read each message, and give calls in the older forms an id, which their results then name."""
    messages: list[Message] = []
    unanswered: list[CallEntry] = []  # The older forms do not say whose result is whose: they come in order.
    for number, message in enumerate(given, start=1):
        has_call_role = message["role"].strip().lower() in _CALL_ROLES
        is_older_form = has_call_role or "function_call" in message
        try:
            if has_call_role:
                message = _from_call_role(message)
            message = _read_message(message)
        except InputError as error:
            raise InputError(f"message {number} {error}") from None

        if is_older_form:
            for place, call in enumerate(message.get("tool_calls", ())):
                call.setdefault("id", f"c{number:05}{place:03}")  # Mistral's templates want nine characters.
                unanswered.append(call)
        elif message["role"] != "tool":
            unanswered.clear()
        elif unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message

        if has_call_role and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            # The model writes its text and all its calls in one turn.
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _parse_list(text: str) -> Any:
    """A CSV cell holds a list as JSON, or from pandas as Python writes it."""
    if not _MESSAGES_AS_TEXT.match(text):  # It may well be prose that begins with a bracket.
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return None

    value = parse_cell(text)
    if value is None:
        raise InputError(f"this begins as a list of messages, but is not valid JSON: {text!r:.80}")
    return value


def _with_usual_keys(message: Message) -> Message:
    """The message with `role` and `content` under those names, and without its nulls.

    Templates ask whether a message has a key such as `tool_calls`, so a null is not the same as no key.
    """
    result: Message = {}
    for key, value in message.items():
        if value is None:
            continue
        usual_key = _KEYS.get(str(key).lower(), key)
        if message.get(usual_key) is None:
            result[usual_key] = value
        else:
            result[key] = value
    return result


def _is_message(message: Message) -> bool:
    if not isinstance(message.get("role"), str):
        return False
    role = message["role"].strip().lower()
    if role in _CALL_ROLES or _ROLES.get(role) == "tool":
        return True
    return isinstance(message.get("content"), str | list) or any(message.get(key) for key in _BODY_KEYS)


def _from_call_role(message: Message) -> Message:
    """ShareGPT's `function_call` as the assistant's message. Reasoning may stand before the calls' JSON."""
    calls = message.get("content")
    text = ""
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
        thought, closing_tag, calls = calls.partition("</think>")
        text = thought + closing_tag
    if not calls:
        raise InputError(f"has the role {message['role']}, but no call")
    return message | {"role": "assistant", "content": text, "tool_calls": calls}


def _as_text(value: Any) -> str:
    """For a value in a tool's result that JSON has no form for."""
    if isinstance(value, PIL.Image.Image):
        raise InputError("has an image inside another value: give it as a part of type image")
    return str(value)


def _read_message(message: Message) -> Message:
    """Give it a usual role, text or parts as its content, and its calls in `tool_calls`."""
    role = _ROLES.get(message["role"].strip().lower())
    if role is None:
        raise InputError(f"has the role {message['role']!r:.40}: use system, user, assistant or tool")
    message["role"] = role
    if message.get("audio"):
        raise InputError("has audio: only text and images can be trained on")

    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    content = message.setdefault("content", "")
    if role == "tool" and not isinstance(content, str) and not _has_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=_as_text)
    elif isinstance(content, list):
        _read_parts(message)
    elif not isinstance(content, str):
        raise InputError(f"should have text as its content, not {content!r:.80}")

    older_call = message.pop("function_call", None)
    calls = message.get("tool_calls") or older_call
    if calls:
        try:
            message["tool_calls"] = read_calls(calls)
        except InputError as error:
            raise InputError(f"has a faulty call: {error}") from None
    return message


def _has_parts(result: Any) -> bool:
    """Whether a tool's result is content in parts, and not a value that the tool returned."""
    if not (isinstance(result, list) and result):
        return False
    return all(map(_is_part, result))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    # A search's result may well have the type `video`. A part also has its content under that key.
    is_other_medium = kind in ("video", "video_url", "audio", "input_audio") and kind in value
    return kind in (*_TEXT_PARTS, *_IMAGE_PARTS) or is_other_medium or value.keys() == {"text"}


def _read_parts(message: Message) -> None:
    """Keep the parts of text and of images as the content, and move those of reasoning to their field."""
    parts = []
    thoughts = []
    for part in message["content"]:
        kind, fields = _kind_and_fields(part)
        thought = None
        if kind in REASONING_FIELDS:
            thought = fields.get(kind, fields.get("text"))

        if kind in _TEXT_PARTS and isinstance(fields.get("text"), str):
            parts.append(fields | {"type": "text"})
        elif kind in _IMAGE_PARTS:
            if message["role"] == "assistant":
                raise InputError("is the assistant's and has an image, but a model writes only text")
            source = source_in(fields)
            parts.append(dict(IMAGE_PART) if source is None else IMAGE_PART | {"image": source})
        elif kind == "refusal" and isinstance(fields.get("refusal"), str):
            parts.append({"type": "text", "text": fields["refusal"]})
        elif isinstance(thought, str):
            thoughts.append(thought)
        else:
            raise InputError(f"has a part of type {kind!r:.40} with no text: only text and images can be trained on")

    message["content"] = parts
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)


def _kind_and_fields(part: Any) -> tuple[Any, dict[str, Any]]:
    """The type of one part of a content, and its fields that are not null."""
    if isinstance(part, str):
        return "text", {"text": part}

    fields = {}
    if isinstance(part, dict):
        fields = {key: value for key, value in part.items() if value is not None}
    if "type" in fields:
        return fields["type"], fields
    if "text" in fields:
        return "text", fields
    if fields:  # Its key says what it is, as in `{"thinking": ...}`.
        return next(iter(fields)), fields
    return type(part).__name__, fields
