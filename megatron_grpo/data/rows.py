"""Bring records in TRL's, verl's or GSM8K's layout into one form: `prompt`, `answer`, and any other columns."""

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from megatron_grpo.config.data import DataConfig, DatasetConfig
from megatron_grpo.data.messages import Message, read_messages
from megatron_grpo.data.readers import fold, is_arrow, read_records
from megatron_grpo.errors import InputError

Row = dict[str, Any]


class _Columns(NamedTuple):
    """What a record's columns are for."""

    prompt: str
    chat: bool
    others: list[str]
    """Those that the row keeps under their own names."""
    answer: str | None


def stream_rows(
    dataset: DatasetConfig, settings: DataConfig, split: str, conversations: bool = False
) -> Iterator[tuple[str, Row]]:
    """Each row with its place. With `conversations`, a list of all its messages may stand for the prompt."""
    usual = ("prompt", "question", "problem", *("messages", "conversations") * conversations)
    names = (fold(settings.prompt_column),) if settings.prompt_column else usual
    # Most files have one set of columns for all their rows.
    sort_columns = functools.lru_cache(functools.partial(_sort_columns, prompt_names=names, settings=settings))
    empty, padded = True, is_arrow(dataset)
    for place, record in read_records(dataset, split, names):
        try:
            if not isinstance(record, dict):
                raise InputError(f"a row should be an object with a prompt, not {record!r:.80}")
            row, empty = _row(record, sort_columns(tuple(record)), settings.system_prompt, padded), False
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, row
    if empty:
        raise InputError(f"{dataset.path} has no rows")


def find_column(columns: Collection[str], names: tuple[str, ...]) -> str | None:
    """The spelling among `columns` of the first of these names that they have."""
    for name in names:
        spellings = [name] if name in columns else [column for column in columns if fold(column) == name]
        if len(spellings) > 1:
            raise InputError(f"the columns {' and '.join(map(repr, spellings))} could both be {name}: remove one")
        if spellings:
            return spellings[0]
    return None


def spelt_for(signature: inspect.Signature, arguments: Row) -> Row:
    """A required parameter `test_cases` takes the column `Test Cases`, unless another has its very name."""
    names = {
        column: name
        for name, each in signature.parameters.items()
        if each.default is each.empty and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        if name not in arguments and (column := find_column(arguments, (fold(name),)))
    }
    return {names.get(column, column): value for column, value in arguments.items()}


def _sort_columns(columns: tuple[str, ...], prompt_names: tuple[str, ...], settings: DataConfig) -> _Columns:
    listed = ", ".join(columns)
    if (prompt := find_column(columns, prompt_names)) is None:
        raise InputError(f"no column named {' or '.join(prompt_names)}, only {listed}: set data.prompt_column")
    answer = find_column(columns, (fold(settings.answer_column or "answer"),))
    if settings.answer_column and not answer:
        raise InputError(f"data.answer_column is {settings.answer_column!r}, but the columns are {listed}")
    chat = settings.chat
    if chat is None:
        chat = fold(prompt) != "prompt" or settings.system_prompt is not None
    respelt = answer if answer and answer != "answer" == fold(answer) else None
    return _Columns(prompt, chat, [name for name in columns if name not in ("prompt", prompt, respelt)], answer)


def _row(record: Row, columns: _Columns, system_prompt: str | None, padded: bool) -> Row:
    row = {"prompt": _prompt(record[columns.prompt], columns.chat, system_prompt, padded)}
    for name in columns.others:
        row[name] = record[name]
    if columns.answer:
        row["answer"] = record[columns.answer]
    elif isinstance(verl := record.get("reward_model"), dict) and "ground_truth" in verl:
        row["answer"] = verl["ground_truth"]
    elif solution := find_column(record, ("solution",)):
        row["answer"] = record[solution]
    return row


def _prompt(value: Any, chat: bool, system_prompt: str | None, padded: bool) -> str | list[Message]:
    if (messages := read_messages(value, padded)) is None:
        if not (isinstance(value, str) and value.strip()):
            raise InputError(f"the prompt should be text, or a list of messages with role and content: {value!r:.80}")
        if not chat:
            return value
        messages = [{"role": "user", "content": value}]
    if system_prompt is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages
