"""A micro-batch as the model reads it: one row of tokens, in which each prompt stands once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_grpo.model.families.parts.rope import Rope
from megatron_grpo.model.packing.row import Row, Span, to_device
from megatron_grpo.rollout.records import NO_IDS, Completion, Turn
from megatron_grpo.serialization import Ints


@dataclass(kw_only=True)
class Segments(PackedSeqParams):
    """What the layers need to know of a pack."""

    row: Row
    uses: Tensor
    """[tokens] The sequences that each token is part of: for a prompt its completions, and for padding 0."""
    rotations: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The rotary cosines and sines [tokens, 1, rope_dim / 2], where attention is to apply them."""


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


def pack_length(groups: Sequence[Packed], alignment: int) -> int:
    """The tokens of `build_pack`'s row, over all context ranks."""
    branches = (ids for _, completions in groups for each in completions for _, ids, _ in _branches(each))
    tokens = sum(len(prompt_ids) for prompt_ids, _ in groups) + sum(len(ids) - 1 for ids in branches if len(ids))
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

    for prompt_ids, completions in groups:
        prompt = add_segment(prompt_ids, len(completions))
        for completion in completions:
            for after_prompt, ids, places in _branches(completion):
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
    return Pack(ids_here, positions_here, Segments(qkv_format="sbhd", row=row, uses=uses_here), *predictions)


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
