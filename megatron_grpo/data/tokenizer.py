"""Between text and token ids: Hugging Face's tokenizers, and bare SentencePiece models."""

import abc
import copy
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from megatron_grpo.config.locate import read_json
from megatron_grpo.data.messages import Message, is_prefilled, text_of
from megatron_grpo.data.template import ChatTemplate
from megatron_grpo.data.tool_calls import Reply, read_call, read_reply, with_types
from megatron_grpo.errors import InputError

Prompt = str | list[Message]
_NO_TEMPLATE = "the model has no chat template: set data.chat_template, or use text prompts with data.chat: false"
_CLOSING_TAG = re.compile(r"</\w\w+>")


class Tokenizer(abc.ABC):
    end_id: int | None
    unknown_id: int | None
    special_ids: frozenset[int] = frozenset()
    """Tokens that are no text, such as those that close a turn."""

    parse_response: Callable[[Sequence[int], str], Message] | None = None
    """From a turn's ids and the rendered prompt to its message, if the tokenizer has a `response_template`."""

    def __init__(self, template_variables: dict[str, Any]) -> None:
        self._variables, self.template = template_variables, ChatTemplate(self._apply_template)

    def with_tools(self, tools: list[dict[str, Any]]) -> "Tokenizer":
        """The same tokenizer, whose template shows these tools' schemas."""
        return self.with_variables({"tools": tools})

    def with_variables(self, variables: dict[str, Any]) -> "Tokenizer":
        """The same tokenizer, whose template also gets these variables."""
        other = copy.copy(self)
        Tokenizer.__init__(other, self._variables | variables)
        return other

    def encode(self, prompt: Prompt) -> list[int]:
        """Text gets the tokenizer's special tokens, unless it has them. Messages get the chat template's alone."""
        return (
            self._encode_text(prompt) if isinstance(prompt, str) else self.encode_rendered(self.template.render(prompt))
        )

    @abc.abstractmethod
    def encode_rendered(self, text: str) -> list[int]:
        """With no token added."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """With tags, special or not. Without start, end and padding tokens, and ids that only pad the vocabulary."""

    @abc.abstractmethod
    def tokens(self) -> dict[int, str]:
        """The vocabulary, by id."""

    def opening(self, prompt: Prompt) -> str:
        """The part of the assistant's turn that stands in the prompt: a message to continue, or an opened tag."""
        if isinstance(prompt, str):
            return "<think>" if prompt.rstrip().endswith("<think>") else ""
        return text_of(prompt[-1]) if is_prefilled(prompt) else self.template.opening

    def read_reply(self, ids: Sequence[int], history: list[Message]) -> Reply:
        """The text and the tool calls of the model's whole turn after `history`. Its last id is an end token."""
        return read_reply(self.opening(history) + self.decode(ids[:-1]), self._variables.get("tools", ()))

    def round_trips(self, text: str) -> bool:
        """Whether its ids decode to the same characters and words, but for what a normaliser may change."""
        decoded = self._decode_all(self.encode_rendered(text))
        before, after = (unicodedata.normalize("NFKC", each).casefold().split() for each in (text, decoded))
        return "".join(before) == "".join(after) and len(after) >= len(before)

    @abc.abstractmethod
    def _encode_text(self, text: str) -> list[int]: ...

    def _decode_all(self, ids: Sequence[int]) -> str:
        return self.decode(ids)

    def _apply_template(self, messages: list[Message], **options: Any) -> str:
        raise InputError(_NO_TEMPLATE)


def load_tokenizer(
    source: Path,
    template_variables: dict[str, Any],
    stop_ids: Collection[int] = (),
    trusted: bool = False,
    key: str = "model.tokenizer",
) -> Tokenizer:
    """`stop_ids` are the model's end tokens, beside the tokenizer's own. A `trusted` one's own code may run."""
    try:
        if source.is_file():
            return _SentencePiece(source, template_variables)
        return _HuggingFace(source, template_variables, stop_ids, trusted)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"the tokenizer in {source} has code of its own: to run it, set model.trust_remote_code"
            ) from None
        raise InputError(f"cannot load a tokenizer from {source} ({key}): {error}") from None


def is_mislabelled(folder: Path) -> bool:
    """Whether tokenizer.json is byte-level, while the configs name a class that would rebuild it for SentencePiece.

    DeepSeek's Llama models are published so. transformers makes up for it by their hub names, which a folder lacks.
    """
    own, model, content = (folder / name for name in ("tokenizer_config.json", "config.json", "tokenizer.json"))
    keys = {own: "tokenizer_class", model: "model_type"}
    labels = [read_json(file).get(key) for file, key in keys.items() if file.is_file()]
    label = str(next(filter(None, labels), "")).lower()
    if not (content.is_file() and label.startswith(("llama", "codellama", "mistral", "gemma"))):
        return False
    return "ByteLevel" in str(read_json(content).get("decoder"))


