"""Between transformers' and PEFT's objects, which a script holds, and folders, which the ranks read."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import transformers

from megatron_grpo.checkpoint.disk import partial_name, replace_folder, staging_folder
from megatron_grpo.config.locate import CONFIG_FILES, model_folder, read_json
from megatron_grpo.errors import InputError

_LORA = ("r", "lora_alpha", "target_modules", "target_parameters", "use_rslora")
_LORA_LABELS = ("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode")


def is_peft(model: Any) -> bool:
    return hasattr(model, "active_peft_config")


def check_lora(config: Any, disable_dropout: bool) -> None:
    """What holds for a new adapter and for one that a PeftModel has. The run checks the rest of the latter."""
    import peft

    if type(config) is not peft.LoraConfig:
        raise InputError(f"peft_config is a {type(config).__name__}, and only a LoraConfig is supported")
    if config.lora_dropout and not disable_dropout:
        raise InputError(f"lora_dropout={config.lora_dropout} is not supported: set it to 0, or disable_dropout=True")


def lora_settings(config: Any, model_type: str) -> dict[str, Any]:
    """The section `lora`, for a new adapter. Whatever else differs from PEFT's defaults is refused."""
    import peft

    plain, known = peft.LoraConfig(), (*_LORA, *_LORA_LABELS, "lora_dropout")
    for name in (field.name for field in dataclasses.fields(plain) if field.name not in known):
        if (value := getattr(config, name)) != (default := getattr(plain, name)) and (value or default):
            raise InputError(f"peft_config has {name}={value!r}, and only plain LoRA is supported")
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type)
    targets = usual if config.target_modules is None else config.target_modules
    if not (targets or config.target_parameters):
        raise InputError(f"peft_config needs target_modules, as PEFT has no default for {model_type}")
    named = {"target_modules": targets if isinstance(targets, str) else sorted(targets or ())}
    named["target_parameters"] = sorted(config.target_parameters or ())
    return {name: getattr(config, name) for name in _LORA} | named


def check_object(model: Any, gets_adapter: bool) -> None:
    """Refuse a model object of which TRL would train other weights than the ranks do."""
    if not (isinstance(model, transformers.PreTrainedModel) or is_peft(model)):
        raise InputError(f"model is a {type(model).__name__}: give a name, a folder, a PreTrainedModel or a PeftModel")
    if getattr(model, "is_quantized", False):
        raise InputError("the model object is quantised: give its name, or load it without quantisation")
    if is_peft(model) and (gets_adapter or len(model.peft_config) > 1):
        raise InputError("a PeftModel must have one adapter and no peft_config beside it: merge the others first")
    for name, parameter in () if gets_adapter else model.named_parameters():
        if parameter.requires_grad != (trained := "lora_" in name or not is_peft(model)):
            fixed = "all of a model's weights are trained, or all of its adapter's"
            raise InputError(f"{name} has requires_grad={not trained}, but {fixed}")


def write_policy(model: Any, tokenizer: Any, target: Path) -> None:
    """The ranks train no embedding for the config's `pad_token_id`, so it must name the object's own `padding_idx`.

    A script often sets that id after loading, which in transformers leaves the embedding as it is.
    """
    embedding = model.get_input_embeddings()
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    config.pad_token_id = getattr(embedding, "base_layer", embedding).padding_idx
    try:
        write_model(model, tokenizer, target)
    finally:
        config.pad_token_id = pad_id


def write_model(model: Any, tokenizer: Any, target: Path) -> None:
    """A PeftModel's adapter goes to `adapter/` inside, and the model beneath it to `target` itself."""
    with staging_folder(partial_name(target), target) as partial:
        weights = None
        if is_peft(model):
            model.save_pretrained(partial / "adapter", save_embedding_layers=False)
            for file in list(partial.glob("adapter/*/*")):  # An adapter with a name is saved in a folder of that name.
                file.rename(partial / "adapter" / file.name)
            model = model.get_base_model()
            weights = {k.replace(".base_layer.", "."): v for k, v in model.state_dict().items() if "lora_" not in k}
        model.save_pretrained(partial, state_dict=weights)
        tokenizer.save_pretrained(partial)
        replace_folder(partial, target)


def end_of_turn(tokenizer: Any) -> int | None:
    """The added token with which the chat template closes the assistant's last message, if it has one."""
    marker = "the whole answer"
    messages = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": marker}]
    _, found, ending = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(marker)
    ids = tokenizer.encode(ending.rstrip(), add_special_tokens=False) if found else []
    return ids[-1] if ids and ids[-1] in tokenizer.added_tokens_decoder else None


def with_end_token(path: str, revision: str | None, token: int, target: Path) -> str:
    """`path` if that model stops at `token`. Else `target`, as links to its files with a config that does."""
    config, generation = (model_folder(path, False, revision=revision) / name for name in CONFIG_FILES)
    fields = read_json(generation if generation.exists() else config)
    ends = fields.get("eos_token_id")
    if token in (ends := [ends] if isinstance(ends, int) else ends or []):
        return path
    with staging_folder(partial_name(target), target) as partial:
        for file in model_folder(path, revision=revision).iterdir():
            if file.name != generation.name:
                (partial / file.name).symlink_to(file)
        kept = fields if generation.exists() else {}
        (partial / generation.name).write_text(json.dumps(kept | {"eos_token_id": [*ends, token]}))
        replace_folder(partial, target)
    return str(target)


def load_trained(model: Any, run: Path) -> Any:
    """Put a run's result into the object that it started from. Returns that, in a PeftModel if it has an adapter."""
    if not (run / "adapter").exists():
        model.load_state_dict(type(model).from_pretrained(run / "hf", dtype=model.dtype).state_dict())
        return model
    import peft

    if not is_peft(model):
        return peft.PeftModel.from_pretrained(model, run / "adapter", is_trainable=True)
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(run / "adapter")), model.active_adapter)
    return model
