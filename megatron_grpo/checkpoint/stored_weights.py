"""Stored weights, in Hugging Face's format or megatron-core's, read one parameter's shard at a time."""

import abc
import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_grpo.checkpoint.folder import MANIFEST, DamagedError, check_files, read_manifest
from megatron_grpo.checkpoint.tensors import INDEX, TensorReader
from megatron_grpo.config.locate import read_json
from megatron_grpo.errors import InputError
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.weights.mapping import EMBEDDING, OUTPUT, ParamMapping, param_mappings

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Weights(abc.ABC):
    def __init__(self, folder: Path, model: Architecture) -> None:
        self.folder, self.table = folder, param_mappings(model, 1)

    @abc.abstractmethod
    def read(self, mapping: ParamMapping, rank: int = 0, ranks: int = 1) -> Tensor:
        """One tensor rank's shard, with padding."""

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under Hugging Face's names."""
        for mapping in self.table:
            yield from mapping.to_hf([self.read(mapping)])

    def fingerprint(self) -> str:
        """Tells models of one shape apart, whatever their path, format or files. Runs store it: it must not change."""
        digest = hashlib.sha256()
        for mapping in self.table:
            if mapping.index == (0,) or mapping.key.startswith("decoder.final"):
                digest.update(self.read(mapping).float().numpy().data)
        return digest.hexdigest()


def open_weights(folder: Path, model: Architecture, rank: int = 0, ranks: int = 1) -> Weights:
    """Each of `ranks` checks its share of a checkpoint's files."""
    if (folder / MANIFEST).exists() and (folder / "metadata.json").exists():
        check_files(folder, read_manifest(folder), rank, ranks)
    return MegatronWeights(folder, model) if (folder / INDEX).exists() else HuggingFaceWeights(folder, model)


class HuggingFaceWeights(Weights):
    def __init__(self, folder: Path, model: Architecture) -> None:
        super().__init__(folder, model)
        self._files: dict[str, Path] = {}
        self._dtypes: dict[str, str] = {}
        shapes = {}
        for path in self._paths():
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    self._files[name], self._dtypes[name], shapes[name] = path, stored.get_dtype(), stored.get_shape()
        self._check(shapes)

    def read(self, mapping: ParamMapping, rank: int = 0, ranks: int = 1) -> Tensor:
        # Opened for each parameter: the pages of a file that stays open count as this process's memory.
        with contextlib.ExitStack() as stack:
            slices = [stack.enter_context(self._open(self._files[name])).get_slice(name) for name in mapping.hf_shapes]
            return mapping.to_shard(slices, rank, ranks)

    def dtype(self, key: str) -> torch.dtype:
        """A type that holds all the tensors that a checkpoint stacks under `key`."""
        names = {self._dtypes[name] for mapping in self.table if mapping.key == key for name in mapping.hf_shapes}
        return functools.reduce(torch.promote_types, (_DTYPES[name] for name in names))

    def _paths(self) -> list[Path]:
        single, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if single.exists():
            return [single]
        if not index.exists():
            raise InputError(f"{self.folder} has no {single.name} and no {index.name}: weights must be safetensors")
        return [self.folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read the weights in {path}: {error}") from None

    def _check(self, shapes: dict[str, list[int]]) -> None:
        expected = {name: shape for mapping in self.table for name, shape in mapping.hf_shapes.items()}
        for name, shape in expected.items():
            _check_shape(self.folder, name, shapes.get(name), shape)
            if (dtype := self._dtypes[name]) not in _DTYPES:
                raise InputError(f"{name} in {self.folder} is {dtype}: quantised weights cannot be trained")
        for name in sorted(shapes.keys() - expected.keys()):
            if name == "lm_head.weight":
                as_embedding = replace(self.table[0], hf_shapes={name: tuple(shapes[name])})
                if not torch.equal(self.read(as_embedding), self.read(self.table[0])):
                    raise InputError(f"{self.folder}: tie_word_embeddings is true, but {name} is not the embedding")
            elif not name.endswith("rotary_emb.inv_freq"):
                raise _surplus(self.folder, name)


class MegatronWeights(Weights):
    def __init__(self, folder: Path, model: Architecture) -> None:
        super().__init__(folder, model)
        self._reader = TensorReader(folder)
        expected = {mapping.key: mapping.stack + mapping.shape for mapping in self.table}
        for key, shape in expected.items():
            found = list(self._reader.stored[key].size) if key in self._reader.stored else None
            if found and key in (EMBEDDING, OUTPUT):  # Megatron-LM stores the padding too.
                found[0] = min(found[0], model.vocab)
            _check_shape(folder, key, found, shape)
        for key in self._reader.stored.keys() - expected.keys():
            if key.startswith(("embedding.", "decoder.", "output_layer.")):
                raise _surplus(folder, key)

    def has(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self._reader.stored)

    def read(self, mapping: ParamMapping, rank: int = 0, ranks: int = 1, prefix: str = "") -> Tensor:
        """`prefix` names another set of tensors with the shapes of the trained weights."""
        prefix *= mapping.trained
        if (stored := self._reader.stored.get(prefix + mapping.key)) is None:
            raise DamagedError(f"{self.folder} lacks {prefix + mapping.key}")
        shard = torch.zeros(mapping.shard_shape(ranks), dtype=stored.properties.dtype)
        self.fill(mapping, shard.view(-1), rank, ranks, 0, prefix)
        return shard

    def fill(self, mapping: ParamMapping, flat: Tensor, rank: int, ranks: int, start: int, prefix: str) -> None:
        """Read a range of a flattened shard."""
        for chunk in mapping.chunks(flat, rank, ranks, start, prefix):
            self._reader.fill(chunk, len(mapping.stack))


def _check_shape(folder: Path, name: str, found: list[int] | None, shape: tuple[int, ...]) -> None:
    if found is None:
        raise InputError(f"the weights in {folder} lack {name}")
    if tuple(found) != shape:
        raise InputError(f"{name} in {folder} has shape {tuple(found)}, but config.json implies {shape}")


def _surplus(folder: Path, name: str) -> InputError:
    return InputError(f"the weights in {folder} have {name}, for which config.json has no place")
