"""The usable prompts of a run, from all its sources."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_grpo.config.schema import Source
from megatron_grpo.data.rows import Row
from megatron_grpo.data.spool import Spool
from megatron_grpo.data.stream import PromptStream
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.world import World

_SAMPLE = 1_000


@dataclass
class _Part:
    source: Source
    spool: Spool
    kept: Sequence[int]
    checked: bool
    """Whether those are known to fit."""


class Prompts(Sequence[Row]):
    """Source after source. Every row has every column, with None where its source gave nothing."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._parts: list[_Part] = []
        self._blank: Row = {}
        self.longest = 0
        """No usable prompt has more tokens."""

    @property
    def sizes(self) -> list[int]:
        return [len(part.kept) for part in self._parts]

    def __len__(self) -> int:
        return sum(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        part, row = self._find(index)
        return self._blank | part.spool.row(row)

    def label(self, index: int) -> str:
        source = self._find(index)[0].source
        return str(self[index].get("data_source") or source.name or Path(source.path).stem)

    def stream(self, shuffle: bool, seed: int) -> PromptStream:
        return PromptStream(self.sizes, [part.source.weight for part in self._parts], shuffle, seed)

    def next_usable(self, draw: Callable[[], int]) -> int:
        while True:
            part, row = self._find(index := draw())
            if part.checked or self._length(part.source, part.spool, row) <= self.longest:
                return index

    def digest(self) -> str:
        """Changes with any row, and with the rows' order. Checkpoints store it."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        for part in self._parts:
            rows = (self._blank | part.spool.row(row) for row in part.kept)
            for item in rows if part.checked else [part.spool.contents.checksum]:
                digest.update(json.dumps(item, sort_keys=True).encode())
        return digest.hexdigest()

    def close(self) -> None:
        """Call when no rank will read another row."""
        for part in self._parts:
            part.spool.path.unlink(missing_ok=True)

    def add(self, source: Source, spool: Spool, limit: int, check_all: bool, world: World) -> str | None:
        """The ranks share the tokenising. Returns a notice if prompts of over `limit` tokens are left out."""
        count = spool.contents.rows
        sample = range(count) if check_all else range(0, count, count // _SAMPLE)
        parts = world.share([self._length(source, spool, row) for row in sample[world.rank :: world.size]], list[int])
        lengths = [parts[number % world.size][number // world.size] for number in range(len(sample))]
        fitting = [row for row, length in zip(sample, lengths, strict=True) if length <= limit]
        share = f"{len(sample) - len(fitting)} of {len(sample)}{'' if check_all else ' sampled'}"
        notice = (
            f"{share} prompts in {source.path} are too long and are left out: "
            f"the limit is {limit} tokens (data.max_prompt_length), and the longest has {max(lengths)}"
        )
        if not fitting:
            raise InputError(notice)
        longest = max(length for length in lengths if length <= limit)
        if not check_all:  # A prompt has no more tokens than bytes, beyond those of the template.
            longest = min(limit, longest + int(np.diff(spool.offsets).max()))
        self.longest = max(self.longest, longest)
        self._parts.append(_Part(source, spool, fitting if check_all else range(count), check_all))
        self._blank |= dict.fromkeys(spool.contents.columns)
        return notice if len(fitting) < len(sample) else None

    def _find(self, index: int) -> tuple[_Part, int]:
        for part in self._parts:
            if index < len(part.kept):
                return part, part.kept[index]
            index -= len(part.kept)
        raise IndexError(index)

    def _length(self, source: Source, spool: Spool, row: int) -> int:
        try:
            ids = self._tokenizer.encode(spool.row(row)["prompt"])
            if max(ids) >= self._vocab:
                raise InputError(
                    f"the tokenizer gives the id {max(ids)}, outside the model's vocabulary of {self._vocab}"
                )
            return len(ids)
        except Exception as error:
            raise InputError(f"{source.path}, row {row + 1}: cannot tokenise the prompt: {error}") from None
