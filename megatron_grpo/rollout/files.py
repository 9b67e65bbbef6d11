"""Rollout files: JSON Lines, one group a line."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from megatron_grpo.config import Config
from megatron_grpo.config.rollout import RolloutConfig
from megatron_grpo.errors import InputError
from megatron_grpo.families import Architecture
from megatron_grpo.families.routes import completion_route_errors, prompt_route_errors
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.records import Completion, Group, total_reward
from megatron_grpo.rollout.limits import GroupLimits
from megatron_grpo.rollout.stored_images import StoredImages, placeholder_errors
from megatron_grpo.serialization import decode_json

_MOST_KEPT = 2048  # The largest top_k, with its ties


class RolloutFile:
    """A rollout file, checked whole against a run's settings when it is opened, and then read a group at a time."""

    def __init__(
        self, path: Path, config: Config, model: Architecture, processor: ImageProcessor | None = None
    ) -> None:
        """There is a `processor` if the model can read images."""
        self._path = path
        self._images = StoredImages(path.parent, processor)
        rules = _GroupRules(config.rollout, model, config.reward_weights, bool(config.advantage.continuations))
        offsets, limits = _index(path, rules, self._images, config.loss.objective.compares)
        self.offsets = offsets
        """Where in the file each step's groups begin."""
        self.limits = limits
        self.image_digests = self._images.digests

        last_step = max(self.offsets, default=0)
        self.steps = max(1, last_step) if config.num_train_epochs else config.max_steps
        if last_step < self.steps:
            raise InputError(f"max_steps is {self.steps}, but {path} ends at step {last_step}")

        self.short_steps: list[int] = []
        """The steps that have fewer groups than a batch."""
        batch_size = config.rollout.prompts_per_step
        for step in range(1, self.steps + 1):
            groups = len(self.offsets[step])
            if groups < batch_size:
                self.short_steps.append(step)
            if groups > batch_size and not config.sampling.dynamic:  # Only dynamic sampling picks among groups.
                raise InputError(
                    f"rollout.prompts_per_step is {batch_size}, but {path} has {groups} groups for step {step}"
                )

    def read(self, offset: int, with_files: bool = True) -> Group:
        """The group that begins at one of `offsets`. Only the rank that holds it needs its images' files."""
        with self._path.open("rb") as file:
            file.seek(offset)
            group: Group = decode_json(file.readline(), type=Group)
        group.settle_failures()
        return self._images.resolve(group, with_files)


