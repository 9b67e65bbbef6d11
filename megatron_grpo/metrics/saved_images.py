"""The files of the images that a run's rollouts.jsonl names, in `images/` beside it.

A file's name is its digest, so it is written once and never changed. The folder may be the user's own, and a resumed
run may name any of its files again, so nothing in it is ever removed.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from megatron_grpo.config.superseded import SUPERSEDED
from megatron_grpo.errors import InputError
from megatron_grpo.records import Image

_FOLDER = "images"


def save_images(run: Path, images: Iterable[Image]) -> None:
    """Write those that the run's folder lacks. On return they are on the disk, so that a line may name them."""
    missing = [image for image in dict.fromkeys(images) if not (run / image.path).exists()]
    if not missing:
        return

    folder = run / _FOLDER
    try:
        folder.mkdir(exist_ok=True)
    except FileExistsError:
        raise InputError(f"rollout.save writes images to {folder}, which is no folder: move it elsewhere") from None

    for image in missing:
        # A kill must not leave a part of a file under the name that says that it is there.
        staged = folder / f".{image.digest}.partial"
        with staged.open("wb") as file:
            file.write(image.data)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(run / image.path)

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_superseded(run: Path) -> None:
    """Let the rollouts that have moved to `superseded/` find their images from there."""
    link = run / SUPERSEDED / _FOLDER
    has_rollouts = any(link.parent.glob("rollouts.*.jsonl"))
    if has_rollouts and (run / _FOLDER).is_dir() and not os.path.lexists(link):
        with contextlib.suppress(OSError):  # Some file systems have no links.
            link.symlink_to(Path("..", _FOLDER))
