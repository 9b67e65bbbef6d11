"""From a YAML file and `--section.key value` words to a `Config`."""

import copy
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from megatron_grpo.config.advice import advice
from megatron_grpo.config.base import is_section
from megatron_grpo.config.data import names_function
from megatron_grpo.config.overrides import override_pairs, override_value
from megatron_grpo.config.redaction import redacted
from megatron_grpo.config.schema import Config
from megatron_grpo.config.yaml_text import read_yaml
from megatron_grpo.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LENGTHS = {"max_steps", "num_train_epochs"}  # One on the command line replaces the other in the file.
_FILE_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".model")


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read settings from a file or a mapping, apply command-line words, and check each value."""
    if isinstance(source, Mapping):
        settings = _anchor(copy.deepcopy(dict(source)), Path.cwd())
    else:
        path = Path(source).expanduser().absolute()
        settings = _anchor(read_yaml(path), path.parent)
    # A section whose keys are all commented out is null in YAML.
    settings = {key: value for key, value in settings.items() if value is not None or key not in Config.model_fields}
    settings.setdefault("output_dir", str(Config.model_fields["output_dir"].default.absolute()))
    settings.setdefault("model", {})
    given = list(override_pairs(overrides))
    if any(key in _LENGTHS and text != "null" for key, text in given):
        settings = {key: value for key, value in settings.items() if key not in _LENGTHS}
    for key, text in given:
        _assign(settings, key, _anchor(override_value(key, text), Path.cwd(), key))
        _forget_choice(settings, key)
    settings = {key: value for key, value in settings.items() if value is not None or key not in _LENGTHS}
    if settings.keys() >= _LENGTHS:
        raise InputError("max_steps and num_train_epochs are both set: keep one")
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise InputError("\n".join(_explain(found) for found in error.errors())) from None


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    return {key for key, _ in override_pairs(overrides)}


def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Every dotted key, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if is_section(kind):
                yield from all_keys(kind, f"{prefix}{name}.")


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    node: Any = settings
    *parents, last = key.split(".")
    try:
        for part in parents:
            node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError, AttributeError):
        raise InputError(f"--{key} names no setting. Entries of a list go by number: --rewards.0.weight") from None


def _forget_choice(settings: dict[str, Any], key: str) -> None:
    """A setting on the command line is the user's, even if `parallel.auto` once chose the same value."""
    parallel = settings.get("parallel")
    if isinstance(parallel, dict) and isinstance(parallel.get("chosen"), dict):
        parallel["chosen"].pop(key, None)


def _anchor(value: Any, base: Path, key: str = "") -> Any:
    """Make the paths among these settings absolute."""
    if "kwargs" in key:
        return value
    if isinstance(value, Mapping):
        return {name: _anchor(item, base, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_anchor(item, base, key) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text, name = str(value), key.rpartition(".")[2]
    if name == "model" and key.lstrip(".").startswith("rewards"):
        return anchored_path(text, base)
    if name == "command":  # Only the words that are files, with links kept: a virtual environment's python is one.
        file = base / os.path.expanduser(text)
        return os.path.abspath(file) if {".", "/"} & set(text) and os.path.isfile(file) else text
    in_module = names_function(text) and ".py:" not in text and not os.path.exists(base / text)
    if name == "path" and key.lstrip(".").startswith(("data", "eval")) and in_module:
        return text
    if name in ("output_dir", "replay", "adapter", "path", "tokenizer"):
        return anchored_path(text, base, may_be_hub_name=name in ("path", "tokenizer"))
    if (name.endswith("function") or name in ("rewards", "agent", "factory", "tools")) and ".py:" in text:
        return os.path.normpath(base.resolve() / os.path.expanduser(text))
    return value


def anchored_path(text: str, base: Path, may_be_hub_name: bool = True) -> str:
    """An absolute path, or a hub name as it is."""
    hub_name = _HUB_NAME.fullmatch(text) and not text.endswith(_FILE_ENDINGS) and not (base / text).exists()
    return text if may_be_hub_name and hub_name else os.path.realpath(base / os.path.expanduser(text))


def _explain(found: Any) -> str:
    key = ".".join(map(str, found["loc"]))
    if found["type"] == "missing":
        return f"{key} is required"
    if found["type"] != "extra_forbidden":
        problem = found["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if key.startswith("environment.mcp_servers"):  # In a value of the wrong shape, a key could be anywhere.
            return f"{key}: {problem}"
        value = redacted(found["input"], key.rpartition(".")[2])
        return f"{key} is {value!r:.200}: {problem}"
    wanted = ".".join(part for part in found["loc"] if isinstance(part, str))
    return "\n".join(advice(wanted, found["input"], list(all_keys())))
