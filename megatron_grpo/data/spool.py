"""A source's rows in one file that all ranks map, so that none holds them and only one reads the dataset."""

import json
import mmap
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from megatron_grpo.config.schema import DataConfig, DatasetConfig
from megatron_grpo.data.rows import Row, stream_rows
from megatron_grpo.errors import InputError

_ENCODER = msgspec.json.Encoder(enc_hook=str)


class Contents(msgspec.Struct):
    rows: int
    columns: list[str]
    text_answers: bool
    checksum: int


def write_spool(path: Path, rows: Iterable[tuple[str, Row]]) -> Contents:
    """The rows as JSON, and after them where each begins and the last ends."""
    offsets, columns, text_answers, checksum = array("q", [0]), dict[str, object](), False, 0
    path.unlink(missing_ok=True)  # Another process may have the old one mapped.
    with path.open("wb") as file:
        for place, row in rows:
            try:
                encoded = _ENCODER.encode(row)
            except (UnicodeEncodeError, TypeError) as error:
                raise InputError(f"{place}: {error}") from None
            offsets.append(offsets[-1] + file.write(_with_infinities(row, encoded)))
            columns.update(row)
            text_answers = text_answers or isinstance(row.get("answer"), str)
            checksum = zlib.crc32(encoded, checksum)
        file.write(offsets)
    return Contents(len(offsets) - 1, list(columns), text_answers, checksum)


def _with_infinities(row: Row, encoded: bytes) -> bytes:
    """msgspec writes them as null, as it does NaN, which does stand for a missing value."""
    if b"null" in encoded and "Infinity" in (text := json.dumps(msgspec.to_builtins(row, enc_hook=str))):
        return text.encode()
    return encoded


class Spool:
    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, self.contents = path, contents
        with path.open("rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.offsets = np.frombuffer(self._bytes, np.int64, offset=len(self._bytes) - 8 * (contents.rows + 1))

    def row(self, index: int) -> Row:
        encoded = self._bytes[self.offsets[index] : self.offsets[index + 1]]
        try:
            row = msgspec.json.decode(encoded)
        except msgspec.DecodeError:
            row = json.loads(encoded, parse_constant=lambda name: None if name == "NaN" else float(name))
        if self.contents.text_answers and type(row.get("answer")) in (int, float):
            row["answer"] = str(row["answer"])
        return row


def read_rows(dataset: DatasetConfig, settings: DataConfig, split: str) -> Iterator[Row]:
    """The rows as a run gets them, which is through a spool."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spool")
        spool = Spool(path, write_spool(path, stream_rows(dataset, settings, split)))
    return map(spool.row, range(spool.contents.rows))
