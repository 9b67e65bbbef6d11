"""Run the programs that a model writes apart from the machine. The reward `code` and the tool `python` use this.

This module looks at the tool without importing it, since its being imported is the sign that a run uses it.
"""

import importlib
import sys
from collections.abc import Iterable
from typing import Any

_TOOL_MODULE = f"{__name__}.python_tool"


def check_python_tool(functions: Iterable[Any]) -> None:
    """Raise if the run uses the tool `python` and its sandbox does not work.

    The run uses it if the user's code has imported it, or if one of `functions` will when it is called.
    """
    if _TOOL_MODULE in sys.modules or any(_will_import_tool(function) for function in functions):
        importlib.import_module(_TOOL_MODULE).check_sandbox()


def _will_import_tool(function: Any) -> bool:
    """Whether a function's body has `from megatron_grpo.rewards import python`, or `rewards.python`."""
    code = getattr(function, "__code__", None)
    names = getattr(code, "co_names", ())
    return "python" in names and ("megatron_grpo.rewards" in names or "rewards" in names)


def raise_python_tool_fault() -> None:
    """Raise the sandbox's error that the tool `python` has met since the last call, even if its caller caught it."""
    if _TOOL_MODULE not in sys.modules:
        return
    faults = sys.modules[_TOOL_MODULE].faults
    if faults:
        first_fault = faults[0]
        faults.clear()
        raise first_fault
