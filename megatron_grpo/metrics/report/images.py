"""Put thumbnails into a page's texts, where those have their images' marks."""

import base64
import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import read_file, read_image
from megatron_grpo.images.thumbnails import thumbnail
from megatron_grpo.records import image_mark

# The most bytes of thumbnails in one group, so that a page has room for several groups. Further images keep their mark.
_GROUP_BYTES = 2**19
_MARK = re.compile(r"(\[image [0-9a-f]{12}\])")
_SAVED_PATH = re.compile(r"images/[0-9a-f]{64}(\.[a-z]+)?")


class Piece(NamedTuple):
    """A stretch of text, or an image's mark with its thumbnail."""

    text: str
    jpeg: str | None = None
    """In Base64."""


class Gallery:
    """The thumbnails of one group, which it hands out until their room is used up."""

    def __init__(self, jpegs: Mapping[str, bytes]) -> None:
        """`jpegs` are by their image's path."""
        self._jpegs = {image_mark(path): jpeg for path, jpeg in jpegs.items()}
        self._room = _GROUP_BYTES

    def pieces(self, text: str) -> list[Piece]:
        pieces = []
        for stretch in _MARK.split(text):
            jpeg = self._jpegs.get(stretch)
            if jpeg and len(jpeg) <= self._room:
                self._room -= len(jpeg)
                pieces.append(Piece(stretch, base64.b64encode(jpeg).decode()))
            else:
                pieces.append(Piece(stretch))
        return pieces


def saved_thumbnails(run: Path, paths: Iterable[str]) -> dict[str, bytes]:
    """JPEGs of those of these images that `rollout.save` has written, by their path."""
    jpegs = {}
    for path in filter(_SAVED_PATH.fullmatch, paths):
        with contextlib.suppress(InputError):
            jpegs[path] = thumbnail(read_image(read_file(run / path))).data
    return jpegs
