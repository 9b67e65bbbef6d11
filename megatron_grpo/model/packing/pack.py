"""A micro-batch as the model reads it: one row of tokens, in which each prompt stands once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_grpo.rollout.records import NO_IDS, Completion, Turn
from megatron_grpo.serialization import Ints


class Sequences(NamedTuple):
    """The queries or the keys of one variable-length attention call."""

    rows: Tensor | slice
    """Where they stand among the tokens, one sequence after another. No row stands twice."""
    lengths: list[int]
    bounds: Tensor
    """[sequences + 1] The cumulative lengths, in int32."""

    def take(self, *tensors: Tensor) -> list[Tensor]:
        return [x[self.rows] if isinstance(self.rows, slice) else x.index_select(0, self.rows) for x in tensors]


class Call(NamedTuple):
    """Each sequence of queries sees all of its sequence of keys, or with `causal` the keys up to its own place."""

    queries: Sequences
    keys: Sequences
    """Among all context ranks' tokens, as an all-gather leaves them."""
    causal: bool


@dataclass(kw_only=True)
class Segments(PackedSeqParams):
    """Who attends to whom. A segment is this rank's part of a prompt, a completion or the padding."""

    calls: list[Call]
    """The first is causal, within each segment. The others reach back to prompts, and across a context rank's cuts."""
    uses: Tensor
    """[tokens] The sequences that each token is part of: for a prompt its completions, and for padding 0."""
    rotation: tuple[Tensor, Tensor] | None = None
    """The rotary cosines and sines, where attention is to apply them."""


@dataclass
class Pack:
    """One context rank's share of the row."""

    token_ids: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens] Each completion goes on from the end of its prompt."""
    segments: Segments
    rows: Tensor
    """[targets] The place among these tokens that predicts each target."""
    targets: Tensor
    """[targets] The completion tokens that these tokens predict, in order."""
    own: Tensor
    """[all targets] Which of the row's completion tokens they are."""


# A prompt's ids, and its completions.
Packed = tuple[Ints, Sequence[Completion]]
# For each of an attention call's sequences, the runs of the row's tokens that make it up.
_Runs = list[list[range]]


