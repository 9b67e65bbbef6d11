"""vLLM inside the trainer's process, driven request by request."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from megatron_grpo.errors import GRPOError, InputError
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.rollout.engine.options import engine_options


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0


class Progress(NamedTuple):
    """What one step added to one request."""

    request: str
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: Literal["stop", "length"] | None


class Engine:
    """One rank of a replica. All ranks of a replica must make the same calls in the same order."""

    def __init__(self, job: Job, max_length: int, stop_ids: Iterable[int], watchdog: Watchdog, name: str) -> None:
        """`name` is the same on a replica's ranks, and apart from any other replica's or job's."""
        from vllm import EngineArgs, LLMEngine
        from vllm.usage.usage_lib import UsageContext

        self._watchdog, self._stop_ids = watchdog, sorted(stop_ids)
        self._asleep = False
        self._on_cpu = not torch.cuda.is_available()
        _check_build("cpu" if self._on_cpu else "cuda")
        _inspect_models_here()
        environment = dict(os.environ)
        # `LLM()`'s defaults suit the device. With any other context, an engine step has only 2,048 tokens.
        settings = EngineArgs(**engine_options(job, max_length, not self._on_cpu)).create_engine_config(
            UsageContext.LLM_CLASS
        )
        self._engine = LLMEngine(settings, _executor(name if self._on_cpu else None), log_stats=False)
        if self._on_cpu:
            for path in Path("/dev/shm").glob(f"{name}*"):  # All ranks have mapped these. A kill would leave them.
                path.unlink(missing_ok=True)
            # vLLM sets LD_PRELOAD and more, for worker processes that it does not start here.
            os.environ.clear()
            os.environ.update(environment)

    def add(self, request: str, token_ids: list[int], max_tokens: int, decoding: Decoding, seed: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            max_tokens=max_tokens,
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            top_k=decoding.top_k,
            seed=seed,
            stop_token_ids=self._stop_ids,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(request, {"prompt_token_ids": token_ids}, parameters)

    def step(self) -> list[Progress]:
        with self._watchdog.guard("the engine's step"):
            outputs: list[Any] = self._engine.step()
        progress = []
        for output in outputs:
            (new,) = output.outputs
            if new.finish_reason not in (None, "stop", "length"):
                raise GRPOError(f"vLLM ended a request with the reason {new.finish_reason!r}")
            logprobs = [choices[token].logprob for token, choices in zip(new.token_ids, new.logprobs, strict=True)]
            progress.append(Progress(output.request_id, new.token_ids, logprobs, new.finish_reason))
        return progress

    def abort(self, requests: Iterable[str]) -> None:
        self._engine.abort_request(list(requests))

    def sleep(self) -> None:
        """Give up the memory of the weights and the cache, until the next `load_weights`. A CPU keeps it."""
        if not self._asleep:
            self._engine.sleep(level=2)
            self._asleep = True

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take whole Hugging Face tensors, of which each rank keeps its shard. No request may be running."""
        if self._asleep:
            self._engine.wake_up(tags=["weights"])
        if self._on_cpu:
            self._engine.apply_model(_forget_expert_kernels)
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        if self._on_cpu:
            self._engine.apply_model(_repack_output_layer)
        if self._asleep:  # Only now, when the transfer's buckets no longer need the room.
            torch.cuda.empty_cache()
            self._engine.wake_up(tags=["kv_cache"])
            self._asleep = False
        self.clear_cache()

    def clear_cache(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise GRPOError("vLLM could not clear its prefix cache, which holds results of the old weights")

    def close(self) -> None:
        """This also destroys torch's default process group."""
        if self._asleep:  # Freeing its tensors would unmap their memory a second time.
            self._engine.wake_up()
        self._engine.engine_core.shutdown()


def _executor(shared_memory: str | None) -> Any:
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    class Executor(ExecutorWithExternalLauncher):
        def _distributed_args(self) -> tuple[str, int, int]:
            # The group exists, so the address goes unused, but the CPU worker names its shared memory after it.
            _, rank, local_rank = super()._distributed_args()
            return f"env:{shared_memory}", rank, local_rank

    return Executor if shared_memory else ExecutorWithExternalLauncher


def _check_build(device: str) -> None:
    from vllm.platforms import current_platform

    if device == "cuda" and current_platform.is_cpu():
        raise InputError(
            'torch sees a GPU, but vLLM is built for CPUs: pip install ".[gpu]" into a new environment, '
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU'
        )
    if device == "cpu" and not current_platform.is_cpu():
        raise InputError("torch sees no GPU, and vLLM is not built for CPUs: `megatron-grpo doctor` says what to do")


def _inspect_models_here() -> None:
    """vLLM would import the model's class in a new process, where the libraries that this one hides are in its way."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def _forget_expert_kernels(model: Any) -> None:
    """The CPU back end packs the experts' weights only when it makes their kernel, which a reload would keep."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel = None


def _repack_output_layer(model: Any) -> None:
    """The CPU back end multiplies by a packed copy of a tied output layer, which a reload leaves as it was."""
    if model.config.tie_word_embeddings:
        model.lm_head.quant_method.process_weights_after_loading(model.lm_head)
