"""Frozen float32 weights held in bfloat16 where that loses nothing, which is how most models' files have them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def store_narrow(linears: Iterable[Any]) -> None:
    """Halve these frozen layers' memory. A weight is widened for each product, so all results stay the same."""
    exact = [linear for linear in linears if torch.equal(linear.weight.bfloat16(), linear.weight)]
    if not exact:
        return
    # Two blocks for all layers: one for each would leave holes in a CPU's heap as large as the gain.
    sizes, like = [linear.weight.numel() for linear in exact], exact[0].weight
    stored, scratch = like.new_empty(sum(sizes), dtype=torch.bfloat16), like.new_empty(max(sizes))
    for linear, part in zip(exact, stored.split(sizes), strict=True):
        _widen_in_products(linear, part.view_as(linear.weight).copy_(linear.weight), scratch)


def _widen_in_products(linear: Any, narrow: Tensor, scratch: Tensor) -> None:
    weight, forward, wide = linear.weight, linear.forward, scratch[: narrow.numel()].view_as(narrow)

    def pack(saved: Tensor) -> Tensor | None:
        return None if saved is weight else saved.detach()

    def unpack(saved: Tensor | None) -> Tensor:
        return wide.copy_(narrow) if saved is None else saved

    def widened(*inputs: Any, **options: Any) -> Any:
        weight.data = wide.copy_(narrow)
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            output = forward(*inputs, **options)
        weight.data = narrow
        return output

    weight.data, linear.forward = narrow, widened
