"""Read a dataset's records from wherever they are: a file, a data set of Hugging Face's, a function or a list.

A file is a table if its name says so, and else JSON. Each record comes with its place for messages, such as
`prompts.csv, line 3`.
"""

import copy
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.config.functions import import_function
from megatron_grpo.data.text_files import CSV_SUFFIXES, Records, format_suffix, numbered, read_csv, read_json_rows
from megatron_grpo.errors import InputError

_PARQUET_ROWS = 64


def read_records(dataset: DatasetConfig, split: str, header_names: Collection[str], images: bool = False) -> Records:
    """A dataset's records. A CSV file's header is the first line with one of the folded `header_names`.

    If its `images` are read, those of a data set of Hugging Face's stay the files that they are stored as.
    """
    path = Path(dataset.path)
    split = dataset.split or split
    if dataset.rows is not None:
        return numbered(dataset.name, _with_files(dataset.rows) if images else dataset.rows)
    if dataset.function:
        return _read_function(dataset, split, images)
    if _is_hub_name_or_folder(path):
        return _read_dataset(dataset, split, images)

    suffix = format_suffix(path)
    if suffix == ".parquet":
        return numbered(path, _parquet_records(path))
    if suffix in CSV_SUFFIXES:
        return read_csv(path, header_names)
    return read_json_rows(path)


def is_arrow(dataset: DatasetConfig) -> bool:
    """Whether its rows come out of Arrow tables, in which objects have null for each key that only others have."""
    if isinstance(dataset.rows, list):
        return False
    path = Path(dataset.path)
    return bool(dataset.function) or _is_hub_name_or_folder(path) or format_suffix(path) == ".parquet"


def image_folder(dataset: DatasetConfig) -> Path:
    """Where the relative paths of its images begin: beside its file, in its folder, or else in the working folder."""
    path = Path(dataset.path)
    if dataset.function or not path.is_absolute():
        return Path.cwd()
    return path if path.is_dir() else path.parent


def _is_hub_name_or_folder(path: Path) -> bool:
    """Loading a config makes each local path absolute, so any other is a hub name."""
    return not path.is_absolute() or path.is_dir()


def _parquet_records(path: Path) -> Iterator[object]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Rows may hold images, so only a few are read at once, and never a whole row group.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        for batch in file.iter_batches(batch_size=_PARQUET_ROWS):
            yield from batch.to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None


def _read_function(dataset: DatasetConfig, split: str, images: bool) -> Records:
    """The rows that a function returns or yields. It is told the split if it has a parameter of that name."""
    function = import_function(dataset.path)
    try:
        arguments = dataset.kwargs
        if "split" in inspect.signature(function).parameters:
            arguments = {"split": split} | arguments

        rows = function(**arguments)
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            raise InputError(f"{dataset.path} should return rows, such as a list of dicts, not {rows!r:.80}")
        yield from numbered(dataset.path, _with_files(rows) if images else rows)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{dataset.path} failed: {type(error).__name__}: {error}") from error


def _read_dataset(dataset: DatasetConfig, split: str, images: bool) -> Records:
    import datasets

    try:
        was_saved_to_disk = any(Path(dataset.path, name).exists() for name in ("state.json", "dataset_dict.json"))
        if was_saved_to_disk:
            table = datasets.load_from_disk(dataset.path)
            if isinstance(table, datasets.DatasetDict):
                table = table[split]
        else:
            table = datasets.load_dataset(dataset.path, dataset.subset, split=split)
    except Exception as error:
        raise InputError(f"cannot load the split {split!r} of the data set {dataset.path}: {error}") from None
    return numbered(dataset.path, _with_files(table) if images else table)


def _with_files(rows: Iterable[Any]) -> Iterable[Any]:
    """The rows, where `datasets` gives each image as its bytes or its path. It would decode each, or fetch it."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(rows, datasets.Dataset) or rows.format["type"] == "custom":
        return rows  # A user's transform expects PIL images.

    table = copy.copy(rows)
    table._info = rows.info.copy()
    features = list(table.info.features.values())
    while features:
        feature = features.pop()
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            feature.decode = False
        elif isinstance(feature, dict):
            features += feature.values()
        elif hasattr(feature, "feature"):  # A list.
            features.append(feature.feature)
    return cast(Iterable[Any], table)
