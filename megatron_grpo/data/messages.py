"""Chat messages as data sets spell them, brought into the form that chat templates read."""

import ast
import json
import re
from typing import Any

from megatron_grpo.errors import InputError

Message = dict[str, Any]
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("human", "prompter"), "user")
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response"), "tool")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}  # ShareGPT has `from` and `value`.
_TEXT_PARTS = ("text", "input_text", "output_text")
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""", re.IGNORECASE)


def read_messages(value: Any, padded: bool = False) -> list[Message] | None:
    """The messages that a cell holds, as a list or as its text, or None if it holds something else.

    `padded` says that they were stored in Arrow, which gives every object the keys of all, with nulls.
    """
    value = _parsed(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return None
    messages = [_with_usual_keys(_without_nulls(each) if padded else each) for each in value]
    if not all(map(_is_message, messages)):
        return None
    for number, message in enumerate(messages, start=1):
        if (role := _ROLES.get((given := message["role"]).strip().lower())) is None:
            raise InputError(f"message {number} has the role {given!r:.40}: use system, user, assistant or tool")
        message["role"] = role
        if isinstance(message.setdefault("content", ""), list):
            message["content"] = [_text_part(part, number) for part in message["content"]]
    return messages


def is_prefilled(messages: list[Message]) -> bool:
    """Whether the last message is the beginning of the assistant's turn, which the model continues."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def with_text_added(message: Message, text: str) -> Message:
    content = message["content"]
    return message | {"content": content + (text if isinstance(content, str) else [{"type": "text", "text": text}])}


def _parsed(text: str) -> Any:
    """A CSV cell holds a list as JSON, or from pandas as Python writes it."""
    looks_like_messages = _AS_TEXT.match(text)
    for parse in (json.loads, ast.literal_eval) if looks_like_messages else (json.loads,):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if looks_like_messages:
        raise InputError(f"this begins as a list of messages, but is not valid JSON: {text!r:.80}")
    return None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _with_usual_keys(message: Message) -> Message:
    """Templates ask whether a message has a key such as `tool_calls`, so one that is null is left out."""
    result: Message = {}
    for key, value in message.items():
        usual = _KEYS.get(str(key).lower(), key)
        if value is not None:
            result[key if message.get(usual) is not None else usual] = value
    return result


def _is_message(message: Message) -> bool:
    has_body = isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
    return isinstance(message.get("role"), str) and has_body


def _text_part(part: Any, number: int) -> dict[str, Any]:
    part = {"text": part} if isinstance(part, str) else part
    fields = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    kind = fields.get("type", "text" if "text" in fields else next(iter(fields), type(part).__name__))
    if kind not in _TEXT_PARTS or not isinstance(fields.get("text"), str):
        raise InputError(f"message {number} has a part of type {kind!r:.40} with no text: only text can be trained on")
    return fields | {"type": "text"}
