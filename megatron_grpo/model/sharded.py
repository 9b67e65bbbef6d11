"""A whole model as this rank sees it: its chunks, run through megatron-core's pipeline schedules."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_grpo.compat.processor import matmul_types
from megatron_grpo.config import Config
from megatron_grpo.config.architecture import Architecture
from megatron_grpo.config.layout import layer_stages
from megatron_grpo.model.fp8.emulation import emulate
from megatron_grpo.model.gpt import PackedGPT
from megatron_grpo.model.kernels import choose_kernels, groups_experts
from megatron_grpo.model.layers.logprobs import Scores
from megatron_grpo.model.packing.pack import Packed, build_pack, pack_length
from megatron_grpo.model.packing.planner import pack_alignment
from megatron_grpo.model.settings import transformer_config
from megatron_grpo.model.weights.gather import stream_weights
from megatron_grpo.model.weights.shards import ShardReader, find_shards, load_shards

# The groups, or parts of groups, in one pack.
Microbatch = Sequence[Packed]
# (index of the pack, its scores) -> (loss, a result to keep)
LossFunction = Callable[[int, Scores], tuple[Tensor, Any]]


class _Communicator(P2PCommunicator):
    """Works out the shape of each tensor that it will receive, as every stage knows all packs.

    megatron would exchange the shapes. With interleaving, that exchange takes an activation's
    shape for a gradient's on two stages, and deadlocks when there are few micro-batches.
    """

    def __init__(self, group: ProcessGroup, config: TransformerConfig, lengths: Sequence[int]) -> None:
        super().__init__(group, config)
        split = config.tensor_model_parallel_size if config.sequence_parallel else 1
        shapes = [[length // split, 1, config.hidden_size] for length in lengths]
        stages, chunks = group.size(), config.virtual_pipeline_model_parallel_size or 1

        def arrivals(receiving_chunks: int) -> Iterator[list[int]]:
            # In both directions, a run of `stages` micro-batches passes through each chunk before the next run.
            for start in range(0, len(shapes), stages):
                yield from shapes[start : start + stages] * receiving_chunks

        self._activations = arrivals(chunks - (group.rank() == 0))
        self._gradients = arrivals(chunks - (group.rank() == stages - 1))

    def _communicate_shapes(self, _next: Any, _prev: Any, recv_prev: bool, recv_next: bool) -> tuple[Any, Any]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None


class ShardedModel:
    def __init__(self, config: Config, architecture: Architecture, read: ShardReader, device: torch.device) -> None:
        self._config, self._architecture, self._device = config, architecture, device
        self.kernels = choose_kernels(config)
        self.megatron_config = transformer_config(config, architecture, self.kernels)
        grouped = groups_experts(self.kernels, config.model, architecture)
        self.chunks = [
            PackedGPT(self.megatron_config, architecture, chunk, grouped).to(device)
            for chunk in range(config.parallel.virtual_pipeline)
        ]
        self.shards = find_shards(self.chunks, architecture)
        load_shards(self.shards, read)
        if config.model.fp8 and config.model.fp8_emulate:
            for _, linear in self.linears():
                emulate(linear, config.model.fp8)
        # What the schedules call: the chunks, or the optimizer's DDP wrappers around them.
        self.modules: list[torch.nn.Module] = list(self.chunks)
        self.data_rank: int = parallel_state.get_data_parallel_rank()
        self._context = parallel_state.get_context_parallel_group()
        # All tensor and context ranks of the last stage compute the same loss. One of them speaks for it.
        first = parallel_state.get_tensor_model_parallel_rank() == self._context.rank() == 0
        self.reports: bool = self.chunks[-1].post_process and first

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        for chunk in self.chunks:
            yield from chunk.parameters()

    def layers(self) -> Iterator[Any]:
        for chunk in self.chunks:
            yield from chunk.decoder.layers

    def linears(self) -> Iterator[tuple[str, Any]]:
        """The linear layers that FP8 applies to, under names that no layout changes. A layer's experts share theirs."""
        settings = self._config.model
        for layer in self.layers():
            if settings.bf16_first_layers < layer.layer_number <= self._architecture.layers - settings.bf16_last_layers:
                for name, module in layer.named_modules():
                    if (kind := name.rpartition(".")[2]).startswith("linear_"):
                        yield f"{layer.layer_number - 1}.{kind}", module

    def stream_weights(self) -> Iterator[tuple[str, Tensor]]:
        stages = layer_stages(self._config.parallel, self._architecture.layers)
        bucket_bytes = self._config.rollout.transfer_bucket_mib * 2**20
        return stream_weights(self.shards, self._architecture, stages, bucket_bytes)

    @torch.no_grad()
    def move_toward(self, other: "ShardedModel", share: float) -> None:
        for mine, theirs in zip(self.parameters(), other.parameters(), strict=True):
            mine.copy_(theirs if share == 1 else torch.lerp(mine.float(), theirs.float(), share))

    @torch.no_grad()
    def score(self, packs: Sequence[Microbatch]) -> list[Scores]:
        """Each pack's scores on the last stage, and an empty list elsewhere."""
        return self._run(packs, lambda _, scores: (scores.logprobs.sum(), scores), forward_only=True)

    def backpropagate(self, packs: Sequence[Microbatch], loss: LossFunction) -> list[Any]:
        """Add up the gradients of all packs' losses on all data ranks. The last stage returns what `loss` kept."""
        return self._run(packs, loss, forward_only=False)

    def _run(self, packs: Sequence[Microbatch], loss: LossFunction, forward_only: bool) -> list[Any]:
        """Each pack's tensors are built when its turn comes, and live as long as its activations."""
        alignment, context = pack_alignment(self._config), self._context
        lengths = [pack_length(groups, alignment) // context.size() for groups in packs]

        def finish(index: int, scores: Scores) -> tuple[Tensor, int, Any]:
            value, kept = loss(index, scores)
            return value, 0, kept  # megatron's token count goes unused: the loss has its denominators.

        def forward(indices: Iterator[int], module: torch.nn.Module) -> tuple[Any, Any]:
            index = next(indices)
            pack = build_pack(packs[index], alignment, self._device, context.rank(), context.size())
            return module(pack, self._config.rollout.temperature), functools.partial(finish, index)

        pipeline = {}
        if self._config.parallel.pipeline > 1:
            groups = ProcessGroupCollection.use_mpu_process_groups()
            communicator = _Communicator(groups.pp, self.megatron_config, lengths)
            pipeline = {"pg_collection": groups, "p2p_communicator": communicator}
        for module in self.modules:
            module.train(not forward_only)
        with matmul_types(self._config.model.dtype):
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[iter(range(len(packs))) for _ in self.modules],
                model=self.modules,
                num_microbatches=len(packs),
                seq_length=max(lengths),
                micro_batch_size=1,
                forward_only=forward_only,
                **pipeline,
            )
