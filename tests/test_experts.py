"""The experts' grouped products, and the sums over a token's experts."""

from types import SimpleNamespace

import forked
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stacks import on


def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 0, 1, 3, 8, 37]), min_size=1, max_size=5), st.sampled_from(["float32", "bfloat16"]))
@example([0, 0], "bfloat16")
def compare_with_one_expert_at_a_time(counts, dtype):
    from megatron_grpo.model.layers.elementwise import SwiGLU
    from megatron_grpo.model.layers.experts import GroupedExperts

    torch.manual_seed(0)
    shape = SimpleNamespace(hidden_size=16, moe_ffn_hidden_size=24, params_dtype=getattr(torch, dtype))
    shape.add_bias_linear = False
    experts = GroupedExperts(shape, len(counts), SwiGLU.apply).to(device())
    first, second = (torch.nn.init.normal_(weight, std=0.2) for weight in experts.parameters())
    tokens = torch.randn(sum(counts), 16, dtype=shape.params_dtype, device=device(), requires_grad=True)
    weights = torch.rand(sum(counts), device=device(), requires_grad=True)
    found, parts = experts(tokens, torch.tensor(counts), weights)[0].float(), []
    for expert, rows in enumerate(tokens.float().split(counts)):
        gate, linear = F.linear(rows, first[expert].float()).chunk(2, 1)
        parts.append(F.linear(F.silu(gate) * linear, second[expert].float()))
    expected, inputs = torch.cat(parts) * weights[:, None], [tokens, weights, first, second]
    results = ([each, *torch.autograd.grad(each.sin().sum(), inputs)] for each in (found, expected))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= theirs.norm() * (1e-5 if dtype == "float32" else 0.03)


@on("cpu", "cuda")
def test_grouped_experts_are_those_taken_one_by_one():
    forked.call(compare_with_one_expert_at_a_time)


def sum_over_experts():
    """Each of 3 tokens has 3 of 4 experts, whose results, and whose gradients, are 256, 1 and 1."""
    from megatron.core.transformer.moe import token_dispatcher

    import megatron_grpo.model.gpt  # noqa: F401

    chosen = torch.tensor([[1, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 1]], dtype=torch.bool, device=device())
    tokens = torch.ones(3, 8, dtype=torch.bfloat16, device=device(), requires_grad=True)
    copies, _, sources, *_ = token_dispatcher.permute(tokens, chosen, probs=chosen.float(), num_out_tokens=9)
    with torch.profiler.profile() as profile:
        total = token_dispatcher.unpermute(copies * copies.new_tensor([[256]] * 3 + [[1]] * 6), sources, tokens.shape)
        total.sum().backward()
    atomic = {event.name for event in profile.events()} & {"aten::scatter_add_", "aten::index_add_"}
    return total.unique().tolist(), tokens.grad.unique().tolist(), atomic


@on("cuda", "te-image")
def test_a_tokens_experts_are_summed_in_float32_without_atomic_adds():
    # bfloat16 steps by 2 from 256, so adding 1 twice would leave 256.
    assert forked.call(sum_over_experts) == ([258], [258], set())
