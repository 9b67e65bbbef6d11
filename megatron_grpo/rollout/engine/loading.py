"""The engine's side of the weight sync, and its sleep between two of them."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_grpo.compat.vllm import forget_expert_kernels, loading_sinks, repack_output_layer
from megatron_grpo.launch.job import Job
from megatron_grpo.model.fp8.emulation import rounded_weights
from megatron_grpo.model.weights.adapter import merged, without_adapter
from megatron_grpo.model.weights.fusion import engine_tensors
from megatron_grpo.model.weights.update import WeightUpdate
from megatron_grpo.rollout.engine.weights import engine_files, takes_adapter


class WeightLoader:
    """Owns what one rank of a vLLM engine holds of the policy: its weights, its adapter, and whether it sleeps."""

    def __init__(self, engine: Any, job: Job) -> None:
        """`engine` is vLLM's `LLMEngine`."""
        self._engine = engine
        self._model = job.architecture
        self._on_cpu = not torch.cuda.is_available()
        self._takes_adapter = takes_adapter(job)
        self._asleep = False
        self._emulated_recipe: str | None = None
        if job.config.rollout.fp8 and job.config.model.fp8_emulate:
            self._emulated_recipe = job.config.model.fp8 or "tensorwise"
        self.adapter: Any = None
        """vLLM's `LoRARequest` for the latest adapter."""

    def sleep(self) -> None:
        """Give up the memory of the weights and the cache, until the next `load`. A CPU keeps it."""
        if not self._asleep:
            self._engine.sleep(level=2)
            self._asleep = True

    def wake(self) -> None:
        """Take the memory back, with no weights in it."""
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False

    def load(self, tensors: WeightUpdate) -> None:
        """Each rank keeps its shard of the table's whole tensors. No request may be running."""
        if self._emulated_recipe:
            tensors = rounded_weights(tensors, self._emulated_recipe)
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

        number = self.adapter.lora_int_id + 1 if self.adapter else 1
        if self.adapter:
            self._engine.remove_lora(self.adapter.lora_int_id)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in engine_files(adapter, self._model).items():
                Path(folder, name).write_bytes(content)
            self.adapter = LoRARequest(f"policy-{number}", number, folder)
            self._engine.add_lora(self.adapter)
