"""Estimate what one rank of a pipeline stage holds while it trains."""

import math
from dataclasses import dataclass

from megatron_grpo.config import Config
from megatron_grpo.model.packing.planner import pack_alignment
from megatron_grpo.plan.activations import Activations, number_bytes, uses_fp8_kernels
from megatron_grpo.plan.parameters import Parameters, StageContent
from megatron_grpo.plan.workload import Workload

# The logits that are computed at once, and the bytes for each: its value, a float32 copy, and its gradient.
_LOGIT_BLOCK = 2**26
_LOGIT_BYTES = 8
# For each completion token of a step: the loss's inputs and scores.
_LOSS_TOKEN_BYTES = 45
# For each token of a micro-batch: its indices.
_PACK_TOKEN_BYTES = 48


@dataclass(frozen=True)
class Stage:
    """Bytes on one rank of a pipeline stage, but for `parameters`."""

    parameters: int = 0
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    reference: int = 0
    """All frozen models."""
    activations: int = 0
    """What the micro-batches in flight keep for their backward passes."""
    fp8_weights: int = 0
    """The copies of the weights that they keep."""
    workspace: int = 0
    """The packs, the loss's inputs, and the larger of one layer's backward pass and the output layer's."""

    @property
    def state(self) -> int:
        """What leaves the device while the engine generates."""
        return self.gradients + self.optimizer + self.reference

    @property
    def training_peak(self) -> int:
        """The trainer's tensors at their most, with nothing for CUDA itself or for an engine."""
        return self.weights + self.state + self.activations + self.fp8_weights + self.workspace


