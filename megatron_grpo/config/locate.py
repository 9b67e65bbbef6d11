"""Find the folders and files that `model.path` and `model.tokenizer` name."""

import json
from pathlib import Path
from typing import Any

from megatron_grpo.config.hub import download
from megatron_grpo.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
CONFIG_FILES = ("config.json", "generation_config.json")
# What a vision tower needs, and a model's own code. Exports keep them, and nothing here runs them.
CARRIED_FILES = ("*processor_config.json", "configuration_*.py", "modeling_*.py")
_TEMPLATE_FILES = ("chat_template*", "additional_chat_templates/*")
_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "merges.txt", "spm.model", "tiktoken.model", "*_tokens*.json")
TOKENIZER_FILES = ("tokenizer*", "tokenization_*.py", *_VOCABULARY_FILES, *_TEMPLATE_FILES)


def iteration_name(step: int) -> str:
    return f"iter_{step:07}"


def tracked_checkpoint(root: Path) -> str | None:
    """What the tracker file says, if there is one."""
    return (root / TRACKER).read_text("ascii", "replace").strip() if (root / TRACKER).is_file() else None


def checkpoint_folder(path: Path) -> Path:
    """The checkpoint that the tracker file of `path`, or of a run's `checkpoints` there, names. Else `path`."""
    for root in (path, path / "checkpoints"):
        if (latest := tracked_checkpoint(root)) is not None:
            if latest != RELEASE and not latest.isdecimal():
                raise InputError(f"{root / TRACKER} names no checkpoint: give the folder of one")
            return root / (RELEASE if latest == RELEASE else iteration_name(int(latest)))
    return path


def model_folder(path: str, weights: bool = True, key: str = "model.path", revision: str | None = None) -> Path:
    """The local folder with the model's config.json. A hub model is downloaded: without `weights`, only its configs."""
    if not Path(path).is_absolute():
        more = ["model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, *CARRIED_FILES]
        return download(key, path, revision, [*CONFIG_FILES, *more * weights])
    folder = checkpoint_folder(Path(path))
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}: {folder} is not a folder with a config.json")
    return folder


def tokenizer_path(path: str | None, model: Path) -> Path:
    """A folder of Hugging Face's tokenizer files, or a bare SentencePiece model."""
    if path is None:
        source = model
    elif not Path(path).is_absolute():
        source = download("model.tokenizer", path, None, ["config.json", *TOKENIZER_FILES])
    elif not (source := Path(path)).exists():
        raise InputError(f"model.tokenizer: {path} does not exist")
    bare = [file.name for file in source.glob("tokenizer*")] == ["tokenizer.model"]
    return source / "tokenizer.model" if bare else source


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content
