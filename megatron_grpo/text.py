"""Text that may quote a model."""

import re
from typing import Any

# Control characters but for tab and line feed, and those that reverse the direction of what follows.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSAFE.sub("", text)


def shortened(text: str, limit: int) -> str:
    """Without its middle, if it is too long."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def encodable(value: Any) -> Any:
    """With a `?` for each lone surrogate in its texts, as UTF-8 has no such characters."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return type(value)(map(encodable, value)) if type(value) in (list, tuple) else value
