"""SmolVLM's patches read the same rows of their position embedding in every type."""

import pytest
import torch

from megatron_grpo.compat.patch_positions import use_exact_positions


def rows_read(embeddings, tile_side, dtype):
    """By an embedding whose rows hold their own number in two digits, which bfloat16 can."""
    rows = torch.arange(embeddings.num_positions)
    with torch.no_grad():
        embeddings.to(dtype).patch_embedding.weight.zero_()
        embeddings.patch_embedding.bias.zero_()
        embeddings.position_embedding.weight.copy_(torch.stack([rows // 100, rows % 100], 1))
        pixels = torch.zeros(2, 3, 2 * tile_side, 2 * tile_side, dtype=dtype)
        digits = embeddings(pixels, torch.ones(2, tile_side, tile_side, dtype=torch.bool)).long()
    return 100 * digits[..., 0] + digits[..., 1]


@pytest.mark.parametrize("table_side, tile_side", [(27, 27), (26, 26), (32, 16)])
def test_rows_are_those_of_transformers_in_float32(table_side, tile_side):
    from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionConfig, SmolVLMVisionEmbeddings

    config = SmolVLMVisionConfig(hidden_size=2, num_attention_heads=1, image_size=2 * table_side, patch_size=2)
    embeddings = SmolVLMVisionEmbeddings(config)
    expected = rows_read(embeddings, tile_side, torch.float32)
    assert torch.equal(rows_read(embeddings, tile_side, torch.bfloat16), expected) == (table_side == 32)
    use_exact_positions(embeddings)
    assert torch.equal(rows_read(embeddings, tile_side, torch.bfloat16), expected)
