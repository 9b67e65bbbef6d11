"""Bring records in TRL's, verl's or GSM8K's layout into one form: `prompt`, `answer`, and any other columns."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from megatron_grpo.config.schema import DataConfig, Source
from megatron_grpo.data.readers import fold, read_records
from megatron_grpo.errors import InputError

Row = dict[str, Any]


def stream_rows(source: Source, settings: DataConfig, split: str) -> Iterator[tuple[str, Row]]:
    """Each row with its place."""
    columns = (fold(settings.prompt_column),) if settings.prompt_column else ("prompt", "question", "problem")
    empty = True
    for place, record in read_records(source, split, columns):
        try:
            row, empty = _row(record, columns, settings), False
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, row
    if empty:
        raise InputError(f"{source.path} has no rows")


def find_column(record: Row, names: tuple[str, ...]) -> str | None:
    """The record's own spelling of the first of these columns that it has."""
    return _find(tuple(record), names)


@functools.lru_cache
def _find(columns: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    for name in names:
        spellings = [name] if name in columns else [column for column in columns if fold(column) == name]
        if len(spellings) > 1:
            raise InputError(f"the columns {' and '.join(map(repr, spellings))} could both be {name}: remove one")
        if spellings:
            return spellings[0]
    return None


def _row(record: Any, columns: tuple[str, ...], settings: DataConfig) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"a row should be an object with a prompt, not {record!r:.80}")
    if (column := find_column(record, columns)) is None:
        raise InputError(f"no column named {' or '.join(columns)}, only {', '.join(record)}: set data.prompt_column")
    chat = settings.chat
    if chat is None:
        chat = fold(column) != "prompt" or settings.system_prompt is not None
    others = {key: value for key, value in record.items() if key not in ("prompt", column)}
    row = {"prompt": _prompt(record[column], chat, settings.system_prompt), **others}

    verl = record.get("reward_model")
    if answer := find_column(record, (fold(settings.answer_column or "answer"),)):
        row["answer"] = record[answer]
        if fold(answer) == "answer" and answer != "answer":
            del row[answer]
    elif settings.answer_column:
        raise InputError(f"data.answer_column is {settings.answer_column!r}, but the columns are {', '.join(record)}")
    elif isinstance(verl, dict) and "ground_truth" in verl:
        row["answer"] = verl["ground_truth"]
    elif solution := find_column(record, ("solution",)):
        row["answer"] = record[solution]
    return row


def _prompt(value: Any, chat: bool, system_prompt: str | None) -> str | list[dict[str, Any]]:
    value = messages_in_text(value) or value
    if isinstance(value, str) and value.strip():
        if not chat:
            return value
        value = [{"role": "user", "content": value}]
    if not is_conversation(value):
        raise InputError(f"the prompt should be text, or a list of messages with role and content, not {value!r:.80}")
    if system_prompt is not None and value[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *value]
    return value


def messages_in_text(text: Any) -> list[dict[str, Any]] | None:
    """A CSV cell can hold messages only as JSON text."""
    if not isinstance(text, str) or not text.lstrip().startswith("["):
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if is_conversation(value) else None


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        for message in value
    )
