"""Reward functions and environments, called as TRL calls them."""

import functools
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.trl.settings import Schedule

Function = Callable[..., Any]
_OF_A_ROLLOUT = ("completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_REQUIRED = inspect.Parameter.empty


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def reward_function(function: Function, name: str, schedule: Schedule, first: int) -> Function:
    """`function` under that name, with a `trainer_state` that counts updates, from `first` at the job's step 0."""
    per_generation, per_epoch, total = schedule

    def reward(**arguments: Any) -> Any:
        if state := arguments.get("trainer_state"):
            step = first + state.global_step * per_generation
            arguments["trainer_state"] = SimpleNamespace(global_step=step, max_steps=total, epoch=step / per_epoch)
        return function(**arguments)

    vars(reward)["__wrapped__"], reward.__name__ = function, name  # Arguments are offered by its signature.
    return reward


def reads_environments(function: Any) -> bool:
    """Whether this is a reward function that takes the rollouts' environment objects."""
    if not callable(function) or "environments" not in (parameters := inspect.signature(function).parameters):
        return False
    for name in (name for name in _OF_A_ROLLOUT if name in parameters and parameters[name].default is _REQUIRED):
        apart = (
            f"the reward {function_name(function)} takes environments, so it runs beside one, with the row's columns"
        )
        raise InputError(f"{apart}: move what needs {name} to another reward function")
    return True


def adapted_factory(factory: Function, reward: Function | None) -> Function:
    """Environments whose public methods are all tools, `step` included, and whose reward may be `reward`'s result."""

    def environment() -> Any:
        instance = factory()
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        # A tool is called by its method's own name, whichever attribute holds it.
        methods = {"step_" if name == "step" else name: getattr(instance, name) for name in names}
        methods |= _scored_by(reward, instance) if reward else {}
        return type(type(instance).__name__, (), {name: staticmethod(each) for name, each in methods.items()})()

    return environment


def _scored_by(reward: Function, instance: Any) -> dict[str, Function]:
    """A `reset` that notes the row, and a `get_reward` that calls `reward` with it, as a batch of one."""
    batch: dict[str, list[Any]] = {}

    def reset(**row: Any) -> Any:
        batch.clear()
        batch.update({"prompts" if name == "prompt" else name: [value] for name, value in row.items()})
        return instance.reset(**row)

    def score() -> Any:
        return reward(**batch | {"environments": [instance]})

    async def get_reward() -> float | None:
        return _single(await score())

    is_async = inspect.iscoroutinefunction(reward)
    return {"reset": reset, "get_reward": get_reward if is_async else lambda: _single(score())}


def _single(rewards: Any) -> float | None:
    (value,) = rewards
    return None if value is None or math.isnan(value) else float(value)
