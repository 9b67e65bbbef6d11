"""Bring what worker processes print to the rank's log."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

from megatron_grpo.config.redaction import scrubbed

_OUTPUT_LIMIT = 32 * 2**20
_LONGEST_LINE = 2**16


@functools.cache
def output_pipe(secrets: tuple[str, ...]) -> int:
    """The descriptor to which this process's workers write.

    What they write reaches the rank's log without the `secrets`, and only up to a limit, so it cannot fill the disk.
    """
    reader, writer = os.pipe()
    threading.Thread(target=_copy_to_log, args=(reader, secrets), daemon=True).start()
    return writer


def _copy_to_log(reader: int, secrets: tuple[str, ...]) -> None:
    room = _OUTPUT_LIMIT
    for chunk in _whole_lines(reader):
        if room <= 0:  # Reading goes on, since a full pipe would block the workers.
            continue

        text = scrubbed(chunk.decode(errors="surrogateescape"), secrets)
        room -= len(chunk)
        if room <= 0:
            text += f"\n[Workers have printed {_OUTPUT_LIMIT // 2**20} MiB. The rest is dropped.]\n"
        with contextlib.suppress(OSError):  # A full disk must not block the workers.
            os.write(2, text.encode(errors="surrogateescape"))


def _whole_lines(reader: int) -> Iterator[bytes]:
    """What comes through a pipe, cut only between lines. A key that was cut in two would not be recognised."""
    pending = b""
    while True:
        chunk = os.read(reader, 2**16)
        if not chunk:
            yield pending
            return
        pending += chunk
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if not end and len(pending) > _LONGEST_LINE:
            end = pending.rfind(b" ") + 1 or len(pending)
        if end:
            yield pending[:end]
            pending = pending[end:]
