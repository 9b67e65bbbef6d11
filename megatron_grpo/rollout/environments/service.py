"""Environments and tools, as a worker process holds them."""

import asyncio
import functools
import inspect
import math
import numbers
import signal
from collections.abc import Callable
from typing import Any, NoReturn

from megatron_grpo.config.functions import import_function
from megatron_grpo.config.rollout import EnvironmentConfig
from megatron_grpo.data.messages import read_messages
from megatron_grpo.data.rows import Row, spelt_for
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.programs import check_python_tool, raise_python_tool_fault
from megatron_grpo.rollout.environments.mcp_tools import McpTools

_NO_TOOLS = ("reset", "step", "get_reward")


class _Overdue(BaseException):
    """Not an Exception, which a tool might catch."""


def _interrupt(*_: Any) -> NoReturn:
    raise _Overdue


class EnvironmentService:
    """As in TRL, an instance serves one conversation at a time, and is reset for the next."""

    def __init__(self, settings: EnvironmentConfig) -> None:
        self._settings, self._runner = settings, asyncio.Runner()
        load = functools.partial(import_function, pickled=settings.pickled)
        self._functions = [load(spec) for spec in settings.tools]
        self._served = [function for server in settings.mcp_servers for function in McpTools(server).functions]
        self._factory: Callable[[], Any] = load(settings.factory) if settings.factory else lambda: None
        self._spare: list[Any] = [self._factory()]
        self._busy: dict[str, Any] = {}
        if settings.factory and not hasattr(self._spare[0], "reset"):
            raise InputError(f"environment.factory {settings.factory} has no method reset")
        check_python_tool(self._own_tools(self._spare[0]).values())

    @property
    def holds_state(self) -> bool:
        """Whether losing this process would cost conversations their environments."""
        return bool(self._busy)

    def describe(self) -> tuple[list[dict[str, Any]], bool]:
        """The tools' schemas, and whether the environment gives a reward."""
        schemas = []
        for name, tool in self._own_tools(self._spare[0]).items():
            from transformers.utils import get_json_schema

            try:
                schemas.append(get_json_schema(tool))
            except Exception as error:
                raise InputError(f"the tool {name} needs type hints and a Google-style docstring: {error}") from None
        for tool in self._served:
            if tool.__name__ in (schema["function"]["name"] for schema in schemas):
                raise InputError(f"two tools are named {tool.__name__}: leave it out of its MCP server's `tools`")
            schemas.append(vars(tool)["schema"])
        return schemas, hasattr(self._spare[0], "get_reward")

    def reset(self, key: str, row: Row) -> str | None:
        if not self._settings.factory:
            return None
        environment = self._busy[key] = self._spare.pop() if self._spare else self._factory()
        result = self._call(environment.reset, **spelt_for(inspect.signature(environment.reset), row))
        if not isinstance(result, str | None):
            raise InputError(f"the environment's reset should return text or None, not {result!r:.80}")
        return result

    def use_tool(self, key: str, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """What the model is told, and whether the call failed."""
        tools = self._own_tools(self._environment(key)) | {tool.__name__: tool for tool in self._served}
        try:
            if name not in tools:
                raise LookupError(f"there is no tool named {name}")
            result, failed = str(self._call(tools[name], **arguments)), False
        except (Exception, SystemExit) as error:
            result, failed = str({"error": str(error) or type(error).__name__}), True
        raise_python_tool_fault()
        return result[: self._settings.max_observation_characters], failed

    def step(self, key: str, text: str) -> str | list[dict[str, Any]] | None:
        environment = self._environment(key)
        result = self._call(environment.step, text) if hasattr(environment, "step") else None
        raise_python_tool_fault()
        if isinstance(result, str | None):
            return result
        if (messages := read_messages(result)) is None:
            raise InputError(f"the environment's step should return text, messages or None, not {result!r:.80}")
        return messages

    def finish(self, key: str) -> float | None:
        environment = self._environment(key)
        reward = self._call(environment.get_reward) if hasattr(environment, "get_reward") else None
        if reward is not None and not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
            raise InputError(f"the environment's get_reward should return a finite number or None, not {reward!r:.80}")
        if key in self._busy:
            self._spare.append(self._busy.pop(key))
        return None if reward is None else float(reward)

    def discard(self, key: str) -> None:
        """Drop an environment that failed or was left in mid-conversation, so that it is not used again."""
        self._busy.pop(key, None)

    def _environment(self, key: str) -> Any:
        if self._settings.factory and key not in self._busy:
            raise RuntimeError("its state was lost when its worker process had to be killed")
        return self._busy.get(key)

    def _own_tools(self, environment: Any) -> dict[str, Callable[..., Any]]:
        names = [name for name in dir(type(environment)) if not name.startswith("_") and name not in _NO_TOOLS]
        methods = [getattr(environment, name) for name in names if inspect.isroutine(getattr(type(environment), name))]
        return {tool.__name__: tool for tool in (*self._functions, *methods)}

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """A signal ends most hangs, and keeps the process. The rank kills it if that fails."""
        timeout = self._settings.timeout
        try:
            if inspect.iscoroutinefunction(function):
                return self._runner.run(asyncio.wait_for(function(*arguments, **options), timeout))
            signal.signal(signal.SIGALRM, _interrupt)
            signal.setitimer(signal.ITIMER_REAL, timeout)
            try:
                return function(*arguments, **options)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _Overdue:
            raise TimeoutError(f"it timed out after {timeout:g} s") from None
