"""What Python sees as `deep_ep`: its `Buffer`, over torch.distributed.

The interface is that of DeepEP 2.1's deep_ep/buffers/legacy.py, and the checks are those of csrc/legacy/buffer.hpp and
csrc/kernels/legacy/intranode.cu. The real kernels between nodes add a node's rows up first, and this does not.
"""

import importlib
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_NODE = 8


class EventHandle:
    pass


class EventOverlap:
    def __init__(self, event=None):
        self.event = event


class Config:
    def get_nvl_buffer_size_hint(self, hidden_bytes, _num_ranks):
        return hidden_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        return hidden_bytes if num_ranks > _NODE else 0


class _Handle(NamedTuple):
    tokens: int
    sources: torch.Tensor
    """The token of each row that is sent."""
    sent: list[int]
    received: list[int]


class Buffer:
    def __init__(self, group, num_nvl_bytes=0, num_rdma_bytes=0):
        self.group = group
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes

    @staticmethod
    def get_dispatch_config(num_ranks):
        assert num_ranks in _RANKS, f"Unsupported number of EP ranks: {num_ranks}"
        return Config()

    get_combine_config = get_dispatch_config

    @torch.no_grad()
    def get_dispatch_layout(self, topk_idx, num_experts):
        assert topk_idx.dim() == 2 and topk_idx.is_contiguous() and topk_idx.dtype == torch.int64
        ranks = self.group.size()
        chosen = torch.zeros(len(topk_idx), 1 + num_experts, dtype=torch.bool, device=topk_idx.device)
        chosen = chosen.scatter_(1, topk_idx + 1, True)[:, 1:]
        in_rank = chosen.unflatten(1, (ranks, -1)).any(2)
        by_node = in_rank.unflatten(1, (-1, _NODE)).any(2).sum(0).int() if ranks > _NODE else None
        return in_rank.sum(0).int(), by_node, chosen.sum(0).int(), in_rank, EventOverlap()

    @torch.no_grad()
    def dispatch(
        self,
        x,
        handle=None,
        num_tokens_per_rank=None,
        num_tokens_per_rdma_rank=None,
        is_token_in_rank=None,
        num_tokens_per_expert=None,
        topk_idx=None,
        topk_weights=None,
    ):
        self._check_rows(x, topk_weights)
        if handle is not None:
            assert topk_idx is None and topk_weights is None and len(x) == handle.tokens
            return self._send(x, handle), None, None, None, None, EventOverlap()

        ranks = self.group.size()
        assert num_tokens_per_rank.dtype == num_tokens_per_expert.dtype == torch.int32
        assert (num_tokens_per_rdma_rank is not None) == (ranks > _NODE)
        assert is_token_in_rank.dtype == torch.bool and is_token_in_rank.shape == (len(x), ranks)
        assert topk_idx.is_contiguous() and topk_idx.shape == topk_weights.shape
        local = len(num_tokens_per_expert) // ranks
        assert local * ranks == len(num_tokens_per_expert) and local <= 128

        outgoing = torch.cat([num_tokens_per_rank.unsqueeze(1), num_tokens_per_expert.view(ranks, local)], 1)
        incoming = self._all_to_all(outgoing, [1] * ranks, [1] * ranks).cpu()
        sent = num_tokens_per_rank.tolist()
        sources = torch.nonzero_static(is_token_in_rank.T, size=sum(sent))[:, 1]
        handle = _Handle(len(x), sources, sent, incoming[:, 0].tolist())
        ids = self._send(topk_idx, handle) - self.group.rank() * local
        here = (ids >= 0) & (ids < local)
        weights = self._send(topk_weights, handle).where(here, 0)
        counts = incoming[:, 1:].sum(0).tolist()
        return self._send(x, handle), ids.where(here, -1), weights, counts, handle, EventOverlap()

    @torch.no_grad()
    def combine(self, x, handle, topk_weights=None):
        self._check_rows(x, topk_weights)
        assert len(x) == sum(handle.received)
        weights = None if topk_weights is None else self._sum_back(topk_weights, handle)
        return self._sum_back(x, handle), weights, EventOverlap()

    def _check_rows(self, x, weights):
        assert x.dim() == 2 and x.is_contiguous() and x.dtype == torch.bfloat16
        assert x.shape[1] % 16 == 0 and 2 * x.shape[1] <= self.num_nvl_bytes
        if weights is not None:
            assert weights.is_contiguous() and weights.dtype == torch.float32
            assert len(weights) == len(x) and weights.shape[1] <= 32

    def _send(self, values, handle):
        return self._all_to_all(values[handle.sources], handle.sent, handle.received)

    def _sum_back(self, values, handle):
        """In float32, rank after rank."""
        returned = self._all_to_all(values, handle.received, handle.sent).float()
        total = returned.new_zeros(handle.tokens, values.shape[1])
        for sources, rows in zip(handle.sources.split(handle.sent), returned.split(handle.sent), strict=True):
            total.index_add_(0, sources, rows)
        return total.to(values.dtype)

    def _all_to_all(self, values, sent, received):
        result = values.new_empty(sum(received), values.shape[1])
        dist.all_to_all_single(result, values, received, sent, group=self.group)
        return result


def install():
    """Also in a process that has imported megatron-core, which looks for DeepEP only once."""
    sys.modules["deep_ep"] = sys.modules["deep_ep.utils"] = sys.modules[__name__]
    if module := sys.modules.get("megatron.core.transformer.moe.fused_a2a"):
        importlib.reload(module)
