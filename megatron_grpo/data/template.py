"""A chat template, held to showing the model every message."""

import contextlib
import functools
import os
import re
from collections.abc import Callable

from megatron_grpo.data.messages import Message, is_prefilled, text_of, with_text_added
from megatron_grpo.errors import InputError

_MARK = "zq7mark"
_OPEN_TAG = re.compile(r"<think>.*|<[^<>]*$", re.DOTALL)


class ChatTemplate:
    def __init__(self, apply: Callable[..., str]) -> None:
        """`apply` is transformers' `apply_chat_template`, with the template's variables."""
        self._apply = apply

    def render(self, messages: list[Message], to_answer: bool = True) -> str:
        """With `to_answer`, the text ends in the assistant's turn: a new one, or its last message continued."""
        continues = to_answer and is_prefilled(messages)
        apply = functools.partial(
            self._apply, add_generation_prompt=to_answer and not continues, continue_final_message=continues
        )
        flat = [message | {"content": text_of(message)} for message in messages]
        text = apply(flat)
        for number, message in enumerate(flat):
            # Templates may leave out what stands beside a call. They may also trim or escape, which spares the mark.
            if message["content"].strip() not in text and not message.get("tool_calls"):
                marked = [*flat[:number], with_text_added(message, _MARK), *flat[number + 1 :]]
                if _MARK not in apply(marked):
                    left_out = f"the chat template leaves out message {number + 1}, of the role {message['role']}"
                    raise InputError(f"{left_out}: change the role, or set data.chat_template")
        return _with_parts(messages, text, apply)

    @functools.cached_property
    def opening(self) -> str:
        """What the template writes into a new turn of the assistant's, such as `<think>`."""
        question = {"role": "user", "content": _MARK}
        new = self.render([question]).rpartition(_MARK)[2]
        with contextlib.suppress(Exception):  # A template for single turns may refuse this.
            earlier = self.render([question, {"role": "assistant", "content": "(said)"}, question]).split(_MARK)[-2]
            header = os.path.commonprefix([new, earlier.partition("(said)")[0]])  # noqa: RUF071  # Not paths.
            if "(said)" in earlier:
                return new.removeprefix(_OPEN_TAG.sub("", header))
        return new[new.find("<think>") :] if "<think>" in new else ""

    @functools.cached_property
    def shows_calls(self) -> bool:
        """Whether it writes out a message's `tool_calls`. If not, they must stay in the message's text."""
        return "(argument)" in self.render(tool_probe())


def tool_probe() -> list[Message]:
    """A conversation with one call, whose argument is `(argument)` and whose result is `(result)`."""
    call = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": {"x": "(argument)"}}}
    return [
        {"role": "user", "content": "(question)"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "(result)"},
    ]


def _with_parts(messages: list[Message], flat_text: str, apply: Callable[[list[Message]], str]) -> str:
    """Content in parts goes to a template that reads parts. Any other would drop it, fail, or print the list."""
    parts = [part["text"] for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    if parts:
        with contextlib.suppress(Exception):
            text = apply(messages)
            prints_list = any(text.count(key) > flat_text.count(key) for key in ("'text'", '"text"'))
            if not prints_list and all(text.count(part.strip()) >= flat_text.count(part.strip()) for part in parts):
                return text
    return flat_text