def pack_length(groups: Sequence[Packed], alignment: int) -> int:
    """The tokens of `build_pack`'s row, over all context ranks."""
    branches = (ids for _, completions in groups for each in completions for _, ids, _ in _branches(each))
    tokens = sum(len(prompt_ids) for prompt_ids, _ in groups) + sum(len(ids) - 1 for ids in branches if len(ids))
    return max(1, -(-tokens // alignment)) * alignment


def build_pack(groups: Sequence[Packed], alignment: int, device: torch.device, rank: int = 0, ranks: int = 1) -> Pack:
    """Pack (prompt, completions) pairs, padded to a multiple of `alignment`. No groups give a pack of padding.

    With several context `ranks`, the row is cut into twice as many chunks, and each takes an
    early and a late one: late tokens have more keys to attend to.
    """
    tokens = pack_length(groups, alignment)
    token_ids, positions, uses = table = np.empty((3, tokens), np.int64)
    spans: list[tuple[range, range]] = []
    rows, targets = [NO_IDS], [NO_IDS]

    def add_segment(ids: Ints, sequences: int, prefix: range = range(0)) -> range:
        start = spans[-1][1].stop if spans else 0
        here = slice(start, start + len(ids))
        token_ids[here], positions[here], uses[here] = ids, np.arange(len(ids)) + len(prefix), sequences
        spans.append((prefix, range(here.start, here.stop)))
        return spans[-1][1]

    for prompt_ids, completions in groups:
        prompt = add_segment(prompt_ids, len(completions))
        for completion in completions:
            for after_prompt, ids, places in _branches(completion):
                span = add_segment(ids[:-1], 1, prompt if after_prompt else range(0))
                rows.append(np.where(places, places + (span.start - 1), prompt[-1]))
            targets.append(completion.token_ids)
    add_segment(np.zeros(tokens - (spans[-1][1].stop if spans else 0), np.int32), 0)

    shares = _shares(tokens, ranks)
    mine, gathered = shares[rank], [chunk for share in shares for chunk in share]
    calls = [
        Call(_sequences(queries, mine, device), _sequences(keys, gathered, device), causal=not number)
        for number, (queries, keys) in enumerate(_attention_calls(spans, mine))
    ]
    place = np.full(tokens, -1)
    for number, chunk in enumerate(mine):
        place[chunk.start : chunk.stop] = np.arange(number * len(chunk), (number + 1) * len(chunk))
    local = place.take(np.concatenate(rows))
    own = local >= 0
    inputs = np.concatenate([table[:, chunk.start : chunk.stop] for chunk in mine], axis=1)
    parts = *inputs, local[own], np.concatenate(targets, dtype=np.int64)[own], own
    ids_here, positions_here, uses_here, *predictions = (_on(device, part) for part in parts)
    # Any format but "thd" makes megatron apply any rotary angles that it is given token by token.
    return Pack(ids_here, positions_here, Segments(qkv_format="sbhd", calls=calls, uses=uses_here), *predictions)


def _attention_calls(spans: list[tuple[range, range]], chunks: list[range]) -> list[tuple[_Runs, _Runs]]:
    """Each call's queries and keys, from the row's (prompt, segment) spans and this rank's chunks of the row."""
    segments: _Runs = []
    readers: dict[range, list[range]] = {}
    across_cuts: list[tuple[_Runs, _Runs]] = []
    for chunk, (prompt, span) in itertools.product(chunks, spans):
        if queries := range(max(chunk.start, span.start), min(chunk.stop, span.stop)):
            segments.append([queries])
            if prompt:
                readers.setdefault(prompt, []).append(queries)
            if before := range(span.start, queries.start):
                across_cuts.append(([[queries]], [[before]]))
    to_prompts = [(list(readers.values()), [[prompt] for prompt in readers])] if readers else []
    return [(segments, segments), *to_prompts, *across_cuts]


def _sequences(runs: _Runs, chunks: list[range], device: torch.device) -> Sequences:
    """Find runs of the row's tokens among these equal chunks of it, laid end to end."""
    shifts = sorted((chunk.start, chunk.stop, number * len(chunk) - chunk.start) for number, chunk in enumerate(chunks))
    pieces = itertools.product(itertools.chain(*runs), shifts)
    found = [(max(run.start, start) + shift, min(run.stop, stop) + shift) for run, (start, stop, shift) in pieces]
    found, lengths = [(low, high) for low, high in found if low < high], [sum(map(len, each)) for each in runs]
    bounds = _on(device, np.array([0, *itertools.accumulate(lengths)], np.int32))
    if all(before[1] == after[0] for before, after in itertools.pairwise(found)):  # A slice needs no copy.
        return Sequences(slice(found[0][0], found[-1][1]), lengths, bounds)
    return Sequences(_on(device, np.concatenate([np.arange(*piece) for piece in found])), lengths, bounds)


def _branches(completion: Completion) -> list[tuple[bool, Ints, Ints]]:
    """For each row of a conversation: whether it follows the prompt, its tokens, and where the model's own stand."""
    branches, length = [(True, [NO_IDS], [NO_IDS])], 0
    turns = [Turn(0, NO_IDS), *completion.turns, Turn(len(completion.token_ids), NO_IDS)]
    for turn, following in itertools.pairwise(turns):
        if turn.follows != "history":
            branches.append((turn.follows == "prompt", [], []))
            length = 0
        written = completion.token_ids[turn.start : following.start]
        length += len(turn.token_ids) + len(written)
        branches[-1][1].extend([turn.token_ids, written])
        branches[-1][2].append(np.arange(length - len(written), length, dtype=np.int32))
    return [(after_prompt, np.concatenate(ids), np.concatenate(own)) for after_prompt, ids, own in branches]


def _shares(tokens: int, ranks: int) -> list[list[range]]:
    if ranks == 1:
        return [[range(tokens)]]
    size = tokens // (2 * ranks)
    return [[range(i * size, (i + 1) * size) for i in (rank, 2 * ranks - 1 - rank)] for rank in range(ranks)]


def _on(device: torch.device, values: np.ndarray) -> Tensor:
    """Copy to the device without waiting for it, as it is still at work on the last micro-batch."""
    return torch.from_numpy(values).to(device, non_blocking=True)
