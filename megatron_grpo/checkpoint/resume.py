"""Decide what a job does with its folder: start, resume from a checkpoint, or refuse it."""

import dataclasses
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from megatron_grpo.checkpoint import disk, folder
from megatron_grpo.config import Config
from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.config.locate import TRACKER, iteration_name, read_json, tracked_checkpoint
from megatron_grpo.config.redaction import redacted
from megatron_grpo.config.rollout import RewardConfig
from megatron_grpo.config.secrets import may_be_same, public_settings
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.model.families import read_architecture
from megatron_grpo.model.families.adapters import ADAPTER_CONFIG, peft_config
from megatron_grpo.parallel.world import World
from megatron_grpo.state import SavedState

_MODEL_RECORD = "model.json"


class Origin(msgspec.Struct):
    """What a checkpoint's run started from."""

    fingerprint: str
    settings: dict[str, Any]


def saved_state(job: Job, step: int) -> SavedState:
    """The job's checkpoint of that step, whose files must have been checked."""
    checkpoint = job.checkpoints / iteration_name(step)
    # A setting that the checkpoint's release did not have was at its default.
    before = dict(_flatten(public_settings(Config(model=job.config.model))))
    before |= dict(_flatten(redacted(SavedState(checkpoint).get("origin", Origin).settings)))
    before["rewards"] = [RewardConfig(name="").model_dump() | entry for entry in before["rewards"]]
    for key in ("data.sources", "eval.sources"):
        before[key] = [DatasetConfig(path="").model_dump() | entry for entry in before[key]]
    now = dict(_flatten(public_settings(job.config)))
    changed = [key for key in now if key in before and not may_be_same(before[key], now[key])]
    return SavedState(checkpoint, step, {key: (before[key], now[key]) for key in changed})


def open_run(job: Job, world: World, fingerprint: str, notify: Callable[[str], None]) -> SavedState | None:
    """The checkpoint to go on from, if there is one. Nothing in the folder changes unless it is accepted."""
    step = _newest_sound(job.checkpoints, world, notify)
    saved = saved_state(job, step) if step else None
    if saved:
        _check_checkpoint(job, saved, fingerprint)
        notify(f"Resuming after step {step}, from {saved.folder}")
        for key, (before, now) in saved.changes.items():
            notify(f"  {key} was {before!r}, and is now {now!r}")
    elif _has_unsaved_steps(job, fingerprint):
        notify(f"The last job in {job.config.output_dir} ended before its first checkpoint: starting again")
    world.barrier()
    if world.rank == 0:
        _tidy(job.checkpoints, step, notify)
        record = {"path": job.config.model.path, "fingerprint": fingerprint}
        disk.write_whole(job.checkpoints / _MODEL_RECORD, msgspec.json.encode(record))
    world.barrier()
    return saved


def _newest_sound(root: Path, world: World, notify: Callable[[str], None]) -> int:
    """The step of the newest whole checkpoint, or 0. As in Megatron-LM, the tracker file can name an older one."""
    steps = folder.saved_steps(root)
    tracked = tracked_checkpoint(root) or ""
    if tracked.isdecimal():
        older = [step for step in steps if step < int(tracked)]
        steps = [int(tracked), *older, *(step for step in steps if step > int(tracked))]
    errors = []
    for step in world.all_gather_object(steps, list[int])[0]:
        check = functools.partial(_check_share, root / iteration_name(step), world)
        if not (error := world.first_failure(check, folder.DamagedError)):
            return step
        errors.append(error)
        notify(f"warning: the checkpoint of step {step} is damaged, and is passed over: {error}")
    if errors:
        raise InputError(f"no checkpoint in {root} is whole ({errors[0]}): restore one, or choose another output_dir")
    return 0


def _check_share(checkpoint: Path, world: World) -> None:
    folder.check_files(checkpoint, folder.read_manifest(checkpoint), world.rank, world.size)


def _check_checkpoint(job: Job, saved: SavedState, fingerprint: str) -> None:
    differing = list(dict.fromkeys(_differences(job.architecture, read_architecture(saved.folder), "family")))
    origin: Origin = saved.get("origin", Origin)
    theirs = (
        read_json(file) | {"base_model_name_or_path": None}
        if (file := saved.folder / ADAPTER_CONFIG).exists()
        else None
    )
    differing += ["lora settings"] * (theirs != (peft_config(job.architecture) if job.architecture.lora else None))
    if differing or origin.fingerprint != fingerprint:
        raise _another_model(job, origin.settings["model"]["path"], ", ".join(differing) or "weights")
    if saved.step > job.config.max_steps and not job.config.num_train_epochs:
        raise InputError(f"max_steps is {job.config.max_steps}, but {saved.folder} is already past that")


def _differences(ours: Any, theirs: Any, name: str) -> Iterator[str]:
    """The innermost fields in which two architectures differ."""
    if ours == theirs:
        return
    if type(ours) is not type(theirs):
        yield name
    elif dataclasses.is_dataclass(ours) or hasattr(ours, "_fields"):
        for field in getattr(ours, "_fields", None) or [each.name for each in dataclasses.fields(ours) if each.compare]:
            yield from _differences(getattr(ours, field), getattr(theirs, field), field)
    elif name == "layout" and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from _differences(pair[0], pair[1], name)
    else:
        yield "layers" if name == "layout" else name


def _has_unsaved_steps(job: Job, fingerprint: str) -> bool:
    """Whether a folder without a checkpoint holds an unfinished run of this model. Any other run's is refused."""
    output, record = job.config.output_dir, job.checkpoints / _MODEL_RECORD
    found = [name for name in ("hf", "metrics.jsonl", "rollouts.jsonl") if (output / name).exists()]
    if found and ("hf" in found or not record.exists()):
        held = f"output_dir {output} already holds a run's {found[0]}, and no checkpoint to resume from"
        raise InputError(f"{held}: choose another, or remove it")
    if found and (theirs := read_json(record)).get("fingerprint") != fingerprint:
        raise _another_model(job, theirs.get("path"), "weights")
    return bool(found)


def _another_model(job: Job, path: object, difference: str) -> InputError:
    other = f"output_dir {job.config.output_dir} belongs to a run of another model, {path}"
    differs = f"model.path {job.config.model.path} differs from what that run started from in its {difference}"
    return InputError(f"{other}. {differs}: choose another folder")


def _tidy(root: Path, step: int, notify: Callable[[str], None]) -> None:
    """Remove what interrupted saves left. Later checkpoints are not this run's future, but are never deleted."""
    root.mkdir(exist_ok=True)
    for path in root.glob(f"iter_*{disk.PARTIAL}"):
        shutil.rmtree(path)
    for later in (later for later in folder.saved_steps(root) if later > step):
        names = (root / f"{iteration_name(later)}.unused{number or ''}" for number in itertools.count())
        aside = (root / iteration_name(later)).rename(next(name for name in names if not name.exists()))
        notify(f"The checkpoint of step {later} was moved to {aside}")
    if step:
        disk.write_whole(root / TRACKER, str(step).encode())


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and not prefix:
            yield from _flatten(value, f"{key}.")
        else:
            yield prefix + key, value
