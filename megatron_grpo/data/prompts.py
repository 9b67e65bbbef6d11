"""The usable prompts of a run, from all its datasets."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_grpo.config.data import DataConfig, DatasetConfig
from megatron_grpo.data.messages import text_of
from megatron_grpo.data.row_store import RowStore
from megatron_grpo.data.rows import Row
from megatron_grpo.data.stream import PromptStream
from megatron_grpo.data.targets import TargetEncoder, Targets
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.world import World

_SAMPLE, _ROUND_TRIPS = 1_000, 100


class _Size(NamedTuple):
    prompt: int
    """The prompt's tokens."""
    cut: bool = False
    """Whether a limit cuts a completion that the row brings."""


@dataclass
class _Part:
    dataset: DatasetConfig
    store: RowStore
    kept: Sequence[int]
    checked: bool
    """Whether the kept rows were all tokenised, and so are known to fit."""


class Prompts(Sequence[Row]):
    """The rows of one dataset after another. Each has every column, with None where its dataset gave nothing."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab: int,
        data: DataConfig,
        encoder: TargetEncoder | None,
        notify: Callable[[str], None],
    ) -> None:
        """There is an `encoder` if the rows bring their own completions."""
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._data = data
        self._encoder = encoder
        self._notify = notify
        self._told: set[str] = set()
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
        return self._blank | part.store.row(row)

    def targets(self, index: int) -> list[Targets]:
        """The tokens of the completions that the row brings."""
        assert self._encoder is not None
        return self._encoder.encode(self[index])

    def label(self, index: int) -> str:
        dataset = self._find(index)[0].dataset
        default = dataset.path.rpartition(":")[2] if dataset.function else Path(dataset.path).stem
        return str(self[index].get("data_source") or dataset.name or default)

    def stream(self, shuffle: bool, seed: int, passes: Sequence[int] = ()) -> PromptStream:
        weights = [part.dataset.weight for part in self._parts]
        return PromptStream(self.sizes, weights, shuffle, seed, passes)

    def next_usable(self, draw: Callable[[], int]) -> int:
        """Draw until a row fits. Those that the template rejects are counted."""
        while True:
            index = draw()
            part, row = self._find(index)
            self._drawn += 1
            if part.checked:
                return index
            size = self._size(part.dataset, part.store, row)
            place = f"{part.dataset.path}, row {row + 1}"
            if isinstance(size, str):
                self._rejected += 1
                self._tell_once("rejected", f"{size}\nSuch rows are skipped, and counted in data/rejected_prompts.")
            elif size.prompt > self.longest:
                cause = f"{place}: the prompt has {size.prompt} tokens, and the limit is {self.longest}"
                self._tell_once("long", f"{cause} (data.max_prompt_length). Such rows are left out.")
            else:
                if size.cut:
                    self._tell_once("cut", f"{place} is cut {self._cut_cause()}")
                return index

    def metrics(self) -> dict[str, float]:
        """The rows that were rejected since the last call, if any, and the rate over all that this job has drawn."""
        new, self._reported = self._rejected - self._reported, self._rejected
        rate = self._rejected / max(self._drawn, _SAMPLE)
        return {"data/rejected_prompts": new, "data/rejected_rate": rate} if new else {}

    def digest(self) -> str:
        """A hash of the rows and their order. Checkpoints store it, so its method must not change."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        for part in self._parts:
            rows = (self._blank | part.store.row(row) for row in part.kept)
            for item in rows if part.checked else [part.store.contents.checksum]:
                digest.update(json.dumps(item, sort_keys=True).encode())
        return digest.hexdigest()

    def close(self) -> None:
        """Remove the rows' files. No rank may read another row."""
        for part in self._parts:
            part.store.path.unlink(missing_ok=True)

    def add(self, dataset: DatasetConfig, store: RowStore, limit: int, check_all: bool, world: World) -> None:
        """Prompts of over `limit` tokens are left out. The ranks share the tokenising."""
        count = len(store)
        sample = range(count) if check_all else range(0, count, count // _SAMPLE)
        own = [self._size(dataset, store, row) for row in sample[world.rank :: world.size]]
        parts = world.all_gather_object(own, list[_Size | str])
        results = [parts[number % world.size][number // world.size] for number in range(len(sample))]
        sizes = {row: size for row, size in zip(sample, results, strict=True) if not isinstance(size, str)}
        lengths = {row: size.prompt for row, size in sizes.items()}
        if errors := [error for error in results if isinstance(error, str)]:
            if check_all:
                raise InputError(errors[0])
            if not lengths or len(errors) > self._data.max_rejected_rate * len(sample):
                share = f"{len(errors)} of {len(sample)} sampled prompts are rejected"
                raise InputError(f"{share}, which is above data.max_rejected_rate. First, {errors[0]}")
        self._check_round_trips(dataset, store, list(lengths)[:_ROUND_TRIPS])
        fitting = [row for row, length in lengths.items() if length <= limit]
        of_all = f"of {len(sample)}{'' if check_all else ' sampled'}"
        share = f"{len(lengths) - len(fitting)} {of_all}"
        notice = (
            f"{share} prompts in {dataset.path} are too long and are left out: "
            f"the limit is {limit} tokens (data.max_prompt_length), and the longest has {max(lengths.values())}"
        )
        if not fitting:
            raise InputError(notice)
        longest = max(lengths[row] for row in fitting)
        if not check_all:  # A prompt has no more tokens than bytes, beyond those of the template.
            longest = min(limit, longest + store.contents.longest_bytes)
        self.longest = max(self.longest, longest)
        self._parts.append(_Part(dataset, store, fitting if check_all else range(count), check_all))
        self._blank |= store.contents.columns
        if len(fitting) < len(lengths):
            self._told.add("long")
            self._notify(notice)
        cut = sum(sizes[row].cut for row in fitting)
        if cut:
            self._told.add("cut")
            self._notify(f"warning: {cut} {of_all} rows in {dataset.path} are cut {self._cut_cause()}")

    def _cut_cause(self) -> str:
        assert self._encoder is not None
        cause = f"at the model's context of {self._encoder.context} tokens"
        if self._encoder.limit < self._encoder.context:
            setting = "max_completion_length, which you may raise or remove"
            cause = f"after {self._encoder.limit} trained tokens ({setting}), or {cause}"
        return f"{cause}. The rest of such a row is not trained, and completions/clipped_ratio counts it"

    def _tell_once(self, kind: str, warning: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._notify(f"warning: {warning}")

    def _check_round_trips(self, dataset: DatasetConfig, store: RowStore, rows: list[int]) -> None:
        """A tokenizer that loses text in most prompts is the wrong one. One that lacks a few characters is not."""
        tokenizer = self._tokenizer
        lost = {row: text for row in rows for text in _texts(store.row(row)) if not tokenizer.round_trips(text)}
        if lost:
            row, text = next(iter(lost.items()))
            message = (
                f"the tokenizer loses text in {len(lost)} of the first {len(rows)} prompts checked. {dataset.path}, "
                f"row {row + 1}: {text!r:.80} comes back as {tokenizer.decode(tokenizer.encode_rendered(text))!r:.80}"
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

    def _size(self, dataset: DatasetConfig, store: RowStore, number: int) -> _Size | str:
        """The row's size, or why it cannot be used."""
        row = store.row(number)
        try:
            if self._encoder is None:
                ids = self._tokenizer.encode(row["prompt"])
                size = _Size(len(ids))
                if isinstance(row["prompt"], list):
                    self._tokenizer.template.check_calls(row["prompt"], {})
            else:
                ids, cut = self._encoder.check(row)
                size = _Size(len(ids), cut)
                if self._has_ids_beyond_vocab:
                    ids = [i for each in self._encoder.encode(row) for turn in each.turns for i in turn.ids] + ids
            if max(ids) >= self._vocab:
                raise InputError(
                    f"the tokenizer gives the id {max(ids)}, outside the model's vocabulary of {self._vocab}"
                )
            return size
        except Exception as error:
            what = "the prompt" if self._encoder is None else "the row"
            return f"{dataset.path}, row {number + 1}: cannot tokenise {what}: {error!s:.500}"

    @functools.cached_property
    def _has_ids_beyond_vocab(self) -> bool:
        return max(self._tokenizer.tokens()) >= self._vocab


def _texts(row: Row) -> Iterator[str]:
    yield from [row["prompt"]] if isinstance(row["prompt"], str) else map(text_of, row["prompt"])
