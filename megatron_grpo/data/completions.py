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
from megatron_grpo.data.messages import SYSTEM_ROLES, Message, is_trained, read_messages, text_of
from megatron_grpo.data.readers import fold
from megatron_grpo.data.rows import TEXT_COLUMNS, Row
from megatron_grpo.data.tools import read_tools
from megatron_grpo.errors import InputError

Text = str | list[Message]
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*TEXT_COLUMNS, *CONVERSATION_COLUMNS, "input", "query")
SPELLINGS = {
    "completion": ("completion", "output", "response"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
_OBJECT_AS_TEXT = re.compile(r"""\s*\{\s*['"](messages['"]|(from|role)['"]\s*:\s*['"](gpt|assistant)['"])""")


def read_record(cells: dict[str, Any], padded: bool) -> Record:
    """OpenAI's preference format has the messages and the tools inside `input`."""
    inner = _object_in(cells.get("input"))
    if isinstance(inner, dict) and "messages" in inner:
        cells = {name: value for name, value in cells.items() if name != "input"} | inner
    return Record(cells, padded)


def with_completions(record: Record, columns: CompletionColumns, settings: DataConfig) -> Row:
    """The record as a row to train on. `settings` have the source's own names of columns."""
    if columns.conversations:
        prompt, completions = _demonstration(record, settings)
    else:
        prompt, completions = _pair(record, columns.names, settings)

    extras: Row = {}
    tools = _take_tools(record)
    if tools:
        extras["tools"] = tools
    variables = _take_object(record, "chat_template_kwargs")
    if variables:
        if not isinstance(variables, dict):
            raise InputError(f"chat_template_kwargs should be an object, not {variables!r:.80}")
        extras["chat_template_kwargs"] = variables
    own_system = record.take_text("system", "system_prompt")
    history = record.take_history()

    if isinstance(prompt, str) and all(isinstance(each, str) for each in completions):
        # A prompt that is already formatted has these in its text, and must not go through a template again.
        earlier = [own_system or "", *map(text_of, history)]
        needs_template = extras or any(text.strip() not in prompt for text in earlier)
        if not (needs_template or _is_chat(record, settings)):
            return {"prompt": prompt, **dict(zip(columns.names, completions, strict=True))}
        if settings.chat is False:
            raise InputError("a system message, a history and tools need the chat template: remove data.chat: false")

    prompt = _as_messages(prompt, "user")
    leading = 1 if prompt[0]["role"] in SYSTEM_ROLES else 0
    answers = [_as_messages(each, "assistant") for each in completions]
    if _begins_with([*prompt[leading:], *answers[0]], history):
        history = []
    if columns.conversations and history:  # As in LLaMA-Factory, the history's answers are trained too.
        prompt, answers[0] = _split([*prompt[:leading], *history, *prompt[leading:], *answers[0]])
    else:
        prompt = [*prompt[:leading], *history, *prompt[leading:]]
    prompt = with_system(prompt, own_system or settings.system_prompt)
    return {"prompt": prompt, **dict(zip(columns.names, answers, strict=True)), **extras}


def _begins_with(messages: list[Message], history: list[Message]) -> bool:
    """Whether the messages have this history in them already, and go on from there."""
    beginning = messages[: len(history)]
    return len(messages) > len(history) and list(map(text_of, beginning)) == list(map(text_of, history))


def _demonstration(record: Record, settings: DataConfig) -> tuple[Text, list[Text]]:
    """SFT's prompt, and its one completion."""
    for name in ("label", "kto_tag"):
        if record.cells.get(name) is False:
            raise InputError(f"{name} is false, which marks a completion to avoid: remove such rows, or the column")

    named = settings.completion_column
    if named and not record.find(named):
        raise _no_completion(record, named, "data.completion_column")
    if named and fold(named) in CONVERSATION_COLUMNS:
        return _conversation(record, named, settings)
    if not (named or record.find("completion")):
        whole = record.find(*CONVERSATION_COLUMNS)
        messages = read_messages(record.cells[whole], record.padded) if whole else None
        has_output = record.find(*SPELLINGS["completion"])
        if whole and not (has_output and messages and messages[-1]["role"] != "assistant"):
            return _conversation(record, whole, settings)
        if not has_output:
            whole = _prompt_column(record, settings)
            if whole and read_messages(record.cells[whole], record.padded):
                return _conversation(record, whole, settings)
            raise _no_completion(record, "completion or messages or output", "data.completion_column")

    completion = _take_completion(record, (named,) if named else SPELLINGS["completion"])
    prompt = _take_prompt(record, settings)
    if isinstance(completion, list) and completion[0]["role"] != "assistant":
        if prompt is None:
            prompt, completion = _split(completion)
            return prompt, [completion]
        prompt, completion = _after_prompt(prompt, completion)
    if prompt is None:
        raise _no_prompt(record, settings)
    if isinstance(completion, list) and not is_trained(completion[0]):
        prompt = _as_messages(prompt, "user")
        context, completion = _split([prompt[-1], *completion])
        prompt = prompt[:-1] + context
    return _without_answer(prompt, completion), [completion]


def _conversation(record: Record, column: str, settings: DataConfig) -> tuple[Text, list[Text]]:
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
    context, completion = _split(messages)
    return context, [completion]


def _split(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The messages before the first to train on, and the rest. The very first answers nothing, so it is context."""
    for place, message in enumerate(messages):
        if place and is_trained(message):
            return messages[:place], messages[place:]
    raise InputError("the messages need one of the assistant's, after at least one other and without a weight of 0")


def _pair(record: Record, names: tuple[str, ...], settings: DataConfig) -> tuple[Text, list[Text]]:
    """A preference row's prompt, and its completions."""
    sides = [_take_completion(record, SPELLINGS[name]) for name in names]
    prompt = _take_prompt(record, settings)
    both = " and ".join(names)
    if prompt is None and all(isinstance(side, str) for side in sides):
        return _split_texts(record, settings, [str(side) for side in sides])

    if any(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
        conversations = []
        for side in sides:
            context, rest = _after_prompt(prompt, _as_messages(side, "assistant"))
            conversations.append(context + rest)
        shared = _shared_messages(*conversations)
        prompt = conversations[0][:shared]
        sides = [each[shared:] for each in conversations]
    if any(isinstance(side, list) and not is_trained(side[0]) for side in sides):
        raise InputError(f"{both} should follow the same conversation, each with a message of the assistant's")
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
    shared = os.path.commonprefix([text[:-1] for text in texts])  # noqa: RUF071  # Not paths.
    prompt = shared[: max(0, shared.rfind(" "), shared.rfind("\n"))]
    if not prompt.strip():
        raise _no_prompt(record, settings)
    return prompt, [text[len(prompt) :] for text in texts]


def _after_prompt(prompt: Text | None, messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The context and the completion, for messages that may repeat the prompt."""
    context = _as_messages(prompt, "user") if prompt else []
    if messages[0]["role"] == "assistant":
        return context, messages
    said = [text_of(message) for message in context if message["role"] not in SYSTEM_ROLES]
    if isinstance(prompt, list) and not set(said[-1:]) & set(map(text_of, messages)):
        return context, messages

    if context and context[0]["role"] in SYSTEM_ROLES:
        messages = with_system(messages, text_of(context[0]))
    # The answer begins after the user's last message, and may have calls and their results.
    answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    asked = [place for place, message in enumerate(messages[: answers[-1]]) if message["role"] == "user"]
    start = next(place for place in answers if place > max(asked, default=0))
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
        expected = "text, or messages with one of the assistant's"
        raise InputError(f"{record.find(*names)} should be {expected}, not {value!r:.80}")
    return value


def _prompt_column(record: Record, settings: DataConfig) -> str | None:
    if settings.prompt_column:
        return record.find(settings.prompt_column)
    # Many copies of Alpaca's sets have a further column `prompt`, which holds the whole formatted example.
    if record.find("instruction") and record.find("output") and not record.find("completion"):
        return record.find("instruction")
    completion = fold(settings.completion_column or "")
    return record.find(*(name for name in PROMPT_COLUMNS if name != completion))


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
        record.cells.pop(record.find(settings.completion_column or "") or "", None)  # It may be named `input`.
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
        entries = value if isinstance(value, list) else [value]
        if value is not None and not (entries and all(map(is_prose, entries))):
            return read_tools(_take_object(record, name) or [])
    return []


def _take_object(record: Record, *names: str) -> Any:
    value = record.take(*names)
    return read_cell(without_nulls(value) if record.padded else value, names[0])


def _is_chat(record: Record, settings: DataConfig) -> bool:
    """Whether a text prompt is a user's message. As in TRL, one in a column named `prompt` is given as it is."""
    if settings.chat is not None:
        return settings.chat
    return fold(_prompt_column(record, settings) or "prompt") != "prompt" or settings.system_prompt is not None


def _as_messages(value: Text, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _no_prompt(record: Record, settings: DataConfig) -> InputError:
    wanted = settings.prompt_column or "prompt or question or instruction or messages"
    return InputError(f"no prompt in a column named {wanted}. {_columns(record)}: set data.prompt_column")


def _no_completion(record: Record, wanted: str, setting: str | None) -> InputError:
    advice = f": set {setting}" if setting else ""
    return InputError(f"without rewards, the loss needs a column named {wanted}. {_columns(record)}{advice}")


def _columns(record: Record) -> str:
    names = [name if name in record.cells else f"{name} (empty)" for name in record.names]
    return f"The row has {', '.join(names)}"
