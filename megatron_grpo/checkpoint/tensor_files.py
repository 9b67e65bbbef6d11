"""A folder of safetensors files. Blockwise FP8 and MXFP4 tensors are read as the values that they stand for."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_grpo.compat.processor import release_freed_memory
from megatron_grpo.config.locate import read_json
from megatron_grpo.errors import InputError

SHARD_BYTES = 2**31
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_FP8_SCALES, _BLOCKS, _SCALES = "_scale_inv", "_blocks", "_scales"
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # OCP's Microscaling Formats. The fourth bit is the sign.


class TensorFiles:
    def __init__(self, folder: Path, quantization: dict[str, Any] | None = None) -> None:
        """`quantization` is the config's `quantization_config`."""
        self._folder, self._block = folder, (quantization or {}).get("weight_block_size")
        self._files: dict[str, Path] = {}
        self._dtypes: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of each tensor that can be read. A quantised one stands once, without its scales."""
        for path in _paths(folder):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    self._files[name], self._dtypes[name] = path, header.get_dtype()
                    self.shapes[name] = tuple(header.get_shape())
        self.quantised = {name for name in self._files if self._block and name + _FP8_SCALES in self._files}
        for name in self.quantised:
            *stack, rows, columns = self.shapes[name]
            blocks = (math.ceil(size / block) for size, block in zip((rows, columns), self._block or (), strict=True))
            self._drop_scales(name + _FP8_SCALES, (*stack, *blocks))
        for name in (name.removesuffix(_BLOCKS) for name in self._files if quantization and name.endswith(_BLOCKS)):
            experts, rows, groups, size = self.shapes.pop(name + _BLOCKS)
            self._drop_scales(name + _SCALES, (experts, rows, groups))
            self.shapes[name] = experts, groups * size * 2, rows
            self.quantised.add(name)

    def dtype(self, name: str) -> torch.dtype:
        """The type in which to store it again."""
        if name not in self.quantised and (kind := self._dtypes[name]) not in _DTYPES:
            raise InputError(f"{name} in {self._folder} is {kind}: only blockwise FP8 and MXFP4 can be dequantised")
        return torch.bfloat16 if name in self.quantised else _DTYPES[self._dtypes[name]]

    def nbytes(self, name: str) -> int:
        """When it is stored again. A type that is no float counts as 8 bytes, which is the most."""
        stored = _DTYPES.get(self._dtypes.get(name, ""), torch.int64)
        dtype = torch.bfloat16 if name in self.quantised else stored
        return math.prod(self.shapes[name]) * dtype.itemsize

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """A whole tensor, or one expert of a stack. What is dequantised comes in float32."""
        if name not in self._files:
            return _from_mxfp4(self.read(name + _BLOCKS, expert), self.read(name + _SCALES, expert))
        with _open(self._files[name]) as file:
            values = file.get_tensor(name) if expert is None else file.get_slice(name)[expert]
        if name not in self.quantised:
            return values
        return _from_blockwise(values, self.read(name + _FP8_SCALES, expert), self._block or ())

    @contextlib.contextmanager
    def sliceable(self, name: str) -> Iterator[Any]:
        """Where it can, this reads only the part that is asked for. An open file's pages count as memory in use."""
        if name in self.quantised:
            yield self.read(name)
        else:
            with _open(self._files[name]) as file:
                yield file.get_slice(name)

    def _drop_scales(self, name: str, shape: tuple[int, ...]) -> None:
        check_shape(self._folder, name, self.shapes.pop(name, None), shape)


def check_shape(folder: Path, name: str, found: Sequence[int] | None, shape: tuple[int, ...]) -> None:
    if found is None:
        raise InputError(f"the weights in {folder} lack {name}")
    if tuple(found) != shape:
        raise InputError(f"{name} in {folder} has shape {tuple(found)}, but config.json implies {shape}")


def _paths(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise InputError(f"{folder} has no {single.name} and no {index.name}: weights must be safetensors")
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the weights in {path}: {error}") from None


def _from_blockwise(values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """Each block has a factor. The last ones of each axis may be smaller."""
    factors = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float().mul_(factors[..., : values.shape[-2], : values.shape[-1]])


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[..., rows, groups, 16] bytes, low half first, and each group's exponent + 127 -> [..., 32 x groups, rows]."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])[codes]
    return values.mul_((scales.float() - 127).exp2().unsqueeze(-1)).flatten(-2).mT


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int = SHARD_BYTES) -> str:
    """Hold one file's tensors at a time. Returns the type of most of the weights."""
    files: list[WrittenFile] = []
    held: dict[str, Tensor] = {}
    held_bytes = 0
    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > shard_bytes:
            files.append(write_file(held, folder, len(files)))
            held = {}
            held_bytes = 0
        release_freed_memory()
        held[name] = tensor.to("cpu", copy=True).contiguous()
        held_bytes += tensor.nbytes
    files.append(write_file(held, folder, len(files)))
    return index_files(files, folder)


class WrittenFile(msgspec.Struct):
    """A safetensors file that still has its number for a name."""

    number: int
    names: list[str]
    bytes_by_dtype: dict[str, int]


def write_file(tensors: dict[str, Tensor], folder: Path, number: int) -> WrittenFile:
    try:
        save_file(tensors, folder / str(number), metadata={"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(str(error)) from None
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    return WrittenFile(number, list(tensors), dict(sizes))


def index_files(files: Sequence[WrittenFile], folder: Path) -> str:
    """Give all of a folder's files Hugging Face's names and index. Returns the type of most of the weights."""
    places = {}
    sizes: Counter[str] = Counter()
    for file in sorted(files, key=lambda file: file.number):
        name = f"model-{file.number + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / str(file.number)).rename(folder / name)
        places.update(dict.fromkeys(file.names, name))
        sizes.update(file.bytes_by_dtype)
    if len(files) > 1:
        index = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return sizes.most_common(1)[0][0]
