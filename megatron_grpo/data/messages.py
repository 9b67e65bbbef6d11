"""Chat messages as data sets spell them, brought into the form that chat templates read."""

import json
import re
from typing import Any

from megatron_grpo.data.cells import parse_cell, without_nulls
from megatron_grpo.data.tools import read_calls
from megatron_grpo.errors import InputError

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")
_ROLES = {role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("human", "prompter"), "user")
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool")
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the assistant's call.
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}  # ShareGPT has `from` and `value`.
_BODY_KEYS = ("tool_calls", "function_call", "refusal", *REASONING_FIELDS)
_TEXT_PARTS = ("text", "input_text", "output_text")
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""", re.IGNORECASE)


def read_messages(value: Any, padded: bool = False) -> list[Message] | None:
    """The messages that a cell holds, as a list or as its text, or None if it holds something else.

    `padded` says that they were stored in Arrow, which gives every object the keys of all, with nulls.
    """
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value)
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return None
    given = [_with_usual_keys(without_nulls(each) if padded else each) for each in value]
    if not all(map(_is_message, given)):
        return None

    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []  # Calls in the older forms, which do not say whose result is whose.
    for number, message in enumerate(given, start=1):
        try:
            is_call = message["role"].strip().lower() in _CALL_ROLES
            is_older_form = is_call or "function_call" in message
            message = _read_message(_from_call_role(message) if is_call else message)
        except InputError as error:
            raise InputError(f"message {number} {error}") from None

        if is_older_form:
            for place, call in enumerate(message.get("tool_calls", ())):
                call.setdefault("id", f"c{number:05}{place:03}")  # Mistral's templates want nine characters.
                unanswered.append(call)
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        elif message["role"] != "tool":
            unanswered.clear()

        if is_call and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            # The model writes its text and all its calls in one turn.
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def is_prefilled(messages: list[Message]) -> bool:
    """Whether the last message is the beginning of the assistant's turn, which the model continues."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def is_trained(message: Message) -> bool:
    """Whether it is the assistant's, and is not marked as mere context, as OpenAI, ms-swift or axolotl mark it."""
    if message["role"] != "assistant":
        return False
    for key in ("weight", "loss", "train", "training"):
        if message.get(key, 1) not in (0, 1):
            raise InputError(f"a message's {key} should be 0 or 1, not {message[key]!r:.40}")
        if not message.get(key, 1):
            return False
    return True


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def reasoning_of(message: Message) -> str:
    """The reasoning that a message has in a field of its own, under any of that field's names."""
    for field in REASONING_FIELDS:
        if isinstance(message.get(field), str) and message[field].strip():
            return message[field]
    return ""


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS}


def with_text_added(message: Message, text: str) -> Message:
    content = message["content"]
    return message | {"content": content + (text if isinstance(content, str) else [{"type": "text", "text": text}])}


def _parsed(text: str) -> Any:
    """A CSV cell holds a list as JSON, or from pandas as Python writes it."""
    if not _AS_TEXT.match(text):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return None
    value = parse_cell(text)
    if value is None:
        raise InputError(f"this begins as a list of messages, but is not valid JSON: {text!r:.80}")
    return value


def _with_usual_keys(message: Message) -> Message:
    """Templates ask whether a message has a key such as `tool_calls`, so one that is null is left out."""
    result: Message = {}
    for key, value in message.items():
        usual = _KEYS.get(str(key).lower(), key)
        if value is not None:
            result[key if message.get(usual) is not None else usual] = value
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
        thought, closer, calls = calls.partition("</think>")
        text = thought + closer
    if not calls:
        raise InputError(f"has the role {message['role']}, but no call")
    return message | {"role": "assistant", "content": text, "tool_calls": calls}


def _read_message(message: Message) -> Message:
    """Give it a usual role, text or text parts as its content, and its calls in `tool_calls`."""
    role = _ROLES.get(message["role"].strip().lower())
    if role is None:
        raise InputError(f"has the role {message['role']!r:.40}: use system, user, assistant or tool")
    message["role"] = role
    if message.get("audio"):
        raise InputError("has audio: only text can be trained on")

    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    content = message.setdefault("content", "")
    if role == "tool" and not isinstance(content, str) and not _has_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        _read_parts(message)
    elif not isinstance(content, str):
        raise InputError(f"should have text as its content, not {content!r:.80}")

    calls = message.pop("function_call", None)
    calls = message.get("tool_calls") or calls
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
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return all(isinstance(part, dict) and (part.get("type") in kinds or part.keys() == {"text"}) for part in result)


def _read_parts(message: Message) -> None:
    """Keep the parts of text as the content, and move those of reasoning to their field."""
    texts = []
    thoughts: list[Any] = []
    for part in message["content"]:
        part = {"text": part} if isinstance(part, str) else part
        fields = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        kind = fields.get("type", "text" if "text" in fields else next(iter(fields), type(part).__name__))
        if kind in _TEXT_PARTS and isinstance(fields.get("text"), str):
            texts.append(fields | {"type": "text"})
        elif kind == "refusal" and isinstance(fields.get(kind), str):
            texts.append({"type": "text", "text": fields[kind]})
        elif kind in REASONING_FIELDS and isinstance(fields.get(kind, fields.get("text")), str):
            thoughts.append(fields.get(kind, fields.get("text")))
        else:
            raise InputError(f"has a part of type {kind!r:.40} with no text: only text can be trained on")
    message["content"] = texts
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
