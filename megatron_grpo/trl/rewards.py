"""From TRL's `reward_funcs`, `tools` and `environment_factory` to the sections `rewards` and `environment`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from megatron_grpo.errors import InputError
from megatron_grpo.trl.functions import Function, adapted_factory, function_name, reads_environments, reward_function
from megatron_grpo.trl.models import write_model
from megatron_grpo.trl.settings import Schedule, Settings


class Rewards:
    """Where a trainer's rewards come from: functions, reward models, and at most one from an environment."""

    def __init__(self, sources: Any, tokenizers: Any, tools: Sequence[Function], factory: Function | None) -> None:
        self._sources = _listed(sources)
        self._tokenizers = _listed(tokenizers) or [None] * len(self._sources)
        if len(self._tokenizers) != len(self._sources):
            raise InputError(f"reward_processing_classes needs an entry for each of {len(self._sources)} reward_funcs")
        if factory is not None and not callable(factory):
            raise InputError("environment_factory must be one callable: a dict of environments is not supported")
        functions = [each for each in self._sources if not _is_model(each)]
        self._readers = [each for each in functions if reads_environments(each, has_factory=bool(factory))]
        instance = factory() if factory else None
        self._own = [type(instance).__name__] * hasattr(instance, "get_reward")
        if len(self._readers) + len(self._own) > bool(factory):
            ways = "from its get_reward, or from one reward function that takes environments"
            raise InputError(f"an environment_factory gives one reward, {ways}")
        if not (self._sources or self._own):
            raise InputError("there is no reward: give reward_funcs, or an environment with get_reward")
        names = [_name(each) for each in self._sources] + self._own
        self.names = [f"{name}_{i + 1}" if name in names[:i] else name for i, name in enumerate(names)]
        adapted = factory and adapted_factory(factory, next(iter(self._readers), None))
        self.has_factory = bool(factory)
        self.environment = {"tools": list(tools), "factory": adapted} if tools or factory else {}

    def functions(self, schedule: Schedule, first: int = 0) -> list[Function]:
        """Those that worker processes call, each named as its entry in the settings."""
        named = zip(self._sources, self.names, strict=False)
        plain = [(each, name) for each, name in named if not (_is_model(each) or each in self._readers)]
        return [reward_function(function, name, schedule, first, self.has_factory) for function, name in plain]

    def write_models(self, folder: Path) -> dict[str, str]:
        """Write the reward models that no name or folder describes. Returns every model's path, by its reward."""
        paths = {}
        for source, tokenizer, name in zip(self._sources, self._tokenizers, self.names, strict=False):
            if isinstance(source, str | os.PathLike) and tokenizer is None:
                paths[name] = os.fspath(source)
            elif _is_model(source):
                if isinstance(source, str | os.PathLike):
                    source = transformers.AutoModelForSequenceClassification.from_pretrained(source)
                if tokenizer is None:
                    tokenizer = transformers.AutoTokenizer.from_pretrained(source.config.name_or_path)
                write_model(source, tokenizer, target := folder / f"reward-{name}")
                paths[name] = str(target)
        return paths

    def settings(self, weights: Sequence[float] | None, models: dict[str, str]) -> Settings:
        """`models` is what `write_models` gave."""
        if weights is not None and len(weights) != len(self._sources):
            raise InputError(f"reward_weights has {len(weights)} numbers, for {len(self._sources)} reward_funcs")
        all_weights = [*(weights or [1.0] * len(self._sources)), *[1.0] * len(self._own)]
        of_environment = [each in self._readers for each in self._sources] + [True] * len(self._own)
        entries = [
            {"name": name, "weight": weight, "model": models.get(name), "function": "environment" if built_in else None}
            for name, weight, built_in in zip(self.names, all_weights, of_environment, strict=True)
        ]
        return {"rewards": entries, "environment": self.environment}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _is_model(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | transformers.PreTrainedModel)


def _name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    if _is_model(source):
        return Path(source.config.name_or_path).name or type(source).__name__
    if not callable(source) or hasattr(source, "state_dict"):
        raise InputError(f"reward_funcs has a {type(source).__name__}: give functions, PreTrainedModels or their names")
    return function_name(source)
