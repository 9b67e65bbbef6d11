"""Images in packs: what is shared, which positions they take, and attention in both directions."""

import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo.families.parts.attention import Attention
from megatron_grpo.model.layers.attention import attend
from megatron_grpo.model.packing.pack import build_pack
from megatron_grpo.model.packing.stems import find_stems, outline
from megatron_grpo.model.packing.tree import PackedGroup, PrefixTree
from megatron_grpo.model.vision.sharing import deal_images, in_batches
from megatron_grpo.records import Group, Image, Turn
from tests.support import forked
from tests.support.runs import ints, make_completion
from tests.support.stacks import on

CPU = torch.device("cpu")
P = 999


def image(name, tokens, columns=0):
    return Image(hashlib.sha256(str(name).encode()).hexdigest(), 8, 8, b"file", P, tokens, columns)


def packed(prompt_ids, images, *completions, stem=0):
    group = Group(1, ints(prompt_ids), [make_completion(ids) for ids in completions], images=images)
    return PackedGroup(group.prompt, group.completions, stem)


def test_positions_along_three_axes_worked_out_on_paper():
    group = packed([1, 2, *[P] * 6, 3], [image("wide", 6, columns=3)], [4, 5, 6])
    group.completions[0].turns = [Turn(1, ints([7, P, P, 8]), images=[image("tall", 2, columns=1)])]
    time, row, column = build_pack([group], 1, CPU).position_ids.T.tolist()
    assert time == [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 7, 8, 8, 10, 11]
    assert row == [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 9, 10, 11]
    assert column == [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8, 8, 10, 11]


def test_prompts_with_the_same_ids_share_tokens_only_as_far_as_their_pixels_are_the_same():
    ids = [*range(1, 21), *[P] * 40, *range(21, 41)]
    cat, dog, cat_again = (packed(ids, [image(name, 40)], [50]) for name in ("cat", "dog", "cat"))
    text = packed(ids[:20], [], [50])
    assert PrefixTree([cat, cat_again]).tokens == 80
    assert PrefixTree([cat, dog, text]).tokens == 20 + 2 * 60
    assert find_stems({0: outline(cat), 1: outline(cat_again)})[0] == (0, 80)
    assert find_stems({0: outline(cat), 1: outline(dog)})[0] == (0, 16)


def test_a_placeholder_that_the_model_wrote_is_text():
    group = packed([1, P, P, 2], [image("cat", 2)], [P, 3, P, 4])
    group.completions[0].turns = [Turn(2, ints([P, 5]), images=[image("dog", 1)])]
    pack = build_pack([group], 1, CPU)
    assert [(each.rows.tolist(), each.indices.tolist()) for each in pack.image_tokens] == [([1, 2], [0, 1]), ([6], [0])]
    assert pack.token_ids.tolist() == [1, 0, 0, 2, P, 3, 0, 5, P]


# For each prompt, its images: which of a few it is, which also gives its number of tokens.
prompts = st.lists(st.lists(st.sampled_from([1, 2, 7, 19]), max_size=3), min_size=1, max_size=3)


@settings(max_examples=40, deadline=None)
@given(prompts, st.integers(1, 4), st.none() | st.integers(2, 12), st.sampled_from([torch.float32, torch.bfloat16]))
def compare_with_a_mask(sizes_by_prompt, ranks, window, dtype):
    """Queries, keys and values are a table's rows. An image's tokens have rows of their own, by its size."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    groups = []
    sequences = []
    for number, sizes in enumerate(sizes_by_prompt):
        ids = list(range(1, 15))
        table_rows = list(ids)
        for size in sizes:
            ids += [*[P] * size, 15]
            table_rows += [*range(100 + 20 * size, 100 + 21 * size), 15]
        completion = [20 + number, 30 + number, 40]
        groups.append(packed(ids, [image(size, size) for size in sizes], completion, stem=16 * (len(ids) > 16)))
        sequences.append([*table_rows, *completion[:-1]])

    table = torch.randn(500, 8, 16, generator=torch.Generator().manual_seed(0)).to(dtype).float().requires_grad_()
    part = Attention(heads=4, kv_heads=2, head_dim=16, window=window)
    packs = [build_pack(groups, ranks, device, rank, ranks, bidirectional_images=True) for rank in range(ranks)]
    rows_by_rank = [pack.token_ids.cpu().clone() for pack in packs]
    for pack, rows in zip(packs, rows_by_rank, strict=True):
        for each in pack.image_tokens:
            rows[each.rows] = torch.from_numpy(100 + 20 * each.image.tokens + each.indices)

    # An output counts once for each sequence that has its token, and is weighted so that errors cannot cancel.
    found = 0
    for pack, rows in zip(packs, rows_by_rank, strict=True):
        key_rows = pack.segments.row.key_rows
        read = rows if key_rows is None else torch.cat(rows_by_rank)[key_rows.cpu()]
        query = table[rows, :4].to(device, dtype)
        key, value = table[read, 4:].to(device, dtype).chunk(2, 1)
        output = attend(part, pack.segments.row, query, key, value.contiguous())[:, 0].float().cpu()
        found = found + (output.sin() * pack.segments.uses.cpu()[:, None]).sum()

    expected = 0
    for rows in sequences:
        query, key, value = table[rows].transpose(0, 1).split([4, 2, 2])
        is_image = torch.tensor(rows) >= 100
        run = (~is_image).cumsum(0)
        behind = torch.arange(len(rows))[:, None] - torch.arange(len(rows))
        same_image = is_image[:, None] & is_image & (run[:, None] == run)
        seen = ((behind >= 0) | same_image) & (behind < (window or len(rows)))
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, enable_gqa=True)
        expected = expected + output.sin().sum()

    ours, theirs = (torch.autograd.grad(each, table)[0] for each in (found, expected))
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(ours, theirs, atol=tolerance * theirs.abs().max().item(), rtol=0)


@on("cpu", "cuda")
def test_an_images_tokens_see_each_other_with_windows_stems_and_context_ranks():
    forked.call(compare_with_a_mask)


@given(st.lists(st.integers(1, 300), max_size=30), st.integers(1, 5), st.integers(1, 400))
def test_images_are_dealt_evenly_and_batches_keep_to_their_budget(sizes, ranks, budget):
    images = [image(number, tokens) for number, tokens in enumerate(sizes)]
    shares = deal_images(images, ranks)
    loads = [sum(each.tokens for each in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes, default=0)

    batches = [batch for share in shares for batch in in_batches(share, budget)]
    assert sorted(each.digest for batch in batches for each in batch) == sorted(each.digest for each in images)
    assert all(len(batch) == 1 or sum(each.tokens for each in batch) <= budget for batch in batches)


@pytest.mark.parametrize("interleaved, expected", [(False, "000112"), (True, "012010")])
def test_frequencies_take_the_axes_in_sections_or_in_turn(interleaved, expected):
    from megatron_grpo.families.parts.vision import Vision

    sizes = dict.fromkeys(["placeholder_id", "layers", "width", "patch_size", "patch_values", "patches_per_token"], 1)
    parts = {"modules": (), "block_linears": {}, "projector_linears": {}}
    vision = Vision(**sizes, **parts, mrope_section=(3, 2, 1), mrope_interleaved=interleaved)
    assert np.array_equal(vision.frequency_axes(6), list(map(int, expected)))
