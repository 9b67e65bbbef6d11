"""The usable prompts of a run, from all its datasets."""

import functools
import hashlib
import heapq
import json
from collections.abc import Callable, Sequence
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

_SAMPLE_ROWS = 1_000
"""Of a large dataset, about this many rows are tokenised at the start."""
_ROUND_TRIP_ROWS = 100
_LARGE_ROWS = 32
"""This many of a dataset's rows, those with the most bytes, are taken to include the one with the most tokens."""


class _Size(NamedTuple):
    """What tokenising a row shows."""

    prompt_tokens: int
    cut: bool = False
    """Whether a limit cuts a completion that the row brings."""


@dataclass
class _Source:
    """One dataset, and the rows of it that may be drawn."""

    dataset: DatasetConfig
    store: RowStore
    kept: Sequence[int]
    """Those rows' numbers in the store."""
    checked: bool
    """Whether the kept rows were all tokenised, and so are known to fit."""


class Prompts(Sequence[Row]):
    """The rows of one dataset after another. Each has every column, with None where its dataset gave nothing.

    A small dataset is tokenised when it is added, and its long prompts are left out then. That would delay the start
    for a large one, so only a sample of it is checked then, and each other row when it is drawn.
    """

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
        self._max_rejected_rate = data.max_rejected_rate
        self._encoder = encoder
        self._notify = notify

        self._sources: list[_Source] = []
        self._blank_row: Row = {}
        """None in each column of any dataset."""
        self.longest = 0
        """No usable prompt has more tokens."""
        self.large_rows: list[int] = []
        """The indices of a few usable rows of each dataset, among which its longest prompt and row are likely to be."""
        self.longest_seen = 0
        """The tokens of the longest prompt among those. For a large dataset, `longest` may be several times as many."""

        self._warned_of: set[str] = set()
        self._drawn = 0
        self._rejected = 0
        self._rejected_at_last_report = 0

    @property
    def sizes(self) -> list[int]:
        """The number of rows that may be drawn from each dataset."""
        return [len(source.kept) for source in self._sources]

    def __len__(self) -> int:
        return sum(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        source, number = self._find(index)
        return self._blank_row | source.store.row(number)

    def targets(self, index: int) -> list[Targets]:
        """The tokens of the completions that the row brings."""
        assert self._encoder is not None
        return self._encoder.encode(self[index])

    def label(self, index: int) -> str:
        """The name under which the row counts in metrics: its `data_source`, or else its dataset's name."""
        source, _ = self._find(index)
        dataset = source.dataset
        default = dataset.path.rpartition(":")[2] if dataset.function else Path(dataset.path).stem
        return str(self[index].get("data_source") or dataset.name or default)

    def stream(self, shuffle: bool, seed: int, passes: Sequence[int] = ()) -> PromptStream:
        """A new stream of these rows' indices, in which each dataset has its weight."""
        weights = [source.dataset.weight for source in self._sources]
        return PromptStream(self.sizes, weights, shuffle, seed, passes)

    def next_usable(self, draw: Callable[[], int]) -> int:
        """Draw until a row fits, and return its index. Those that the template rejects are counted."""
        while True:
            index = draw()
            source, number = self._find(index)
            self._drawn += 1
            if source.checked or self._check_drawn_row(source, number):
                return index

    def metrics(self) -> dict[str, float]:
        """The rows that were rejected since the last call, if any, and the rate over all that this job has drawn."""
        newly_rejected = self._rejected - self._rejected_at_last_report
        self._rejected_at_last_report = self._rejected
        if not newly_rejected:
            return {}
        # One bad row among the first few must not look like a high rate, which would end the run.
        rate = self._rejected / max(self._drawn, _SAMPLE_ROWS)
        return {"data/rejected_prompts": newly_rejected, "data/rejected_rate": rate}

    def digest(self) -> str:
        """A hash of the rows and their order. Checkpoints store it, so its method must not change."""
        digest = hashlib.sha256(repr(self.sizes).encode())
        for source in self._sources:
            if source.checked:
                for number in source.kept:
                    row = self._blank_row | source.store.row(number)
                    digest.update(json.dumps(row, sort_keys=True).encode())
            else:
                digest.update(json.dumps(source.store.contents.checksum).encode())
        return digest.hexdigest()

    def close(self) -> None:
        """Remove the rows' files. No rank may read another row."""
        for source in self._sources:
            source.store.path.unlink(missing_ok=True)

    def add(self, dataset: DatasetConfig, store: RowStore, limit: int, check_all: bool, world: World) -> None:
        """Add a dataset, without its prompts of over `limit` tokens. All ranks call this together.

        Unless `check_all`, only a sample of its rows is tokenised now.
        """
        all_rows = range(len(store))
        sample = all_rows if check_all else all_rows[:: len(store) // _SAMPLE_ROWS]
        sizes, errors = self._measure(dataset, store, sample, world)
        if errors and check_all:
            raise InputError(errors[0])
        if errors and (not sizes or len(errors) > self._max_rejected_rate * len(sample)):
            raise InputError(
                f"{len(errors)} of {len(sample)} sampled prompts are rejected, "
                f"which is above data.max_rejected_rate. First, {errors[0]}"
            )
        self._check_round_trips(dataset, store, list(sizes)[:_ROUND_TRIP_ROWS])

        fitting = [number for number, size in sizes.items() if size.prompt_tokens <= limit]
        checked = str(len(sample)) if check_all else f"{len(sample)} sampled"
        if len(fitting) < len(sizes):
            notice = (
                f"{len(sizes) - len(fitting)} of {checked} prompts in {dataset.path} are too long and are left out: "
                f"the limit is {limit} tokens (data.max_prompt_length), "
                f"and the longest has {max(size.prompt_tokens for size in sizes.values())}"
            )
            if not fitting:
                raise InputError(notice)
            self._warned_of.add("long")
            self._notify(notice)

        cut_rows = sum(sizes[number].cut for number in fitting)
        if cut_rows:
            self._warned_of.add("cut")
            self._notify(f"warning: {cut_rows} of {checked} rows in {dataset.path} are cut {self._cut_cause()}")

        longest = max(sizes[number].prompt_tokens for number in fitting)
        if not check_all:  # A prompt has no more tokens than bytes, beyond those of the template.
            longest = min(limit, longest + store.contents.longest_bytes)
        self.longest = max(self.longest, longest)
        source = _Source(dataset, store, kept=fitting if check_all else all_rows, checked=check_all)
        self._note_large_rows(source, {number: sizes[number] for number in fitting}, limit, world)
        self._sources.append(source)
        self._blank_row |= store.contents.columns

    def _note_large_rows(self, source: _Source, usable: dict[int, _Size], limit: int, world: World) -> None:
        """Find the large rows of a dataset that is about to be added. `usable` are those known to fit so far."""
        row_bytes = source.store.sizes()
        if not source.checked:  # Its sample is likely to have missed them.
            largest = row_bytes.argsort(kind="stable")[-_LARGE_ROWS:].tolist()
            sizes, _ = self._measure(source.dataset, source.store, largest, world)
            usable = usable | {number: size for number, size in sizes.items() if size.prompt_tokens <= limit}

        with_longest_prompt = max(usable, key=lambda number: usable[number].prompt_tokens)
        self.longest_seen = max(self.longest_seen, usable[with_longest_prompt].prompt_tokens)
        with_most_bytes = heapq.nlargest(_LARGE_ROWS, usable, key=lambda number: row_bytes[number])
        for number in sorted({with_longest_prompt, *with_most_bytes}):
            self.large_rows.append(len(self) + source.kept.index(number))

    def _measure(
        self, dataset: DatasetConfig, store: RowStore, sample: Sequence[int], world: World
    ) -> tuple[dict[int, _Size], list[str]]:
        """The size of each usable row by its number, and why the others are not. The ranks share the tokenising."""
        local_results = [self._size(dataset, store, number) for number in sample[world.rank :: world.size]]
        results_by_rank = world.all_gather_object(local_results, list[_Size | str])

        sizes = {}
        errors = []
        for position, number in enumerate(sample):
            turn, rank = divmod(position, world.size)
            result = results_by_rank[rank][turn]
            if isinstance(result, str):
                errors.append(result)
            else:
                sizes[number] = result
        return sizes, errors

    def _check_drawn_row(self, source: _Source, number: int) -> bool:
        """Whether a row of a large dataset can be used. The first with each kind of fault is told."""
        size = self._size(source.dataset, source.store, number)
        if isinstance(size, str):
            self._rejected += 1
            self._warn_once("rejected", f"{size}\nSuch rows are skipped, and counted in data/rejected_prompts.")
            return False

        place = f"{source.dataset.path}, row {number + 1}"
        if size.prompt_tokens > self.longest:
            self._warn_once(
                "long",
                f"{place}: the prompt has {size.prompt_tokens} tokens, and the limit is {self.longest} "
                "(data.max_prompt_length). Such rows are left out.",
            )
            return False
        if size.cut:
            self._warn_once("cut", f"{place} is cut {self._cut_cause()}")
        return True

    def _cut_cause(self) -> str:
        assert self._encoder is not None
        cause = f"at the model's context of {self._encoder.context} tokens"
        if self._encoder.limit < self._encoder.context:
            cause = (
                f"after {self._encoder.limit} trained tokens (max_completion_length, which you may raise or remove), "
                f"or {cause}"
            )
        return f"{cause}. The rest of such a row is not trained, and completions/clipped_ratio counts it"

    def _warn_once(self, kind: str, warning: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            self._notify(f"warning: {warning}")

    def _check_round_trips(self, dataset: DatasetConfig, store: RowStore, numbers: list[int]) -> None:
        """A tokenizer that loses text in most prompts is the wrong one. One that lacks a few characters is not."""
        tokenizer = self._tokenizer
        lost: dict[int, str] = {}
        for number in numbers:
            for text in _prompt_texts(store.row(number)):
                if not tokenizer.round_trips(text):
                    lost[number] = text
        if not lost:
            return

        first = min(lost)
        decoded = tokenizer.decode(tokenizer.encode_rendered(lost[first]))
        message = (
            f"the tokenizer loses text in {len(lost)} of the first {len(numbers)} prompts checked. "
            f"{dataset.path}, row {first + 1}: {lost[first]!r:.80} comes back as {decoded!r:.80}"
        )
        # A character that the vocabulary lacks shows as the unknown token.
        unexplained = sum(tokenizer.unknown_id not in tokenizer.encode_rendered(text) for text in lost.values())
        if unexplained > len(numbers) / 2:
            raise InputError(f"{message}. Check its tokenizer_config.json, or set model.tokenizer")
        self._notify(f"warning: {message}")

    def _find(self, index: int) -> tuple[_Source, int]:
        """The row's dataset, and its number in that dataset's store."""
        for source in self._sources:
            if index < len(source.kept):
                return source, source.kept[index]
            index -= len(source.kept)
        raise IndexError(index)

    def _size(self, dataset: DatasetConfig, store: RowStore, number: int) -> _Size | str:
        """The row's size, or why it cannot be used."""
        row = store.row(number)
        try:
            if self._encoder is None:
                return self._size_of_prompt(row)
            return self._size_with_completions(row, self._encoder)
        except Exception as error:  # A chat template may raise anything.
            what = "the prompt" if self._encoder is None else "the row"
            return f"{dataset.path}, row {number + 1}: cannot tokenise {what}: {error!s:.500}"

    def _size_of_prompt(self, row: Row) -> _Size:
        prompt_ids = self._tokenizer.encode(row["prompt"])
        if isinstance(row["prompt"], list):
            self._tokenizer.template.check_calls(row["prompt"], {})
        self._check_in_vocab(prompt_ids)
        return _Size(len(prompt_ids))

    def _size_with_completions(self, row: Row, encoder: TargetEncoder) -> _Size:
        prompt_ids, cut = encoder.check(row)
        ids = list(prompt_ids)
        if self._has_ids_beyond_vocab:  # Only then is it worth tokenising every turn.
            for completion in encoder.encode(row):
                for turn in completion.turns:
                    ids += turn.ids
        self._check_in_vocab(ids)
        return _Size(len(prompt_ids), cut)

    def _check_in_vocab(self, ids: list[int]) -> None:
        if max(ids) >= self._vocab:
            raise InputError(f"the tokenizer gives the id {max(ids)}, outside the model's vocabulary of {self._vocab}")

    @functools.cached_property
    def _has_ids_beyond_vocab(self) -> bool:
        return max(self._tokenizer.tokens()) >= self._vocab


def _prompt_texts(row: Row) -> list[str]:
    if isinstance(row["prompt"], str):
        return [row["prompt"]]
    return [text_of(message) for message in row["prompt"]]
