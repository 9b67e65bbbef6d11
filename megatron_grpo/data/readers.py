"""Read a table of prompts, whatever its format, as (place, record) pairs. The place is for messages."""

import contextlib
import csv
import functools
import gzip
import inspect
import io
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.config.functions import import_function
from megatron_grpo.errors import InputError

Records = Iterator[tuple[str, Any]]
_DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 20
MAX_ROW_CHARACTERS, MAX_ARRAY_BYTES, MAX_NESTING = 2**26, 2**30, 100
_TOO_DEEP = f"lists and objects are nested deeper than the limit of {MAX_NESTING}"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {Counter(names).most_common(1)[0][0]!r} is given twice")
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_unique)


@functools.lru_cache
def fold(name: str) -> str:
    """A column's name without the differences that people type."""
    return name.strip().lower().replace(" ", "_")


def read_records(dataset: DatasetConfig, split: str, prompt_columns: Collection[str]) -> Records:
    """A dataset's records. A CSV file's header is the first line with one of the folded `prompt_columns`."""
    path = Path(dataset.path)
    if dataset.rows is not None:
        return _numbered(dataset.name, dataset.rows)
    if dataset.function:
        return _read_function(dataset, dataset.split or split)
    if _is_dataset(path):
        return _read_dataset(dataset, dataset.split or split)
    if (suffix := _suffix(path)) == ".parquet":
        return _read_parquet(path)
    lines = _read_lines(path)
    first = next(filter(str.strip, _read_lines(path)), "").lstrip()
    if suffix in (".csv", ".tsv") or not (suffix in (".json", ".jsonl") or first.startswith(("{", "["))):
        return _read_csv(path, lines, prompt_columns)
    return _read_array(path) if first.startswith("[") else _read_json_lines(path, lines)


def is_arrow(dataset: DatasetConfig) -> bool:
    """Whether its rows come out of Arrow tables, in which objects have null for each key that only others have."""
    path = Path(dataset.path)
    return not isinstance(dataset.rows, list) and bool(
        dataset.function or _is_dataset(path) or _suffix(path) == ".parquet"
    )


def _is_dataset(path: Path) -> bool:
    """Whether it is a data set's hub name or folder, and not one file."""
    return not path.is_absolute() or path.is_dir()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unpacked(raw: io.BufferedReader) -> Any:
    return gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw


def _numbered(name: object, records: Iterable[Any]) -> Records:
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, start=1))


def _read_lines(path: Path) -> Iterator[str]:
    """The file's lines. One that is too long for a row comes in parts, of which the first shows that."""
    number = 0
    try:
        with path.open("rb") as raw:
            binary = _unpacked(raw)
            text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)), newline="")
            while line := text.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: it has a NUL character, so it is damaged or is not text")
                yield line
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path} after line {number}: {error}") from None


def _read_json_lines(path: Path, lines: Iterable[str]) -> Records:
    prefix = f"{path}, line "
    for number, line in enumerate(lines, start=1):
        if not line.isspace():
            place = f"{prefix}{number}"
            _check_size(place, len(line))
            value = _parse_json(path, number, line.rstrip())
            if line.count("[") + line.count("{") > MAX_NESTING:
                _check_nesting(place, value)
            yield place, value


def _read_array(path: Path) -> Records:
    # Reading it names any damage.
    with path.open("rb") as raw, contextlib.suppress(OSError, EOFError, zlib.error):
        (binary := _unpacked(raw)).seek(MAX_ARRAY_BYTES)
        if binary.read(1):
            raise InputError(f"{path} is a JSON array of over {MAX_ARRAY_BYTES:,} bytes: use JSON Lines")
    for place, value in _numbered(path, _parse_json(path, 1, "".join(_read_lines(path)))):
        _check_nesting(place, value)
        _check_size(place, len(repr(value)))
        yield place, value


def _parse_json(path: Path, number: int, text: str) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {number + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path}, line {number}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path}, line {number}: {error}") from None


def _check_size(place: str, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")


def _check_nesting(place: str, value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise InputError(f"{place}: {_TOO_DEEP}")


def _read_csv(path: Path, lines: Iterator[str], prompt_columns: Collection[str]) -> Records:
    """The rows below the header, but for empty ones. Every cell stays text, so that 025 stays 025."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    for number, line in enumerate(head, start=1):
        _check_size(f"{path}, line {number}", len(line))
    start, delimiter, header = _find_header(path, head, prompt_columns)
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError(f"{path}, line {start}: two columns have the same name")
    spaced = delimiter != "\t" and f"{delimiter} " in head[start - 1]
    reader = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            place, trimmed = f"{path}, line {start + reader.line_num}", [cell.strip() for cell in cells]
            _check_size(place, sum(map(len, cells)) + len(cells))
            if not any(trimmed) or trimmed == header:
                continue
            if any(trimmed[len(header) :]):
                raise InputError(f"{place}: more cells than columns. Put quotes around text that has a {delimiter!r}")
            if any(header[len(cells) :]):
                raise InputError(f"{place}: fewer cells than columns. Put quotes around text that has a line break")
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: not valid CSV: {error}") from None


def _find_header(path: Path, lines: list[str], prompt_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that names a prompt column: its number, its delimiter and its names."""
    for number, line in enumerate(lines, start=1):
        # A header of one column has no delimiter, and then the file's name decides.
        for delimiter in _DELIMITERS if _suffix(path) == ".csv" else "\t" + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(fold(cell) in prompt_columns for cell in cells):
                return number, delimiter, [cell.strip() for cell in cells]
    raise InputError(f"{path} has no header with a column named {' or '.join(prompt_columns)}: set data.prompt_column")


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from _numbered(path, (record for batch in batches for record in batch.to_pylist()))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None


def _read_function(dataset: DatasetConfig, split: str) -> Records:
    """The rows that a function returns or yields. It is told the split if it has a parameter of that name."""
    function = import_function(dataset.path)
    try:
        offered = {"split": split} if "split" in inspect.signature(function).parameters else {}
        rows = function(**offered | dataset.kwargs)
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            raise InputError(f"{dataset.path} should return rows, such as a list of dicts, not {rows!r:.80}")
        yield from _numbered(dataset.path, rows)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{dataset.path} failed: {type(error).__name__}: {error}") from error


def _read_dataset(dataset: DatasetConfig, split: str) -> Records:
    import datasets

    try:
        if any(Path(dataset.path, name).exists() for name in ("state.json", "dataset_dict.json")):
            table = datasets.load_from_disk(dataset.path)
            table = table[split] if isinstance(table, datasets.DatasetDict) else table
        else:
            table = datasets.load_dataset(dataset.path, dataset.subset, split=split)
    except Exception as error:
        raise InputError(f"cannot load the split {split!r} of the data set {dataset.path}: {error}") from None
    return _numbered(dataset.path, table)
