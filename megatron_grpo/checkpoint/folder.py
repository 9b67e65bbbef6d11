"""Checkpoint folders: how one is sealed, checked, made the latest, and removed. A kill at any point is safe."""

import re
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from megatron_grpo.checkpoint.disk import flush, remove_folder, replace_folder, write_whole
from megatron_grpo.config.locate import TRACKER, iteration_name
from megatron_grpo.config.superseded import superseded_path
from megatron_grpo.errors import InputError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_ITERATION = re.compile(r"iter_(\d{7,})")


class DamagedError(InputError):
    """A checkpoint is not as it was written."""


class Manifest(msgspec.Struct):
    format_version: int
    step: int
    score: float | None
    """That step's `eval/reward`, if it was evaluated."""
    files: dict[str, tuple[int, int]]
    """Each other file's size and CRC-32."""
    scored_since: int = 0
    """The step since which the rewards and the evaluation were the same. Only scores that share it are compared.

    It is 0 for earlier releases, whose scores left failed completions out.
    """


class _Version(msgspec.Struct):
    format_version: int


def read_manifest(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
        if (version := msgspec.json.decode(content, type=_Version).format_version) > FORMAT_VERSION:
            newer = f"{folder} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}"
            raise InputError(f"{newer}: upgrade megatron-grpo")
        return msgspec.json.decode(content, type=Manifest)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"cannot read {folder / MANIFEST}: {error}") from None


def check_files(folder: Path, manifest: Manifest, rank: int = 0, ranks: int = 1) -> None:
    """Compare one rank's share of the files with the manifest."""
    for name, expected in sorted(manifest.files.items())[rank::ranks]:
        if not (folder / name).is_file():
            raise DamagedError(f"{folder / name} is missing")
        if (found := _checksum(folder / name)) != expected:
            sizes = f"has {found[0]} bytes, not {expected[0]}"
            raise DamagedError(f"{folder / name} {sizes if found[0] != expected[0] else 'fails its checksum'}")


def seal_files(folder: Path, files: Iterable[Path]) -> dict[str, tuple[int, int]]:
    """Flush files to the disk, and return their entries for the manifest."""
    entries = {}
    for path in files:
        flush(path)
        entries[str(path.relative_to(folder))] = _checksum(path)
    return entries


def commit(partial: Path, target: Path, manifest: Manifest, latest: str) -> None:
    """Give a whole checkpoint its name, and only then point the tracker file at it."""
    write_whole(partial / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    replace_folder(partial, target)
    write_whole(target.parent / TRACKER, latest.encode())


def saved_steps(root: Path) -> list[int]:
    """Newest first."""
    matches = (_ITERATION.fullmatch(path.name) for path in root.glob("iter_*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def best_saved(root: Path, steps: Iterable[int]) -> dict[int, tuple[float, int]]:
    """For each `scored_since` among these checkpoints, the highest score and the earliest step that has it."""
    best: dict[int, tuple[float, int]] = {}
    for step in sorted(steps):
        try:
            manifest = read_manifest(root / iteration_name(step))
        except DamagedError:
            continue
        since = manifest.scored_since
        if manifest.score is not None and (since not in best or manifest.score > best[since][0]):
            best[since] = manifest.score, step
    return best


def prune(root: Path, keep: int | None, keep_best: bool) -> None:
    """Remove all checkpoints but the newest `keep`, and with `keep_best` the best by each way of scoring."""
    if keep is None:
        return
    steps = saved_steps(root)
    best = [step for _, step in best_saved(root, steps).values()] if keep_best else []
    for step in steps[keep:]:
        if step not in best:
            _remove_checkpoint(root / iteration_name(step))


def _remove_checkpoint(checkpoint: Path) -> None:
    """Delete what the run wrote. Whatever else the folder holds moves to the run's `superseded/`."""
    if checkpoint.is_symlink():  # The user has moved it elsewhere to keep it.
        return
    try:
        written = {MANIFEST, *read_manifest(checkpoint).files}
    except DamagedError:  # Nothing says that a run wrote it.
        return
    files = [path.relative_to(checkpoint) for path in checkpoint.rglob("*") if path.is_symlink() or path.is_file()]
    others = [name for name in files if str(name) not in written]
    if others:
        aside = superseded_path(checkpoint.parent.parent, checkpoint.name)
        for name in others:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(checkpoint / name, aside / name)  # `checkpoints/` may be a link to another file system.
    remove_folder(checkpoint)


def _checksum(path: Path) -> tuple[int, int]:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
        return file.tell(), value
