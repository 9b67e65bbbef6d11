"""One request to the engine: how it samples, what it has written, and whether that ends in a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron_grpo.rollout.records import FinishReason, TokenData
from megatron_grpo.serialization import Ints, Routes


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    trained: bool = False
    """The trainer will score these tokens, so their kept sets and routes are recorded."""


def logprobs_needed(top_k: int, vocab: int) -> int:
    """To see all of a kept set. Top-k also keeps what ties with the last token, as is common in bfloat16."""
    return min(vocab, top_k + max(16, top_k // 4)) if top_k else 0


class Generated(NamedTuple):
    """All that one request wrote."""

    request: str
    tokens: TokenData
    finish_reason: FinishReason | None
    """None if it was aborted."""
    routes: Routes | None = None
    """For its context and its tokens, but the last."""


class StopStrings:
    def __init__(self, strings: Sequence[str], decode: Callable[[list[int]], str]) -> None:
        self._strings, self._decode = strings, decode
        self.reach = max(len(each.encode()) for each in strings) + 1
        """The last tokens that can matter: each has at least a byte."""

    def found(self, ids: list[int], read: bool) -> bool:
        """Whether the text of a turn's last tokens has one. With `read`, the first is not the model's own.

        That one is decoded too, since a tokenizer may drop the space at the start of a text.
        """
        text = self._decode(ids).removeprefix(self._decode(ids[:1]) if read else "")
        return any(each in text for each in self._strings)


@dataclass
class Request:
    version: int
    """Of the weights in the engine."""
    earlier: list[int]
    """The last token that the model read, and those that it has written since then in earlier requests."""
    records_kept: bool
    route_chunks: list[np.ndarray] | None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept: list[Ints] = field(default_factory=list)

    def append(self, token: int, top: Any, place: int) -> None:
        """`top` is vLLM's `FlatLogprobs`, in which each place has the sampled token and then the likeliest ones."""
        span = slice(top.start_indices[place], top.end_indices[place])
        self.ids.append(token)
        self.logprobs.append(top.logprobs[span.start])
        if self.records_kept:
            possible = (i for i, value in zip(top.token_ids[span], top.logprobs[span], strict=True) if value > -np.inf)
            self.kept.append(np.fromiter(dict.fromkeys(possible), np.int32))

    def ends_in(self, stop: StopStrings) -> bool:
        tail = (self.earlier[-stop.reach :] + self.ids[-stop.reach :])[-stop.reach :]
        return stop.found(tail, len(self.earlier) + len(self.ids) <= stop.reach)

    def tokens(self) -> TokenData:
        ids = np.array(self.ids, np.int32)
        data = TokenData(ids, np.array(self.logprobs, np.float32), np.full_like(ids, self.version))
        if self.kept:
            data.kept_counts, data.kept_ids = np.array(list(map(len, self.kept)), np.int32), np.concatenate(self.kept)
        return data
