"""A micro-batch as the model reads it: one row of tokens, in which each prompt stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_grpo.model.families.parts.rope import Rope
from megatron_grpo.model.packing.row import Row, Span, to_device
from megatron_grpo.rollout.records import NO_IDS, Completion
from megatron_grpo.serialization import Ints, Routes


@dataclass(kw_only=True)
class Segments(PackedSeqParams):
    """What the layers need to know of a pack."""

    row: Row
    uses: Tensor
    """[tokens] The sequences that each token is part of: for a prompt its completions, and for padding 0."""
    rotations: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The rotary cosines and sines [tokens, 1, rope_dim / 2], where attention is to apply them."""
    routes: Tensor | None = None
    """[this tensor rank's tokens, layers with experts, k] With routing replay, the experts to use."""
    rerouted: Tensor | None = None
    """[this tensor rank's tokens] Where given, layers mark the tokens for which they would choose other experts."""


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
    kept: Tensor | None = None
    """[targets, n] Each target's kept set, which begins with it, padded with -1. An empty one means all tokens."""


class Packed(NamedTuple):
    prompt_ids: Ints
    completions: Sequence[Completion]
    prompt_routes: Routes | None = None


def pack_length(groups: Sequence[Packed], alignment: int) -> int:
    """The tokens of `build_pack`'s row, over all context ranks."""
    branches = (ids for _, completions, *_ in groups for each in completions for _, ids, _ in each.branches())
    tokens = sum(len(prompt_ids) for prompt_ids, *_ in groups) + sum(len(ids) - 1 for ids in branches if len(ids))
    return max(1, -(-tokens // alignment)) * alignment


def build_pack(groups: Sequence[Packed], alignment: int, device: torch.device, rank: int = 0, ranks: int = 1) -> Pack:
    """Pack (prompt, completions) pairs, padded to a multiple of `alignment`. No groups give a pack of padding."""
    tokens = pack_length(groups, alignment)
    token_ids, positions, uses = table = np.empty((3, tokens), np.int64)
    spans: list[Span] = []
    rows, targets = [NO_IDS], [NO_IDS]

    def add_segment(ids: Ints, sequences: int, prefix: range = range(0)) -> range:
        start = spans[-1].tokens.stop if spans else 0
        here = slice(start, start + len(ids))
        token_ids[here], positions[here], uses[here] = ids, np.arange(len(ids)) + len(prefix), sequences
        spans.append(Span(prefix, range(here.start, here.stop)))
        return spans[-1].tokens

    for prompt_ids, completions, *_ in groups:
        prompt = add_segment(prompt_ids, len(completions))
        for completion in completions:
            for after_prompt, ids, places in completion.branches():
                span = add_segment(ids[:-1], 1, prompt if after_prompt else range(0))
                rows.append(np.where(places, places + (span.start - 1), prompt[-1]))
            targets.append(completion.token_ids)
    add_segment(np.zeros(tokens - (spans[-1].tokens.stop if spans else 0), np.int32), 0)

    row = Row(spans, device, rank, ranks)
    place = np.full(tokens, -1)
    for number, chunk in enumerate(row.chunks):
        place[chunk.start : chunk.stop] = np.arange(number * len(chunk), (number + 1) * len(chunk))
    local = place.take(np.concatenate(rows))
    own = local >= 0
    inputs = np.concatenate([table[:, chunk.start : chunk.stop] for chunk in row.chunks], axis=1)
    parts = *inputs, local[own], np.concatenate(targets, dtype=np.int64)[own], own
    ids_here, positions_here, uses_here, *predictions = (to_device(device, part) for part in parts)
    # Any format but "thd" makes megatron apply any rotary angles that it is given token by token.
    pack = Pack(ids_here, positions_here, Segments(qkv_format="sbhd", row=row, uses=uses_here), *predictions)
    if (kept := _kept_sets([each for _, completions, *_ in groups for each in completions], own)) is not None:
        pack.kept = to_device(device, kept)
    return pack


def _kept_sets(completions: Sequence[Completion], own: np.ndarray) -> np.ndarray | None:
    """[own targets, the largest set's size], padded with -1."""
    if all(each.kept_ids is None for each in completions):
        return None
    sizes = [np.zeros_like(each.token_ids) if each.kept_counts is None else each.kept_counts for each in completions]
    counts, ids = np.concatenate(sizes), np.concatenate([c.kept_ids for c in completions if c.kept_ids is not None])
    table = np.full((len(counts), counts.max()), -1, np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = ids
    return table[own]


def pack_routes(groups: Sequence[Packed], row: Row, shape: tuple[int, int]) -> np.ndarray:
    """[this context rank's tokens, *shape] The engine's experts for the tokens of `build_pack`. -1 where unknown."""
    table, start = np.full((row.tokens, *shape), -1, np.int16), 0
    for prompt_ids, completions, prompt_routes in groups:
        inputs = [(each.routes, sum(len(ids[:-1]) for _, ids, _ in each.branches())) for each in completions]
        for routes, tokens in [(prompt_routes, len(prompt_ids)), *inputs]:
            if routes is not None and tokens:
                table[start : start + tokens] = routes
            start += tokens
    return np.concatenate([table[chunk.start : chunk.stop] for chunk in row.chunks])
