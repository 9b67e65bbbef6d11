"""Patches to megatron-core, and its private names, on every device."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Parameter


class KnownShapesCommunicator(P2PCommunicator):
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


class ReplicatingSelfAttention(SelfAttention):
    """Where tensor ranks share a key-value head, version 0.16 cuts out a rank's queries and not their gates."""

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        copies = gate.numel() // output.numel()
        return super()._apply_output_gate(output, gate.chunk(copies, 2)[self.pg_collection.tp.rank() % copies])


def patch_dispatch(permute: Callable[..., Any], unpermute: Callable[..., Any]) -> None:
    """Make the routing to experts exact and repeatable, with both kinds of layers."""
    # Transformer Engine's product for the router rounds float32 to TF32. Without this name, torch's is taken.
    moe_utils.te_general_gemm = None
    # megatron-core sums a token's experts by atomic adds in bfloat16, whose order changes from pass to pass.
    token_dispatcher.permute, token_dispatcher.unpermute = permute, unpermute


def wrap_product(linear: Any, wrapper: Callable[..., Any]) -> None:
    """One of megatron's own linear layers then calls `wrapper(product, input=, weight=, ...)` for its product."""
    linear._forward_impl = functools.partial(wrapper, linear._forward_impl)


def mark_sharded(parameter: Parameter, axis: int, is_expert: bool) -> None:
    """Without initialisation megatron marks no shard, takes it for a copy, and leaves it out of the gradient norm."""
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
    if is_expert:  # Each tensor rank gives its experts other tokens. megatron sums those only under expert parallelism.
        vars(parameter).update(allreduce=False, sequence_parallel=False)


def allow_all_gather(ddp: Any) -> None:
    """DDP allows one all-gather after each backward pass. A forward pass before the update would use it up."""
    for buckets in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups):
        buckets.param_gather_dispatched = False


def owned_range(optimizer: Any, parameter: Parameter) -> Any:
    """The `start` and `end` of this rank's part of a flattened parameter, in a distributed optimizer."""
    return optimizer._get_model_param_range_map(parameter)["param"]
