"""Estimate each device's memory from a model's config.json alone, and find the layouts that fit a cluster."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from megatron_grpo.cli.activations import layer_activations, uses_fp8_kernels
from megatron_grpo.config import Config
from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.launch.layout import (
    frozen_settings,
    layout_errors,
    reward_model_settings,
    shards_reward_model,
    with_sequence_for_experts,
)
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.routes import route_shape
from megatron_grpo.model.weights.mapping import param_mappings

GIB = 2**30
# CUDA's context, NCCL's buffers, workspaces and fragmentation. An allowance, not a measurement.
_RESERVE = 4 * GIB
# The same for a rank's Python and libraries in host memory.
_HOST_RESERVE = 4 * GIB
_LOGIT_BLOCK = 3 * 4 * 2**26
# A layout is tight above this share of a device. Estimates err, and a card of "80 GB" has 79.6 GiB.
_COMFORTABLE = 0.9
# For each completion token of a step: the loss's inputs and scores on the device, and the rollouts on the host.
_DEVICE_TOKEN_BYTES, _HOST_TOKEN_BYTES = 45, 12


@dataclass(frozen=True)
class Stage:
    """Bytes for one rank of a pipeline stage, but for `parameters`."""

    parameters: int
    weights: int
    gradients: int
    optimizer: int
    reference: int
    """All frozen models."""
    activations: int
    """What the micro-batches in flight keep for their backward passes."""
    fp8_weights: int
    """The copies of the weights that they keep."""
    workspace: int
    """The packs, the loss's inputs, the logits' blocks, and one layer's backward pass."""
    host: int

    @property
    def state(self) -> int:
        """What leaves the device while the engine generates."""
        return self.gradients + self.optimizer + self.reference


@dataclass(frozen=True)
class Plan:
    config: Config
    stages: list[Stage]
    engine_weights: int
    engine_cache: int
    cache_tokens: int
    sequence_tokens: int
    device: int
    checkpoint: int
    """Its size on disk."""
    reward_models: int
    """On the device that has the most of them. They leave it with the engine."""

    def phases(self, stage: Stage) -> dict[str, int]:
        rollout = self.config.rollout
        engine, base = self.engine_weights + self.engine_cache + self.reward_models, stage.weights + _RESERVE
        training = base + stage.state + stage.activations + stage.fp8_weights + stage.workspace
        if not self.config.generates:
            return {"train": training}
        buckets = int(3 * rollout.transfer_bucket_mib * 2**20)
        if rollout.engine_devices:
            return {"train": training, "sync": base + stage.state + buckets, "generate": _RESERVE + engine}
        if self.config.offloads(on_gpu=True):
            return {"train": training, "sync": base + self.engine_weights + buckets, "generate": base + engine}
        base += stage.state + engine
        return {"train": training + engine, "sync": base + buckets, "generate": base}

    @property
    def peak(self) -> int:
        return max(size for stage in self.stages for size in self.phases(stage).values())

    @property
    def tight(self) -> bool:
        return self.peak > _COMFORTABLE * self.device

    @property
    def obstacle(self) -> str | None:
        if self.config.generates and self.cache_tokens < self.sequence_tokens:
            return "the engine's share of a device has no room for its weights and one sequence"
        return f"it needs {self.peak / GIB:.1f} GiB" if self.peak > self.device else None


