"""Under torchrun or srun, have the first of a script's processes do something for all.

They meet through files, since the launcher's port belongs to the ranks.
"""

import itertools
import json
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_grpo.checkpoint.disk import write_whole
from megatron_grpo.errors import GRPOError
from megatron_grpo.launch.placement import external_placement

_calls = itertools.count()
_POLL_SECONDS = 0.05


def from_first_process(function: Callable[[], Any], folder: Path, timeout: float) -> Any:
    """The result of `function`, a JSON value. All processes call this together, with a `folder` that they share."""
    placement = external_placement()
    if not placement or placement.size == 1:
        return function()
    folder.mkdir(parents=True, exist_ok=True)
    prefix = f".call-{next(_calls)}-"
    if placement.rank:
        # A name of its own, so that nothing a killed job has left can pass for the answer.
        (question := folder / f"{prefix}{uuid.uuid4().hex}.question").touch()
        _wait((answer := question.with_suffix(".answer")).exists, folder, timeout)
        result, error = json.loads(answer.read_text())
        answer.unlink()
        if error:
            raise GRPOError(f"the first process failed: {error}")
        return result

    written: list[Path] = []

    def answered(message: bytes) -> bool:
        for question in folder.glob(f"{prefix}*.question"):
            written.append(question.with_suffix(".answer"))
            write_whole(written[-1], message)
            question.unlink()
        return sum(not answer.exists() for answer in written) == placement.size - 1

    result = error = None
    try:
        result = function()
    except Exception as failure:
        error = f"{type(failure).__name__}: {failure}"
        raise
    finally:
        _wait(lambda: answered(json.dumps([result, error]).encode()), folder, timeout)
        for answer in written:
            answer.unlink(missing_ok=True)
    return result


def _wait(condition: Callable[[], bool], folder: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            needed = f"each must call train() and evaluate(), and all must share {folder}"
            raise GRPOError(f"the job's processes did not meet within ddp_timeout ({timeout:g} s): {needed}")
        time.sleep(_POLL_SECONDS)
