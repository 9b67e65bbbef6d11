"""Digests of all that a model's files hold. The ranks share the reading, so each byte is read once in a job."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron_grpo.checkpoint.stored_weights import Weights
from megatron_grpo.config.locate import TOKENIZER_FILES
from megatron_grpo.parallel.world import World

# The first of these that a folder has. A hub cache may hold the same model in other forms too, or get them later.
_WEIGHT_FILES = ("*.distcp", "model*.safetensors", "*.safetensors", "pytorch_model*.bin")
_BLOCK_BYTES = 2**26
_BLOCK_VALUES = 2**22
_MODULUS = 2**256


def weights_digest(weights: Weights, world: World) -> str:
    """Changes with any value of any tensor, but not with the files, their format, their type or the number of ranks.

    Runs store it, so its method must not change. An adapter is left out, as `Weights.fingerprint` covers all of it.
    """
    return _sum_over_ranks((_tensor_digest(*each) for each in _own_tensors(weights, world)), world)


def files_digest(folder: Path, world: World) -> str:
    """Changes with any byte of a model's weights, config or tokenizer. Runs store it, so its method must not change."""
    weights = [pattern for pattern in _WEIGHT_FILES if any(folder.glob(pattern))]
    patterns = ["config.json", *weights[:1], *TOKENIZER_FILES]
    files = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    blocks = [(path, start) for path in files for start in range(0, path.stat().st_size, _BLOCK_BYTES)]
    return _sum_over_ranks((_block_digest(*block) for block in blocks[world.rank :: world.size]), world)


def _own_tensors(weights: Weights, world: World) -> Iterator[tuple[str, Tensor]]:
    """This rank's share of the tensors, one at a time. They are dealt out by size, so all ranks read about as much."""
    table = [mapping for mapping in weights.table if not mapping.in_adapter]
    table.sort(key=lambda mapping: -math.prod(mapping.shape))
    for mapping in table[world.rank :: world.size]:
        yield from mapping.to_hf([weights.read(mapping)])
    for name in sorted(weights.carried)[world.rank :: world.size]:
        yield name, weights.read_carried(name)


def _tensor_digest(name: str, tensor: Tensor) -> bytes:
    digest = hashlib.sha256(name.encode())
    for block in tensor.reshape(-1).split(_BLOCK_VALUES):
        digest.update(_narrowest(block).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _narrowest(values: Tensor) -> Tensor:
    """The same values in a type that depends only on them: bfloat16 if that holds them exactly, and else float32."""
    if values.dtype == torch.bfloat16 or not values.is_floating_point():
        return values
    wide = values.float()
    narrow = wide.bfloat16()
    return narrow if torch.equal(narrow.float(), wide) else wide


def _block_digest(path: Path, start: int) -> bytes:
    digest = hashlib.sha256(f"{path.name}:{start}:".encode())
    with path.open("rb") as file:
        file.seek(start)
        digest.update(file.read(_BLOCK_BYTES))
    return digest.digest()


def _sum_over_ranks(digests: Iterable[bytes], world: World) -> str:
    """A sum does not depend on which rank had which part, and each rank sends only one number."""
    own = sum(int.from_bytes(digest) for digest in digests)
    total = sum(int(part, 16) for part in world.all_gather_object(f"{own:x}", str))
    return f"{total % _MODULUS:064x}"
