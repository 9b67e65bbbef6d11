"""Write a Hugging Face folder from a stream of tensors."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron_grpo.checkpoint.disk import flush, partial_name, replace_folder
from megatron_grpo.checkpoint.model_files import ModelFiles
from megatron_grpo.config.locate import read_json
from megatron_grpo.errors import GRPOError


def export(tensors: Iterable[tuple[str, Tensor]], files: ModelFiles, target: Path, shard_bytes: int = 2**31) -> None:
    """Hold one shard at a time. `target` appears only when it is whole."""
    partial = partial_name(target)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        dtype = _write_shards(tensors, partial, shard_bytes)
        files.write(partial)
        config = read_json(files.model / "config.json")
        config.update({key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config})
        (partial / "config.json").write_text(json.dumps(config, indent=2))
        for path in partial.rglob("*"):
            flush(path)
        replace_folder(partial, target)
    except (OSError, SafetensorError) as error:
        raise GRPOError(f"cannot write {target}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> str:
    """Returns the type of most of the weights."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    sizes: Counter[str] = Counter()
    written = 0

    def write_held() -> None:
        save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sizes.total() - written + tensor.nbytes > shard_bytes:
            write_held()
            written = sizes.total()
        held[name] = tensor.to("cpu", copy=True).contiguous()
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    write_held()

    places = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / str(number)).rename(folder / file)
        places.update(dict.fromkeys(names, file))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return sizes.most_common(1)[0][0]
