"""The vision tower's way from the trainer, of which every rank holds it whole, to engines on other devices."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_grpo.parallel.bridge import Bridge

_Shapes = dict[str, tuple[int, ...]]


def over_bridge(
    tensors: Iterable[tuple[str, Tensor]], bridge: Bridge, dtype: torch.dtype, bucket_bytes: float
) -> Iterator[tuple[str, Tensor]]:
    """On an engine's rank, the `tensors` that the trainer's ranks give, all in `dtype`. On those, nothing.

    All ranks of both sides must read this to its end. The trainer's take turns to serve an engine rank each.
    """
    everyone = bridge.everyone
    sender_of = {rank: rank % bridge.trainers for rank in range(bridge.trainers, everyone.size)}
    receivers = [rank for rank, sender in sender_of.items() if sender == everyone.rank]
    # A sender's message has a copy for each of its receivers.
    most_receivers = math.ceil(len(sender_of) / bridge.trainers)
    buckets = _buckets(tensors, bucket_bytes / most_receivers)

    while True:
        bucket = next(buckets, {})
        own_shapes = {name: tuple(values.shape) for name, values in bucket.items()}
        shapes = everyone.all_gather_object(own_shapes if everyone.rank == 0 else {}, _Shapes)[0]
        if not shapes:
            return

        sizes = [math.prod(shape) for shape in shapes.values()]
        send_sizes = [sum(sizes) if rank in receivers else 0 for rank in range(everyone.size)]
        receive_sizes = [sum(sizes) if rank == sender_of.get(everyone.rank) else 0 for rank in range(everyone.size)]
        outbox = torch.empty(sum(send_sizes), dtype=dtype, device=everyone.device)
        inbox = torch.empty(sum(receive_sizes), dtype=dtype, device=everyone.device)
        if receivers:
            torch.cat([values.flatten() for values in bucket.values()] * len(receivers), out=outbox)

        # Called directly, as torch's functions do not know a bridge's group.
        bridge.weights_group.alltoall_base(inbox, outbox, receive_sizes, send_sizes, dist.AllToAllOptions()).wait()
        if everyone.rank in sender_of:
            for (name, shape), values in zip(shapes.items(), inbox.split(sizes), strict=True):
                yield name, values.view(shape)


def _buckets(tensors: Iterable[tuple[str, Tensor]], bucket_bytes: float) -> Iterator[dict[str, Tensor]]:
    """Runs of tensors of at most so many bytes, or else single tensors."""
    bucket: dict[str, Tensor] = {}
    filled_bytes = 0
    for name, values in tensors:
        if bucket and filled_bytes + values.nbytes > bucket_bytes:
            yield bucket
            bucket = {}
            filled_bytes = 0
        bucket[name] = values
        filled_bytes += values.nbytes
    yield bucket
