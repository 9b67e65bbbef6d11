"""What a partner says: text, or parts of text and images.

While a conversation runs, a part is `{"type": "text", "text": str}` or `{"type": "image", "image": Image}`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from megatron_grpo.data.messages import Message, image_parts, is_image
from megatron_grpo.records import Image

Part = dict[str, Any]
Content = str | list[Part]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(image: Any) -> Part:
    return {"type": "image", "image": image}


def as_parts(content: Content) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else content


def images_of(content: Content) -> list[Image]:
    return [part["image"] for part in as_parts(content) if is_image(part)]


def images_in(messages: Iterable[Message]) -> list[Image]:
    """Those of all these messages, in order."""
    return [part["image"] for part in image_parts(messages)]


def with_texts_changed(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return [part if is_image(part) else part | {"text": change(part["text"])} for part in content]


def with_images_replaced(messages: Iterable[Message], replace: Callable[[Part], list[Part]]) -> list[Message]:
    """Copies of the messages with `replace(part)` in place of each image's part. It is called in their order."""
    changed = []
    for message in messages:
        if isinstance(message.get("content"), list):
            parts: list[Part] = []
            for part in message["content"]:
                parts += replace(part) if is_image(part) else [part]
            message = message | {"content": parts}
        changed.append(message)
    return changed


def with_content_added(message: Message, added: Content) -> Message:
    content = message["content"]
    if isinstance(content, str) and isinstance(added, str):
        return message | {"content": content + added}
    return message | {"content": [*as_parts(content), *as_parts(added)]}
