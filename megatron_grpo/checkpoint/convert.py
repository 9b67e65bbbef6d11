"""Between Hugging Face's format and megatron-core's, in one process, a tensor at a time."""

from pathlib import Path

import torch
from torch import Tensor

from megatron_grpo.checkpoint import disk, folder
from megatron_grpo.checkpoint.adapters import write_adapter
from megatron_grpo.checkpoint.export import export
from megatron_grpo.checkpoint.model_files import ModelFiles
from megatron_grpo.checkpoint.stored_weights import HuggingFaceWeights, MegatronWeights, open_weights
from megatron_grpo.checkpoint.tensors import write_tensors
from megatron_grpo.config.locate import RELEASE, read_json
from megatron_grpo.errors import InputError
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.adapters import ADAPTER_CONFIG
from megatron_grpo.model.weights.mapping import CheckpointChunk


def to_hugging_face(source: Path, files: Path, model: Architecture, target: Path, shard_bytes: int) -> None:
    """`files` is the folder with the configs and the tokenizer. A checkpoint of an adapter gives a PEFT folder."""
    weights = open_weights(source, model)
    if not isinstance(weights, MegatronWeights):
        raise InputError(f"{source} is already in Hugging Face's format")
    if model.lora:
        base = read_json(source / ADAPTER_CONFIG)["base_model_name_or_path"]
        write_adapter(dict(weights.stream()), model, base, target)
        return
    export(weights.for_export(weights.stream()), ModelFiles(files, files), target, shard_bytes)


def to_megatron(source: Path, model: Architecture, target: Path) -> None:
    """The checkpoint is `release`, as Megatron-LM names one that no run wrote."""
    weights = open_weights(source, model)
    if not isinstance(weights, HuggingFaceWeights):
        raise InputError(f"{source} is already in Megatron's format")
    dtypes = weights.dtypes()
    chunks: list[CheckpointChunk] = []
    for mapping in weights.table:
        chunks += mapping.chunks(torch.empty(mapping.shape, dtype=dtypes[mapping.key], device="meta").view(-1), 0, 1)

    def fetch(number: int) -> Tensor:
        mapping, like = weights.table[number], chunks[number].tensor
        return weights.read(mapping)[: mapping.shape[0]].to(like.dtype).view(like.shape)

    with disk.staging_folder(disk.partial_name(target / RELEASE), target) as partial:
        files = [*ModelFiles(source, source).write(partial), *weights.write_carried(partial)]
        files += write_tensors(partial, 0, chunks, fetch=fetch)
        manifest = folder.Manifest(weights.checkpoint_format, 0, None, folder.seal_files(partial, files))
        folder.commit(partial, target / RELEASE, manifest, RELEASE)
