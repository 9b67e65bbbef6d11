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
from megatron_grpo.config.locate import CONFIG_FILES, TOKENIZER_FILES, read_json
from megatron_grpo.data.tokenizer import sentencepiece_config
from megatron_grpo.errors import GRPOError

SHARD_BYTES = 2**31


def copy_model_files(model: Path, tokenizer: Path, target: Path) -> list[Path]:
    """Copy the configs, the tokenizer and the chat templates. Returns the copies."""
    files = {name: model / name for name in CONFIG_FILES}
    copies = []
    if tokenizer.is_file():
        files["tokenizer.model"] = tokenizer
        copies.append(target / "tokenizer_config.json")
        copies[0].write_text(json.dumps(sentencepiece_config(tokenizer), indent=2))
    else:
        files |= {str(path.relative_to(tokenizer)): path for glob in TOKENIZER_FILES for path in tokenizer.glob(glob)}
    for name, path in files.items():
        if path.is_file():
            (target / name).parent.mkdir(exist_ok=True)
            copies.append(shutil.copyfile(path, target / name))
    return copies


def export(
    tensors: Iterable[tuple[str, Tensor]], model: Path, tokenizer: Path, target: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    """Hold one shard at a time. `target` appears only when it is whole, with `model`'s configs."""
    partial = partial_name(target)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        dtype = _write_shards(tensors, partial, shard_bytes)
        copy_model_files(model, tokenizer, partial)
        config = read_json(model / "config.json")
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
