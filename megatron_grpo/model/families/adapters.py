"""Which linear layers a LoRA adapts, under PEFT's names, and the config that PEFT reads."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_grpo.config.locate import read_json
from megatron_grpo.config.model import LoraConfig
from megatron_grpo.errors import InputError
from megatron_grpo.model.families.base import Architecture, Lora
from megatron_grpo.model.families.parts.base import LayerTensor
from megatron_grpo.model.families.parts.mlp import Experts

ADAPTER_CONFIG = "adapter_config.json"
_LINEAR = re.compile(r"\.(linear_\w+|q_down|kv_down|gates)\.weight$")
_EXPERT = re.compile(r"\.experts\.\d+\.")
# PEFT's variants, each of which computes something else.
_VARIANTS = (
    "use_dora lora_bias fan_in_fan_out rank_pattern alpha_pattern modules_to_save target_parameters layer_replication "
    "layers_to_transform exclude_modules trainable_token_indices alora_invocation_tokens use_qalora use_bdlora"
)


def linear_modules(model: Architecture, layer: int) -> Iterator[tuple[LayerTensor, list[str]]]:
    """Each of a layer's linear weights that can be adapted, with the name of the module that holds each part.

    Routers and gpt-oss's experts are no linear modules in transformers, so PEFT's `target_modules` cannot name them.
    """
    mlp = model.layout[layer].mlp
    fusions = model.layout[layer].attention.fusions(model.hidden, False)
    whole = {part: fusion.name for fusion in fusions for part in fusion.parts}
    for row in model.layer_tensors(layer):
        if _LINEAR.search(row.key) and not (row.expert is not None and isinstance(mlp, Experts) and mlp.biased):
            yield row, [f"model.layers.{layer}.{whole.get(n, n)}".removesuffix(".weight") for n in row.hf_shapes]


def is_target(lora: Lora, module: str) -> bool:
    """As in PEFT, but a layer's experts are all adapted or none."""
    module = _EXPERT.sub(".experts.0.", module)
    if isinstance(lora.targets, str):
        return bool(re.fullmatch(lora.targets, module))
    return f".{module}".endswith(tuple(f".{name}" for name in lora.targets))


def with_lora(model: Architecture, settings: LoraConfig) -> Architecture:
    if not settings.active:
        return model
    given = _adapters_settings(settings) if settings.adapter else settings
    modules = {
        name for n in range(model.layers) for row, names in linear_modules(model, n) if not row.expert for name in names
    }
    kinds, targets = sorted({name.rpartition(".")[2] for name in modules}), given.target_modules
    if targets in ("all-linear", ["all-linear"]):
        targets = kinds
    elif isinstance(targets, str) and targets.isidentifier():
        targets = [targets]
    chosen = targets if isinstance(targets, str) else tuple(sorted(targets))
    lora = Lora(given.r or 0, given.lora_alpha, given.use_rslora, chosen)
    # An adapter's config may name modules that this model lacks. Its weights are checked instead.
    for each in [chosen] if settings.adapter or isinstance(chosen, str) or not chosen else [(name,) for name in chosen]:
        try:
            found = any(is_target(lora._replace(targets=each), name) for name in modules)
        except re.error as error:
            raise InputError(f"lora.target_modules is {each!r}, which is no regular expression: {error}") from None
        if not found:
            named = each if isinstance(each, str) else ", ".join(each)
            raise InputError(f"lora.target_modules has {named!r}, but the linear layers are {', '.join(kinds)}")
    return replace(model, lora=lora)


def peft_config(model: Architecture, base: str | None = None) -> dict[str, Any]:
    """The content of `adapter_config.json`."""
    lora = model.lora
    assert lora
    # PEFT joins an expert's first two adapters into one of twice the rank, which would change rsLoRA's factor.
    alpha, rslora = (lora.scale * lora.rank, False) if model.experts and lora.rslora else (lora.alpha, lora.rslora)
    targets = lora.targets if isinstance(lora.targets, str) else list(lora.targets)
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    return fields | {"r": lora.rank, "lora_alpha": alpha, "use_rslora": rslora, "target_modules": targets}


def _adapters_settings(settings: LoraConfig) -> LoraConfig:
    assert settings.adapter
    fields = {"r": 8} | read_json(path := settings.adapter / ADAPTER_CONFIG)
    if fields.get("peft_type") != "LORA":
        raise InputError(f"{path}: peft_type is {fields.get('peft_type')!r}, and only LORA is supported")
    for name, value in {**{name: fields.get(name) for name in _VARIANTS.split()}, "bias": fields.get("bias")}.items():
        if value and value != "none":
            raise InputError(f"{path}: {name} is {value!r}, and only plain LoRA is supported")
    try:
        found = LoraConfig.model_validate({name: fields[name] for name in LoraConfig.model_fields if name in fields})
    except ValueError as error:
        raise InputError(f"{path} cannot be used: {error}") from None
    for name, value in settings.model_dump(exclude_defaults=True, exclude={"adapter"}).items():
        theirs = getattr(found, name)
        if (sorted(value) != sorted(theirs)) if isinstance(value, list) else value != theirs:
            raise InputError(f"lora.{name} is {value!r}, but lora.adapter has {theirs!r}: remove the setting")
    return found
