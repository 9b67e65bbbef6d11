"""Import the libraries that only an optional extra installs."""

import importlib
from typing import Any

from megatron_grpo.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    """The module, or an `InputError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"cannot import {module} ({error}): install megatron-grpo[{extra}]") from None
