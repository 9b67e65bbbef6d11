"""Counting the circles in pictures that this file draws."""

import random
import re
from collections.abc import Iterator

from PIL import Image, ImageDraw

QUESTION = "How many circles are there?"
SIDE = 256
GRID = 4
MOST = 6
COLOURS = ("red", "blue", "green")
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def draw(rng: random.Random, colours: list[str]) -> Image.Image:
    """A circle in each of these colours, each at a random place in its own cell of a grid."""
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(picture)
    cell = SIDE // GRID
    for colour, place in zip(colours, rng.sample(range(GRID**2), len(colours)), strict=True):
        row, column = divmod(place, GRID)
        size = rng.randint(cell // 2, cell * 3 // 4)
        left = column * cell + rng.randint(2, cell - size - 2)
        top = row * cell + rng.randint(2, cell - size - 2)
        pen.ellipse((left, top, left + size, top + size), fill=colour)
    return picture


def rows(split: str, count: int) -> Iterator[dict[str, object]]:
    """Each answer from 1 to `MOST` comes equally often, so a model that does not look gets 1 in `MOST` right."""
    rng = random.Random(split)
    for number in range(count):
        answer = number % MOST + 1
        picture = draw(rng, colours=rng.choices(COLOURS, k=answer))
        yield {"prompt": [{"role": "user", "content": QUESTION}], "image": picture, "answer": str(answer)}


def correct(completions: list[list[dict[str, str]]], answer: list[str]) -> list[float]:
    """1 if the first number, in digits or as a word, is the count. Its form earns nothing."""
    rewards = []
    for messages, count in zip(completions, answer, strict=True):
        found = re.search(rf"\b(\d+|{'|'.join(WORDS)})\b", messages[0]["content"].lower())
        rewards.append(1.0 if found and found[0] in (count, WORDS[int(count)]) else 0.0)
    return rewards
