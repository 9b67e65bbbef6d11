"""Rows that bring their own completions in further columns, such as `chosen` and `rejected` in TRL's data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_grpo.data.messages import read_messages, text_of, with_text_added
from megatron_grpo.data.rows import Row, find_column
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.errors import InputError


def with_completions(row: Row, columns: Sequence[str], padded: bool = False) -> Row:
    """The prompt and these columns alone: each as text after a text prompt, or as one message after a chat prompt."""
    prompt, answers = row["prompt"], []
    for name in columns:
        if (column := find_column(row, (name,))) is None:
            raise InputError(f"without rewards, the loss needs a column named {name}, but there are {', '.join(row)}")
        answer: Any = (messages := read_messages(row[column], padded)) or row[column]
        if messages and answer[-1]["role"] == "assistant":
            if isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            if len(answer) > 1 and answer[0]["role"] != "assistant":  # It repeats the prompt.
                system = [message for message in prompt[:1] if message["role"] == "system" != answer[0]["role"]]
                prompt, answer = system + answer[:-1], answer[-1:]
            if len(answer) > 1:
                raise InputError(f"{name} should be one message of the assistant's, but has {len(answer)} messages")
        elif not isinstance(answer, str) or not answer.strip():
            raise InputError(f"{name} should be text, or messages that end with the assistant's, not {answer!r:.80}")
        answers.append((prompt, answer))
    if not isinstance(answers[0][0], str) and answers[0][0] != prompt:
        raise InputError(f"{' and '.join(columns)} should follow the same conversation")
    if not isinstance(prompt, str):
        answers = [(p, [{"role": "assistant", "content": a}] if isinstance(a, str) else a) for p, a in answers]
    return {"prompt": prompt, **{name: answer for name, (_, answer) in zip(columns, answers, strict=True)}}


def with_turns(row: Row, column: str, padded: bool) -> Row:
    """As `with_completions`, for a completion that may hold several turns, or lie in the row's `messages`."""
    if (tools := find_column(row, ("tools",))) and row[tools]:
        raise InputError(
            "the column tools is not read: give all rows' tools in data.chat_template_kwargs, and remove it"
        )
    prompt, own = row["prompt"], find_column(row, (column,))
    if own:
        messages = read_messages(row[own], padded)
        if not (messages and len(messages) > 1 and messages[0]["role"] == "assistant"):
            return with_completions(row, (column,), padded)
        return {
            "prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
            column: messages,
        }
    whole = find_column(row, ("messages", "conversations"))
    if not (messages := read_messages(row[whole], padded) if whole else None if isinstance(prompt, str) else prompt):
        raise InputError(f"the loss needs a column named {column} or messages, but there are {', '.join(row)}")
    if isinstance(prompt, list) and prompt[0]["role"] == "system" != messages[0]["role"]:  # data.system_prompt
        messages = [prompt[0], *messages]
    roles = [message["role"] for message in messages]
    if "assistant" not in roles[1:]:
        raise InputError("the messages need one of the assistant's, after at least one other")
    first = roles.index("assistant", 1)
    return {"prompt": messages[:first], column: messages[first:]}


def split_turns(row: Row, column: str) -> Iterator[Row]:
    """A row for each of the assistant's messages in the column, whose prompt is all that comes before it."""
    if isinstance(messages := row[column], str):
        yield row
        return
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            yield {"prompt": row["prompt"] + messages[:place], column: [message]}


def render_completions(row: Row, columns: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """The prompt with each column's completion. That goes on from a last message that is the assistant's."""
    prompt, wholes = row["prompt"], [row["prompt"] + row[name] for name in columns]
    if isinstance(prompt, str):
        return wholes
    if prompt[-1]["role"] == "assistant":
        wholes = [[*prompt[:-1], with_text_added(prompt[-1], text_of(row[name][0]))] for name in columns]
    return [tokenizer.template.render(whole, to_answer=False) for whole in wholes]


def encode_completions(row: Row, columns: Sequence[str], tokenizer: Tokenizer) -> tuple[list[int], list[list[int]]]:
    """The prompt's ids and each completion's. Tokens may merge across the seam, so the prompt is what all share."""
    prompt, texts = row["prompt"], render_completions(row, columns, tokenizer)
    wholes = list(map(tokenizer.encode if isinstance(prompt, str) else tokenizer.encode_rendered, texts))
    if isinstance(prompt, str) and (end := tokenizer.end_id) is not None:
        wholes = [ids if ids[-1:] == [end] else [*ids, end] for ids in wholes]
    places = zip(tokenizer.encode(prompt), *(ids[:-1] for ids in wholes), strict=False)
    shared = [first for first, *_ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, places)]
    if not shared:
        raise InputError(f"a prompt shares no token with its completions: {prompt!r:.80}")
    return shared, [ids[len(shared) :] for ids in wholes]
