"""Tell the trackers how a job ended, when its first rank could not."""

import math
import pickle
import subprocess
import sys
from collections.abc import Callable

from megatron_grpo.config import Config
from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.metrics.loggers.base import RunInfo
from megatron_grpo.metrics.loggers.trackers import Connection, chosen_trackers, is_left_open
from megatron_grpo.runtime.lock import own_signature
from megatron_grpo.runtime.status import Ending
from megatron_grpo.text import printable

# Seconds to wait for each tracker.
_PATIENCE = 60.0
# This sets the error apart from what the libraries print.
_FAILURE = "cannot close the tracker: "


def close_abandoned(config: Config, ending: Ending, notify: Callable[[str], None]) -> None:
    """Give the run its `ending` in each tracker that this job has opened and not closed. A failure is only a warning.

    Call it however the job has ended, once its ranks are dead. It does nothing in a process that did not hold the
    folder's lock when the tracker was opened, so another job's run is never touched.
    """
    for kind, settings in chosen_trackers(config.wandb, config.mlflow, config.swanlab):
        if not is_left_open(config.output_dir, kind, own_signature()):
            continue

        run = RunInfo(config.output_dir, 0, public_settings(config), resumed=True)
        failure = _close_in_new_process(pickle.dumps((kind, run, settings, ending)))
        if failure:
            cause = printable(scrubbed(failure, config.secrets))
            notify(f"warning: {kind.title} was not told how the job ended, and may show it as running ({cause})")


def _close_in_new_process(request: bytes) -> str:
    """Returns why it failed, or an empty text.

    A process can be ended if a server hangs, and the libraries' global state in it is not that of the user's script.
    """
    try:
        command = [sys.executable, "-P", "-m", __name__]
        process = subprocess.run(command, input=request, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return f"it has not answered in {_PATIENCE:g} s"
    except OSError as error:
        return str(error)

    if process.returncode == 0:
        return ""
    _, found, failure = process.stdout.decode(errors="replace").partition(_FAILURE)
    return failure.splitlines()[0] if found else f"its process ended with status {process.returncode}"


def main() -> None:
    """Go on with the run that standard input describes, send the metrics that the kill has cost it, and close it."""
    kind, run, settings, ending = pickle.load(sys.stdin.buffer)
    try:
        connection = Connection(kind, run, settings)
        try:
            connection.send_logged(math.inf, _PATIENCE / 4)
        finally:  # At exit, a library would close the run as a success.
            connection.close(ending)
    except Exception as error:
        print(f"{_FAILURE}{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main()