class Planner:
    def __init__(
        self,
        model: Architecture,
        device_bytes: int,
        frozen: Mapping[str, Architecture] = {},
        rewards: Mapping[str, Architecture] = {},
    ) -> None:
        """`frozen` has the reference and the teacher, by their section, and `rewards` the reward models."""
        self._rewards = [Planner(other, device_bytes) for other in rewards.values()]
        self._model, self._device, self._frozen = model, device_bytes, frozen
        self._others = [Planner(other, device_bytes) for other in frozen.values()]
        self._sizes: dict[tuple[int, bool], Counter[tuple[int, bool]]] = {}

    def plan(self, config: Config) -> Plan:
        model, rollout = self._model, config.rollout
        config = with_sequence_for_experts(config, model, *self._frozen.values())
        width = 2 if config.model.dtype == "bfloat16" else 4
        sequence = min(model.context, rollout.max_completion_length + (config.data.max_prompt_length or 1024))
        if config.environment.active:
            sequence = min(model.context, config.environment.max_length)
        ranks, sizes = rollout.vllm_tensor_parallel_size, self._parameters(1)
        in_layers = sum(size for (layer, _), size in sizes.items() if 0 <= layer < model.layers)
        engine = (sizes.total() * width - (in_layers * (width - 1) if rollout.fp8 else 0)) // ranks
        cache = (rollout.vllm_kv_cache_gib or 0) * GIB or max(0, rollout.engine_memory_share * self._device - engine)
        per_token = model.cache_bytes(sequence, ranks, width) / sequence
        stages = [self._stage(config, stage, width, sequence) for stage in range(config.parallel.pipeline)]
        trained = self._parameters(1, True).total()
        checkpoint = (trained if model.lora else sizes.total()) * width + trained * _saved_bytes(config, width)
        rewards = width * sum(each._held_as_reward_model(config) for each in self._rewards)
        cached = int(cache), int(cache // per_token)
        return Plan(config, stages, engine, *cached, sequence, self._device, checkpoint, rewards)

    def layouts(self, config: Config, devices: int, per_node: int) -> list[Plan]:
        """Those that fit: the ones with room to spare first, and then by least recomputation and model parallelism."""
        fitting = [plan for plan in map(self.plan, self._candidates(config, devices, per_node)) if not plan.obstacle]

        def cost(plan: Plan) -> tuple[int, ...]:
            parallel, engine = plan.config.parallel, plan.config.rollout.vllm_tensor_parallel_size
            recomputes = plan.config.model.recompute == "full"
            splits = parallel.model_ranks, parallel.context, parallel.pipeline, parallel.expert, engine
            return plan.tight, recomputes, *splits

        best: dict[tuple[int, ...], Plan] = {}
        for plan in sorted(fitting, key=cost):
            parallel = plan.config.parallel
            best.setdefault((parallel.tensor, parallel.pipeline, parallel.context), plan)
        return list(best.values())

    def _candidates(self, config: Config, devices: int, per_node: int) -> Iterator[Config]:
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        local = [n for n in divisors if per_node % n == 0]  # Tensor parallelism needs a node's fast links.
        experts = [n for n in divisors if self._model.experts % n == 0] if self._model.experts else [1]
        even = {"virtual_pipeline": 1, "layers_per_stage": None}
        for tensor, pipeline, context in itertools.product(local, divisors, [n for n in divisors if n <= 8]):
            data, spare = divmod(devices, tensor * pipeline * context)
            shape = {"tensor": tensor, "sequence": tensor > 1, "pipeline": pipeline, "context": context, "data": data}
            for expert, engine, recompute in itertools.product(experts, local, ["none", "full"]) if not spare else ():
                candidate = config.changed("parallel", **shape, **even, expert=expert)
                candidate = candidate.changed("rollout", vllm_tensor_parallel_size=engine)
                if not any(layout_errors(candidate, self._model, self._frozen)):
                    yield candidate.changed("model", recompute=recompute)

    def _parameters(self, tensor: int, trained_only: bool = False) -> Counter[tuple[int, bool]]:
        """On one tensor rank, by layer and by whether they are experts'."""
        if not (sizes := self._sizes.setdefault((tensor, trained_only), Counter())):
            for mapping in param_mappings(self._model, tensor):
                if mapping.trained or not trained_only:
                    sizes[mapping.layer, mapping.expert is not None] += math.prod(mapping.shard_shape(tensor))
        return sizes

    def _held(self, parallel: ParallelConfig, stage: int, trained_only: bool = False) -> tuple[int, float]:
        """The parameters that one rank of a stage holds, and its share of them where all copies share the work."""
        model, sizes = self._model, self._parameters(parallel.tensor, trained_only)
        layers = [layer for layer, holder in enumerate(parallel.layer_stages(model.layers)) if holder == stage]
        first, last, copies = stage == 0, stage == parallel.pipeline - 1, parallel.context * (parallel.data or 1)
        dense = sum(sizes[layer, False] for layer in layers) + last * sizes[model.layers, False]
        dense += sizes[-1, False] if first or (last and model.tied) else 0
        experts = sum(sizes[layer, True] for layer in layers) // parallel.expert
        return dense + experts, dense / copies + experts * parallel.expert / (copies * parallel.tensor)

    def _held_as_reward_model(self, config: Config) -> int:
        """The most parameters on any rank."""
        if not shards_reward_model(config, self._model):
            return self._parameters(1).total()
        parallel = reward_model_settings(config, self._model).parallel
        return max(self._held(parallel, stage)[0] for stage in range(parallel.pipeline))

    def _stage(self, config: Config, stage: int, width: int, sequence: int) -> Stage:
        model, parallel, sizes = self._model, config.parallel, self._parameters(config.parallel.tensor)
        layers = [layer for layer, holder in enumerate(parallel.layer_stages(model.layers)) if holder == stage]
        first, last = stage == 0, stage == parallel.pipeline - 1
        (total, owned), (trained, owned_trained) = self._held(parallel, stage), self._held(parallel, stage, True)
        optimizer = round(owned_trained * (12 if width == 2 else 8))
        # With LoRA, the base is the reference, with a copy of any adapter that the run starts from.
        copy = trained * bool(config.lora.adapter) if model.lora else total
        reference = copy * width * bool(config.loss.beta and not config.reference.path)
        for other in self._others:
            reference += width * other._held(frozen_settings(config, model, other._model).parallel, stage)[0]

        tokens = max(parallel.max_tokens_per_microbatch, sequence * config.loss.objective.compares)
        tokens //= parallel.context
        by_layer = {each: tokens * layer_activations(config, model, each, width) for each in set(model.layout)}
        kept, boundary = max(by_layer.values()), tokens * model.hidden * width
        boundary //= parallel.tensor if parallel.sequence else 1
        # Interleaving keeps more micro-batches in flight, by this share.
        in_flight = (parallel.pipeline - stage) * (1 + (parallel.virtual_pipeline > 1) / parallel.virtual_pipeline)
        recomputes = config.model.recompute == "full"
        activations = in_flight * sum(boundary if recomputes else by_layer[model.layout[each]] for each in layers)

        weights = [sizes[each, False] + sizes[each, True] // parallel.expert for each in range(model.layers)]
        in_fp8 = range(config.model.bf16_first_layers, model.layers - config.model.bf16_last_layers)
        copied = [weights[each] for each in layers if each in in_fp8 and uses_fp8_kernels(config)]
        fp8_weights = 2 * (max(copied, default=0) if recomputes else sum(copied) * in_flight)  # By rows and by columns

        rollout = config.rollout
        step_tokens = rollout.prompts_per_step * rollout.num_generations * rollout.max_completion_length
        step_tokens //= parallel.data or 1
        workspace = (1 + recomputes) * kept + max(weights) * width + _DEVICE_TOKEN_BYTES * step_tokens
        angles = sum(rope.rope_dim for rope in {layer.attention.rope for layer in model.layout} if rope)
        workspace += in_flight * tokens * (48 + 4 * angles)  # A pack's indices and rotary angles
        if (
            first or last
        ) and not model.lora:  # The embedding's or the output layer's gradient, before it is added to the total
            workspace += sizes[-1, False] * width
        if last:  # The logits' blocks, and the hidden states with their float32 gradient
            workspace += _LOGIT_BLOCK + tokens * model.hidden * (4 + 2 * width)

        # At the most, a token has a full kept set of int32, and its experts as uint16.
        per_token = (
            _HOST_TOKEN_BYTES + 4 * rollout.most_kept + 2 * rollout.routing_replay * math.prod(route_shape(model))
        )
        rewards = width * sum(each._held_as_reward_model(config) for each in self._rewards)
        host = (
            _HOST_RESERVE + per_token * step_tokens + config.offloads(on_gpu=True) * (optimizer + reference + rewards)
        )
        if config.checkpoint.save and config.checkpoint.background:
            host += int((owned_trained if model.lora else owned) * width + owned_trained * _saved_bytes(config, width))
        estimates = map(int, (activations, fp8_weights, workspace, host))
        return Stage(total, total * width, trained * 4, optimizer, reference, *estimates)


def _saved_bytes(config: Config, width: int) -> int:
    """What a checkpoint holds beside each trained weight: any master weight, Adam's moments, a reference that moves."""
    return width * config.moves_reference + 4 * (width == 2) + 8
