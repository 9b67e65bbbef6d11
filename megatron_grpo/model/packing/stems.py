"""Find the groups whose prompts begin alike, so that the plan can put them into one micro-batch.

Such groups are a cluster, and the tokens that they begin with are its stem. Every rank must find the same clusters
without holding all prompts, so this works on checksums, which are small enough to send to all.
"""

import itertools
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from megatron_grpo.model.packing.tree import BLOCK, PackedGroup, PrefixTree, Run, leading_true, pays
from megatron_grpo.records import Completion
from megatron_grpo.serialization import Ints


class Outline(NamedTuple):
    """A group's shape in a prefix tree."""

    blocks: Ints
    """A checksum of each whole block of its prompt. Packs compare the tokens themselves."""
    lengths: list[int]
    """Each completion's `Item.length`."""
    images: dict[str, int]
    """The tokens of each of its images, by digest."""


def outline(group: PackedGroup) -> Outline:
    """All that the plan needs to know of a group's tokens."""
    prompt = Run.of(group.prompt)
    checksums = []
    for end in range(BLOCK, len(prompt.ids) + 1, BLOCK):
        block = prompt.cut(end - BLOCK, end)
        checksums.append(zlib.crc32(block.key()) >> 1)  # 31 bits fit an int32.

    lengths = [_length_after_prompt(group, completion) for completion in group.completions]
    return Outline(np.array(checksums, np.int32), lengths, {image.digest: image.tokens for image in group.images()})


def _length_after_prompt(group: PackedGroup, completion: Completion) -> int:
    if all(turn.follows == "history" for turn in completion.turns):
        return len(completion.token_ids) + sum(len(turn.token_ids) for turn in completion.turns)

    # It forks, and only a tree can tell what its sequences share. The tree lacks the last token, which is no input.
    tree = PrefixTree([group._replace(completions=[completion])])
    return tree.tokens - len(group.prompt.token_ids) + 1


def find_stems(outlines: Mapping[int, Outline]) -> dict[int, tuple[int, int]]:
    """Each group's cluster and stem, with a cluster's groups together. Of nested clusters, those that save most win.

    A cluster has the number of its first group. A group that is in none gets (-1, 0).
    """
    # In this order, prompts that begin alike are neighbours.
    order = sorted(outlines, key=lambda group: outlines[group].blocks.tobytes())
    ordered = [outlines[group] for group in order]
    common = [_common_tokens(before, after) for before, after in itertools.pairwise(ordered)]
    sizes = [BLOCK * len(group.blocks) + sum(group.lengths) for group in ordered]
    tokens_before = np.cumsum([0, *sizes])

    # Each group starts as a run of its own. Neighbouring runs are joined, those with most in common first.
    # A run's two ends know each other, and its first place has the tokens that its clusters save.
    other_end = list(range(len(order)))
    saved = [0] * len(order)
    clusters = np.full(len(order), -1)
    stems = np.zeros(len(order), np.int64)
    for border in sorted(range(len(common)), key=lambda border: -common[border]):
        first = other_end[border]
        last = other_end[border + 1]
        other_end[first] = last
        other_end[last] = first
        saved[first] += saved[border + 1]

        # The whole run becomes one cluster if that saves more than the clusters within it do.
        stem = common[border]
        saved_as_one = (last - first) * stem
        mean_size = (tokens_before[last + 1] - tokens_before[first]) / (last + 1 - first)
        if saved_as_one > saved[first] and pays(stem, mean_size):
            clusters[first : last + 1] = min(order[first : last + 1])
            stems[first : last + 1] = stem
            saved[first] = saved_as_one

    by_cluster = sorted(zip(clusters.tolist(), order, stems.tolist(), strict=True))
    return {group: (cluster, stem) for cluster, group, stem in by_cluster}


def _common_tokens(first: Outline, second: Outline) -> int:
    """The tokens that two prompts begin with, in whole blocks."""
    blocks = min(len(first.blocks), len(second.blocks))
    return BLOCK * leading_true(first.blocks[:blocks] == second.blocks[:blocks])
