"""transformers' `TrainerState` on disk, and how it is taken back to an earlier step.

A run has one such file, which is as of its latest step. A checkpoint may come at any step, and a job that goes on from
there forgets what came later.
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from transformers.trainer_callback import TrainerState

from megatron_grpo.checkpoint.disk import write_whole
from megatron_grpo.trl.config import GRPOConfig
from megatron_grpo.trl.folders import is_linked

STATE_FILE = "trainer_state.json"


def write_state(state: TrainerState, run: Path) -> None:
    """This runs at each step, for which `save_to_json` is too slow: it copies the whole log, and indents it."""
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    write_whole(run / STATE_FILE, json.dumps(fields).encode())


def rewind(state: TrainerState, args: GRPOConfig, run: Path, step: int, updates_per_step: int) -> None:
    """Take the log, the count of operations and the best evaluation back to the end of this rollout step."""
    state.log_history = [entry for entry in state.log_history if entry["step"] <= step * updates_per_step]
    state.total_flos = _flops_until(run, step)

    state.best_metric = None
    state.best_global_step = None
    state.best_model_checkpoint = None
    for entry in state.log_history:
        updates = int(entry["step"])
        note_best(state, args, entry, updates)
        if updates == state.best_global_step and is_linked(run, updates // updates_per_step):
            state.best_model_checkpoint = str(run.parent / f"checkpoint-{updates}")


def best_metric_name(args: GRPOConfig) -> str | None:
    """`metric_for_best_model` as the log has it."""
    if not args.metric_for_best_model:
        return None
    return f"eval_{args.metric_for_best_model.removeprefix('eval_')}"


def note_best(state: TrainerState, args: GRPOConfig, metrics: Mapping[str, float], updates: int) -> None:
    """Keep the best value of `metric_for_best_model` in the state, with its step."""
    name = best_metric_name(args)
    if name is None or name not in metrics:
        return

    value = metrics[name]
    if state.best_metric is None:
        is_best = True
    elif args.greater_is_better:
        is_best = value > state.best_metric
    else:
        is_best = value < state.best_metric
    if is_best:
        state.best_metric = value
        state.best_global_step = updates


def _flops_until(run: Path, step: int) -> float:
    total = 0.0
    with contextlib.suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # A kill may have cut the last line.
                metrics = json.loads(line)
                if metrics["step"] <= step:
                    total += metrics.get("train_flops") or 0
    return total
