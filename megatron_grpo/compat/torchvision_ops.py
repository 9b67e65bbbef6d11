"""Make PyPI's torchvision, which is built for CUDA, import beside a torch for CPUs.

Its compiled operators do not load there. Preparing images needs none of them, but its import fails unless two are
declared. As a program, this module adds their declaration to the installed package, for all other programs too.
"""

import functools
import importlib.util
from pathlib import Path

import torch

_OPERATORS = ("nms", "qnms")
_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
_DECLARATION = f"""

# Added by megatron-grpo: without the compiled operators, the import needs these two declared.
for _name in {_OPERATORS}:
    if not hasattr(torch.ops.torchvision, _name):
        torch.library.define(f"torchvision::{{_name}}", "{_SCHEMA}")
"""


@functools.cache
def declare_missing_operators() -> None:
    """For this process. Call this before anything imports torchvision, as transformers and vLLM do."""
    if _package_without_operators() is None:
        return
    for name in _OPERATORS:
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", _SCHEMA)


def mend_installation() -> None:
    """For every process that imports this environment's torchvision."""
    package = _package_without_operators()
    if package is None:
        return
    path = package / "extension.py"
    source = path.read_text()
    if _DECLARATION in source:
        return

    # A new file takes its place, since uv links the old one to its cache and to other environments.
    mended = path.with_suffix(".mended")
    mended.write_text(source + _DECLARATION)
    mended.replace(path)


def _package_without_operators() -> Path | None:
    """torchvision's folder, if its operators do not load. Where they do, declaring them again would be an error."""
    spec = importlib.util.find_spec("torchvision")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    try:
        for library in package.glob("_C.*so"):
            torch.ops.load_library(str(library))
    except OSError:
        return package
    return None


if __name__ == "__main__":
    mend_installation()
