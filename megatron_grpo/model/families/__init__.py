"""The model families. Each class here that names a `model_type` is one. Nothing here imports torch."""

import importlib
import pkgutil
from pathlib import Path

from megatron_grpo.config.locate import read_json
from megatron_grpo.errors import InputError
from megatron_grpo.model.families.base import FAMILIES, Architecture


def read_architecture(folder: Path) -> Architecture:
    """Read a Hugging Face `config.json`, and refuse by name what the model cannot honour."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    fields, generation = read_json(path := folder / "config.json"), folder / "generation_config.json"
    if not (family := FAMILIES.get(kind := str(fields.get("model_type")))):
        raise InputError(f"{path}: model_type is {kind!r}, and only {', '.join(sorted(FAMILIES))} are supported")
    if others := [name for name in fields.get("architectures") or [] if not name.endswith("ForCausalLM")]:
        raise InputError(f"{path}: architectures has {others[0]}, and only causal language models are supported")
    stops = [fields.get("eos_token_id"), read_json(generation).get("eos_token_id") if generation.exists() else None]
    stop_ids = tuple(sorted({i for ids in stops for i in ([ids] if isinstance(ids, int) else ids or [])}))
    try:
        return family(stop_ids=stop_ids, **family.read(fields))
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
