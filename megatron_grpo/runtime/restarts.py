"""Decide what follows a fault: a restart, one with a smaller token budget, a new job, or the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from megatron_grpo.runtime.diagnosis import Diagnosis
from megatron_grpo.runtime.faults import Fault

Outcome = Literal["finished", "stopped", "restart", "torchrun restarts", "refused", "failed"]

# The phases whose memory the token budget decides.
_TRAINING_PHASES = ("train", "memory trial")
_MEMORY_ADVICE = (
    "A smaller parallel.max_tokens_per_microbatch cannot help, since a sequence is not split: set model.recompute to "
    "full, split the model over more ranks, or allow shorter sequences. `megatron-grpo plan` lists what fits"
)


class Verdict(msgspec.Struct):
    """How an attempt has ended. One launcher decides for all."""

    outcome: Outcome
    message: str = ""
    budget: int | None = None
    """A smaller `parallel.max_tokens_per_microbatch` for the attempts that follow."""


@dataclass(frozen=True)
class Circumstances:
    """What decides on a restart, beside the fault and the earlier ones."""

    max_restarts: int
    budget: int
    """The `parallel.max_tokens_per_microbatch` of the attempt."""
    can_resume: bool = True
    """The job trains, and writes checkpoints."""
    must_stop: bool = False
    """It has been told to, or its time is nearly over."""
    torchrun_restarts_left: int | None = None
    """None unless torchrun has started it."""
    has_own_loss: bool = False
    """The user has given a `loss.function`."""


def decide(diagnosis: Diagnosis, earlier: Sequence[Fault], now: Circumstances) -> Verdict:
    """The verdict on a fault, which also gets its `action`. `earlier` are those that have ended the launch's ranks."""
    fault = diagnosis.fault
    if diagnosis.error_kind == "refusal":
        return Verdict("refused", fault.message)
    if diagnosis.error_kind == "final":
        fault.action = "The job ends."
        return Verdict("failed", fault.message)

    fault.budget = _smaller_budget(diagnosis, now.budget)
    obstacle = _obstacle(diagnosis, earlier, now)
    if obstacle:
        fault.action = f"The job ends, because {obstacle}."
        if fault.budget:
            fault.action += f" Set parallel.max_tokens_per_microbatch to {fault.budget}, which changes no gradient."
        elif fault.kind == "out of memory" and _has_long_sequence(diagnosis, now.budget):
            fault.action += f" {_MEMORY_ADVICE}."
        return Verdict("failed", f"{fault.message}\n{fault.action}")

    outcome: Outcome = "restart"
    start = f"after step {fault.saved_step}" if fault.saved_step else "from the beginning"
    if now.torchrun_restarts_left is not None:
        outcome = "torchrun restarts"
        fault.action = f"torchrun starts the job again, {start}"
    elif fault.kind == "node lost" or now.must_stop:
        outcome = "stopped"
        fault.action = f"The job stops, and the same command resumes the run {start}"
    elif fault.budget:
        fault.action = f"Starting again {start}"
    else:
        count = _restarts_without_progress(fault, earlier) + 1
        fault.action = f"Starting again {start} (restart {count} of {now.max_restarts})"

    if fault.budget:
        fault.action += f", with parallel.max_tokens_per_microbatch {fault.budget} in place of {now.budget}"
    fault.action += "."
    if fault.budget and now.has_own_loss:
        fault.action += " That changes no gradient, unless loss.function takes a mean over its whole micro-batch."
    return Verdict(outcome, f"{fault.message}\n{fault.action}", fault.budget)


def _obstacle(diagnosis: Diagnosis, earlier: Sequence[Fault], now: Circumstances) -> str | None:
    """Why the job must not be tried again, in words for the user."""
    fault = diagnosis.fault
    if not now.can_resume:
        return "it writes no checkpoint to start again from"
    if now.torchrun_restarts_left == 0:
        return "torchrun has no restart left (--max-restarts)"
    if now.torchrun_restarts_left is None and now.max_restarts == 0:
        return "parallel.max_restarts is 0"
    if fault.budget:  # Each such restart halves the budget, so there cannot be many.
        return None

    if any(_is_same_error(fault, other) for other in earlier):
        return "the same error has come before at the same step"
    if now.torchrun_restarts_left is None and _restarts_without_progress(fault, earlier) >= now.max_restarts:
        return f"it has reached no new checkpoint in {now.max_restarts} restart(s) (parallel.max_restarts)"
    return None


def _is_same_error(fault: Fault, other: Fault) -> bool:
    if not fault.signature or other.signature != fault.signature or other.budget:
        return False
    if fault.step == 0:  # At start-up, the checkpoint tells where the run is.
        return other.step == 0 and other.saved_step == fault.saved_step
    return other.step == fault.step


def _restarts_without_progress(fault: Fault, earlier: Sequence[Fault]) -> int:
    """Progress is a newer checkpoint: steps that are not saved are lost with the next fault."""
    return sum(1 for other in earlier if other.saved_step >= fault.saved_step and not other.budget)


def _smaller_budget(diagnosis: Diagnosis, budget: int) -> int | None:
    """Half of the micro-batch that did not fit, or None if the token budget is not what the memory was short of."""
    if diagnosis.fault.kind != "out of memory" or diagnosis.culprit is None:
        return None
    beat = diagnosis.culprit.beat
    if beat.phase not in _TRAINING_PHASES or _has_long_sequence(diagnosis, budget):
        return None
    if beat.on_gpu and diagnosis.error_kind == "host memory":
        return None
    return (beat.microbatch_tokens or budget) // 2 or None


def _has_long_sequence(diagnosis: Diagnosis, budget: int) -> bool:
    """Whether the largest micro-batch was a single sequence, which no budget makes smaller."""
    culprit = diagnosis.culprit
    return culprit is not None and culprit.beat.phase in _TRAINING_PHASES and culprit.beat.microbatch_tokens > budget
