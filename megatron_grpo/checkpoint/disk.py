"""Write, replace and remove files and folders so that a kill leaves each whole or absent."""

import os
import shutil
from pathlib import Path

PARTIAL = ".partial"


def partial_name(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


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
