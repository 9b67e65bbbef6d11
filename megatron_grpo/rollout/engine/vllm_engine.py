"""vLLM inside the trainer's process, driven request by request."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from megatron_grpo.compat.vllm import cpu_executor, do_without_torchvision, inspect_in_process
from megatron_grpo.compat.vllm_outputs import RouteRecorder, drop_impossible_logprobs
from megatron_grpo.errors import GRPOError, InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.model.families.routes import routed_layers
from megatron_grpo.model.weights.update import WeightUpdate
from megatron_grpo.rollout.engine.loading import WeightLoader
from megatron_grpo.rollout.engine.options import engine_config
from megatron_grpo.rollout.engine.request import Decoding, Generated, Request, StopStrings, logprobs_needed
from megatron_grpo.rollout.records import FinishReason
from megatron_grpo.serialization import Ints


class Engine:
    """One rank of a replica. All ranks of a replica must make the same calls in the same order."""

    def __init__(
        self,
        job: Job,
        max_length: int,
        stop_ids: Iterable[int],
        stop: StopStrings | None,
        watchdog: Watchdog,
        name: str,
    ) -> None:
        """`name` is the same on a replica's ranks, and apart from any other replica's or job's."""
        from vllm import LLMEngine
        from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

        self._watchdog, self._stop_ids, self._model = watchdog, sorted(stop_ids), job.architecture
        self._on_cpu = not torch.cuda.is_available()
        self._requests: dict[str, Request] = {}
        self._stop = stop
        _check_build("cpu" if self._on_cpu else "cuda")
        inspect_in_process()
        do_without_torchvision()
        with cpu_executor(name) if self._on_cpu else contextlib.nullcontext(ExecutorWithExternalLauncher) as executor:
            self._engine = LLMEngine(engine_config(job, max_length, not self._on_cpu), executor, log_stats=False)
        self._weights = WeightLoader(self._engine, job)
        self._routes = RouteRecorder(self._engine) if job.config.rollout.routing_replay and job.training else None
        if job.config.rollout.most_kept:
            drop_impossible_logprobs()

    def add(self, request: str, context: Ints, decoding: Decoding, seed: int, version: int, written: int = 0) -> None:
        """Start a request under the weights of `version`. The turn's first `written` tokens end its context."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = dict(vars(decoding))
        top = logprobs_needed(decoding.top_k, self._model.vocab) if sampling.pop("trained") else 0
        outputs: dict[str, Any] = {"flat_logprobs": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        parameters = SamplingParams(**sampling, **outputs, logprobs=top, seed=seed, stop_token_ids=self._stop_ids)
        ids = context.tolist()
        adapter = self._weights.adapter
        name = self._engine.add_request(request, {"prompt_token_ids": ids}, parameters, lora_request=adapter)
        routes = self._routes.chunks(name) if self._routes and decoding.trained else None
        self._requests[request] = Request(version, ids[-written - 1 :] if self._stop else [], bool(top), routes)

    def step(self) -> list[Generated]:
        """Run one engine step, and return the requests that ended in it."""
        with self._watchdog.guard("the engine's step"):
            outputs: list[Any] = self._engine.step()
        ended = []
        for output in outputs:
            (new,), request = output.outputs, self._requests[output.request_id]
            if new.finish_reason not in (None, "stop", "length"):
                raise GRPOError(f"vLLM ended a request with the reason {new.finish_reason!r}")
            for place, token in enumerate(new.token_ids):
                request.append(token, new.logprobs, place)
            stopped = self._stop and request.ends_in(self._stop)
            if stopped and not new.finish_reason:
                self._engine.abort_request([output.request_id])
            if stopped or new.finish_reason:
                ended.append(self._take(output.request_id, "stop" if stopped else new.finish_reason))
        return ended

    def abort(self, requests: list[str]) -> list[Generated]:
        self._engine.abort_request(requests)
        return [self._take(request, None) for request in requests]

    def sleep(self) -> None:
        """Give up the memory of the weights and the cache, until the next `load_weights`. A CPU keeps it."""
        self._weights.sleep()

    def load_weights(self, update: WeightUpdate) -> None:
        """The weight sync. No request may be running."""
        self._weights.load(update)
        self.clear_cache()

    def clear_cache(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise GRPOError("vLLM could not clear its prefix cache, which holds results of the old weights")
        if self._routes:
            self._routes.clear_cache()

    def close(self) -> None:
        """Shut vLLM down, which also destroys torch's default process group."""
        self._weights.wake()  # Freeing a sleeping engine's tensors would unmap their memory a second time.
        self._engine.engine_core.shutdown()

    def _take(self, name: str, finish_reason: FinishReason | None) -> Generated:
        request, routes = self._requests.pop(name), None
        if request.ids and request.route_chunks:
            routes = np.concatenate(request.route_chunks)[:, routed_layers(self._model)]
        return Generated(name, request.tokens(), finish_reason, routes)


def _check_build(device: str) -> None:
    from vllm.platforms import current_platform

    if device == "cuda" and current_platform.is_cpu():
        fix = 'pip install ".[gpu]" into a new environment, or set CUDA_VISIBLE_DEVICES="" to train on the CPU'
        raise InputError(f"torch sees a GPU, but vLLM is built for CPUs: {fix}")
    if device == "cpu" and not current_platform.is_cpu():
        raise InputError("torch sees no GPU, and vLLM is not built for CPUs: `megatron-grpo doctor` says what to do")
