"""A row as the sparse features from which its group's outcome is predicted: its words, its size and its columns."""

import functools
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

from megatron_grpo.data.messages import text_of
from megatron_grpo.data.rows import Row
from megatron_grpo.sampling.prediction.shared import Features

# A word, a number, or any other character but a space. Chinese and Japanese characters stand alone.
_WORD = re.compile(r"[^\W\d\u2e80-\u9fff]+|\d+|\S")
# Of a longer prompt, the words of so many characters are read at each end.
_END_CHARACTERS = 1000
# A longer value of a column is hardly a label, and only its length counts.
_LABEL_CHARACTERS = 64
_MOST_FIELDS = 32


def row_features(row: Row, source: str) -> Features:
    """Each kind of feature has the same norm, so that many words do not drown one column."""
    system_text, text = _texts(row["prompt"])
    read = text
    if len(text) > 2 * _END_CHARACTERS:
        read = f"{text[:_END_CHARACTERS]} {text[-_END_CHARACTERS:]}"
    words = _WORD.findall(read.lower())

    sizes = [
        f"characters {_size(len(text))}",
        f"words {_size(len(words))}",
        f"system {system_text}",
    ]
    number_lengths = list(map(len, filter(str.isdigit, words)))
    for digits in dict.fromkeys(number_lengths):
        sizes.append(f"digits {digits}")
        sizes.append(f"digits {digits} times {_size(number_lengths.count(digits))}")

    columns = [f"source {source}"]
    for name, value in row.items():
        if name != "prompt":
            columns += _column_features(name, value)

    hashes: list[int] = []
    values = []
    for names in (dict.fromkeys(words), sizes, columns):
        hashes += map(zlib.crc32, map(str.encode, names))
        values += [1 / math.sqrt(len(names) or 1)] * len(names)
    return Features(hashes, values)


def _texts(prompt: str | list[dict[str, Any]]) -> tuple[str, str]:
    """The text of a prompt's system messages, which many prompts share, and that of the others."""
    if isinstance(prompt, str):
        return "", prompt
    system = []
    others = []
    for message in prompt:
        if message["role"] == "system":
            system.append(text_of(message))
        else:
            others.append(text_of(message))
    return " ".join(system), " ".join(others)


def _column_features(name: str, value: Any) -> Iterator[str]:
    """The names of the features of one cell. An object's fields count as columns, as in verl's `extra_info`."""
    if isinstance(value, str) and len(value) <= _LABEL_CHARACTERS:
        yield f"{name} is {value}"
    if isinstance(value, dict) and len(value) <= _MOST_FIELDS:
        for field, item in value.items():
            yield from _column_features(f"{name}.{field}", item)
    elif isinstance(value, str | list | dict):
        yield f"{name} length {_size(len(value))}"
    elif value is not None and abs(value) < 1e300:  # JSON allows integers that no float holds.
        yield f"{name} is {value}"
        yield f"{name} near {value:.0e}"  # Its first digit and its power of ten


@functools.lru_cache(maxsize=4096)
def _size(count: int) -> int:
    """A class of counts. Those up to 7 have one each, and a class of larger ones spans about 15%."""
    return round(5 * math.log2(count + 1))
