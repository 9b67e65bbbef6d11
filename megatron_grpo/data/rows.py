"""Bring prompts in TRL's, verl's, GSM8K's or Alpaca's layout into one form: `prompt`, `answer`, and other columns."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from megatron_grpo.config.data import DataConfig, DatasetConfig
from megatron_grpo.data.columns import Record, find_column, with_system
from megatron_grpo.data.messages import Message, read_messages
from megatron_grpo.data.readers import read_records
from megatron_grpo.data.text_files import fold
from megatron_grpo.errors import InputError

Row = dict[str, Any]
"""One example of a dataset, by column."""

TEXT_COLUMNS = ("prompt", "question", "problem", "instruction")


class _Columns(NamedTuple):
    """What a record's columns are for."""

    prompt: str
    chat: bool
    """Whether a prompt that is text becomes a user's message."""
    others: list[str]
    """The columns that the row keeps under their own names."""
    answer: str | None


def stream_records(
    dataset: DatasetConfig, split: str, header_names: Collection[str], images: bool = False
) -> Iterator[tuple[str, Row]]:
    """Each record with its place. A CSV file's header has one of the `header_names`. See `read_records`."""
    empty = True
    for place, record in read_records(dataset, split, header_names, images):
        if not isinstance(record, dict):
            raise InputError(f"{place}: a row should be an object with a prompt, not {record!r:.80}")
        empty = False
        yield place, record
    if empty:
        raise InputError(f"{dataset.path} has no rows")


def prompt_reader(settings: DataConfig, padded: bool) -> Callable[[Row], Row]:
    """A function from a record to the row that is given to the engine and to rewards."""

    @functools.lru_cache  # Most files have one set of columns for all their rows.
    def sort_columns(names: tuple[str, ...]) -> _Columns:
        return _sort_columns(names, settings)

    def read(record: Row) -> Row:
        return _row(record, sort_columns(tuple(record)), settings.system_prompt, padded)

    return read


def spelt_for(signature: inspect.Signature, arguments: Row) -> Row:
    """The arguments, with columns renamed to the function's required parameters that they spell in another way.

    So `test_cases` takes the column `Test Cases`, unless another has its very name.
    """
    parameter_of_column = {}
    for name, parameter in signature.parameters.items():
        is_required = parameter.default is parameter.empty
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_required and takes_keyword and name not in arguments:
            column = find_column(arguments, (fold(name),))
            if column:
                parameter_of_column[column] = name
    return {parameter_of_column.get(column, column): value for column, value in arguments.items()}


def _sort_columns(names: tuple[str, ...], settings: DataConfig) -> _Columns:
    listed = ", ".join(names)

    prompt_names = (fold(settings.prompt_column),) if settings.prompt_column else TEXT_COLUMNS
    prompt = find_column(names, prompt_names)
    if prompt is None:
        raise InputError(f"no column named {' or '.join(prompt_names)}, only {listed}: set data.prompt_column")

    answer = find_column(names, (fold(settings.answer_column or "answer"),))
    if settings.answer_column and not answer:
        raise InputError(f"data.answer_column is {settings.answer_column!r}, but the columns are {listed}")

    chat = settings.chat
    if chat is None:  # As in TRL, text in a column named `prompt` is given as it is.
        chat = fold(prompt) != "prompt" or settings.system_prompt is not None

    replaced = ["prompt", prompt]
    if answer and answer != "answer" and fold(answer) == "answer":  # `Answer` is renamed, and not copied.
        replaced.append(answer)
    others = [name for name in names if name not in replaced]
    return _Columns(prompt, chat, others, answer)


def _row(record: Row, columns: _Columns, system_prompt: str | None, padded: bool) -> Row:
    prompt = record[columns.prompt]
    if fold(columns.prompt) == "instruction" and read_messages(prompt, padded) is None:
        shown = {name: value for name, value in record.items() if name != columns.answer and _may_show(name, value)}
        prompt = _alpaca_prompt(Record(shown, padded), columns.chat)

    row = {"prompt": _prompt(prompt, columns.chat, system_prompt, padded)}
    for name in columns.others:
        row[name] = record[name]

    verl_reward = record.get("reward_model")
    if columns.answer:
        row["answer"] = record[columns.answer]
    elif isinstance(verl_reward, dict) and "ground_truth" in verl_reward:
        row["answer"] = verl_reward["ground_truth"]
    else:
        solution = find_column(record, ("solution",))
        if solution:
            row["answer"] = record[solution]
    return row


def _may_show(name: str, value: Any) -> bool:
    """A list or an object in `input` or `context`, such as the inputs of tests, is only for the rewards."""
    return fold(name) not in ("input", "context") or not isinstance(value, list | dict)


def _alpaca_prompt(record: Record, chat: bool) -> str | list[Message] | None:
    text = record.take_instruction()
    system = record.take_text("system")
    history = record.take_history()
    if text is None or not (system or history):
        return text
    if not chat:
        raise InputError("a system message and a history need the chat template: remove data.chat: false")
    return with_system([*history, {"role": "user", "content": text}], system)


def _prompt(value: Any, chat: bool, system_prompt: str | None, padded: bool) -> str | list[Message]:
    messages = read_messages(value, padded)
    if messages is None:
        if not (isinstance(value, str) and value.strip()):
            raise InputError(f"the prompt should be text, or a list of messages with role and content: {value!r:.80}")
        if not chat:
            return value
        messages = [{"role": "user", "content": value}]
    return with_system(messages, system_prompt)
