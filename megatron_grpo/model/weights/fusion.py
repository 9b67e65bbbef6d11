"""Between the table's tensors and those that Hugging Face's files and vLLM have joined."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from megatron_grpo.families.parts.base import Fusion
from megatron_grpo.model.weights.mapping import interleaved, separated

Named = Iterable[tuple[str, Tensor]]


def fused_shape(fusion: Fusion, experts: int) -> tuple[int, ...]:
    """The shape of the fused tensor in the files. One that stacks experts has so many of them."""
    part_shapes = list(fusion.parts.values())
    rows = sum(shape[0] for shape in part_shapes)
    shape = fusion.shape or (rows, *part_shapes[0][1:])
    if fusion.transposed:
        shape = shape[::-1]
    if fusion.expert is not None:
        shape = (experts, *shape)
    return shape


def split_fusion(fusion: Fusion, tensor: Tensor) -> dict[str, Tensor]:
    """The parts of a fused tensor, or of one expert's slice of it."""
    if fusion.transposed:
        tensor = tensor.T
    first_shape = next(iter(fusion.parts.values()))
    return separated(tensor.reshape(-1, *first_shape[1:]), fusion.parts, fusion.interleave)


def file_tensors(tensors: Named, fusions: Iterable[Fusion], experts: int) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a Hugging Face folder, from the table's. Stacks of experts are put together in host memory."""
    stacks: dict[str, Tensor] = {}
    for name, expert, tensor in fuse(tensors, fusions):
        if expert is None:
            yield name, tensor
            continue
        if expert == 0:
            stacks[name] = torch.empty(experts, *tensor.shape, dtype=tensor.dtype)
        stacks[name][expert] = tensor
        if expert == experts - 1:
            yield name, stacks.pop(name)


def fuse(tensors: Named, fusions: Iterable[Fusion]) -> Iterator[tuple[str, int | None, Tensor]]:
    """Join the tensors that are parts of these fusions, and pass on the others.

    Each result has its name, and its expert if it is one slice of a stack. A part waits for the rest of its fusion,
    which the table has next to it.
    """
    by_part = {part: fusion for fusion in fusions for part in fusion.parts}
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        fusion = by_part.get(name)
        if fusion is None:
            yield name, None, tensor
            continue

        waiting[name] = tensor
        if waiting.keys() >= fusion.parts.keys():
            whole = interleaved([waiting.pop(part) for part in fusion.parts], fusion.interleave)
            whole = whole.T if fusion.transposed else whole.view(fusion.shape or whole.shape)
            yield fusion.name, fusion.expert, whole
