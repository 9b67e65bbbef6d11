"""Settings: the model and how it lies on the ranks."""

from pathlib import Path
from typing import Any, Literal

from megatron_grpo.config.base import Count, Natural, Positive, Section

AXES = ("tensor", "pipeline", "context", "expert", "data")


class ModelConfig(Section):
    """The model to train."""

    path: str
    """A Hugging Face folder or hub name, or a Megatron checkpoint that `convert` or a run wrote."""
    revision: str | None = None
    """A hub model's branch, tag or commit. Default: `main`."""
    tokenizer: str | None = None
    """A Hugging Face folder or hub name, or a SentencePiece `.model` file. Default: the model's own."""
    trust_remote_code: bool = False
    """Run the tokenizer's own Python files, as Kimi-K2 and Moonlight need. A model's own code is never run."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Type of weights and activations. Master weights, summed gradients and Adam's state are always float32."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Activation checkpointing. What is computed again in the backward pass: nothing, attention, or whole layers."""
    fp8: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    """Transformer Engine's recipe for the layers' matrix products, in the policy and the reference."""
    fp8_emulate: bool = False
    """Rehearse FP8's rounding without its hardware. This is slower than bfloat16."""
    bf16_first_layers: Natural = 0
    """Layers at the start that stay out of FP8."""
    bf16_last_layers: Natural = 0
    """Layers at the end that stay out of FP8."""
    fused_kernels: bool = True
    """Use grouped experts, fused gradient accumulation, and on GPUs in bfloat16 the other optional kernels."""


class LoraConfig(Section):
    """Train a low-rank adapter, and leave the model frozen. The names are PEFT's."""

    r: Count | None = None
    """The adapter's rank. It switches LoRA on."""
    lora_alpha: Positive = 8
    """The adapter's output is multiplied by this over `r`."""
    target_modules: list[str] | str = "all-linear"
    """Endings of the linear layers' names, a regular expression for whole names, or `all-linear`."""
    target_parameters: list[str] = []
    """Endings of the names of stacked experts and routers, such as `mlp.experts.gate_up_proj`."""
    use_rslora: bool = False
    """Divide by the square root of `r` instead."""
    adapter: Path | None = None
    """A PEFT folder to start from. It also gives the settings above."""
    merge_for_engine: bool | None = None
    """Send the engine merged weights. By default it gets the adapter apart in bfloat16, where vLLM can take it."""

    @property
    def active(self) -> bool:
        return bool(self.r or self.adapter)


class ParallelConfig(Section):
    """The layout. It changes speed and memory, never the result."""

    auto: bool = False
    """Take `plan`'s best layout for the job's devices, in all of its settings that are left unset."""
    chosen: dict[str, Any] | None = None
    """What `auto` chose, as a run's config.yaml has it. A setting that still has its value here counts as unset."""
    tensor: Count = 1
    """Ranks that share each layer."""
    sequence: bool = False
    """Also split norms and residuals over the tensor ranks. Always on for a mixture of experts."""
    context: Count = 1
    """Ranks that share each micro-batch's tokens."""
    expert: Count = 1
    """Ranks over which the experts are spread. They are among the tensor, context and data ranks."""
    pipeline: Count = 1
    """Pipeline stages."""
    virtual_pipeline: Count = 1
    """Interleaved model chunks on each stage."""
    layers_per_stage: list[Natural] | None = None
    """Layers in each of the `pipeline` x `virtual_pipeline` chunks, in model order. Default: as even as possible."""
    data: Count | None = None
    """Copies of the model. Default: as many as the launcher's ranks allow, or 1 with no launcher."""
    max_tokens_per_microbatch: Count = 4096
    """Token budget of a micro-batch. A longer sequence gets a micro-batch to itself."""
    overlap: bool | None = None
    """Reduce-scatter gradients and all-gather weights while computing. Default: on GPUs."""
    timeout: Positive = 1800.0
    """Seconds to wait for another rank, or for one step of the engine, before the job ends."""

    @property
    def interleaving(self) -> int | None:
        """`virtual_pipeline` as megatron-core takes it."""
        return self.virtual_pipeline if self.virtual_pipeline > 1 else None

    @property
    def model_ranks(self) -> int:
        return self.tensor * self.pipeline * self.context

    @property
    def ranks(self) -> int:
        return self.model_ranks * (self.data or 1)

    def stage_layers(self, layers: int) -> list[int]:
        """Layers in each pipeline chunk. Spare ones go to early chunks, as the last also has the output layer."""
        chunks = self.pipeline * self.virtual_pipeline
        return self.layers_per_stage or [layers // chunks + (i < layers % chunks) for i in range(chunks)]

    def layer_stages(self, layers: int) -> list[int]:
        """The pipeline stage that holds each layer."""
        return [chunk % self.pipeline for chunk, count in enumerate(self.stage_layers(layers)) for _ in range(count)]
