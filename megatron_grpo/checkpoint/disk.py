"""Write, replace and remove files and folders so that a kill leaves each whole or absent."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_grpo.errors import GRPOError

PARTIAL = ".partial"


def partial_name(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


@contextlib.contextmanager
def staging_folder(partial: Path, target: Path) -> Iterator[Path]:
    """`partial` as an empty folder, removed afterwards unless it was renamed. An error of the disk names `target`."""
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
    except OSError as error:
        raise GRPOError(f"cannot write {target}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that half a folder never has a whole one's name."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def replace_folder(partial: Path, target: Path) -> None:
    flush(partial)
    if target.exists():
        remove_folder(target)
    partial.rename(target)
    flush(target.parent)


def write_whole(path: Path, content: bytes) -> None:
    partial = partial_name(path)
    partial.write_bytes(content)
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