class TrainerMemory:
    """At the worst: every micro-batch in flight fills the token budget, or holds the longest sequence."""

    def __init__(self, config: Config, parameters: Parameters, workload: Workload) -> None:
        self._config = config
        self._parameters = parameters
        self._workload = workload
        self._number = number_bytes(config)
        self._recomputes = config.model.recompute == "full"

        tokens = max(config.parallel.max_tokens_per_microbatch, longest_pack(config, workload))
        self._tokens = tokens / config.parallel.context
        # A context rank's tokens lie in two runs or so, and each may begin at the end of the longest sequence.
        keys_read = min(config.parallel.context, 1 + 2 * workload.longest_sequence / self._tokens)
        activations = Activations(config, parameters.model, keys_read)
        self._between_layers = self._tokens * activations.between_layers
        self._kept = [self._tokens * activations.kept(kind.layer) for kind in parameters.kinds]
        self._passing = [self._tokens * activations.passing(kind.layer) for kind in parameters.kinds]

    def stage(self, content: StageContent, other_models: int) -> Stage:
        """`other_models` are the parameters that a rank holds of a teacher, and of a reference with its own path."""
        parallel = self._config.parallel
        held = content.held.on_rank(parallel)
        trained = content.trained.on_rank(parallel)
        in_flight = self._in_flight(content.number)
        if self._recomputes:
            kept = len(content.layers) * self._between_layers
        else:
            kept = sum(count * self._kept[kind] for kind, count in content.kinds.items())
        if not content.last:  # The schedule holds on to what it has sent to the next stage.
            kept += self._between_layers * parallel.virtual_pipeline
        return Stage(
            parameters=held,
            weights=held * self._number,
            gradients=trained * 4,
            optimizer=round(content.trained.owned(parallel) * optimizer_bytes(self._config)),
            reference=(self._own_reference(held, trained) + other_models) * self._number,
            activations=int(in_flight * kept),
            fp8_weights=int(self._fp8_weights(content, in_flight)),
            workspace=int(self._inputs(in_flight) + self._largest_pass(content)),
        )

    def forward_only(self, content: StageContent) -> Stage:
        """In a job that only evaluates a loss."""
        held = content.held.on_rank(self._config.parallel)
        layer = max((self._kept[kind] for kind in content.kinds), default=0)
        return Stage(parameters=held, weights=held * self._number, workspace=int(layer + self._logits()))

    def _in_flight(self, stage: int) -> float:
        """The micro-batches whose forward pass is done here, and whose backward pass is not."""
        parallel = self._config.parallel
        count: float = parallel.pipeline - stage
        if parallel.virtual_pipeline > 1:  # Interleaving starts more chunks before the first backward pass.
            count = parallel.pipeline + (parallel.pipeline - 1 - 2 * stage) / parallel.virtual_pipeline
        sequences = self._workload.sequences / self._config.optimizer.steps_per_generation / (parallel.data or 1)
        return min(count, math.ceil(sequences))

    def _own_reference(self, held: int, trained: int) -> int:
        """The parameters of a reference that is a copy of the policy."""
        if not self._config.loss.beta or self._config.reference.path:
            return 0
        if not self._config.lora.active:
            return held
        return trained if self._config.lora.adapter else 0  # The base serves, with the adapter that the run began with.

    def _fp8_weights(self, content: StageContent, in_flight: float) -> float:
        """A forward pass rounds each weight by rows and by columns, and keeps both."""
        if not uses_fp8_kernels(self._config):
            return 0
        settings = self._config.model
        parameters = self._parameters
        in_fp8 = range(settings.bf16_first_layers, parameters.model.layers - settings.bf16_last_layers)
        by_kind = [kind.held.on_rank(self._config.parallel) for kind in parameters.kinds]
        sizes = [by_kind[parameters.kind_of_layer[layer]] for layer in content.layers if layer in in_fp8]
        if self._recomputes:
            return 2 * max(sizes, default=0)
        return 2 * sum(sizes) * in_flight

    def _inputs(self, in_flight: float) -> float:
        ropes = {kind.layer.attention.rope for kind in self._parameters.kinds}
        angle_bytes = 4 * sum(rope.rope_dim for rope in ropes if rope)
        packs = in_flight * self._tokens * (_PACK_TOKEN_BYTES + angle_bytes)
        return packs + _LOSS_TOKEN_BYTES * step_tokens(self._config, self._workload)

    def _largest_pass(self, content: StageContent) -> float:
        """Layers, the embedding and the output layer have their backward passes one after the other."""
        model = self._parameters.model
        parallel = self._config.parallel
        passes = [0.0]
        for kind in content.kinds:
            recomputed = self._kept[kind] if self._recomputes else 0
            # Each weight has a gradient in its own type, beside the total in float32.
            gradient = self._parameters.kinds[kind].trained.dense_on_rank(parallel) * self._number
            passes.append(recomputed + self._passing[kind] + gradient)

        table_gradient = 0 if model.lora else self._parameters.embedding(parallel.tensor) // parallel.tensor
        if content.first:
            passes.append(table_gradient * self._number)
        if content.last:  # The hidden states of all tensor ranks, their float32 gradient, and one block's part of it
            hidden = self._tokens * model.hidden * (4 + 2 * self._number)
            passes.append(table_gradient * self._number + hidden + self._logits())
        return max(passes)

    def _logits(self) -> float:
        logits = self._tokens * self._parameters.model.vocab / self._config.parallel.tensor
        return _LOGIT_BYTES * min(_LOGIT_BLOCK, logits)


def longest_pack(config: Config, workload: Workload) -> int:
    """The tokens, with padding, of the longest sequences that must share a micro-batch."""
    alignment = pack_alignment(config.parallel, config.model.fp8)
    return math.ceil(workload.longest_sequence * config.loss.objective.compares / alignment) * alignment


def optimizer_bytes(config: Config) -> int:
    """For each trained parameter: Adam's two moments, and in bfloat16 a master weight."""
    return 12 if config.model.dtype == "bfloat16" else 8


def step_tokens(config: Config, workload: Workload) -> int:
    """The most completion tokens that a data rank trains on in a step."""
    return workload.sequences * workload.longest_completion // (config.parallel.data or 1)
