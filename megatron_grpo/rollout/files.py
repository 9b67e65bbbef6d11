"""Rollout files: JSON Lines, one group a line."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from megatron_grpo.config import Config
from megatron_grpo.config.architecture import Architecture
from megatron_grpo.errors import InputError
from megatron_grpo.rollout.records import Group, total_reward

_DECODER = msgspec.json.Decoder(Group)


def append_groups(path: Path, groups: Iterable[Group]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(groups))


class RolloutFile:
    """A rollout file, checked whole when opened and then read a step at a time."""

    def __init__(self, path: Path, config: Config, model: Architecture) -> None:
        self._path = path
        self._offsets: dict[int, list[int]] = defaultdict(list)
        with path.open("rb") as file:
            start = file.read(len(codecs.BOM_UTF8))
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise InputError(f"{path} is UTF-16: save it as UTF-8")
            if start.startswith(b"\x1f\x8b"):
                raise InputError(f"{path} is gzipped: unpack it, as each step seeks its own lines")
            offset = file.seek(len(start) if start == codecs.BOM_UTF8 else 0)
            for number, line in enumerate(file, start=1):
                if line.strip():
                    try:
                        group = _DECODER.decode(line)
                        fault = next(_errors(group, config, model), None)
                    except (msgspec.DecodeError, UnicodeDecodeError) as error:
                        fault = str(error)
                    if fault:
                        raise InputError(f"{path}, line {number}: {fault}")
                    self._offsets[group.step].append(offset)
                offset += len(line)
        if (last := max(self._offsets, default=0)) < config.max_steps:
            raise InputError(f"max_steps is {config.max_steps}, but {path} ends at step {last}")
        wanted = config.rollout.prompts_per_step
        counts = {step: len(self._offsets[step]) for step in range(1, config.max_steps + 1)}
        for step, found in counts.items():
            if found > wanted and not config.sampling.dynamic:  # Only dynamic sampling picks among groups.
                raise InputError(f"rollout.prompts_per_step is {wanted}, but {path} has {found} groups for step {step}")
        self.short_steps = [step for step, found in counts.items() if found < wanted]

    def read(self, step: int) -> list[Group]:
        groups = []
        with self._path.open("rb") as file:
            for offset in self._offsets[step]:
                file.seek(offset)
                groups.append(_DECODER.decode(file.readline()))
        return groups


def _errors(group: Group, config: Config, model: Architecture) -> Iterator[str]:
    rollout, count, vocab = config.rollout, len(group.completions), model.vocab
    if group.step < 1:
        yield f"step is {group.step}, but steps count from 1"
    if count < rollout.num_generations:  # Resampling makes larger groups.
        yield f"the group has {count} completions, but rollout.num_generations is {rollout.num_generations}"
    read = [turn.token_ids for completion in group.completions for turn in completion.turns if turn.token_ids]
    for ids in (group.prompt_ids, *(completion.token_ids for completion in group.completions), *read):
        if not ids:
            yield "a prompt or completion has no tokens"
        elif min(ids) < 0 or max(ids) >= vocab:
            yield f"token id {min(ids) if min(ids) < 0 else max(ids)} is outside the model's vocabulary of {vocab}"
    for number, completion in enumerate(group.completions, start=1):
        length = len(completion.token_ids)
        if len(completion.logprobs) != length:
            yield f"completion {number} has {length} tokens but {len(completion.logprobs)} logprobs"
        if completion.versions and (len(completion.versions) != length or max(completion.versions) > group.version):
            yield f"completion {number} needs one version for each token, none above the group's"
        if length > rollout.max_completion_length:
            yield f"completion {number} has {length} tokens, more than rollout.max_completion_length"
        for name, starts in (
            ("turns", [t.start for t in completion.turns]),
            ("values", [n for n, _ in completion.values]),
        ):
            if starts != sorted(set(starts)) or not all(0 <= start < length for start in starts):
                yield f"the {name} of completion {number} must start in order, and within its tokens"
        if any(turn.follows == "nothing" and not turn.token_ids for turn in completion.turns):
            yield f"completion {number} has a turn that follows nothing and has no tokens"
        valued = completion.values and completion.values[0][0] == 0
        if (
            config.advantage.continuations
            and not valued
            and total_reward(completion.rewards, config.reward_weights) is not None
        ):
            yield f"completion {number} needs values that begin at token 0, for this advantage.estimator"
        if len(completion.context(group.prompt_ids)) > model.context:
            yield f"completion {number} and its prompt exceed the model's context of {model.context}"
        if completion.finish_reason is None:
            yield f"completion {number} needs a finish_reason of stop or length"
        for name in config.reward_weights.keys() - completion.rewards.keys():
            yield f"completion {number} has no reward named {name!r}, only {', '.join(completion.rewards) or 'none'}"
