"""Import the functions that settings name."""

import hashlib
import importlib
import importlib.util
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_grpo.config.schema import Config
from megatron_grpo.errors import InputError

FROM_PYTHON = "<python>"
BUILT_IN_REWARDS = {
    name: f"{name}_reward" for name in ("math", "environment", "regex", "format", "none", "judge", "code")
}
BUILT_IN_REWARDS |= {name: name for name in ("exact_match", "math_reward", "regex_reward", "format_reward")}


def named_functions(config: Config) -> dict[str, str]:
    """The user's functions that a run will import, by setting."""
    keys = "sampling.filter_function", "advantage.function", "loss.function", "loss.token_weight_function"
    named = {key: operator.attrgetter(key)(config) for key in keys}
    if config.generates:
        named |= {"environment.factory": config.environment.factory, "environment.agent": config.environment.agent}
        named |= {f"environment.tools.{index}": spec for index, spec in enumerate(config.environment.tools)}
    for index, reward in enumerate(config.rewards):
        if not config.rollout.replay and reward.function not in BUILT_IN_REWARDS:
            named[f"rewards.{index}.function"] = reward.function
    return {key: spec for key, spec in named.items() if spec is not None}


def function_errors(config: Config) -> Iterator[str]:
    """Check each name's form and file, without running the user's code, which may import torch."""
    for key, spec in named_functions(config).items():
        where, _, name = spec.rpartition(":")
        if not where or not name:
            built_in = ", or one of math, exact_match, regex, format, judge, code and environment" * key.startswith(
                "rewards"
            )
            yield f"{key} is {spec!r}: write file.py:name or module:name{built_in}"
        elif where == FROM_PYTHON and spec not in config.environment.pickled:
            yield f"{key} was given from Python when these settings were saved: give it again, or write file.py:name"
        elif where.endswith(".py") and not Path(where).is_file():
            yield f"{key}: {where} does not exist"


def import_function(spec: str, pickled: Mapping[str, bytes] = {}) -> Callable[..., Any]:
    """Import a built-in reward, `file.py:name` or `module:name`, or load one of `pickled`."""
    if spec in pickled:
        return pickle.loads(pickled[spec])
    if spec in BUILT_IN_REWARDS:
        spec = f"megatron_grpo.rewards:{BUILT_IN_REWARDS[spec]}"
    where, _, name = spec.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise InputError(f"cannot import {spec}: {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"cannot import {spec}: {where} has no function {name!r}")
    return function


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        # Last, so that the file can import its neighbours and they hide no library.
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
