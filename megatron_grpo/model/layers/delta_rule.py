"""The gated delta rule (Yang et al., 2024) over sequences of any lengths, each from its own first state.

With unit keys k, each token does S <- exp(g) S, then S <- S + beta k (v - S'k)', and its output is S'q.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_grpo.model.packing.row import Sequences, to_device

# Arguments: query and key [tokens, key heads, key_dim], value [tokens, heads, value_dim], g and beta [tokens, heads],
# the first states [sequences, heads, key_dim, value_dim] or None for zeros, and the sequences.
# Results: the outputs, shaped like the values, and the last states.
DeltaRule = Callable[..., tuple[Tensor, Tensor]]
_CHUNK = 64


def fused_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, states: Tensor | None, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's Triton kernels."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, states = chunk_gated_delta_rule(
        *(each[None].contiguous() for each in (query, key, value, g, beta)),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=sequences.bounds,
        cu_seqlens_cpu=torch.tensor([0, *sequences.lengths]).cumsum(0),
    )
    return output[0], states


def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, states: Tensor | None, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """In torch and float32. Within a chunk of tokens it is matrix products, and all sequences advance together."""
    (tokens, heads, _), dtype = value.shape, value.dtype
    longest_first, counts, rows, places = _chunks(sequences.lengths, value.device)

    def chunked(values: Tensor) -> Tensor:
        """[chunks, heads, chunk, size]. The padding, with g and beta 0, leaves a state as it is."""
        padded = F.pad(values, (0, 0, 0, 0, 0, 1)).index_select(0, rows).unflatten(0, (-1, _CHUNK))
        return padded.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def for_each_head(values: Tensor) -> Tensor:
        return values if values.shape[1] == heads else values.repeat_interleave(heads // values.shape[1], 1)

    query, key, value = _unit(chunked(query), query.shape[2] ** -0.5), _unit(chunked(key), 1), chunked(value)
    total, beta = chunked(g[..., None]).cumsum(2), chunked(beta[..., None])
    future = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=g.device).triu(1)
    decay = (total - total.mT).masked_fill(future, -torch.inf).exp()
    # What a token writes depends on what the chunk's earlier ones wrote, which is a triangular system.
    overlap = for_each_head(key @ key.mT) * decay * beta
    solved = torch.linalg.solve_triangular(overlap, beta.squeeze(3).diag_embed(), upper=False, unitriangular=True)
    scores, since_start, to_end = for_each_head(query @ key.mT) * decay, total.exp(), decay[:, :, -1:].mT

    state = None if states is None else states.index_select(0, longest_first)
    outputs, last = [], []
    parts = for_each_head(query), for_each_head(key), value, solved, scores, since_start, to_end
    for q, k, v, solve, score, kept, fade in zip(*(part.split(counts) for part in parts), strict=True):
        if state is None:
            written = solve @ v
            outputs.append(score @ written)
            state = k.mT @ (written * fade)
            continue
        if len(k) < len(state):
            state, ended = state.split([len(k), len(state) - len(k)])
            last.append(ended)
        written = solve @ v.addcmul(kept, k @ state, value=-1)
        outputs.append((score @ written).addcmul(kept, q @ state))
        state = (k.mT @ (written * fade)).addcmul(kept[:, :, -1:], state)
    assert state is not None
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, places[:tokens])
    return output.to(dtype), torch.cat([state, *reversed(last)]).index_select(0, longest_first.argsort())


def _unit(values: Tensor, length: float) -> Tensor:
    return values * (length * (torch.linalg.vecdot(values, values).unsqueeze(-1) + 1e-6).rsqrt())


def _chunks(lengths: list[int], device: torch.device) -> tuple[Tensor, list[int], Tensor, Tensor]:
    """Lay out all first chunks, then all second ones, each time with the longest sequence first.

    Returns the sequences in that order, how many have each chunk, each place's token (one past the last for padding),
    and each token's place.
    """
    sizes = np.array(lengths)
    order, ends = np.argsort(-sizes, kind="stable"), sizes.cumsum()
    step, rank = np.nonzero(np.arange(0, sizes.max(), _CHUNK)[:, None] < sizes[order])
    rows = ((ends - sizes)[order[rank]] + step * _CHUNK)[:, None] + np.arange(_CHUNK)
    rows = np.where(rows < ends[order[rank], None], rows, ends[-1]).flatten()
    return (
        to_device(device, order),
        np.bincount(step).tolist(),
        to_device(device, rows),
        to_device(device, rows.argsort()),
    )
