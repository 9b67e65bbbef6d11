"""Shorten a tool's result so that the model sees where it was cut, and still reads its end."""

import itertools

from megatron_grpo.data.messages import Message, is_image
from megatron_grpo.environments.content import (
    Content,
    Part,
    as_parts,
    text_part,
    with_images_replaced,
    with_texts_changed,
)

_MARK = "\n[... truncated ...]\n"
_SHORT_MARK = "…"
_SHORTEST_RESULT = 200  # characters


def within(result: str, limit: int) -> str:
    """At most `limit` characters, with a mark in place of the middle. A verdict or an error usually stands last."""
    if len(result) <= limit:
        return result
    if not limit:
        return ""
    mark = _MARK if limit >= 2 * len(_MARK) else _SHORT_MARK
    head = (limit - len(mark)) // 2
    tail = limit - len(mark) - head
    return result[:head] + mark + result[len(result) - tail :]


def content_within(content: Content, limit: int) -> Content:
    """At most `limit` characters in all its texts, each of which keeps the same share. Images stay."""
    characters = _characters(content)
    if characters <= limit:
        return content
    return with_texts_changed(content, lambda text: within(text, limit * len(text) // characters))


def shorten_longest(results: list[Message]) -> bool:
    """Cut these messages, in place, to three quarters of the longest. Returns whether there was anything to cut."""
    limit = max(_characters(message["content"]) for message in results) * 3 // 4
    if limit < _SHORTEST_RESULT:
        return False
    for message in results:
        message["content"] = content_within(message["content"], limit)
    return True


def with_first_images(results: list[Message], count: int) -> list[Message]:
    """The messages with an error in place of each image after the first `count`."""
    numbers = itertools.count()

    def kept_or_error(part: Part) -> list[Part]:
        if next(numbers) < count:
            return [part]
        return [text_part(str({"error": "no room is left for this image (environment.max_length)"}))]

    return with_images_replaced(results, kept_or_error)


def _characters(content: Content) -> int:
    return sum(len(part["text"]) for part in as_parts(content) if not is_image(part))
