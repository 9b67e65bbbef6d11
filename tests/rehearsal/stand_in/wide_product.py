"""A CPU kernel for `torch.mm(..., out_dtype=torch.float32)`, which torch has only for GPUs."""

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


@torch.library.impl(_LIBRARY, "mm.dtype", "CPU")
def _product(left, right, out_dtype):
    assert left.dtype == right.dtype == torch.bfloat16 and out_dtype == torch.float32
    return left.float() @ right.float()
