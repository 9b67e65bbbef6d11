"""Transformer Engine's state for delayed scaling, which it has no public way to read or set."""

from typing import Any

import torch
from torch import Tensor


def stop_scale_updates() -> None:
    """It would move the scales during each pass. Its casts still record the largest value that each tensor has had."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    FP8GlobalStateManager.reduce_and_update_fp8_tensors = lambda forward=True: None


def take_amax(linear: Any) -> Tensor:
    """[3] A linear layer's largest input, weight and gradient since the last call."""
    forward, backward = (linear.fp8_meta[key].amax_history for key in ("scaling_fwd", "scaling_bwd"))
    # Three and two columns for each matrix product, of which grouped experts have several.
    largest = torch.cat([forward.view(-1, 3).amax(0)[:2], backward.view(-1, 2).amax(0)[:1]])
    forward.zero_()
    backward.zero_()
    return largest


def set_scales(linear: Any, scales: Tensor) -> None:
    linear.fp8_meta["scaling_fwd"].scale.view(-1, 3)[:, :2] = scales[:2]
    linear.fp8_meta["scaling_bwd"].scale.view(-1, 2)[:, 0] = scales[2]
