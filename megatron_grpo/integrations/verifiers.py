"""A `verifiers` environment as rows and an agent."""

import asyncio
import contextlib
import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from typing import Any

from megatron_grpo.compat.verifiers import registered_executors
from megatron_grpo.config.extras import import_extra
from megatron_grpo.errors import InputError
from megatron_grpo.runtime.network_errors import certain_outage, possible_outage

# What the policy did wrong. The rubric scores such a rollout, and any other error leaves it without a reward.
_POLICY_ERRORS = ("EmptyModelResponseError", "ToolParseError", "ToolCallError")
# The codes with which the endpoint refuses a call at one of the run's limits.
_LIMITS = ("rollout_limit_reached", "context_length_exceeded")
# `MathRubric` only warns when its own process fails.
_MATH_FAILURES = ("Math verification failed", "Math verification hit hard timeout")


class VerifiersEnvironment:
    """An environment's data sets as `rows`, and its rollouts and rubric as `agent`, for `environment.agent`.

    `source` is an installed environment's name, or a `load_environment` function, and `arguments` go to that. A reward
    function that raises fails its rollout. With `errors_score_zero` it gives 0, as it does in the library, unless
    the error may be that of a server which is down.
    """

    def __init__(
        self, source: str | Callable[..., Any], arguments: Mapping[str, Any] = {}, errors_score_zero: bool = False
    ) -> None:
        self._source = source
        self._arguments = dict(arguments)
        self._errors_score_zero = errors_score_zero

        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # The library imports OpenAI's Agents SDK.
        self._library = import_extra("verifiers", "verifiers")
        if not hasattr(self._library, "load_environment"):
            raise InputError("this verifiers has no load_environment, or cannot load: install megatron-grpo[verifiers]")
        importlib.import_module("openai.resources.chat")  # Else each rollout's fork would import it.

        self._name = f"the verifiers environment {getattr(source, '__name__', source)}"
        try:
            with _handlers_kept():
                if isinstance(source, str):
                    self._environment = self._library.load_environment(source, **arguments)
                else:
                    self._environment = source(**arguments)
        except Exception as error:
            cause = error.__cause__ or error
            raise InputError(f"cannot load {self._name}: {type(cause).__name__}: {cause}") from error
        if not isinstance(self._environment, self._library.Environment):
            raise InputError(f"{self._name} gave {self._environment!r:.80}, which is no verifiers.Environment")
        if self._environment.requires_group_rollouts:
            raise InputError(f"{self._name} scores whole groups, but here each rollout is scored alone")

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the environment again, which may hold what cannot be pickled."""
        return type(self), (self._source, self._arguments, self._errors_score_zero)

    def rows(self, split: str = "train") -> Any:
        """The environment's `train` or `test` data set, with its system prompt and examples in each prompt."""
        rows = None
        if split == "train":
            rows = self._environment.build_dataset()
        elif split == "test":  # Its get_eval_dataset would fall back on the training set.
            rows = self._environment.build_eval_dataset()
        if rows is None:
            raise InputError(
                f"{self._name} has no data set for the split {split!r}: train is `dataset`, test `eval_dataset`"
            )
        return rows

    def agent(self, base_url: str, api_key: str, prompt: Any, **columns: Any) -> float:
        """Play one rollout against the endpoint, and return the rubric's reward."""
        row = {"example_id": 0, **columns, "prompt": prompt}
        with _own_process_pools(), _rubric_errors() as rubric_errors:
            output = asyncio.run(self._roll_out(base_url, api_key, row))

        self._refuse_outages(rubric_errors)

        error = output["error"]
        if error and error["error"] not in _POLICY_ERRORS:
            raise RuntimeError(f"{self._name} failed: {error['error_chain_repr']}")
        if rubric_errors and not self._errors_score_zero:
            raise RuntimeError(f"{self._name} failed: {rubric_errors[0].getMessage()}. See errors_score_zero")
        return float(output["reward"])

    def _refuse_outages(self, rubric_errors: list[logging.LogRecord]) -> None:
        """The library gives 0 where a reward function's server is down. Even `errors_score_zero` must not keep that."""
        server = f"a server that {self._name} calls"
        causes = []
        for record in rubric_errors:
            if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
                causes.append(record.exc_info[1])

        for cause in causes:
            outage = certain_outage(cause, server)
            if outage:
                raise outage
        for cause in causes:
            outage = possible_outage(cause, server)
            if outage:  # The completion may have caused it, so a wait might never end.
                raise RuntimeError(f"{self._name} failed: a reward function's server may be down, as {outage.problem}")

    async def _roll_out(self, base_url: str, api_key: str, row: dict[str, Any]) -> Any:
        import openai

        library = self._library

        class Policy(library.OpenAIChatCompletionsClient):  # type: ignore[name-defined]
            async def get_native_response(self, *arguments: Any, **options: Any) -> Any:
                try:
                    return await super().get_native_response(*arguments, **options)
                except openai.BadRequestError as error:
                    if error.code in _LIMITS:  # The library then ends the rollout in good order, and scores it.
                        raise library.OverlongPromptError from error
                    raise

        # A call waits for as long as the model trains.
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None) as client:
            return await self._environment.run_rollout(row, Policy(client), "policy", {})


@contextlib.contextmanager
def _handlers_kept() -> Iterator[None]:
    """Put the signal handlers back afterwards.

    An environment makes its process exit on SIGTERM, on which a job must first finish its step and save.
    """
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextlib.contextmanager
def _own_process_pools() -> Iterator[None]:
    """Give this process fresh copies of the library's process pools.

    Rollouts are forks. If they shared the pipes of `MathRubric`'s pool, they would get each other's scores.
    """
    pools = [executor for executor in registered_executors() if isinstance(executor, ProcessPoolExecutor)]
    for pool in pools:
        ProcessPoolExecutor.__init__(pool, max_workers=1)
    try:
        yield
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _is_error(record: logging.LogRecord) -> bool:
    """Also gives the record the exception that is being handled, which the library leaves out."""
    if record.levelno < logging.ERROR and not record.getMessage().startswith(_MATH_FAILURES):
        return False
    if sys.exception() is not None:
        record.exc_info = record.exc_info or sys.exc_info()
    return True


@contextlib.contextmanager
def _rubric_errors() -> Iterator[list[logging.LogRecord]]:
    """Collect the errors that rubrics log, however quiet the user has made the log.

    A rubric catches what its reward functions raise, so only its log tells of them.
    """
    logger = logging.getLogger("verifiers.rubrics")
    handler = BufferingHandler(2**30)
    handler.addFilter(_is_error)

    level = logger.level
    disabled = logging.root.manager.disable
    logging.disable(logging.NOTSET)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logging.disable(disabled)
