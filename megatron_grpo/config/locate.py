"""Find the folders and files that `model.path` and `model.tokenizer` name."""

import json
from pathlib import Path
from typing import Any

from megatron_grpo.config.hub import download
from megatron_grpo.errors import InputError

# As in Megatron-LM, this file names a folder's latest checkpoint: by its step, or as `release` if it was converted.
TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"

CONFIG_FILES = ("config.json", "generation_config.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
"""Either says how images are prepared. The second is the older form."""
# What a vision tower needs, and a model's own code. Exports keep them, and nothing here runs them.
CARRIED_FILES = ("*processor_config.json", "configuration_*.py", "modeling_*.py")
_TEMPLATE_FILES = ("chat_template*", "additional_chat_templates/*")
_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "merges.txt", "spm.model", "tiktoken.model", "*_tokens*.json")
TOKENIZER_FILES = ("tokenizer*", "tokenization_*.py", *_VOCABULARY_FILES, *_TEMPLATE_FILES)


def iteration_name(step: int) -> str:
    """The name of a step's checkpoint folder."""
    return f"iter_{step:07}"


def tracked_checkpoint(root: Path) -> str | None:
    """What the tracker file in `root` says, if there is one."""
    tracker = root / TRACKER
    if not tracker.is_file():
        return None
    return tracker.read_text("ascii", "replace").strip()


def checkpoint_folder(path: Path) -> Path:
    """The latest checkpoint, if `path` is a folder of checkpoints or a run that has one. Else `path` itself."""
    for root in (path, path / "checkpoints"):
        latest = tracked_checkpoint(root)
        if latest is None:
            continue
        if latest == RELEASE:
            return root / RELEASE
        if not latest.isdecimal():
            raise InputError(f"{root / TRACKER} names no checkpoint: give the folder of one")
        return root / iteration_name(int(latest))
    return path


def model_folder(path: str, weights: bool = True, key: str = "model.path", revision: str | None = None) -> Path:
    """The local folder with the model's config.json. `key` is the setting that an error names.

    A `path` that is not absolute is a hub name. That model is downloaded: without `weights`, only its configs.
    """
    if not Path(path).is_absolute():
        files = list(CONFIG_FILES)
        if weights:
            files += ["model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, *CARRIED_FILES]
        return download(key, path, revision, files)

    folder = checkpoint_folder(Path(path))
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}: {folder} is not a folder with a config.json")
    return folder


def tokenizer_path(path: str | None, model: Path) -> Path:
    """A folder of Hugging Face's tokenizer files, or a bare SentencePiece model. Without `path`, that of `model`."""
    if path is None:
        source = model
    elif not Path(path).is_absolute():
        source = download("model.tokenizer", path, None, ["config.json", *TOKENIZER_FILES])
    else:
        source = Path(path)
        if not source.exists():
            raise InputError(f"model.tokenizer: {path} does not exist")

    tokenizer_files = [file.name for file in source.glob("tokenizer*")]
    if tokenizer_files == ["tokenizer.model"]:
        return source / "tokenizer.model"
    return source


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an `InputError` that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content
