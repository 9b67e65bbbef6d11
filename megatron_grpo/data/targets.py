"""The tokens that a row of data trains: each of the assistant's turns in it, after what the model reads there."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from megatron_grpo.data.messages import Message, image_parts, is_prefilled, is_trained, text_of
from megatron_grpo.data.rows import Row
from megatron_grpo.data.template import MARK, tool_probe
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.data.tools import arguments_of
from megatron_grpo.data.turn_text import TurnText, TurnWriter
from megatron_grpo.errors import InputError
from megatron_grpo.records import Image

_SEAM_TOKENS = 4  # Room for a start token, a stop, and tokens that merge where a turn meets its prompt.
_TURNS_BETWEEN_COUNTS = 16


class Target(NamedTuple):
    """One of the assistant's turns."""

    context: list[int]
    """All that the model reads before it."""
    ids: list[int]
    """The tokens to train on."""


class Targets(NamedTuple):
    """The turns of one completion."""

    turns: list[Target]
    cut: bool
    """Whether a limit has left some of its tokens out."""
    images: list[Sequence[Image]]
    """For each turn, those whose placeholders are in its context."""


class TurnEnds:
    """Makes each trained turn end in a token that stops generation.

    A model that is never trained on such a token does not learn to stop. Most templates write one after each turn, but
    some write none, or only as the beginning of the next message. Made-up conversations show which kind this one is.
    """

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        """`stop_ids` are the model's end tokens, beside the tokenizer's own."""
        self._tokenizer = tokenizer
        self._stop_ids = {token for token in (*stop_ids, tokenizer.end_id) if token is not None}
        self._control_ids = self._stop_ids | tokenizer.special_ids

    @property
    def unlisted_stop(self) -> int | None:
        """The special token that closes a turn, if the model does not stop at it, as base models often do not."""
        if self._stop_ids.intersection(self._closing):
            return None
        return _first_among(self._closing, self._control_ids)

    def end_text(self, ids: list[int]) -> list[int]:
        """The ids of a text with no template, with the end token."""
        end_id = self._tokenizer.end_id
        if end_id is None or ids[-1:] == [end_id]:
            return ids
        return [*ids, end_id]

    def end_turn(self, ids: list[int], calls: bool) -> list[int]:
        """The ids up to the end of a message, which may have calls, with the token at which the model should stop."""
        if self._surplus and ids[-len(self._surplus) :] == self._surplus:
            return ids[: -len(self._surplus)]

        template_closes_turns = self._control_ids.intersection(self._closing)
        if not template_closes_turns:
            stop_id = self._stop_after_calls if calls else self._stop_after_text
            if stop_id is None:
                return self.end_text(ids)
            return [*ids, stop_id]

        # A turn with calls may end otherwise than one with text.
        tail = ids[-len(self._closing) :]
        if not calls or self._stop_ids.intersection(tail):
            return ids
        ids = ids + self._after_several_calls
        if self._control_ids.intersection(ids[-len(tail) :]):
            return ids
        return self.end_text(ids)

    @functools.cached_property
    def _closing(self) -> list[int]:
        """What the template writes after the text of the assistant's last message. GLM's writes nothing."""
        return self._ids_after(MARK, [tool_probe()[0], {"role": "assistant", "content": MARK}])

    @functools.cached_property
    def _surplus(self) -> list[int]:
        """What follows the stop in `_closing`, unless it is white space: some templates always open another turn."""
        stops = [place for place, token in enumerate(self._closing) if token in self._stop_ids]
        if not stops:
            return []
        rest = self._closing[stops[-1] + 1 :]
        return rest if self._tokenizer.decode(rest).strip() else []

    @functools.cached_property
    def _stop_after_text(self) -> int | None:
        """The stop with which the next message begins, if it has one, such as GLM's `<|user|>`."""
        question = tool_probe()[0]
        following = self._ids_after(MARK, [question, {"role": "assistant", "content": MARK}, question])
        return _first_among(following, self._stop_ids)

    @functools.cached_property
    def _stop_after_calls(self) -> int | None:
        """The stop with which a tool's result begins, if it has one, such as GLM's `<|observation|>`."""
        following = self._ids_after("(argument)", tool_probe())
        return _first_among(following, self._stop_ids)

    @functools.cached_property
    def _after_several_calls(self) -> list[int]:
        """The end of a turn that the template writes after two calls but forgets after one, as DeepSeek-R1's does."""
        question, single, _ = tool_probe()
        double = single | {"tool_calls": single["tool_calls"] * 2}
        after_one = self._ids_after("(argument)", [question, single])
        after_two = self._ids_after("(argument)", [question, double])
        if after_two[: len(after_one)] != after_one:
            return []
        return after_two[len(after_one) :]

    def _ids_after(self, mark: str, messages: list[Message]) -> list[int]:
        """The ids of what the template writes after the last `mark` in these messages."""
        try:
            text = self._tokenizer.template.render_finished(messages, {})
        except Exception:  # There is no template, or it is for single turns.
            return []
        if mark not in text:
            return []
        return self._tokenizer.encode_rendered(text.rpartition(mark)[2])


