"""What Python sees as `transformer_engine_torch`."""

import enum
import functools

import torch

from stand_in import fp8, gemm, layers, optimizer
from stand_in.imports import on_cpu, unimplemented

__getattr__ = functools.partial(unimplemented, "transformer_engine_torch")

DType = enum.IntEnum(
    "DType",
    {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
    | {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10},
)
# A linear layer's slots in the delayed recipe's scales and history.
FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors", [f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")], start=0
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors", [f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")], start=0
)


class _Names(type):
    """An enumeration whose numbers no stand-in reads. Each member is its own name."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name


_OPAQUE = (
    "CommOverlap CommOverlapP2P CommOverlapType FP8TensorMeta NVTE_Bias_Type NVTE_Fused_Attn_Backend NVTE_Mask_Type "
    "NVTE_QKV_Format NVTE_QKV_Layout NVTE_Softmax_Type"
)
globals().update({name: _Names(name, (), {}) for name in _OPAQUE.split()})
NVTERoutingMapFormat = enum.IntEnum("NVTERoutingMapFormat", ["BYTEMAP", "BITMAP_U8"], start=0)
# `import *` does not ask `__getattr__`.
layernorm_fwd, layernorm_bwd = __getattr__("layernorm_fwd"), __getattr__("layernorm_bwd")


def get_cudnn_version():
    return 91800


def get_cublasLt_version():
    return 130100


def get_num_cublas_streams():
    return 1


def _tensors(value):
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "get_data_tensors"):
        yield from _tensors(value.get_data_tensors())
    elif torch.is_tensor(value) and value.numel():
        yield value


def _kernel(function):
    """A kernel is outside autograd, and would fault on a tensor in host memory."""

    @functools.wraps(function)
    @torch.no_grad()
    def launch(*args, **kwargs):
        if not on_cpu():
            on_host = [tensor.shape for tensor in _tensors([args, [*kwargs.values()]]) if not tensor.is_cuda]
            assert not on_host, f"{function.__name__} got tensors in host memory: {on_host}"
        return function(*args, **kwargs)

    return launch


globals().update(
    {name: _kernel(vars(module)[name]) for module in (fp8, gemm, layers, optimizer) for name in module.KERNELS}
)
