"""Drive vLLM's engine core, and read a step's results as arrays.

`LLMEngine.step` would build several Python objects for every token, and one for each of its top log-probs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np


class StepResult(NamedTuple):
    """What one forward pass sampled. Each request has at most one new token."""

    outputs: list[Any]
    """vLLM's `EngineCoreOutput` of each request that has news."""
    rows: dict[str, int]
    """Each request's row in the arrays."""
    token_ids: np.ndarray
    """[rows, 1 + top] The sampled token, and then the likeliest ones, among which it may stand again."""
    logprobs: np.ndarray
    """[rows, 1 + top] Their log-probs, which are -inf outside the kept set."""


class EngineCore:
    """vLLM's scheduler and model runner, without the layer above them that builds each request's output.

    With async scheduling, a step launches a forward pass and returns the result of the one before it.
    """

    def __init__(self, engine: Any, after_pass: Callable[[], None] | None = None) -> None:
        """`engine` is vLLM's `LLMEngine`. `after_pass` is called when the oldest forward pass under way has ended."""
        self._engine = engine
        self._core = engine.engine_core.engine_core
        self._scheduler = self._core.scheduler
        self._runner = self._core.model_executor.driver_worker.model_runner
        self._has_peers = engine.vllm_config.parallel_config.data_parallel_size > 1
        """Whether it is one of several replicas in an expert group."""
        self._results: list[StepResult] = []
        self._after_pass = after_pass

        self._update_from_output = self._scheduler.update_from_output
        self._scheduler.update_from_output = self._keep_result

    @property
    def cache_tokens(self) -> int:
        """The tokens that the cache holds when it is full."""
        return self._engine.vllm_config.cache_config.kv_cache_size_tokens

    def free_cache_tokens(self) -> int:
        """Below 0 if the requests that wait, new or preempted, need more than is free."""
        free = self.cache_tokens * (1 - self._scheduler.kv_cache_manager.usage)
        waiting = sum(request.num_tokens for request in self._scheduler.waiting)
        return int(free) - waiting

    def add(self, name: str, prompt: dict[str, Any], parameters: Any, adapter: Any) -> None:
        """Start a request, with vLLM's `EngineInput`, `SamplingParams` and `LoRARequest`.

        No earlier request may have had this `name`: the runner hears of that one's end only at a later step.
        """
        tasks = self._engine.get_supported_tasks()
        request = self._engine.input_processor.process_inputs(name, prompt, parameters, tasks, lora_request=adapter)
        self._engine.engine_core.add_request(request)

    def abort(self, names: list[str]) -> None:
        """End these requests. A token that is under way for one of them is dropped."""
        self._core.abort_requests(names)

    def step(self, adapter: Any) -> list[StepResult]:
        """Launch a forward pass, and return the results of those that have ended.

        In an expert group this makes exactly one pass, also with no request, since the other replicas need our experts.
        """
        # Given an empty schedule, the V1 runner makes a dummy pass itself. V2 does not.
        runner_covers = self._scheduler.has_requests() and not self._engine.vllm_config.use_v2_model_runner
        with self._dummies_with(adapter):
            _, launched = self._core.step_fn()
            if self._has_peers and not launched and not runner_covers:
                self._core.execute_dummy_batch()
        return self._take_results()

    def drain(self) -> list[StepResult]:
        """Wait for the forward pass that is under way, and launch no other."""
        while self._core.batch_queue:
            future, schedule, _ = self._core.batch_queue.pop()
            self._scheduler.update_from_output(schedule, future.result())
        return self._take_results()

    def _keep_result(self, schedule: Any, sampled: Any) -> dict[int, Any]:
        """Stands in for the scheduler's `update_from_output`, through which every pass's result goes."""
        arrays = sampled.logprobs
        sampled.logprobs = None  # Or the scheduler would slice them for each request.
        if self._after_pass:
            self._after_pass()

        by_client = self._update_from_output(schedule, sampled)
        if by_client and by_client[0].outputs:
            rows = sampled.req_id_to_index
            self._results.append(StepResult(by_client[0].outputs, rows, arrays.logprob_token_ids, arrays.logprobs))
        return by_client

    def _take_results(self) -> list[StepResult]:
        results = self._results
        self._results = []
        return results

    @contextlib.contextmanager
    def _dummies_with(self, adapter: Any) -> Iterator[None]:
        """A scope in which dummy passes use this adapter.

        vLLM's own would put an empty adapter on experts that other replicas use, and then remove ours.
        """
        if adapter is None or not self._has_peers:
            yield
            return

        def select(_config: Any, num_scheduled_tokens: np.ndarray, *_: Any, **__: Any) -> Any:
            adapter_of_request = (adapter.lora_int_id,) * len(num_scheduled_tokens)
            adapter_of_token = (adapter.lora_int_id,) * int(num_scheduled_tokens.sum())
            self._runner._set_active_loras(adapter_of_request, adapter_of_token, {adapter})
            return contextlib.nullcontext()

        self._runner.maybe_dummy_run_with_lora = select
        try:
            yield
        finally:
            del self._runner.maybe_dummy_run_with_lora


@functools.cache
def allow_async_scheduling_on_cpu() -> None:
    """vLLM switches it off there, as it hides no time. With it, a CPU's steps come in the order of a GPU's."""
    from vllm.platforms.cpu import CpuPlatform

    adapt = CpuPlatform.check_and_update_config

    def adapt_the_rest(config: Any) -> None:
        wanted = config.scheduler_config.async_scheduling
        adapt(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(adapt_the_rest)
