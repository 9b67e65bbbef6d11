"""From TRL's `train_dataset` and `eval_dataset` to rows that `train` and `evaluate` take."""

from typing import Any

import datasets

from megatron_grpo.errors import InputError
from megatron_grpo.trl.config import GRPOConfig
from megatron_grpo.trl.settings import prompts_per_step, updates_per_generation

_EMPTY_PROMPT = [{"role": "user", "content": ""}]


def training_rows(given: Any, args: GRPOConfig, has_environment: bool) -> Any:
    """Of a stream, the rows that `max_steps` needs. An environment may supply the prompts, so then None will do."""
    is_stream, is_absent = isinstance(given, datasets.IterableDataset), given is None and has_environment
    if (is_stream or is_absent) and args.max_steps <= 0:
        raise InputError(f"train_dataset is {'a stream' if is_stream else 'None'}, so max_steps must be set")
    if is_absent:
        given = [{}] * prompts_per_step(args)
    elif is_stream:
        count = -(-args.max_steps // updates_per_generation(args)) * prompts_per_step(args)
        given = (given.shuffle(seed=args.seed) if args.shuffle_dataset else given).take(count)
    return rows("train_dataset", given, has_environment)


def rows(argument: str, given: Any, has_environment: bool) -> Any:
    """A `Dataset` or a list, with a `prompt` in each row. A stream is read to its end."""
    given = list(given) if isinstance(given, datasets.IterableDataset) else given
    if not isinstance(given, datasets.Dataset | list) or not len(given):
        found = f"has the splits {', '.join(given)}" if isinstance(given, dict) else f"is {given!r:.60}"
        raise InputError(f"{argument} must be one datasets.Dataset with rows, but {found}")
    for column in ("image", "images"):
        if given[0].get(column):
            unseen = "which TRL would show to the model, but prompts here are text"
            raise InputError(f"{argument} has a column `{column}`, {unseen}: rename it if it is meant for the rewards")
    if "prompt" in given[0]:
        return given
    if not has_environment:
        raise InputError(f"{argument} needs a column `prompt`, and has {', '.join(given[0])}")
    return [{"prompt": _EMPTY_PROMPT, **row} for row in given]
