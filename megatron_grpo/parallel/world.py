"""This rank's place among its peers, and collectives on Python objects.

Objects travel as MessagePack over gloo, on any device, so nothing from another rank is unpickled. `kind` is the type
as which they are decoded.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from megatron_grpo.runtime import activity
from megatron_grpo.serialization import decode_json, decode_msgpack, encode_json, encode_message


@dataclass(frozen=True)
class World:
    """The ranks that do one job together, and this one's place among them.

    It owns the gloo group over which they exchange Python objects. Tensors of the model travel through megatron-core's
    own groups. In an asynchronous run, the trainer's ranks are one world and the engines' another.
    """

    rank: int
    size: int
    device: torch.device
    host_group: dist.ProcessGroup
    timeout: timedelta

    def for_another_thread(self) -> "World":
        """A copy whose collectives cannot mix with this one's. All ranks must call this together."""
        return replace(self, host_group=dist.new_group(backend="gloo", timeout=self.timeout))

    def all_to_all_object(self, outgoing: Sequence[Any], kind: Any) -> list[Any]:
        """Send `outgoing[r]` to rank r, and return what each rank sent here."""
        activity.advance()
        if self.size == 1:
            return list(outgoing)
        messages = [encode_message(item) for item in outgoing]
        group: Any = self.host_group  # Called directly, as torch's functions do not know a bridge's group.
        options = dist.AllToAllOptions()

        send_sizes = torch.tensor([len(message) for message in messages])
        receive_sizes = torch.empty_like(send_sizes)
        group.alltoall_base(receive_sizes, send_sizes, [], [], options).wait()

        sizes = receive_sizes.tolist()
        inbox = torch.empty(sum(sizes), dtype=torch.uint8)
        group.alltoall_base(inbox, as_tensor(b"".join(messages)), sizes, send_sizes.tolist(), options).wait()
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [decode_msgpack(inbox[start:end].numpy().data, type=kind) for start, end in bounds]

    def all_gather_object(self, item: Any, kind: Any) -> list[Any]:
        """Every rank's item, on every rank."""
        if self.size == 1:
            activity.advance()
            return [item]
        return self.all_to_all_object([msgspec.Raw(encode_message(item))] * self.size, kind)

    def share_out(self, items: Sequence[Any], work: Callable[[Sequence[Any]], list[Any]], kind: Any) -> list[Any]:
        """A result for each item, in order, on every rank. Each rank calls `work` on its share of the same items."""
        by_rank = self.all_gather_object(work(items[self.rank :: self.size]), list[kind])
        return [by_rank[place % self.size][place // self.size] for place in range(len(items))]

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
        return self.first_message(message)

    def first_message(self, message: str | None) -> str | None:
        """The message of the lowest rank that has one, on every rank."""
        for each in self.all_gather_object(message, str | None):
            if each:
                return each
        return None

    def all_reduce(self, metrics: dict[str, float], reduce: Callable[[list[float]], float] = sum) -> dict[str, float]:
        """Each metric's sum, or other reduction, over the ranks that have it."""
        parts = self.all_gather_object(metrics, dict[str, float])
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: float(reduce([part[name] for part in parts if name in part])) for name in names}


def as_tensor(message: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)


def to_frame(item: Any) -> torch.Tensor:
    """A small object as 2,048 bytes, for a collective whose size is known beforehand."""
    return as_tensor(encode_json(item).ljust(2048))


def from_frame(frame: torch.Tensor, kind: Any) -> Any:
    return decode_json(frame.numpy().data, type=kind)
