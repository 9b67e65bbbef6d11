"""vLLM inside the trainer's process, driven request by request."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_grpo.compat.vllm import (
    cpu_executor,
    do_without_torchvision,
    forget_expert_kernels,
    inspect_in_process,
    loading_sinks,
    repack_output_layer,
)
from megatron_grpo.errors import GRPOError, InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.model.weights.adapter import merged, peft_files, without_adapter
from megatron_grpo.model.weights.fusion import engine_tensors
from megatron_grpo.rollout.engine.options import engine_options
from megatron_grpo.rollout.engine.weights import takes_adapter
from megatron_grpo.rollout.records import FinishReason, TokenData
from megatron_grpo.serialization import Ints


@dataclass(frozen=True)
class Decoding:
    """Arguments of vLLM's `SamplingParams`."""

    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0


class Generated(NamedTuple):
    """All that one request wrote."""

    request: str
    tokens: TokenData
    finish_reason: FinishReason | None
    """None if it was aborted."""


class Engine:
    """One rank of a replica. All ranks of a replica must make the same calls in the same order."""

    def __init__(self, job: Job, max_length: int, stop_ids: Iterable[int], watchdog: Watchdog, name: str) -> None:
        """`name` is the same on a replica's ranks, and apart from any other replica's or job's."""
        from vllm import EngineArgs, LLMEngine
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

        self._watchdog, self._stop_ids, self._model = watchdog, sorted(stop_ids), job.architecture
        self._asleep, self._on_cpu = False, not torch.cuda.is_available()
        self._requests: dict[str, tuple[int, list[int], list[float]]] = {}
        """Each running request's policy version, and its tokens and log-probs so far."""
        self._takes_adapter = takes_adapter(job)
        self._adapter: Any = None
        """vLLM's `LoRARequest` for the latest adapter."""
        _check_build("cpu" if self._on_cpu else "cuda")
        inspect_in_process()
        do_without_torchvision()
        with cpu_executor(name) if self._on_cpu else contextlib.nullcontext(ExecutorWithExternalLauncher) as executor:
            arguments = EngineArgs(**engine_options(job, max_length, not self._on_cpu))
            # `LLM()`'s defaults suit the device. With any other context, an engine step has only 2,048 tokens.
            self._engine = LLMEngine(arguments.create_engine_config(UsageContext.LLM_CLASS), executor, log_stats=False)

    def add(self, request: str, context: Ints, decoding: Decoding, seed: int, version: int) -> None:
        """Start a request. `version` is that of the weights in the engine, which each of its tokens records."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        outputs: dict[str, Any] = {"logprobs": 0, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        parameters = SamplingParams(**vars(decoding), **outputs, seed=seed, stop_token_ids=self._stop_ids)
        self._engine.add_request(
            request, {"prompt_token_ids": context.tolist()}, parameters, lora_request=self._adapter
        )
        self._requests[request] = version, [], []

    def step(self) -> list[Generated]:
        """Run one engine step, and return the requests that ended in it."""
        with self._watchdog.guard("the engine's step"):
            outputs: list[Any] = self._engine.step()
        ended = []
        for output in outputs:
            (new,), (_, ids, logprobs) = output.outputs, self._requests[output.request_id]
            if new.finish_reason not in (None, "stop", "length"):
                raise GRPOError(f"vLLM ended a request with the reason {new.finish_reason!r}")
            ids += new.token_ids
            logprobs += [choices[token].logprob for token, choices in zip(new.token_ids, new.logprobs, strict=True)]
            if new.finish_reason:
                ended.append(self._take(output.request_id, new.finish_reason))
        return ended

    def abort(self, requests: list[str]) -> list[Generated]:
        self._engine.abort_request(requests)
        return [self._take(request, None) for request in requests]

    def sleep(self) -> None:
        """Give up the memory of the weights and the cache, until the next `load_weights`. A CPU keeps it."""
        if not self._asleep:
            self._engine.sleep(level=2)
            self._asleep = True

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The weight sync: each rank keeps its shard of the table's whole tensors. No request may be running."""
        if self._asleep:
            self._engine.wake_up(tags=["weights"])
        adapter: dict[str, Tensor] = {}
        base = without_adapter(tensors, adapter) if self._takes_adapter else merged(tensors, self._model, adapter)
        if first := next(base, None):  # A later sync may have only the adapter.
            self._reload(itertools.chain([first], base))
        if self._takes_adapter:
            self._load_adapter(adapter)
        if self._asleep:  # Only now, when the weight sync's buckets no longer need the room.
            torch.cuda.empty_cache()
            self._engine.wake_up(tags=["kv_cache"])
            self._asleep = False
        self.clear_cache()

    def clear_cache(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise GRPOError("vLLM could not clear its prefix cache, which holds results of the old weights")

    def close(self) -> None:
        """Shut vLLM down, which also destroys torch's default process group."""
        if self._asleep:  # Freeing its tensors would unmap their memory a second time.
            self._engine.wake_up()
        self._engine.engine_core.shutdown()

    def _reload(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._on_cpu:
            self._engine.apply_model(forget_expert_kernels)
        (named,) = self._engine.apply_model(lambda model: loading_sinks(model, engine_tensors(tensors, self._model)))
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": named})
        if self._on_cpu:
            self._engine.apply_model(repack_output_layer)

    def _load_adapter(self, adapter: dict[str, Tensor]) -> None:
        """vLLM reads an adapter only from a PEFT folder, and again only under a new number."""
        from vllm.lora.request import LoRARequest

        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in peft_files(adapter, replace(self._model, multimodal=False)).items():
                Path(folder, name).write_bytes(content)
            self._adapter = LoRARequest(f"policy-{number}", number, folder)
            self._engine.add_lora(self._adapter)

    def _take(self, request: str, finish_reason: FinishReason | None) -> Generated:
        version, ids, logprobs = self._requests.pop(request)
        arrays = np.array(ids, np.int32), np.array(logprobs, np.float32), np.full(len(ids), version, np.int32)
        return Generated(request, TokenData(*arrays), finish_reason)


def _check_build(device: str) -> None:
    from vllm.platforms import current_platform

    if device == "cuda" and current_platform.is_cpu():
        fix = 'pip install ".[gpu]" into a new environment, or set CUDA_VISIBLE_DEVICES="" to train on the CPU'
        raise InputError(f"torch sees a GPU, but vLLM is built for CPUs: {fix}")
    if device == "cpu" and not current_platform.is_cpu():
        raise InputError("torch sees no GPU, and vLLM is not built for CPUs: `megatron-grpo doctor` says what to do")
