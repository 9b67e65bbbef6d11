"""What megatron-core needs to run without CUDA. Line numbers are those of 0.16.1.

The patches stay inside megatron's modules. Wrapping torch's own functions for the whole
process makes transformers models, and perhaps vLLM's, compute wrong results.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron_grpo.compat.torchvision_ops import declare_missing_operators

# vLLM's CPU wheel brings these, built for CUDA, and fails on them. Text and images need none.
_CUDA_LEFTOVERS = ("torchaudio", "torchcodec", "triton")
_PAGED_STASH = "megatron.core.transformer.moe.ops.paged_stash"
# Modules that name a CUDA device, with the upstream lines that do.
_DEVICE_USERS = (
    "distributed.param_and_grad_buffer",  # 783-806: the buffers' device
    "models.common.embeddings.rotary_pos_embedding",  # 78: the frequencies' device
    "optimizer.clip_grads",  # 103, 115: device="cuda"
    "optimizer.optimizer",  # 473-485: device="cuda"
    "pipeline_parallel.p2p_communication",  # 313, 321: receive buffers
    "pipeline_parallel.schedules",  # 596, 983, 2138: device="cuda"
    "tensor_parallel.layers",  # 261, 552, 873, 1197: weights and gradients
    "tensor_parallel.mappings",  # 91-181: gather and scatter buffers
    "tensor_parallel.random",  # 235-238, 422: seeding
    "transformer.moe.router",  # 90: the gate's device
    "transformer.moe.token_dispatcher",  # 445: a side stream
    "utils",  # 631: the global buffer; 1207: the gradient norm
)


class _Torch:
    """Stands for the name `torch` inside one of megatron's modules, and answers for CUDA with the CPU."""

    def __init__(self) -> None:
        self.cuda = SimpleNamespace(
            current_device=lambda: "cpu",
            is_available=lambda: False,
            synchronize=lambda: None,
            manual_seed=lambda seed: None,
            get_rng_state=torch.get_rng_state,
            Stream=object,
            current_stream=object,  # Version 0.19 asks for it before it sums the gradients.
        )
        self.zeros = _on_cpu(torch.zeros)
        self.tensor = _on_cpu(torch.tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`factory`, making its tensor on the CPU whatever device it is asked for."""

    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


class _CudaMethods(TorchFunctionMode):
    """Answers `tensor.type()` and `tensor.cuda()` as a GPU would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def _with_cuda_methods(owner: Any, name: str) -> None:
    """Make a method of `owner` run under `_CudaMethods`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with _CudaMethods():
            return original(*args, **kwargs)

    setattr(owner, name, wrapped)


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """An in-place `collective` that is skipped in a group of one rank, unless its caller needs a handle to wait on."""

    def call(*tensors: torch.Tensor, group: Any, async_op: bool, **options: Any) -> Any:
        if not async_op and group.size() == 1:
            return None
        return collective(*tensors, group=group, async_op=async_op, **options)

    return call


def _add_weight_gradient(inputs: torch.Tensor, output_gradient: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Apex's `wgrad_gemm_accum_fp32`: add a linear layer's weight gradient to `total` [outputs, inputs], in place."""
    return total.addmm_(output_gradient.flatten(0, -2).T, inputs.flatten(0, -2))


def hide_gpu_libraries() -> None:
    """Make the libraries that need a GPU look uninstalled where there is none. Call this before megatron is imported.

    megatron would use them wherever they are installed, as in an NGC container. A torchvision for CUDA stays, and is
    made to import.
    """
    # None in `sys.modules` makes an import fail.
    if not torch.cuda.is_available():
        sys.modules.update(dict.fromkeys(["transformer_engine", "apex", "deep_ep"]))  # type: ignore[arg-type]
    if not torch.version.cuda:
        for name in _CUDA_LEFTOVERS:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        declare_missing_operators()
    if not importlib.util.find_spec("triton"):
        # megatron-core 0.19 always imports these Triton kernels, which only its paged stashing of activations calls.
        kernels = sys.modules.setdefault(_PAGED_STASH, ModuleType(_PAGED_STASH))
        vars(kernels).update(GLOBAL_BLOCK_SIZE=None, paged_stash_copy_kernel=None, paged_stash_pop_kernel=None)


@functools.cache
def patch_megatron() -> None:
    """Make megatron-core's layers, schedules and optimizer run on the CPU, for the rest of this process."""
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel import layers, random

    for name in _DEVICE_USERS:
        module = importlib.import_module(f"megatron.core.{name}")
        vars(module)["torch"] = _Torch()
    # random.py 41-110 save and restore CUDA's generator for dropout, which the model does not have.
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *args, **kwargs: None
    # megatron and vLLM would compile a few small functions, which takes long and needs a C++ compiler.
    torch.compiler.set_stance("force_eager")
    _with_cuda_methods(LanguageModule, "setup_embeddings_and_output_layer")  # language_module.py 244
    _with_cuda_methods(DistributedOptimizer, "__init__")  # distrib_optimizer.py 361, 420

    # The rest only saves time and memory. layers.py 44-48: Apex's product that adds to the gradient in place.
    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    # layers.py 287: a dense gradient of the embedding is nearly all zeros.
    layers.F = SimpleNamespace(embedding=functools.partial(torch.nn.functional.embedding, sparse=True))
    # param_and_grad_buffer.py 285, 443: these work in place, but gloo copies the buffer even for a single rank.
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        collective = getattr(param_and_grad_buffer, name)
        setattr(param_and_grad_buffer, name, _unless_alone(collective))
