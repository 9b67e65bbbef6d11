"""What a script's processor, for a model that reads images, means for the run's tokenizer and settings."""

import copy
import json
from typing import Any

import transformers

from megatron_grpo.compat.torchvision_ops import declare_missing_operators
from megatron_grpo.errors import InputError


def has_tower(config: Any) -> bool:
    """Whether transformers' config is that of a model which reads images."""
    return getattr(config, "vision_config", None) is not None


def is_processor(processing_class: Any) -> bool:
    return hasattr(processing_class, "image_processor")


def tokenizer_of(processing_class: Any) -> Any:
    """The tokenizer itself, or a processor's. That then has the processor's chat template, which TRL would use."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if processing_class.chat_template and processing_class.chat_template != tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = processing_class.chat_template
    return tokenizer


def load_processor(name: str, revision: str | None, **options: Any) -> Any:
    """The processor of the model of this name, or None if it has none."""
    declare_missing_operators()
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            name, revision=revision, trust_remote_code=False, **options
        )
    except (OSError, ValueError):
        return None
    return processor if is_processor(processor) else None


def changed_options(processor: Any, name: str, revision: str | None) -> dict[str, Any]:
    """The `model.image_processor_kwargs` that make the named model's own processor prepare images as this one does."""
    own = load_processor(name, revision)
    if own is None:
        raise InputError(f"processing_class is a processor, but {name} has none of its own: save it there")

    wanted = _options(processor)
    published = _options(own)
    changed = {key: value for key, value in wanted.items() if value != published.get(key)}
    if not changed:
        return {}

    reached = _options(load_processor(name, revision, **copy.deepcopy(changed)) or own)
    for key, value in wanted.items():
        if key in published and reached.get(key) != value:
            raise InputError(
                f"processing_class has {key}={value!r}, which would become {reached.get(key)!r} in the run: "
                "give its options to from_pretrained, and do not change them afterwards"
            )
    return changed


def _options(processor: Any) -> dict[str, Any]:
    """The values that decide how it prepares images, as JSON has them."""
    options: dict[str, Any] = json.loads(processor.image_processor.to_json_string())
    options.pop("processor_class", None)
    return options
