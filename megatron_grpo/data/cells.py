"""Lists and objects as tables hold them: as text in a cell, or padded with nulls."""

import ast
import json
from typing import Any

from megatron_grpo.errors import InputError


def parse_cell(text: str) -> Any:
    """The value that text spells in JSON, or in Python as pandas writes it. None if it spells none."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def read_cell(value: Any, name: str) -> Any:
    """A list or an object that may be given as its text. `name` says what it is, for the error."""
    if not isinstance(value, str):
        return value
    if value.strip() in ("", "null"):
        return None
    parsed = parse_cell(value)
    if parsed is None:
        raise InputError(f"{name} is not valid JSON: {value!r:.80}")
    return parsed


def is_prose(value: Any) -> bool:
    """Whether it is text that does not even begin as a list or an object."""
    return isinstance(value, str) and not value.lstrip().startswith(("[", "{"))


def without_nulls(value: Any) -> Any:
    """Undo Arrow's padding, which gives each object of a column the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
