"""Rehearse the GPU path with torch's meta device in the GPU's place.

tests/rehearsal turns `cuda` into `cpu`. Here it becomes `meta`, whose tensors have shapes and no memory. The CPU stays
the host, so every copy between the two can be seen.
"""

import ast
import contextlib
import hashlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "build" / "sources"


def install(without: list[str], deep_ep: bool) -> None:
    """Call this before megatron-core is imported. `without` are libraries that the installation lacks."""
    if not (SOURCES / "transformer_engine").is_dir():
        sys.exit("run tools/fetch_sources.sh first")
    folders = [ROOT, ROOT / "tests" / "rehearsal", SOURCES / "transformer_engine", SOURCES / "megatron_core"]
    sys.path[:0] = [str(folder) for folder in folders]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["REHEARSE_CAPABILITY"] = "9.0"
    os.environ["REHEARSE_WITHOUT"] = " ".join(without)
    os.environ["REHEARSE_WITH"] = "deep_ep" if deep_ep else ""

    hook = importlib.import_module("stand_in.imports")
    hook._WithoutCuda = _rewriter(hook._WithoutCuda)
    hook._CACHE = ROOT / "build" / "cost" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    hook.install()
    importlib.import_module("stand_in.cuda").current_device = lambda: "meta"
    importlib.import_module("megatron_grpo.compat.megatron_cpu").hide_gpu_libraries()
    _do_without_autocast()
    _show_hidden_reads()


def _rewriter(rehearsal: type) -> type:
    class ToMeta(rehearsal):
        def visit_Constant(self, node: ast.Constant) -> ast.AST:
            if node.value == "cuda":
                node.value = "meta"
            elif isinstance(node.value, str) and node.value.startswith("torch.cuda.") and node.value.endswith("Tensor"):
                node.value = node.value.replace("cuda", "meta")  # As `tensor.type()` names it.
            return node

        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            if node.attr == "is_cuda":
                node.attr = "is_meta"
            return super().visit_Attribute(node)

        def visit_Call(self, node: ast.Call) -> ast.AST:
            method = getattr(node.func, "attr", None)
            if method == "cuda":
                node.func.attr = "to"
                node.args = [ast.copy_location(ast.Constant("meta"), node)]
            elif method == "device" and node.args and getattr(node.args[0], "value", None) == "cuda":
                del node.args[1:]  # The meta device has no index.
            return super().visit_Call(node)

    return ToMeta


def _do_without_autocast() -> None:
    """Training never uses autocast, but the libraries ask about it, and torch has none for the meta device."""
    import torch

    torch.is_autocast_enabled = lambda *_: False
    torch.get_autocast_dtype = lambda *_: torch.bfloat16
    torch.amp.autocast_mode.autocast = lambda *_, **__: contextlib.nullcontext()
    torch.amp.autocast = torch.amp.autocast_mode.autocast


def _show_hidden_reads() -> None:
    """`torch.tensor` reads each tensor in a list where no dispatch mode sees it. megatron's plain norm does that."""
    import torch
    from torch.utils._pytree import tree_map_only

    make = torch.tensor

    def tensor(data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, list):
            data = tree_map_only(torch.Tensor, torch.Tensor.item, data)
        return make(data, *args, **kwargs)

    torch.tensor = tensor