class TargetEncoder:
    """Turns a row that has its own completions into the tokens to train on.

    Each of the assistant's turns gets its own context, which is exactly the prompt that the model would be given there.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Collection[int], columns: Sequence[str], limit: int, context: int
    ) -> None:
        """A completion is cut after `limit` trained tokens, and where a turn reaches the end of the `context`."""
        self._tokenizer = tokenizer
        self._ends = TurnEnds(tokenizer, stop_ids)
        self._columns = columns
        self.limit = limit
        self.context = context

    def encode(self, row: Row, images: Sequence[Image] = ()) -> list[Targets]:
        """The completion in each column. Their first turns have the same context. `images` are the row's."""
        texts = self._all_texts(row, images)
        first_turns = self._targets(row, [turns[0] for turns in texts])

        completions = []
        for first, turns in zip(first_turns, texts, strict=True):
            # These are tokenised only as far as the limits reach.
            later = (self._targets(row, [turn])[0] for turn in turns[1:])
            kept, cut = self._within_limits(itertools.chain([first], later))
            completions.append(Targets(kept, cut, [turn.images for turn in turns[: len(kept)]]))
        return completions

    def check(self, row: Row, images: Sequence[Image] = ()) -> tuple[list[int], bool]:
        """The prompt's ids, and whether a completion is cut.

        Tokenising each turn with its history takes quadratic time, so that is kept for rows which may reach a limit.
        """
        texts = self._all_texts(row, images)
        prompt_ids = self._encode(row, texts[0][0].prompt)
        for turns in texts:
            longest = max((turn.whole for turn in turns), key=len)
            trained = [turn.whole.removeprefix(turn.prompt) for turn in turns]
            if not (self._surely_fit([longest], self.context) and self._surely_fit(trained, self.limit)):
                return prompt_ids, any(completion.cut for completion in self.encode(row, images))
        return prompt_ids, False

    def _surely_fit(self, texts: list[str], tokens: int) -> bool:
        room = tokens - _SEAM_TOKENS * len(texts)
        if sum(len(text.encode()) for text in texts) <= room:  # A text has no more tokens than bytes.
            return True
        return sum(len(self._tokenizer.encode_rendered(text)) for text in texts) <= room

    def _all_texts(self, row: Row, images: Sequence[Image]) -> list[list[TurnText]]:
        """The turns of each column. The row's `images` are those of its prompt, and then those of each column."""
        if isinstance(row["prompt"], str):
            prompt, measured = self._tokenizer.expand(row["prompt"], images)
            return [[TurnText(prompt, prompt + row[column], {}, measured)] for column in self._columns]

        in_prompt = len(image_parts(row["prompt"]))
        start = in_prompt
        texts = []
        for column in self._columns:
            end = start + len(image_parts(row[column]))
            texts.append(self._texts(row, column, [*images[:in_prompt], *images[start:end]]))
            start = end
        return texts

    def _texts(self, row: Row, column: str, images: Sequence[Image]) -> list[TurnText]:
        """The turns to train on in a column of messages. They end soon after one that lies beyond the context."""
        template = self._tokenizer.template
        variables = _template_variables(row)
        history: list[Message] = list(row["prompt"])
        messages: list[Message] = list(row[column])
        prefilled = is_prefilled(history) and is_trained(history[-1]) and len(history) > 1
        if prefilled:  # The template must see the prompt's last message and its continuation as one.
            beginning = history.pop()
            messages[0] = beginning | messages[0] | {"content": text_of(beginning) + text_of(messages[0])}

        template.check_calls(history + messages, variables)
        turns: list[TurnText] = []
        for message in messages:
            if is_trained(message):
                _check_arguments(message)
                turn = TurnWriter(template, list(history), variables).write(message)
                if prefilled and not turns:
                    turn = turn._replace(prompt=template.render(row["prompt"], variables))
                if images:
                    turn = self._expanded(turn, images[: len(image_parts(history))])
                turns.append(turn)
                message = turn.message
                if len(turns) % _TURNS_BETWEEN_COUNTS == 0 and not self._has_room_after(turn.prompt):
                    break
            history.append(message)

        _check_tools(row, turns[0].prompt)
        return turns

    def _expanded(self, turn: TurnText, images: Sequence[Image]) -> TurnText:
        """The turn with all placeholders of the images that stand before it."""
        prompt, measured = self._tokenizer.expand(turn.prompt, images)
        whole, _ = self._tokenizer.expand(turn.whole, images)
        return TurnText(prompt, whole, turn.message, measured)

    def _has_room_after(self, prompt: str) -> bool:
        return len(self._tokenizer.encode_rendered(prompt)) < self.context

    def _encode(self, row: Row, text: str) -> list[int]:
        """Only text that has not been through the template gets the tokenizer's start token."""
        if isinstance(row["prompt"], str):
            return self._tokenizer.encode(text)
        return self._tokenizer.encode_rendered(text)

    def _targets(self, row: Row, turns: list[TurnText]) -> list[Target]:
        """Turns after one prompt. Tokens may merge across the seam, so their context is the tokens that all share."""
        sequences = []
        for turn in turns:
            ids = self._encode(row, turn.whole)
            if isinstance(row["prompt"], str):
                sequences.append(self._ends.end_text(ids))
            else:
                sequences.append(self._ends.end_turn(ids, calls=bool(turn.message.get("tool_calls"))))

        context = self._encode(row, turns[0].prompt)
        for ids in sequences:
            context = _common_prefix(context, ids[:-1])  # Each keeps at least one token to train on.
        if not context:
            raise InputError(f"a prompt shares no token with its completions: {row['prompt']!r:.80}")
        return [Target(context, ids[len(context) :]) for ids in sequences]

    def _within_limits(self, turns: Iterable[Target]) -> tuple[list[Target], bool]:
        """What the limits leave of the turns, and whether they cut any. A context is never cut, so no image is."""
        kept = []
        left = self.limit
        for context, ids in turns:
            room = min(left, self.context - len(context))
            if room > 0:
                kept.append(Target(context, ids[:room]))
            if len(ids) > room:
                return kept, True
            left -= len(ids)
        return kept, False


def _first_among(ids: list[int], wanted: Collection[int]) -> int | None:
    for token in ids:
        if token in wanted:
            return token
    return None


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    for place, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return first[:place]
    return first[: len(second)]


def _template_variables(row: Row) -> dict[str, Any]:
    variables = dict(row.get("chat_template_kwargs") or {})
    if row.get("tools"):
        variables["tools"] = row["tools"]
    return variables


def _check_arguments(message: Message) -> None:
    """A faulty call may stand in the context, but no template writes it as the model would."""
    for call in message.get("tool_calls") or ():
        if arguments_of(call) is None:
            function = call["function"]
            raise InputError(
                f"the arguments of the call of {function['name']} are not a JSON object: {function['arguments']!r:.80}"
            )


def _check_tools(row: Row, prompt: str) -> None:
    for tool in row.get("tools") or ():
        name = tool["function"]["name"]
        if name not in prompt:
            raise InputError(
                f"the chat template does not show the row's tools, such as {name}: "
                "set data.chat_template to one that does, or describe them in the system message"
            )
