"""Bring records that have their own completions, in TRL's, Alpaca's, ShareGPT's or OpenAI's layout, into one form.

That has `prompt`, and either `completion` or `chosen` and `rejected`. They are all text, or all lists of messages.
It may also have `tools` and `chat_template_kwargs`.
"""

import os
import re
from typing import Any

from megatron_grpo.config.data import CompletionColumns, DataConfig
from megatron_grpo.data.cells import is_prose, parse_cell, read_cell, without_nulls
from megatron_grpo.data.columns import Record, as_text, with_system
from megatron_grpo.data.messages import SYSTEM_ROLES, Message, image_parts, is_trained, read_messages, text_of
from megatron_grpo.data.rows import TEXT_COLUMNS, Row
from megatron_grpo.data.text_files import fold
from megatron_grpo.data.tools import read_tools
from megatron_grpo.errors import InputError

Text = str | list[Message]
"""A prompt or a completion: plain text, or messages."""

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*TEXT_COLUMNS, *CONVERSATION_COLUMNS, "input", "query")
SPELLINGS = {
    "completion": ("completion", "output", "response"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
# How an object with messages begins, or a single message of the assistant's, in JSON or in Python.
_OBJECT_AS_TEXT = re.compile(r"""\s*\{\s*['"](messages['"]|(from|role)['"]\s*:\s*['"](gpt|assistant)['"])""")


def read_record(cells: dict[str, Any], padded: bool) -> Record:
    """The cells as a `Record`. OpenAI's preference format has the messages and tools inside `input`: they move out."""
    inner = _object_in(cells.get("input"))
    if isinstance(inner, dict) and "messages" in inner:
        cells = {name: value for name, value in cells.items() if name != "input"} | inner
    return Record(cells, padded)


def with_completions(record: Record, columns: CompletionColumns, settings: DataConfig) -> Row:
    """The record as a row to train on. `settings` have the source's own names of columns."""
    if columns.conversations:
        prompt, completion = _demonstration(record, settings)
        completions = [completion]
    else:
        prompt, completions = _pair(record, columns.names, settings)

    template_inputs = _take_template_inputs(record)
    row_system = record.take_text("system", "system_prompt")
    history = record.take_history()

    if isinstance(prompt, str) and all(isinstance(completion, str) for completion in completions):
        # A prompt that is already formatted has these in its text, and must not go through a template again.
        earlier_texts = [row_system or "", *map(text_of, history)]
        needs_template = template_inputs or any(text.strip() not in prompt for text in earlier_texts)
        if not (needs_template or _is_chat(record, settings)):
            return {"prompt": prompt, **dict(zip(columns.names, completions, strict=True))}
        if settings.chat is False:
            raise InputError("a system message, a history and tools need the chat template: remove data.chat: false")

    prompt = _as_messages(prompt, "user")
    answers = [_as_messages(completion, "assistant") for completion in completions]

    # The history goes after the prompt's own system message, unless the messages have it already.
    start = 1 if prompt[0]["role"] in SYSTEM_ROLES else 0
    if history and not _begins_with(prompt[start:] + answers[0], history):
        prompt = prompt[:start] + history + prompt[start:]
        if columns.conversations:  # As in LLaMA-Factory, the history's answers are trained too.
            prompt, answers[0] = _split_at_first_trained(prompt + answers[0])

    prompt = with_system(prompt, row_system or settings.system_prompt)
    return {"prompt": prompt, **dict(zip(columns.names, answers, strict=True)), **template_inputs}


def _take_template_inputs(record: Record) -> Row:
    """The row's `tools` and `chat_template_kwargs`, where it has them."""
    inputs: Row = {}
    tools = _take_tools(record)
    if tools:
        inputs["tools"] = tools

    variables = _take_object(record, "chat_template_kwargs")
    if variables:
        if not isinstance(variables, dict):
            raise InputError(f"chat_template_kwargs should be an object, not {variables!r:.80}")
        inputs["chat_template_kwargs"] = variables
    return inputs


def _begins_with(messages: list[Message], history: list[Message]) -> bool:
    """Whether the messages have this history in them already, and go on from there."""
    beginning = messages[: len(history)]
    return len(messages) > len(history) and list(map(text_of, beginning)) == list(map(text_of, history))


def _demonstration(record: Record, settings: DataConfig) -> tuple[Text, Text]:
    """SFT's prompt, and its one completion."""
    for name in ("label", "kto_tag"):
        if record.cells.get(name) is False:
            raise InputError(f"{name} is false, which marks a completion to avoid: remove such rows, or the column")

    conversation_column = _conversation_column(record, settings)
    if conversation_column:
        return _conversation(record, conversation_column, settings)

    names = (settings.completion_column,) if settings.completion_column else SPELLINGS["completion"]
    completion = _take_completion(record, names)
    prompt = _take_prompt(record, settings)

    # Messages that do not begin with the assistant's hold the prompt too.
    if isinstance(completion, list) and completion[0]["role"] != "assistant":
        if prompt is None:
            return _split_at_first_trained(completion)
        prompt, completion = _after_prompt(prompt, completion)
    if prompt is None:
        raise _no_prompt(record, settings)

    # First messages that are not trained move into the prompt.
    if isinstance(completion, list) and not is_trained(completion[0]):
        prompt = _as_messages(prompt, "user")
        context, completion = _split_at_first_trained([prompt[-1], *completion])
        prompt = prompt[:-1] + context
    return _without_answer(prompt, completion), completion


def _conversation_column(record: Record, settings: DataConfig) -> str | None:
    """The column that holds SFT's whole conversation, or None if the completion has a column of its own."""
    named = settings.completion_column
    if named:
        if not record.find(named):
            raise _no_completion(record, named, "data.completion_column")
        return named if fold(named) in CONVERSATION_COLUMNS else None
    if record.find("completion"):
        return None

    column = record.find(*CONVERSATION_COLUMNS)
    if column:
        messages = read_messages(record.cells[column], record.padded)
        output_column = record.find(*SPELLINGS["completion"])
        if output_column and messages and messages[-1]["role"] != "assistant":  # The output answers them.
            return None
        return column
    if record.find(*SPELLINGS["completion"]):
        return None

    column = _prompt_column(record, settings)
    if column and read_messages(record.cells[column], record.padded):
        return column
    raise _no_completion(record, "completion or messages or output", "data.completion_column")


def _conversation(record: Record, column: str, settings: DataConfig) -> tuple[list[Message], list[Message]]:
    """A whole conversation, split before the first message to train on."""
    value = record.take(column)
    messages = read_messages(value, record.padded)
    if messages is None:
        raise InputError(f"{column} should be a list of messages, each with a role and content: {value!r:.80}")

    prompt = read_messages(record.cells.get("prompt"), record.padded)
    if prompt and prompt[0]["role"] in SYSTEM_ROLES:
        messages = with_system(messages, text_of(prompt[0]))
    if messages[0]["role"] == "assistant":  # After a system message, its greeting is trained.
        messages = with_system(messages, settings.system_prompt)
    return _split_at_first_trained(messages)


def _split_at_first_trained(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The messages before the first to train on, and the rest. The very first answers nothing, so it is context."""
    for place, message in enumerate(messages):
        if place and is_trained(message):
            return messages[:place], messages[place:]
    raise InputError("the messages need one of the assistant's, after at least one other and without a weight of 0")


def _pair(record: Record, names: tuple[str, ...], settings: DataConfig) -> tuple[Text, list[Text]]:
    """A preference row's prompt, and its completions."""
    sides = [_take_completion(record, SPELLINGS[name]) for name in names]
    prompt = _take_prompt(record, settings)
    if prompt is None and all(isinstance(side, str) for side in sides):
        return _split_texts(record, settings, [str(side) for side in sides])

    # Sides that do not begin with the assistant's message hold the prompt too. It is all that they share.
    if any(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
        conversations = []
        for side in sides:
            context, rest = _after_prompt(prompt, _as_messages(side, "assistant"))
            conversations.append(context + rest)
        shared = _shared_messages(*conversations)
        prompt = conversations[0][:shared]
        sides = [conversation[shared:] for conversation in conversations]

    if any(isinstance(side, list) and not is_trained(side[0]) for side in sides):
        raise InputError(
            f"{' and '.join(names)} should follow the same conversation, each with a message of the assistant's"
        )
    if not prompt:
        raise _no_prompt(record, settings)
    return _without_answer(prompt, sides[0]), sides


def _shared_messages(first: list[Message], second: list[Message]) -> int:
    """How many messages both begin with. Each keeps at least its last."""
    count = 0
    while count < min(len(first), len(second)) - 1 and first[count] == second[count]:
        count += 1
    return count


def _split_texts(record: Record, settings: DataConfig, texts: list[str]) -> tuple[Text, list[Text]]:
    """Texts that each begin with the prompt, as in Anthropic's HH-RLHF. It is the whole words that they share."""
    # Each text keeps at least its last character.
    shared = os.path.commonprefix([text[:-1] for text in texts])  # noqa: RUF071  # Not paths.
    last_space = max(0, shared.rfind(" "), shared.rfind("\n"))
    prompt = shared[:last_space]
    if not prompt.strip():
        raise _no_prompt(record, settings)
    return prompt, [text[len(prompt) :] for text in texts]


def _after_prompt(prompt: Text | None, messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The context and the completion, for messages that may repeat the prompt."""
    context = _as_messages(prompt, "user") if prompt else []
    if messages[0]["role"] == "assistant":
        return context, messages
    prompt_texts = [text_of(message) for message in context if message["role"] not in SYSTEM_ROLES]
    repeats_prompt = prompt_texts and prompt_texts[-1] in map(text_of, messages)
    if isinstance(prompt, list) and not repeats_prompt:
        return context, messages

    if context and context[0]["role"] in SYSTEM_ROLES:
        messages = with_system(messages, text_of(context[0]))

    # The answer begins after the user's last message, and may have calls and their results.
    answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    questions = [place for place, message in enumerate(messages[: answers[-1]]) if message["role"] == "user"]
    last_question = max(questions, default=0)
    start = next(place for place in answers if place > last_question)
    if image_parts(context) and not image_parts(messages[:start]):  # They repeat only the prompt's text.
        return context, messages[start:]
    return messages[:start], messages[start:]


def _without_answer(prompt: Text, completion: Text) -> Text:
    """A column of messages may end with the very completion. Any other last message of the assistant's is continued."""
    if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        answer = text_of(_as_messages(completion, "assistant")[0])
        if answer and text_of(prompt[-1]) == answer:
            return prompt[:-1]
    return prompt


def _take_completion(record: Record, names: tuple[str, ...]) -> Text:
    value = as_text(record.take(*names))
    if value is None:
        raise _no_completion(record, " or ".join(names), None)

    single = _object_in(value)  # ShareGPT's pairs have one message, in no list.
    messages = read_messages([single] if isinstance(single, dict) else value, record.padded)
    if messages and any(message["role"] == "assistant" for message in messages):
        return messages
    if not isinstance(value, str):
        raise InputError(
            f"{record.find(*names)} should be text, or messages with one of the assistant's, not {value!r:.80}"
        )
    return value


def _prompt_column(record: Record, settings: DataConfig) -> str | None:
    if settings.prompt_column:
        return record.find(settings.prompt_column)
    # Many copies of Alpaca's sets have a further column `prompt`, which holds the whole formatted example.
    if record.find("instruction") and record.find("output") and not record.find("completion"):
        return record.find("instruction")
    completion_name = fold(settings.completion_column or "")
    candidates = [name for name in PROMPT_COLUMNS if name != completion_name]
    return record.find(*candidates)


def _take_prompt(record: Record, settings: DataConfig) -> Text | None:
    column = _prompt_column(record, settings)
    if column is None:
        if settings.prompt_column:
            raise _no_prompt(record, settings)
        return None

    value = as_text(record.take(column))
    messages = read_messages(value, record.padded)
    if messages is not None:
        return messages
    if not isinstance(value, str):
        raise InputError(f"the prompt should be text, or a list of messages with role and content: {value!r:.80}")

    if fold(column) == "instruction":
        # The completion's column may be named `input`, and must not become part of the instruction.
        completion_column = record.find(settings.completion_column or "")
        record.cells.pop(completion_column or "", None)
        return record.take_instruction()
    return value


def _object_in(value: Any) -> Any:
    """A message, or an object with messages, that a CSV cell holds as text. Anything else stays as it is."""
    if isinstance(value, str) and _OBJECT_AS_TEXT.match(value):
        return parse_cell(value)
    return value


def _take_tools(record: Record) -> list[dict[str, Any]]:
    """The tools' schemas. A column that has mere names, or source code, is not read."""
    for name in ("tools", "functions"):
        value = record.peek(name)
        if isinstance(value, str) and not is_prose(value):
            value = read_cell(value, name)
        if value is None:
            continue
        entries = value if isinstance(value, list) else [value]
        if entries and all(map(is_prose, entries)):
            continue
        return read_tools(_take_object(record, name) or [])
    return []


def _take_object(record: Record, name: str) -> Any:
    """The list or the object in a column, which may hold it as text."""
    value = record.take(name)
    if record.padded:
        value = without_nulls(value)
    return read_cell(value, name)


def _is_chat(record: Record, settings: DataConfig) -> bool:
    """Whether a text prompt is a user's message. As in TRL, one in a column named `prompt` is given as it is."""
    if settings.chat is not None:
        return settings.chat
    column = _prompt_column(record, settings) or "prompt"
    return fold(column) != "prompt" or settings.system_prompt is not None


def _as_messages(value: Text, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _no_prompt(record: Record, settings: DataConfig) -> InputError:
    wanted = settings.prompt_column or "prompt or question or instruction or messages"
    return InputError(f"no prompt in a column named {wanted}. {_list_columns(record)}: set data.prompt_column")


def _no_completion(record: Record, wanted: str, setting: str | None) -> InputError:
    advice = f": set {setting}" if setting else ""
    return InputError(f"without rewards, the loss needs a column named {wanted}. {_list_columns(record)}{advice}")


def _list_columns(record: Record) -> str:
    names = [name if name in record.cells else f"{name} (empty)" for name in record.names]
    return f"The row has {', '.join(names)}"
