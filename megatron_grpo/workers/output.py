"""What workers print goes to the rank's log, up to a limit."""

import contextlib
import functools
import os
import threading

LIMIT = 32 * 2**20


@functools.cache
def output_pipe() -> int:
    """The descriptor to which all of this process's workers write."""
    reader, writer = os.pipe()
    threading.Thread(target=_copy, args=(reader,), daemon=True).start()
    return writer


def _copy(reader: int) -> None:
    room = LIMIT
    while chunk := os.read(reader, 2**16):
        if room > 0:
            room -= len(chunk)
            notice = f"\n[Workers have printed {LIMIT // 2**20} MiB. The rest is dropped.]\n" if room <= 0 else ""
            with contextlib.suppress(OSError):  # A full disk must not block the workers.
                os.write(2, chunk + notice.encode())
