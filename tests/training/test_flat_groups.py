"""Groups without a gradient are run forward only as a sample, which changes no weight and biases no metric."""

import random
import statistics

import pytest
import torch

from megatron_grpo.config import load_config
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.metrics.speed import forward_flops
from megatron_grpo.training.flat_groups import sample_flat_groups
from tests.support import oracle
from tests.support.runs import make_config, random_groups, replay_settings, train_on_stack, training_steps
from tests.support.stacks import on


@pytest.mark.parametrize(("share", "size"), [(0, 1), (0.4, 2)])
def test_a_scaled_sum_is_unbiased_where_long_groups_differ_from_short_ones(share, size):
    tokens = {3: 1, 5: 2, 6: 30, 9: 4, 12: 3}
    sums = {3: 5.0, 5: 8.0, 6: 3.0, 9: 0.0, 12: 9.0}
    rng = random.Random(0)
    samples = [sample_flat_groups(tokens, share, rng) for _ in range(20_000)]
    assert {len(sample.groups) for sample in samples} == {size}
    estimates = [scale * sum(sums[group] for group in groups) for groups, scale in samples]
    assert statistics.fmean(estimates) == pytest.approx(25, rel=0.05)


def test_a_live_run_samples_them_unless_the_loss_reads_every_entropy():
    assert make_config().measured_flat_share == 1 / 8
    assert make_config(rollout={"replay": "file"}).measured_flat_share == 1
    assert make_config(loss={"top_entropy_quantile": 0.2}).measured_flat_share == 1


@pytest.mark.slow
@on("cuda", "te-image")
def test_one_of_six_equal_flat_groups_gives_the_figures_of_all(stack, tmp_path, tiny):
    first, _, second, flat = random_groups(1, 4, 3)
    for completion in flat["completions"]:
        completion["rewards"] = {"r": 1.0}
    groups = [flat, first, flat, flat, flat, second, flat, flat]
    loss = {"vllm_importance_sampling_correction": True, "vllm_importance_sampling_clip_max": 1000}
    settings = replay_settings(tmp_path, tiny, groups, profile={"flat_group_share": 0.1}, loss=loss)
    (step,) = training_steps(train_on_stack(settings | {"parallel": {"data": 2}}))

    model = oracle.load(tiny)
    logprobs = oracle.logprobs(model, groups, 1)
    entropies = [entropy for *_, entropy in oracle.token_terms(model, groups, logprobs, logprobs, 1, 0)]
    recorded = [torch.tensor(each["logprobs"]) for group in groups for each in group["completions"]]
    gaps = torch.cat(logprobs) - torch.cat(recorded)
    assert step["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-4)
    assert step["rollout/logprob_mismatch"] == pytest.approx(gaps.abs().mean().item(), rel=1e-4)
    assert step["rollout/correction_mean"] == pytest.approx(gaps.exp().mean().item(), rel=1e-4)

    terms = oracle.token_terms(model, groups, logprobs, logprobs, 1, 0)
    (torch.cat([policy for policy, *_ in terms]) * gaps.exp()).mean().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)

    # Two groups take a forward and a backward pass of twice the cost, and one flat group a forward pass.
    architecture = prepare_job(load_config(settings)).architecture

    def flops(group):
        lengths = [len(each["token_ids"]) for each in group["completions"]]
        return forward_flops(architecture, len(group["prompt_ids"]), lengths, sum(lengths))

    assert step["train_flops"] == pytest.approx(3 * flops(first) + 3 * flops(second) + flops(flat))
