"""Tell whether a run's job is alive, from any machine that can read the run's folder.

No one sign is enough. A killed job cannot say so in `status.json`, the file's age depends on two machines' clocks, and
on some file systems a lock is seen only on the node that holds it.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from megatron_grpo.runtime.faults import node_name
from megatron_grpo.runtime.lock import is_locked, read_signature, signature_of
from megatron_grpo.runtime.status import STATUS_FILE, STATUS_SECONDS, Ending, RunStatus

State = Literal["running", "unresponsive", "dead", "unknown"] | Ending

# A record of up to this age is a live job's. An older one may only seem so, up to the most by which clocks differ.
_FRESH_SECONDS = 3 * STATUS_SECONDS
_MOST_SKEW_SECONDS = 300.0
_WATCH_SECONDS = 1.5 * STATUS_SECONDS


class Liveness(NamedTuple):
    state: State
    status: RunStatus | None
    """What the job in that state last said of itself, if anything."""


def find_liveness(folder: Path, notify: Callable[[str], None]) -> Liveness:
    """This answers at once, unless the signs leave a doubt. It then waits for the job's next record."""
    status = _read_status(folder, notify)
    locked = is_locked(folder)
    if status is None:
        return Liveness("running" if locked else "unknown", None)
    if locked and read_signature(folder) != signature_of(status.pid, status.node):
        return Liveness("running", None)  # A later job has the folder, and has written no record yet.
    if status.state != "running":
        return Liveness(status.state, status)

    age = time.time() - status.time
    is_free_on_its_node = locked is False and status.node == node_name()
    if abs(age) <= _FRESH_SECONDS and not is_free_on_its_node:
        return Liveness("running", status)

    # The file server's clock, which stamps the file, is a second witness.
    age_of_file = time.time() - (folder / STATUS_FILE).stat().st_mtime
    is_long_silent = not locked and min(age, age_of_file) > _MOST_SKEW_SECONDS
    seconds = 0.0
    if not (is_free_on_its_node or is_long_silent):
        seconds = _WATCH_SECONDS
        notify(f"The job's last record is not recent by this machine's clock. Waiting up to {seconds:g} s for another")

    newer = _next_status(folder, status, seconds)
    if newer is not None:
        return Liveness(newer.state, newer)
    return Liveness("unresponsive" if locked else "dead", status)


def _next_status(folder: Path, last: RunStatus, seconds: float) -> RunStatus | None:
    """The record that replaces the `last` within so many seconds. It looks at least once, as the job may just end."""
    deadline = time.monotonic() + seconds
    while True:
        status = _read_status(folder, lambda _: None)
        if status is not None and status != last:
            return status
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.2)


def _read_status(folder: Path, notify: Callable[[str], None]) -> RunStatus | None:
    path = folder / STATUS_FILE
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=RunStatus)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        notify(f"warning: cannot read {path}, so it is left out: {error}")
        return None
