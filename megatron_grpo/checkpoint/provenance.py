"""What training has put into a model or an adapter, recorded in its own files, so that copies know it too.

A model names the adapters that are merged into it, and an adapter those that it went on from. With that, no update is
applied twice.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_grpo.config.locate import read_json
from megatron_grpo.config.yaml_text import read_yaml
from megatron_grpo.errors import InputError
from megatron_grpo.families import Architecture
from megatron_grpo.model.weights.peft import ADAPTER_WEIGHTS, ANCESTORS, peft_tensors

PROVENANCE_KEY = "megatron_grpo"


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry in a model's config.json, where transformers keeps it when it loads and saves the model."""

    merged_adapters: frozenset[str] = frozenset()
    """The digest of each adapter whose update the weights have."""
    stochastic_rounding: bool = False
    """The weights are float32, with an update that rounding to the nearest bfloat16 might undo."""

    def as_json(self) -> dict[str, object]:
        return {"merged_adapters": sorted(self.merged_adapters), "stochastic_rounding": self.stochastic_rounding}


def read_provenance(folder: Path) -> Provenance:
    """The provenance of a Hugging Face folder or a checkpoint."""
    config = folder / "config.json"
    fields = read_json(config) if config.exists() else {}  # Megatron-LM's checkpoints have no config.
    if PROVENANCE_KEY not in fields:
        return _unrecorded_provenance(folder)
    try:
        return msgspec.convert(fields[PROVENANCE_KEY], Provenance)
    except msgspec.ValidationError as error:
        raise InputError(f"{config} has a {PROVENANCE_KEY} entry that no run wrote: {error}") from None


def merged_provenance(
    base: Provenance,
    adapter: dict[str, Tensor],
    tower: dict[str, Tensor],
    ancestors: frozenset[str],
    model: Architecture,
) -> Provenance:
    """The provenance of the float32 sum of a base and an adapter, given as the table's tensors and a tower's."""
    digest = adapter_digest(peft_tensors(adapter, tower, model))
    return Provenance(base.merged_adapters | ancestors | {digest}, stochastic_rounding=True)


def adapter_digest(tensors: Mapping[str, Tensor]) -> str:
    """A digest of the tensors of a PEFT file. It is the same for an adapter in float32 and its copy in bfloat16."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        bits = tensors[name].bfloat16().contiguous().view(torch.int16)  # NumPy has no bfloat16.
        digest.update(bits.numpy().data)
    return digest.hexdigest()


def read_adapter(folder: Path) -> tuple[dict[str, Tensor], frozenset[str]]:
    """The tensors of a PEFT folder, and the digests of the adapters that it went on from."""
    path = folder / ADAPTER_WEIGHTS
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        ancestors = json.loads(metadata.get(ANCESTORS, "[]"))
        return tensors, frozenset(ancestors)
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"lora.adapter: cannot read {path}: {error}") from None


def lineage(folder: str | Path | None) -> frozenset[str]:
    """The digests of the adapter in a folder and of those that it went on from. Empty if it is not there."""
    if folder is None or not Path(folder, ADAPTER_WEIGHTS).is_file():
        return frozenset()
    tensors, ancestors = read_adapter(Path(folder))
    return ancestors | {adapter_digest(tensors)}


def _unrecorded_provenance(folder: Path) -> Provenance:
    """Earlier releases recorded none. While a merged `hf/` lies in its run's folder, the files beside it tell."""
    folder = folder.resolve()
    run = folder.parent
    is_in_lora_run = folder.name == "hf" and (run / "adapter").is_dir() and (run / "config.yaml").is_file()
    if not is_in_lora_run:
        return Provenance()

    lora = read_yaml(run / "config.yaml").get("lora") or {}
    if not (lora.get("r") or lora.get("adapter")):
        return Provenance()
    merged_adapters = lineage(run / "adapter") | lineage(lora.get("adapter"))
    return Provenance(merged_adapters, stochastic_rounding=True)
