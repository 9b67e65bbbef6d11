"""The text that a model would generate for one of the assistant's messages in a row.

Chat templates are written to show a history. Many leave out reasoning, or change earlier messages once another
follows, so their text for a finished conversation is not what the model reads and writes at that turn.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megatron_grpo.data.messages import Message, reasoning_of, text_of, with_text_added, without_reasoning
from megatron_grpo.data.template import MARK, ChatTemplate
from megatron_grpo.errors import InputError
from megatron_grpo.records import Image

_OPEN = "<think>"
_CLOSE = "</think>"
_HIDDEN_CLOSE = f"<{MARK}>"  # Stands in for the closing tag, at which many templates would cut the text.
_TAGS = re.compile("</?think>")
_EMPTY_BLOCK = re.compile(r"\s*(<think>\s*)?</think>\s*")
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z")


class TurnText(NamedTuple):
    """One of the assistant's turns, as text."""

    prompt: str
    """What the model is given at this turn."""
    whole: str
    """The text up to the turn's end. What it does not share with the prompt is trained."""
    message: Message
    """The message in the form that the template read, for the history of later turns."""
    images: Sequence[Image] = ()
    """Those whose placeholders are in the prompt."""


class TurnWriter:
    """Writes the assistant's turn after one history.

    It tries each form of a message until the template keeps all of it. If none does, it adds the reasoning itself.
    """

    def __init__(self, template: ChatTemplate, history: list[Message], variables: Mapping[str, Any]) -> None:
        self._template = template
        self._history = history
        self._variables = variables
        self._prompt = template.render_new_turn(history, variables)
        # The history and the assistant's header, with which each form of the turn should begin.
        self._head = _without_think_tags(self._prompt)
        # What the prompt has after the head: nothing, an opened tag, or with thinking off a closed block.
        self._opening = self._prompt[len(self._head) :]
        self._opens_reasoning = self._opening.strip() == _OPEN

    def write(self, message: Message) -> TurnText:
        """The turn, with all that the message says in it. A message that cannot be written so is refused."""
        for form in self._forms(message):
            whole = self._whole(form)
            if self._is_faithful(form, whole):
                return TurnText(self._prompt, whole, form)

        whole = self._past_the_template(message)
        missing = _first_missing(message, self._turn_in(whole))
        if missing is not None:
            place = "in a message with a tool call" if message.get("tool_calls") else "of the assistant's"
            raise InputError(
                f"the chat template leaves out or changes this text {place}: {missing!r:.80}. "
                "Remove it, or set data.chat_template"
            )
        return TurnText(self._prompt, whole, message)

    def _forms(self, message: Message) -> Iterator[Message]:
        """The message as it is, and then with its reasoning in the other of the two places: a field, or tags."""
        yield message
        thought, answer = _split_reasoning(message)
        if thought is None:
            return
        if reasoning_of(message):
            yield without_reasoning(message) | {"content": _OPEN + thought + _CLOSE + answer}
        if self._template.reasoning_field:
            fields = {"content": answer.lstrip(), self._template.reasoning_field: thought.strip()}
            yield without_reasoning(message) | fields

    def _is_faithful(self, message: Message, whole: str) -> bool:
        """Whether the turn has all of the message's text, with its reasoning in one block that suits the prompt."""
        turn = self._turn_in(whole)
        if _first_missing(message, turn) is not None:
            return False

        closing_tags = text_of(message).count(_CLOSE)
        if closing_tags and not reasoning_of(message) and turn.count(_CLOSE) != closing_tags:
            return False

        thought, _ = _split_reasoning(message)
        if thought is not None and self._opens_reasoning:
            return whole.startswith(self._prompt)
        return True

    def _past_the_template(self, message: Message) -> str:
        """Let the template write the turn without its reasoning, and put that in where the model writes it."""
        thought, answer = _split_reasoning(message)
        text = answer if thought is None else answer.lstrip()
        whole = self._whole(without_reasoning(message) | {"content": text.replace(_CLOSE, _HIDDEN_CLOSE)})
        if thought is None:
            return whole.replace(_HIDDEN_CLOSE, _CLOSE)

        # The template may have written an empty block of reasoning, which the real one replaces.
        body = self._turn_in(whole)
        empty_block = _EMPTY_BLOCK.match(body)
        if empty_block:
            body = body[empty_block.end() :]

        if self._opens_reasoning:
            start = self._prompt
            space_after_tag = self._opening.removeprefix(_OPEN)
            thought = thought.removeprefix(space_after_tag)
        else:
            start = self._head + _OPEN
        space_before_answer = answer.removesuffix(text)
        whole = start + thought + _CLOSE + space_before_answer + body
        return whole.replace(_HIDDEN_CLOSE, _CLOSE)

    def _whole(self, message: Message) -> str:
        """The history as the prompt shows it, and then the template's text for the message."""
        whole = self._template.render_finished([*self._history, message], self._variables)
        if whole.startswith(self._head):
            return whole

        # The history has changed: gpt-oss drops earlier reasoning, and Mistral the system message. Mark its end.
        marked = [*self._history[:-1], with_text_added(self._history[-1], MARK)]
        prompt = self._template.render_new_turn(marked, self._variables)
        whole = self._template.render_finished([*marked, message], self._variables)
        header = prompt.rpartition(MARK)[2]
        if MARK not in whole or not self._prompt.endswith(header):
            raise InputError(
                "the chat template rewrites earlier messages, so that the assistant's turn cannot be found: "
                "set data.chat_template"
            )
        return self._prompt.removesuffix(header) + whole.rpartition(MARK)[2]

    def _turn_in(self, whole: str) -> str:
        """The text after the assistant's header."""
        if whole.startswith(self._head):
            return whole[len(self._head) :]
        shared = os.path.commonprefix([self._head, whole])  # noqa: RUF071  # Not paths.
        shared = _UNFINISHED_TAG.sub("", shared)  # Two different tags may begin alike.
        return whole[len(shared) :]