def sentencepiece_config(file: Path) -> dict[str, Any]:
    """The tokenizer_config.json with which transformers gives the same ids for a bare model as we do."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(file))
    ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    tokens = {name: model.id_to_piece(i) for name, i in ids.items() if i >= 0}
    pattern = "bos" if "bos_token" in tokens else "none"
    return {"tokenizer_class": "SentencePieceBackend", "special_tokens_pattern": pattern, **tokens}


class _HuggingFace(Tokenizer):
    def __init__(
        self, folder: Path, template_variables: dict[str, Any], stop_ids: Collection[int], trusted: bool
    ) -> None:
        from transformers import AutoTokenizer, TokenizersBackend

        super().__init__(template_variables)
        # From a config.json alone, transformers would make a tokenizer with an empty vocabulary.
        if not any(folder.glob("tokenizer*")) and not (folder / "vocab.json").exists():
            raise FileNotFoundError("it has no tokenizer files")
        kind = TokenizersBackend if is_mislabelled(folder) else AutoTokenizer
        self._tokenizer = tokenizer = kind.from_pretrained(folder, trust_remote_code=trusted)
        self.parse_response = self._parse_response if tokenizer.response_template else None
        self._size = max(tokenizer.get_vocab().values()) + 1
        self.end_id, self.unknown_id = tokenizer.eos_token_id, tokenizer.unk_token_id
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(special.keys() - {self.unknown_id})
        self._silent = {self.end_id, self.unknown_id, tokenizer.bos_token_id, tokenizer.pad_token_id}
        self._silent |= {i for i in stop_ids if i in special and not _CLOSING_TAG.fullmatch(special[i])}

    def encode_rendered(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode_all([i for i in ids if i < self._size and i not in self._silent])

    def tokens(self) -> dict[int, str]:
        return {number: token for token, number in self._tokenizer.get_vocab().items()}

    def read_reply(self, ids: Sequence[int], history: list[Message]) -> Reply:
        if not getattr(self._tokenizer, "response_template", None):
            return super().read_reply(ids, history)
        try:
            prefix, tools = self.template.render(history), self._variables["tools"]
            message = self._tokenizer.parse_response(list(ids), prefix=prefix, tools=tools)
        except ValueError:
            return Reply("", [read_call(None)])
        reasoning = f"<think>\n{thought}\n</think>\n\n" if (thought := message.get("reasoning_content")) else ""
        calls = [with_types(read_call(call.get("function")), tools) for call in message.get("tool_calls") or []]
        return Reply(reasoning + text_of(message), calls)

    def _parse_response(self, ids: Sequence[int], prefix: str) -> Message:
        message: Message = self._tokenizer.parse_response(
            self._decode_all([i for i in ids if i < self._size]), prefix=prefix
        )
        if isinstance(message.get("content"), str):
            message["content"] = message["content"].removesuffix(self._tokenizer.eos_token or "")
        return message

    def _encode_text(self, text: str) -> list[int]:
        encoded = self._tokenizer(text, return_special_tokens_mask=True)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        doubled = [len(ids) > 1 and added[end] and ids[end] == ids[inner] for end, inner in ((0, 1), (-1, -2))]
        return ids[bool(doubled[0]) : len(ids) - bool(doubled[1])]

    def _decode_all(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _apply_template(self, messages: list[Message], **options: Any) -> str:
        if not (self._tokenizer.chat_template or self._variables.get("chat_template")):
            raise InputError(_NO_TEMPLATE)
        # transformers renders it in Jinja's sandbox.
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **self._variables | options)


class _SentencePiece(Tokenizer):
    """As for Llama and Mistral, a prompt begins with the start token, where the file has one."""

    def __init__(self, file: Path, template_variables: dict[str, Any]) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(template_variables)
        self._model = SentencePieceProcessor(model_file=str(file))
        self.end_id = self._model.eos_id() if self._model.eos_id() >= 0 else None
        self.unknown_id = self._model.unk_id()

    def encode_rendered(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([i for i in ids if i < len(self._model) and i != self.unknown_id])

    def tokens(self) -> dict[int, str]:
        return {number: self._model.id_to_piece(number) for number in range(len(self._model))}

    def _encode_text(self, text: str) -> list[int]:
        if (start := self._model.bos_id()) < 0:
            return self._model.encode(text)
        return self._model.encode(text.removeprefix(self._model.id_to_piece(start)), add_bos=True)
