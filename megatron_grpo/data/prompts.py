"""The usable prompts of a run, from all its sources."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_grpo.config.schema import Config, DatasetConfig
from megatron_grpo.data.messages import text_of
from megatron_grpo.data.pairs import render_pair
from megatron_grpo.data.rows import Row
from megatron_grpo.data.spool import Spool
from megatron_grpo.data.stream import PromptStream
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.world import World

_SAMPLE, _ROUND_TRIPS = 1_000, 100


@dataclass
class _Part:
    dataset: DatasetConfig
    spool: Spool
    kept: Sequence[int]
    checked: bool
    """Whether those are known to fit."""


class Prompts(Sequence[Row]):
    """DatasetConfig after dataset. Every row has every column, with None where its source gave nothing."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, config: Config, notify: Callable[[str], None]) -> None:
        self._tokenizer, self._vocab, self._config, self._notify = tokenizer, vocab, config, notify
        self._drawn = self._rejected = self._reported = 0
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
        dataset = self._find(index)[0].dataset
        return str(self[index].get("data_source") or dataset.name or Path(dataset.path).stem)

    def stream(self, shuffle: bool, seed: int) -> PromptStream:
        return PromptStream(self.sizes, [part.dataset.weight for part in self._parts], shuffle, seed)

    def next_usable(self, draw: Callable[[], int]) -> int:
        while True:
            part, row = self._find(index := draw())
            self._drawn += 1
            length = 0 if part.checked else self._length(part.dataset, part.spool, row)
            if isinstance(length, str):
                self._rejected += 1
                if self._rejected == 1:
                    self._notify(f"warning: {length}\nSuch rows are skipped, and counted in data/rejected_prompts.")
            elif length <= self.longest:
                return index

    def metrics(self) -> dict[str, float]:
        """The rows that were rejected since the last call, if any, and the rate over all that this job has drawn."""
        new, self._reported = self._rejected - self._reported, self._rejected
        rate = self._rejected / max(self._drawn, _SAMPLE)
        return {"data/rejected_prompts": new, "data/rejected_rate": rate} if new else {}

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

    def add(self, dataset: DatasetConfig, spool: Spool, limit: int, check_all: bool, world: World) -> None:
        """Prompts of over `limit` tokens are left out. The ranks share the tokenising."""
        count = spool.contents.rows
        sample = range(count) if check_all else range(0, count, count // _SAMPLE)
        own = [self._length(dataset, spool, row) for row in sample[world.rank :: world.size]]
        parts = world.all_gather_object(own, list[int | str])
        results = [parts[number % world.size][number // world.size] for number in range(len(sample))]
        lengths = {row: length for row, length in zip(sample, results, strict=True) if isinstance(length, int)}
        if faults := [fault for fault in results if isinstance(fault, str)]:
            if check_all:
                raise InputError(faults[0])
            if not lengths or len(faults) > self._config.data.max_rejected_rate * len(sample):
                raise InputError(
                    f"{len(faults)} of {len(sample)} sampled prompts are rejected, which is above "
                    f"data.max_rejected_rate. First, {faults[0]}"
                )
        self._check_round_trips(dataset, spool, list(lengths)[:_ROUND_TRIPS])
        fitting = [row for row, length in lengths.items() if length <= limit]
        share = f"{len(lengths) - len(fitting)} of {len(sample)}{'' if check_all else ' sampled'}"
        notice = (
            f"{share} prompts in {dataset.path} are too long and are left out: "
            f"the limit is {limit} tokens (data.max_prompt_length), and the longest has {max(lengths.values())}"
        )
        if not fitting:
            raise InputError(notice)
        longest = max(lengths[row] for row in fitting)
        if not check_all:  # A prompt has no more tokens than bytes, beyond those of the template.
            longest = min(limit, longest + int(np.diff(spool.offsets).max()))
        self.longest = max(self.longest, longest)
        self._parts.append(_Part(dataset, spool, fitting if check_all else range(count), check_all))
        self._blank |= dict.fromkeys(spool.contents.columns)
        if len(fitting) < len(lengths):
            self._notify(notice)

    def _check_round_trips(self, dataset: DatasetConfig, spool: Spool, rows: list[int]) -> None:
        """A tokenizer that loses text in most prompts is the wrong one. One that lacks a few characters is not."""
        tokenizer = self._tokenizer
        lost = {row: text for row in rows for text in _texts(spool.row(row)) if not tokenizer.round_trips(text)}
        if lost:
            row, text = next(iter(lost.items()))
            message = (
                f"the tokenizer loses text in {len(lost)} of the first {len(rows)} prompts checked. {dataset.path}, row "
                f"{row + 1}: {text!r:.80} comes back as {tokenizer.decode(tokenizer.encode_rendered(text))!r:.80}"
            )
            unexplained = sum(tokenizer.unknown_id not in tokenizer.encode_rendered(text) for text in lost.values())
            if unexplained > len(rows) / 2:
                raise InputError(f"{message}. Check its tokenizer_config.json, or set model.tokenizer")
            self._notify(f"warning: {message}")

    def _find(self, index: int) -> tuple[_Part, int]:
        for part in self._parts:
            if index < len(part.kept):
                return part, part.kept[index]
            index -= len(part.kept)
        raise IndexError(index)

    def _length(self, dataset: DatasetConfig, spool: Spool, number: int) -> int | str:
        """The prompt's tokens, or why the row cannot be used."""
        row = spool.row(number)
        try:
            ids = self._tokenizer.encode(row["prompt"])
            if self._config.reads_pairs:
                render_pair(row, self._tokenizer)
            if max(ids) >= self._vocab:
                raise InputError(
                    f"the tokenizer gives the id {max(ids)}, outside the model's vocabulary of {self._vocab}"
                )
            return len(ids)
        except Exception as error:
            return f"{dataset.path}, row {number + 1}: cannot tokenise the prompt: {error!s:.500}"


def _texts(row: Row) -> Iterator[str]:
    yield from [row["prompt"]] if isinstance(row["prompt"], str) else map(text_of, row["prompt"])
