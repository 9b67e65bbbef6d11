"""Where images stand among a sequence's tokens, and what they do to its positions.

Token ids cannot tell two images apart, as both are runs of one placeholder. So each of an image's tokens also has a
*mark*, a number that stands for its feature: the first bits of the image's digest, plus the token's index in the image.
Text has the mark 0.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megatron_grpo.records import NO_IDS, Image
from megatron_grpo.serialization import Ints


class ImageTokens(NamedTuple):
    """The tokens of one image in a pack. An image that stands there twice has some indices twice."""

    image: Image
    rows: np.ndarray
    """[n] Their places among the pack's tokens."""
    indices: np.ndarray
    """[n] Which of the image's features each one reads."""


def image_places(token_ids: Ints, images: Sequence[Image], written: Ints = NO_IDS) -> list[np.ndarray]:
    """For each image, the places of its tokens. The model itself wrote those at `written`, so they are text."""
    is_placeholder = token_ids == images[0].placeholder_id
    is_placeholder[written] = False
    places = np.flatnonzero(is_placeholder)
    ends = np.cumsum([image.tokens for image in images])
    if len(places) != ends[-1]:
        raise ValueError(f"there are {len(places)} placeholders, for images that take {ends[-1]}")
    return np.split(places, ends[:-1])


def marks_and_steps(token_ids: Ints, images: Sequence[Image], written: Ints = NO_IDS) -> tuple[np.ndarray, np.ndarray]:
    """[tokens] each: the tokens' marks, and by how much the position moves on after each.

    With three axes, all of an image's tokens have the position of its first in time, and add their row and their column
    to it on the other two. The text after it goes on from the largest of these.
    """
    marks = np.zeros(len(token_ids), np.int64)
    steps = np.ones(len(token_ids), np.int32)
    for image, places in zip(images, image_places(token_ids, images, written), strict=True):
        marks[places] = _first_mark(image) + np.arange(image.tokens)
        if image.columns:
            steps[places] = 0
            steps[places[-1]] = max(image.columns, image.tokens // image.columns)
    return marks, steps


def tokens_of_images(marks: np.ndarray, images: Iterable[Image]) -> list[ImageTokens]:
    """The tokens of each of these different images that has any among the `marks` [tokens]."""
    rows = np.flatnonzero(marks)
    found = []
    for image in images:
        indices = marks[rows] - _first_mark(image)
        is_its = (indices >= 0) & (indices < image.tokens)
        if is_its.any():
            found.append(ImageTokens(image, rows[is_its], indices[is_its]))
    return found


def three_axes(position_ids: np.ndarray, tokens: Sequence[ImageTokens]) -> np.ndarray:
    """[tokens] positions in time -> [tokens, 3] with those of the row and the column, which in text are the same."""
    positions = np.repeat(position_ids[:, None], 3, axis=1)
    for image, rows, indices in tokens:
        positions[rows, 1] += indices // image.columns
        positions[rows, 2] += indices % image.columns
    return positions


def image_runs(marks: np.ndarray) -> list[range]:
    """The runs of consecutive tokens of one image each."""
    continues = np.zeros(len(marks) + 1, bool)
    continues[1:-1] = (marks[:-1] != 0) & (marks[1:] == marks[:-1] + 1)
    starts = np.flatnonzero((marks != 0) & ~continues[:-1])
    stops = np.flatnonzero((marks != 0) & ~continues[1:]) + 1
    return [range(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def _first_mark(image: Image) -> int:
    """60 bits. Among a thousand images of a thousand tokens, two marks are equal with a chance of 1e-9."""
    return int(image.digest[:15], 16) + 1
