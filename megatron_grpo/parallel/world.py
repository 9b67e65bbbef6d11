"""This rank's place in the job, and messages between ranks.

Messages are MessagePack over gloo, on any device, so nothing from another rank is unpickled here.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    host_group: dist.ProcessGroup
    timeout: timedelta

    def for_another_thread(self) -> "World":
        """A copy whose messages cannot mix with this one's. All ranks must call this together."""
        return replace(self, host_group=dist.new_group(backend="gloo", timeout=self.timeout))

    def all_to_all_object(self, outgoing: Sequence[Any], kind: Any) -> list[Any]:
        """Send `outgoing[r]` to rank r, and return what each rank sent here, decoded as `kind`."""
        if self.size == 1:
            return list(outgoing)
        messages = [msgspec.msgpack.encode(item) for item in outgoing]
        sending = torch.tensor([len(message) for message in messages])
        receiving = torch.empty_like(sending)
        group: Any = self.host_group  # Called directly, as torch's functions do not know a bridge's group.
        group.alltoall_base(receiving, sending, [], [], dist.AllToAllOptions()).wait()
        sizes = receiving.tolist()
        inbox = torch.empty(sum(sizes), dtype=torch.uint8)
        group.alltoall_base(
            inbox, as_tensor(b"".join(messages)), sizes, sending.tolist(), dist.AllToAllOptions()
        ).wait()
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [msgspec.msgpack.decode(inbox[start:end].numpy().data, type=kind) for start, end in bounds]

    def all_gather_object(self, item: Any, kind: Any) -> list[Any]:
        """Every rank's item, on every rank."""
        if self.size == 1:
            return [item]
        return self.all_to_all_object([msgspec.Raw(msgspec.msgpack.encode(item))] * self.size, kind)

    def from_first_rank(self, make: Callable[[], Any], kind: Any) -> Any:
        """Call `make` on rank 0 alone, and broadcast its result."""
        return self.all_gather_object(make() if self.rank == 0 else None, kind | None)[0]

    def barrier(self) -> None:
        self.all_gather_object(None, None)

    def first_failure(self, action: Callable[[], object], kind: type[Exception]) -> str | None:
        """Run `action` on every rank. If any rank's raises `kind`, all get the first such message."""
        try:
            action()
            message = None
        except kind as error:
            message = str(error)
        return next(filter(None, self.all_gather_object(message, str | None)), None)

    def all_reduce_max(self, figures: dict[str, float]) -> dict[str, float]:
        parts = self.all_gather_object(figures, dict[str, float])
        return {name: max(part[name] for part in parts) for name in figures}

    def all_reduce_sum(self, sums: dict[str, float]) -> dict[str, float]:
        """Add up named figures. A rank may lack any of the names."""
        totals: dict[str, float] = {}
        for part in self.all_gather_object(sums, dict[str, float]):
            for name, value in part.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals


def as_tensor(message: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)