def _without_think_tags(prompt: str) -> str:
    """The prompt up to the tags with which it opens the assistant's reasoning, or closes it at once."""
    for tag in (_CLOSE, _OPEN):
        if prompt.rstrip().endswith(tag):
            prompt = prompt.rstrip().removesuffix(tag)
    return prompt


def _split_reasoning(message: Message) -> tuple[str | None, str]:
    """The text between `<think>` and `</think>`, or None, and the text after them. Both keep their white space."""
    text = text_of(message)
    reasoning = reasoning_of(message).strip()
    thought, closing_tag, after = text.partition(_CLOSE)
    # A model whose prompt opens the tag writes only the closing one.
    if thought.lstrip().startswith(_OPEN):
        thought = thought.lstrip().removeprefix(_OPEN)

    if closing_tag and _OPEN not in thought and reasoning in ("", thought.strip()):
        return thought, after
    if reasoning:
        return f"\n{reasoning}\n", f"\n\n{text}"
    return None, text


def _first_missing(message: Message, turn: str) -> str | None:
    """A piece of the message's text, reasoning or calls that the turn lacks. Each needs a place of its own."""
    rest = "".join(turn.split())  # Templates may change white space.
    # The longest go first, so that a short piece does not take its place from within a long one.
    for piece in sorted(_pieces(message), key=len, reverse=True):
        squeezed = "".join(piece.split())
        if squeezed not in rest:
            return piece
        rest = rest.replace(squeezed, "", 1)
    return None


def _pieces(message: Message) -> list[str]:
    """The message's texts between the tags for reasoning, and the names of its calls."""
    content = message["content"]
    thought, answer = _split_reasoning(message)
    if thought is not None:
        texts = [thought, answer]
    elif isinstance(content, str):
        texts = [content]
    else:
        texts = [part["text"] for part in content]

    pieces = []
    for text in texts:
        pieces += [piece.strip() for piece in _TAGS.split(text)]
    for call in message.get("tool_calls") or ():
        pieces.append(call["function"]["name"])
    return pieces
