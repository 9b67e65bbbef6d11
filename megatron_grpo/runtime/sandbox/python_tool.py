"""The tool `python`. This module is imported only when a user's settings or code ask for the tool."""

import os

from megatron_grpo.errors import OutageError
from megatron_grpo.runtime.sandbox.process import BUBBLEWRAP, Result, Sandbox, SandboxError, require, require_at_start
from megatron_grpo.runtime.service import RequestError

_VARIABLE = "MEGATRON_GRPO_SANDBOX"
faults: list[SandboxError | OutageError] = []
"""Errors of the sandbox that are yet to be reported. A user's tool that wraps this one may have caught them."""


# The model reads this docstring, as the tool's description.
def python(code: str) -> str:
    """Runs a Python program with the standard library, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The whole program.
    """
    if not isinstance(code, str):
        raise TypeError("code should be the program's text")
    try:
        status, output, errors = _run(code)
    except (SandboxError, OutageError) as error:
        faults.append(error)
        raise

    if status is None:
        return output + errors + "The program ran out of time."
    return output + errors


def check_sandbox() -> None:
    """Raise a `SandboxError` or an `OutageError` unless the tool can run a program."""
    require_at_start(os.environ.get(_VARIABLE, BUBBLEWRAP), f"the variable {_VARIABLE}")
    _run("pass")


def _run(code: str) -> Result:
    kind = os.environ.get(_VARIABLE, BUBBLEWRAP)
    require(kind, f"the variable {_VARIABLE}")

    try:
        return Sandbox(kind).run(code)
    except (SandboxError, OutageError, RequestError):
        raise
    except Exception as error:  # A program's own faults are all in its result.
        raise SandboxError(f"the tool python cannot run programs: {type(error).__name__}: {error}") from None
