"""What a pandas Series or DataFrame holds: its index, its name or labels, its axes' names, and its columns."""

import importlib
from typing import Any

SERIES, FRAME = "pandas.Series", "pandas.DataFrame"
KINDS = (SERIES, FRAME)


def contents(kind: str, table: Any) -> list[Any]:
    names = repr([axis.names for axis in table.axes])  # They change while the axes stay the same objects.
    if kind == SERIES:
        return [table.index, table.name, names, describe_column(table)]
    return [table.index, table.columns, names, *(describe_column(column) for _, column in table.items())]


def are_same(before: list[Any], now: list[Any]) -> bool:
    if len(before) != len(now) or before[0] is not now[0] or before[1] is not now[1] or before[2] != now[2]:
        return False
    return all(map(_is_same_column, before[3:], now[3:]))


def fill(kind: str, table: Any, new: list[Any]) -> None:
    pandas = importlib.import_module("pandas")
    index, labels, _, *described = new
    columns = [build_column(pandas.Series, *each).set_axis(index) for each in described]
    if kind == SERIES:
        pandas.Series.__init__(table, columns[0], name=labels)
    else:
        pandas.DataFrame.__init__(table, dict(enumerate(columns)), index)
        table.columns = labels


def describe_column(column: Any) -> tuple[Any, tuple[Any, ...]]:
    """The dtype and the cells of a Series or an Index. A categorical dtype is its categories and `ordered`."""
    dtype = column.dtype
    if dtype.name == "category":
        return (describe_column(dtype.categories), dtype.ordered), tuple(column)
    return str(dtype), tuple(column)


def build_column(cls: type, dtype: Any, cells: tuple[Any, ...]) -> Any:
    pandas = importlib.import_module("pandas")
    if isinstance(dtype, tuple):
        categories, ordered = dtype
        dtype = pandas.CategoricalDtype(build_column(pandas.Index, *categories), ordered)
    return cls(list(cells), dtype=dtype)


def describe_index(index: Any) -> tuple[Any, ...]:
    frequency = index.freqstr if type(index).__name__ in ("DatetimeIndex", "TimedeltaIndex") else None
    return describe_column(index), index.name, frequency


def build_index(column: tuple[Any, tuple[Any, ...]], name: Any, frequency: str | None) -> Any:
    index = build_column(importlib.import_module("pandas").Index, *column)
    index.name = name
    if frequency is not None:
        index.freq = frequency
    return index


def _is_same_column(before: tuple[Any, Any], now: tuple[Any, Any]) -> bool:
    """Only a column of objects gives the same objects each time that it is read, and NaN does not equal itself."""
    if before[0] == now[0] == "object":
        return list(map(id, before[1])) == list(map(id, now[1]))
    return repr(before) == repr(now)