@dataclass(frozen=True)
class _GroupRules:
    """What a stored group must be like for a run to train on it."""

    rollout: RolloutConfig
    model: Architecture
    reward_weights: dict[str, float]
    needs_values: bool

    def errors(self, group: Group) -> Iterator[str]:
        """What is wrong with a group. Read only the first: a check may rely on the earlier ones having passed."""
        if group.step < 1:
            yield f"step is {group.step}, but steps count from 1"
        count = len(group.completions)
        if count < self.rollout.num_generations:  # Resampling makes larger groups.
            yield f"the group has {count} completions, but rollout.num_generations is {self.rollout.num_generations}"

        yield from self._token_errors(group)
        if self.model.vision:
            yield from placeholder_errors(group, self.model.vision.placeholder_id)
        if self.rollout.routing_replay:
            for error in prompt_route_errors(group, self.model):
                yield f"the prompt {error}"
        for number, completion in enumerate(group.completions, start=1):
            yield from self._completion_errors(group, completion, f"completion {number}")

    def _token_errors(self, group: Group) -> Iterator[str]:
        sequences = [group.prompt_ids]
        sequences += [completion.token_ids for completion in group.completions]
        for completion in group.completions:
            sequences += [turn.token_ids for turn in completion.turns if len(turn.token_ids)]

        sequences.append(np.array([0, *group.suppressed_ids]))

        vocab = self.model.vocab
        for ids in sequences:
            if not len(ids):
                yield "a prompt or completion has no tokens"
            outside = ids[(ids < 0) | (ids >= vocab)]
            if len(outside):
                yield f"token id {outside[0]} is outside the model's vocabulary of {vocab}"

    def _completion_errors(self, group: Group, completion: Completion, label: str) -> Iterator[str]:
        length = len(completion.token_ids)
        staleness = group.staleness(completion)
        for name, array in (completion.arrays() | {"versions": staleness}).items():
            if len(array) != length and name != "kept_ids":
                yield f"{label} has {length} tokens but {len(array)} {name}"
        if (staleness < 0).any():
            yield f"{label} needs one version for each token, none above the group's"
        if np.isin(completion.token_ids, group.suppressed_ids).any():
            yield f"{label} has a token that is among the group's suppressed_ids"
        if length > self.rollout.max_completion_length:
            yield f"{label} has {length} tokens, more than rollout.max_completion_length"

        turn_starts = [turn.start for turn in completion.turns]
        value_starts = [start for start, _ in completion.values]
        for name, starts in (("turns", turn_starts), ("values", value_starts)):
            if starts != sorted(set(starts)) or not all(0 <= start < length for start in starts):
                yield f"the {name} of {label} must start in order, and within its tokens"
        if any(turn.follows == "nothing" and not len(turn.token_ids) for turn in completion.turns):
            yield f"{label} has a turn that follows nothing and has no tokens"

        is_scored = total_reward(completion.rewards, self.reward_weights) is not None
        if self.needs_values and is_scored and not completion.failed and 0 not in value_starts:
            yield f"{label} needs values that begin at token 0, for this advantage.estimator"
        if len(completion.context(group.prompt_ids)) > self.model.context:
            yield f"{label} and its prompt exceed the model's context of {self.model.context}"
        if completion.finish_reason is None:
            yield f"{label} needs a finish_reason of stop or length"

        kept_set_error = self._kept_set_error(completion)
        if kept_set_error:
            yield f"{label} {kept_set_error}"
        if self.rollout.routing_replay:
            for error in completion_route_errors(completion, self.model):
                yield f"{label} {error}"
        for name in self.reward_weights.keys() - completion.rewards.keys():
            yield f"{label} has no reward named {name!r}, only {', '.join(completion.rewards) or 'none'}"

    def _kept_set_error(self, completion: Completion) -> str | None:
        counts = completion.kept_counts
        ids = completion.kept_ids
        if counts is None and ids is None:
            if self.rollout.most_kept:
                return "has no kept_ids, which rollout.top_p, top_k and min_p need"
            return None
        if counts is None or ids is None or ((counts < 1) | (counts > _MOST_KEPT)).any() or counts.sum() != len(ids):
            return f"needs kept_counts from 1 to {_MOST_KEPT} that add up to the number of its kept_ids"

        vocab = self.model.vocab
        first_of_each_set = ids[counts.cumsum() - counts]
        if ids.min() < 0 or ids.max() >= vocab or (first_of_each_set != completion.token_ids).any():
            return "needs kept_ids within the vocabulary, with each token first in its own set"

        # Each pair of a set and an id becomes one number, so that a single search finds a repeat in any set.
        set_numbers = np.arange(len(counts)).repeat(counts)
        if len(np.unique(set_numbers * vocab + ids)) < len(ids):
            return "has a token twice in one set of its kept_ids"
        return None


def _index(
    path: Path, rules: _GroupRules, images: StoredImages, compares: int
) -> tuple[dict[int, list[int]], GroupLimits]:
    """Check every line of a rollout file. Returns the offsets at which each step's groups begin, and their limits."""
    limits = GroupLimits()
    offsets: dict[int, list[int]] = defaultdict(list)
    with path.open("rb") as file:
        for number, raw_line in enumerate(file, start=1):
            line = raw_line.removeprefix(codecs.BOM_UTF8)
            if not line.strip():
                continue

            try:
                group = images.resolve(decode_json(line, type=Group), with_files=False)
                problem = next(rules.errors(group), None)
            except InputError as error:
                problem = str(error)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                problem = str(error)
                if number == 1:  # The whole file is then likely to be something else.
                    problem += " (a rollout file is uncompressed JSON Lines, in UTF-8)"
            if problem:
                raise InputError(f"{path}, line {number}: {problem}")
            offsets[group.step].append(file.tell() - len(line))
            limits = limits.joined(GroupLimits.of_group(group, compares))
    return offsets, limits
