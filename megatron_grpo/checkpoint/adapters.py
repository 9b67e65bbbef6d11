"""A run's adapter: the one that it starts from, and PEFT's folders."""

import hashlib
import json
import zlib
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from megatron_grpo.checkpoint.disk import partial_name, staging_folder, write_whole
from megatron_grpo.checkpoint.publish import publish_model
from megatron_grpo.checkpoint.stored_weights import Weights, open_weights
from megatron_grpo.checkpoint.tensor_files import check_shape
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.adapters import ADAPTER_CONFIG, peft_config
from megatron_grpo.model.weights.mapping import ParamMapping
from megatron_grpo.model.weights.peft import ADAPTER_WEIGHTS, from_peft, peft_files, table_name, to_peft


def initial_weights(job: Job, rank: int, ranks: int) -> Weights:
    """What a job starts from: `model.path`, with LoRA also its adapter."""
    base = open_weights(job.model_folder, replace(job.architecture, lora=None), rank, ranks)
    return AdaptedWeights(base, job) if job.architecture.lora else base


class AdaptedWeights(Weights):
    """As in PEFT, a new adapter has a uniform A and a B of zeros. Each A has a seed of its own, whatever the layout."""

    def __init__(self, base: Weights, job: Job) -> None:
        super().__init__(base.folder, job.architecture)
        self._base, self._config, self._given = base, job.config, dict[str, Tensor]()
        self.form = base.form
        self.carried = base.carried
        if folder := job.config.lora.adapter:
            self._given = self._load(folder)

    def read(self, mapping: ParamMapping, rank: int = 0, ranks: int = 1) -> Tensor:
        if not mapping.in_adapter:
            return self._base.read(mapping, rank, ranks)
        return mapping.to_shard([self._tensor(*item) for item in mapping.hf_shapes.items()], rank, ranks)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._base.fingerprint().encode())
        for name in sorted(self._given):
            digest.update(self._given[name].float().contiguous().numpy().data)
        return digest.hexdigest()

    @property
    def checkpoint_format(self) -> int:
        return 2

    def write_carried(self, checkpoint: Path) -> list[Path]:
        (checkpoint / ADAPTER_CONFIG).write_text(json.dumps(peft_config(self._model, self._config.model.path)))
        return [checkpoint / ADAPTER_CONFIG]

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in self._given or "lora_B" in name:
            return self._given.get(name, torch.zeros(shape)).float()
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._config.seed}/{name}".encode()))
        return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5

    def _load(self, folder: Path) -> dict[str, Tensor]:
        """The table's tensors, from PEFT's."""
        try:
            stored = load_file(folder / ADAPTER_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise InputError(f"lora.adapter: cannot read {folder / ADAPTER_WEIGHTS}: {error}") from None
        found = {table_name(name, self._model): each for name, each in stored.items()}
        shapes = (item for mapping in self.table if mapping.in_adapter for item in mapping.hf_shapes.items())
        empty, lora = {name: torch.empty(shape, device="meta") for name, shape in shapes}, self._model.lora
        expected = to_peft(empty, self._model, stacked=bool(lora and lora.stacked))
        for name, like in expected.items():
            check_shape(folder, name, found[name].shape if name in found else None, tuple(like.shape))
        if surplus := sorted(found.keys() - expected.keys()):
            raise InputError(
                f"lora.adapter: {folder} has {surplus[0]}, which its config does not target, or cannot be adapted"
            )
        return from_peft(found, self._model)


def write_adapter(adapter: dict[str, Tensor], model: Architecture, base: str | None, target: Path) -> None:
    """Write a PEFT folder for the model `base`, from the table's tensors. `target` appears only when it is whole."""
    with staging_folder(partial_name(target), target) as partial:
        for name, content in peft_files(adapter, model, base).items():
            write_whole(partial / name, content)
        publish_model(partial, target)
