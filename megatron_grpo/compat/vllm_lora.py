"""What vLLM needs to hold an adapter beside a base that the weight sync replaces."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


def prepare_for_adapter(wrapped: list[str]) -> None:
    """Call before an engine is built that gives these modules an adapter."""
    from vllm.model_executor.layers.fused_moe import config, layer
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    # With any adapter, the experts would get kernels that can add one. A CPU has none, and a GPU has faster ones.
    adapted = {"is_lora_enabled": "experts" in wrapped}
    vars(layer)["FusedMoEConfig"] = lambda **fields: config.FusedMoEConfig(**fields | adapted)
    # Blackwell's own kernel needs its weights shuffled, which a reload of adapted experts leaves out.
    unquantized._trtllm_bf16_lora_supported = lambda moe_config: False
    _wrap_aliases()
    _reload_unwrapped()


@functools.cache
def _wrap_aliases() -> None:
    """A router and a shared expert's gate are called under a second name, where vLLM may leave out their adapter."""
    from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
    from vllm.lora.model_manager import LoRAModelManager

    create = LoRAModelManager._create_lora_modules

    def create_lora_modules(self: Any) -> None:
        create(self)
        wrappers = {
            each.base_layer: each for each in self.modules.values() if isinstance(each, BaseLinearLayerWithLoRA)
        }
        for parent, name, child in _children(self.model):
            if wrappers.get(child, parent) is not parent:
                setattr(parent, name, wrappers[child])

    LoRAModelManager._create_lora_modules = create_lora_modules


@functools.cache
def _reload_unwrapped() -> None:
    """Several families' loaders look a weight up by its whole name, which an adapter's wrapper changes."""
    from vllm.v1.worker.gpu_worker import Worker

    reload = Worker.reload_weights

    def reload_weights(self: Any, *args: Any, **kwargs: Any) -> None:
        with _unwrapped(self.get_model()):
            reload(self, *args, **kwargs)

    Worker.reload_weights = reload_weights


@contextlib.contextmanager
def _unwrapped(model: Any) -> Iterator[None]:
    from vllm.lora.layers import BaseLayerWithLoRA

    wrappers = [child for child in _children(model) if isinstance(child[2], BaseLayerWithLoRA)]
    experts = [module for module in model.modules() if vars(module).get("lora_base_layer_prefix")]
    for parent, name, wrapper in wrappers:
        setattr(parent, name, wrapper.base_layer)
    for module in experts:
        module.lora_base_layer_prefix = ""
    yield
    for parent, name, wrapper in wrappers:
        setattr(parent, name, wrapper)
    for module in experts:
        module.lora_base_layer_prefix = "base_layer."


def _children(model: Any) -> list[tuple[Any, str, Any]]:
    """Each (parent, name, child). Unlike `named_children`, this has a child under each of its names."""
    return [(parent, *child) for parent in model.modules() for child in parent._modules.items()]
