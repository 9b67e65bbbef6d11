"""Rows with `prompt`, `chosen` and `rejected`, as TRL's preference data has them."""

import itertools
from typing import Any

from megatron_grpo.data.messages import read_messages, text_of, with_text_added
from megatron_grpo.data.rows import Row, find_column
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.errors import InputError

SIDES = ("chosen", "rejected")


def pair_row(row: Row, padded: bool = False) -> Row:
    """Both answers as text after a text prompt, or as one message after a chat prompt."""
    prompt, answers = row["prompt"], []
    for side in SIDES:
        if (column := find_column(row, (side,))) is None:
            raise InputError(f"DPO without rewards needs a column named {side}, but there are only {', '.join(row)}")
        answer: Any = (messages := read_messages(row[column], padded)) or row[column]
        if messages and answer[-1]["role"] == "assistant":
            if isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            if len(answer) > 1 and answer[0]["role"] != "assistant":  # It repeats the prompt.
                system = [message for message in prompt[:1] if message["role"] == "system" != answer[0]["role"]]
                prompt, answer = system + answer[:-1], answer[-1:]
            if len(answer) > 1:
                raise InputError(f"{side} should be one message of the assistant's, but has {len(answer)} messages")
        elif not isinstance(answer, str) or not answer.strip():
            raise InputError(f"{side} should be text, or messages that end with the assistant's, not {answer!r:.80}")
        answers.append((prompt, answer))
    if not isinstance(answers[0][0], str) and answers[0][0] != prompt:
        raise InputError("chosen and rejected should follow the same conversation")
    if not isinstance(prompt, str):
        answers = [(p, [{"role": "assistant", "content": a}] if isinstance(a, str) else a) for p, a in answers]
    return {"prompt": prompt, **{side: answer for side, (_, answer) in zip(SIDES, answers, strict=True)}}


def render_pair(row: Row, tokenizer: Tokenizer) -> list[str]:
    """Each whole conversation. An answer goes on from a prompt's last message, if that is the assistant's."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return [prompt + row[side] for side in SIDES]
    wholes = [prompt + row[side] for side in SIDES]
    if prompt[-1]["role"] == "assistant":
        wholes = [[*prompt[:-1], with_text_added(prompt[-1], text_of(row[side][0]))] for side in SIDES]
    return [tokenizer.template.render(whole, to_answer=False) for whole in wholes]


def encode_pair(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[list[int]]]:
    """Each answer is encoded with the prompt, as tokens may merge across the seam. The prompt is what they share."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        end = [] if tokenizer.end_id is None else [tokenizer.end_id]
        wholes = list(map(tokenizer.encode, render_pair(row, tokenizer)))
        wholes = [ids if ids[-1:] == end else ids + end for ids in wholes]
    else:
        wholes = list(map(tokenizer.encode_rendered, render_pair(row, tokenizer)))
    columns = zip(tokenizer.encode(prompt), *(ids[:-1] for ids in wholes), strict=False)
    shared = [first for first, *_ in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    if not shared:
        raise InputError(f"a pair's prompt shares no token with its answers: {prompt!r:.80}")
    return shared, [ids[len(shared) :] for ids in wholes]
