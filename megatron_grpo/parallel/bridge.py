"""Messages and the weight sync between the trainer's ranks and the engines' in an asynchronous run.

megatron-core and vLLM each take the default process group to be all theirs. So each side has its own, and the
groups here stand apart from both.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_grpo.parallel.world import World, from_frame, to_frame

_Header = tuple[str, list[int], str] | None


class Bridge:
    def __init__(
        self, store: dist.Store, rank: int, size: int, trainers: int, device: torch.device, timeout: timedelta
    ) -> None:
        self.trainers, self._device = trainers, device
        group: Any = dist.ProcessGroupGloo(dist.PrefixStore("everyone", store), rank, size, timeout)
        self.everyone = World(rank, size, device, group, timeout)
        self._names: Any = None
        self._tensors: Any = None
        if rank == 0 or rank >= trainers:  # The trainer's first rank sends to all of the engines'.
            place = max(0, rank - trainers + 1), size - trainers + 1, timeout
            backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            self._names = dist.ProcessGroupGloo(dist.PrefixStore("names", store), *place)
            self._tensors = backend(dist.PrefixStore("weights", store), *place)

    def ring(self) -> dist.Work:
        """An asynchronous barrier over both sides. The engines enter it early, and so see when the trainer waits."""
        return self.everyone.host_group.barrier(dist.BarrierOptions())

    def send_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The trainer's side of the weight sync: each tensor goes after its name, shape and type."""
        for name, tensor in tensors:
            if self._names is not None:
                self._header((name, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")))
                self._tensors.broadcast(tensor.contiguous(), 0).wait()
        if self._names is not None:
            self._header(None)

    def receive_weights(self) -> Iterator[tuple[str, Tensor]]:
        while header := self._header(None):
            name, shape, dtype = header
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
            self._tensors.broadcast(tensor, 0).wait()
            yield name, tensor

    def _header(self, header: _Header) -> _Header:
        self._names.broadcast(frame := to_frame(header), 0).wait()
        return from_frame(frame, _Header)
