"""Render and encode a conversation so that it has placeholders for its images, and no others.

A tool's page or the model's own text may well spell a placeholder, such as SmolVLM's `<image>`. As that token it would
take another image's features, or have none. So it is encoded as the ordinary text that it is.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_grpo.data.images import row_images
from megatron_grpo.data.messages import IMAGE_PART, Message
from megatron_grpo.data.rows import Row
from megatron_grpo.data.template import MARK
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.environments.content import Part, images_in, text_part, with_images_replaced
from megatron_grpo.environments.given_images import ContentError
from megatron_grpo.errors import InputError
from megatron_grpo.records import Image
from megatron_grpo.serialization import Ints

# Stands inside text that spells a placeholder, whose two sides are then encoded apart. Unicode keeps it for such uses.
_BREAK = "\ufdd0"


class Rendered(NamedTuple):
    """Messages through the chat template."""

    text: str
    """It has the processor's marker for each image."""
    images: list[Image]
    """Those that the template shows, in order."""


class Placeholders:
    """Serves all of a replica's conversations, if its model reads images."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.image_processor is not None
        self._tokenizer = tokenizer
        self._processor = tokenizer.image_processor
        self._marker = self._processor.marker
        self._reserved_ids = self._processor.vision.suppressed_ids

        tokens = tokenizer.tokens()
        reserved = {self._marker, *(tokens[token] for token in self._reserved_ids if token in tokens)}
        self._reserved = re.compile("|".join(map(re.escape, sorted(reserved))))
        self._last_read: tuple[Row, list[Image]] = ({}, [])

    def row_images(self, row: Row) -> list[Image]:
        """A group's members begin one after another, and so share one reading of the files."""
        if self._last_read[0] is not row:
            self._last_read = (row, row_images(row))
        return self._last_read[1]

    def measured(self, image: Image) -> Image:
        """The image with its placeholders. Raises `ContentError` if the model's processor refuses it."""
        try:
            return self._processor.measured(image)
        except InputError as error:
            raise ContentError(str(error)) from None

    def escaped(self, value: Any) -> Any:
        """A text, or dicts and lists of texts, in which nothing can be taken for a placeholder."""
        if isinstance(value, str):
            return self._reserved.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        return value

    def render(self, render: Callable[[list[Message]], str], messages: list[Message]) -> Rendered:
        """A template may leave out earlier images, but must show those that the model is to answer."""
        images = images_in(messages)
        bare = self.escaped(with_images_replaced(messages, lambda part: [IMAGE_PART]))
        text = render(bare)

        shown = list(range(len(images)))
        markers = text.count(self._marker)
        if markers != len(images):
            shown = self._shown_numbers(render, bare)
        if markers != len(shown):
            raise ContentError(f"the chat template writes {self._marker} {markers} times for {len(images)} images")

        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        answered = len(images_in(messages[: max(replies, default=-1) + 1]))
        if not set(range(answered, len(images))) <= set(shown):
            raise ContentError("the chat template does not show the model a new image: set data.chat_template")
        return Rendered(text, [self.measured(images[number]) for number in shown])

    def encode(self, text: str, images: Sequence[Image]) -> Ints:
        """The ids of rendered text, as the processor gives them. Raises `ContentError` if they misplace an image."""
        if text.count(self._marker) != len(images):
            raise ContentError(f"the chat template writes {self._marker} where the conversation has no image")

        ids: list[int] = []
        for piece in self._processor.expand(text, images).split(_BREAK):
            ids += self._tokenizer.encode_rendered(piece)
        encoded = np.array(ids, np.int32)

        # A template can still join two texts to a placeholder, and a tokenizer can normalise one to it.
        images_alone = self._tokenizer.encode_rendered(self._processor.expand(self._marker * len(images), images))
        if np.isin(encoded, self._reserved_ids).sum() != np.isin(images_alone, self._reserved_ids).sum():
            raise ContentError("the chat template writes a placeholder where the conversation has no image")
        return encoded

    def _shown_numbers(self, render: Callable[[list[Message]], str], bare: list[Message]) -> list[int]:
        """Which images the template keeps. With a label before each image, a marker belongs to the last label."""
        numbers = itertools.count()

        def labelled(part: Part) -> list[Part]:
            return [text_part(f"{MARK}{next(numbers)}x"), part]

        shown = []
        *before_markers, _ = render(with_images_replaced(bare, labelled)).split(self._marker)
        for text in before_markers:
            labels = re.findall(rf"{MARK}(\d+)x", text)
            if labels:
                shown.append(int(labels[-1]))
        return shown
