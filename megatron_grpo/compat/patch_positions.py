"""Which row of its position embedding each patch of a SmolVLM tile reads.

transformers and vLLM both find it by comparing fractions in floating point, each in its own way. Unless a tile's side
is a power of two patches, rounding moves some to their neighbour's row: with 27, that is 53 of 729 in vLLM, and 288 in
transformers in bfloat16. The engine and the trainer would then read different images.
"""

import math
from typing import Any

import torch
from torch import Tensor


def use_exact_positions(model: torch.nn.Module) -> None:
    """Have the tower in this model, of transformers or of vLLM, find the rows in integers."""
    module: Any
    for module in model.modules():
        if hasattr(module, "num_patches_per_side"):
            module.position_embedding.register_forward_pre_hook(_exact_rows)


def _exact_rows(embedding: Any, arguments: tuple[Tensor]) -> Tensor:
    """In place of the embedding's input, [tiles, patches]. The processor's tiles are square."""
    (rounded,) = arguments
    table_side = math.isqrt(embedding.num_embeddings)
    tile_side = math.isqrt(rounded.shape[1])
    along_a_side = torch.arange(tile_side, device=rounded.device) * table_side // tile_side
    return (along_a_side[:, None] * table_side + along_a_side).flatten().expand_as(rounded)
