"""What vLLM needs to run inside the trainer's process, and on a CPU."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor


def inspect_in_process() -> None:
    """vLLM would import a model's class in a new process, where the libraries that this one hides are in its way."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


@contextlib.contextmanager
def cpu_executor(name: str) -> Iterator[Any]:
    """The executor class for an engine that is built in this scope. `name` sets its replica's shared memory apart."""
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    class Executor(ExecutorWithExternalLauncher):
        def _distributed_args(self) -> tuple[str, int, int]:
            # The group exists, so the address goes unused, but the CPU worker names its shared memory after it.
            _, rank, local_rank = super()._distributed_args()
            return f"env:{name}", rank, local_rank

    variables = dict(os.environ)
    yield Executor

    for path in Path("/dev/shm").glob(f"{name}*"):  # All ranks have mapped these. A kill would leave them.
        path.unlink(missing_ok=True)
    os.environ.clear()  # vLLM sets LD_PRELOAD and more, for worker processes that it does not start here.
    os.environ.update(variables)


def loading_sinks(model: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Hand on all `tensors`, and copy gpt-oss's attention sinks into the model as they pass.

    A reload would write the sinks into placeholders, and keep the old ones. Call this before the reload starts, while
    the model still has its real parameters.
    """
    from vllm.distributed import get_tensor_model_parallel_rank

    sinks = {}
    for name, parameter in model.named_parameters():
        if "sinks" in name:
            sinks[name.replace(".attn.", ".self_attn.")] = parameter

    def load(name: str, tensor: Tensor) -> tuple[str, Tensor]:
        if name in sinks:
            shards = tensor.split(len(sinks[name]))
            sinks[name].data.copy_(shards[get_tensor_model_parallel_rank()])
        return name, tensor

    return itertools.starmap(load, tensors)


def forget_expert_kernels(model: Any) -> None:
    """The CPU back end packs the experts' weights only when it makes their kernel, which a reload would keep."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel = None


def repack_output_layer(model: Any) -> None:
    """The CPU back end multiplies by a packed copy of a tied output layer, which a reload leaves as it was."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    if not model.config.tie_word_embeddings:
        return
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
