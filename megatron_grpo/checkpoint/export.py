"""Write a Hugging Face folder from a stream of tensors."""

import json
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from megatron_grpo.checkpoint.disk import flush, partial_name, staging_folder
from megatron_grpo.checkpoint.model_files import ModelFiles
from megatron_grpo.checkpoint.publish import publish_model
from megatron_grpo.checkpoint.tensor_files import SHARD_BYTES, write_shards
from megatron_grpo.config.locate import read_json


def export(
    tensors: Iterable[tuple[str, Tensor]], files: ModelFiles, target: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    """Hold one shard at a time. `target` appears only when it is whole."""
    with staging_folder(partial_name(target), target) as partial:
        finish_export(partial, write_shards(tensors, partial, shard_bytes), files, target)


def finish_export(partial: Path, dtype: str, files: ModelFiles, target: Path) -> None:
    """Add the configs and the tokenizer to a folder that has all weights, mostly in `dtype`, and rename it."""
    files.write(partial)
    config = read_json(partial / "config.json")
    for section in (config, config.get("text_config", {})):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in section})
        section.pop("quantization_config", None)
    (partial / "config.json").write_text(json.dumps(config, indent=2))
    for path in partial.rglob("*"):
        flush(path)
    publish_model(partial, target)
