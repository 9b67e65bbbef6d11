"""FP8's settings, its emulation, and that old, reference and current log-probs are rounded alike."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megatron_grpo
from megatron_grpo import InputError
from megatron_grpo.config import load_config
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.model.fp8.emulation import rounded
from megatron_grpo.model.packing.planner import pack_alignment
from tests.checkpoint.test_resume import assert_same_run, kill_at
from tests.support import oracle
from tests.support.runs import (
    RECIPES,
    live_settings,
    make_config,
    merged,
    random_groups,
    replay_settings,
    run_command,
    training_steps,
)


def test_rounding_worked_out_on_paper():
    # E4M3 has 3 bits after the point and ends at 448: its steps are 2 from 16 to 32, and 2^-9 at the bottom.
    values = torch.tensor([[448.0, 17.1, -18.9, 0.0009, 0.0011]])
    assert rounded(values, "tensorwise", "input").tolist() == [[448, 18, -18, 0, 2**-9]]
    assert rounded(values / 4, "tensorwise", "weight").tolist() == [[112, 4.5, -4.5, 0, 2**-11]]
    # E5M2 has 2 bits and ends at 57344. A scale from the past saturates.
    assert rounded(torch.tensor([[57344.0, 17.1, 18.9]]), "tensorwise", "gradient").tolist() == [[57344, 16, 20]]
    assert rounded(torch.tensor([[1000.0, 1.0]]), "delayed", "input", torch.tensor(2.0)).tolist() == [[224, 1]]
    # A block's scale is a power of two: 300 is scaled by 1, to between 288 and 320.
    assert rounded(torch.tensor([[300.0]]), "mxfp8", "gradient").item() == 288


@pytest.mark.parametrize(
    ("recipe", "role", "lost"),
    [
        ("tensorwise", "input", 200 * 300),
        ("blockwise", "weight", 128 * 128),
        ("blockwise", "input", 128),
        ("mxfp8", "weight", 32),
    ],
)
def test_an_outlier_wipes_out_only_what_shares_its_scale(recipe, role, lost):
    values = torch.ones(200, 300)
    values[0, 0] = 2.0**30
    assert (rounded(values, recipe, role) != 1).sum() == lost


@given(st.sampled_from(RECIPES[1:]), st.integers(0, 150), st.integers(1, 150), st.integers(-20, 20))
def test_rounding_is_within_half_a_step_at_any_shape_and_size(recipe, rows, columns, exponent):
    values = (torch.rand(rows, 1, columns, generator=torch.Generator().manual_seed(0)) + 0.1) * 2.0**exponent
    torch.testing.assert_close(rounded(values, recipe, "weight"), values, atol=0, rtol=2**-4)


@given(st.sampled_from(RECIPES), st.integers(1, 8), st.integers(1, 4))
def test_each_ranks_share_of_a_pack_suits_the_recipe(recipe, tensor, context):
    config = make_config(model={"fp8": recipe}, parallel={"tensor": tensor, "sequence": True, "context": context})
    assert (
        pack_alignment(config.parallel, recipe) % (tensor * context * {"blockwise": 128, "mxfp8": 32}.get(recipe, 16))
        == 0
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"fp8": "tensorwise"}}, "FP8 needs model.dtype bfloat16"),
        ({"model": {"fp8_emulate": True}}, "needs a recipe"),
        ({"model": {"fp8": "delayed", "dtype": "bfloat16", "bf16_last_layers": 1}}, "tensorwise, blockwise or mxfp8"),
        ({"model": {"fp8": "mxfp8", "dtype": "bfloat16", "bf16_last_layers": 4}}, "none of the 4 layers"),
        ({"model": {"fp8": "mxfp8", "dtype": "bfloat16"}, "parallel": {"tensor": 2}}, "tensor rank is 48"),
        ({"rollout": {"fp8": True}, "loss": {"vllm_importance_sampling_mode": "sequence_mask"}}, "token_truncate"),
    ],
)
def test_settings_that_cannot_work_get_the_reason(sections, message, tmp_path, tiny):
    with pytest.raises(InputError, match=message):
        prepare_job(load_config(live_settings(tmp_path, tiny, **sections)))


@pytest.mark.slow
@pytest.mark.parametrize("sections", [{"model": {"fp8": "blockwise"}}, {"rollout": {"fp8": True}}], ids=str)
def test_without_the_hardware_fp8_is_refused(sections, tmp_path, tiny):
    result = run_command(merged(live_settings(tmp_path, tiny, **sections), model={"dtype": "bfloat16"}))
    assert result.returncode and "set model.fp8_emulate" in result.stderr


def gradient_norm(model, groups):
    old = oracle.logprobs(model, groups, 1)
    gradients = torch.autograd.grad(oracle.dapo_loss(model, groups, old, old), list(model.parameters()))
    return torch.nn.utils.get_total_norm(gradients).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "model", "parallel"),
    [
        ("delayed", "tiny", {"tensor": 2, "sequence": True, "pipeline": 2}),
        ("delayed", "moe", {"data": 2, "expert": 2}),
        ("tensorwise", "tiny", {}),
        ("blockwise", "moe", {"context": 2, "max_tokens_per_microbatch": 256}),  # The smallest pack it can have
        ("mxfp8", "tiny", {}),
    ],
)
def test_the_same_weights_give_the_same_logprobs_in_every_role(recipe, model, parallel, tmp_path, request):
    """At a rate of 0, the second mini-batch's ratio and both KLs show any difference in rounding."""
    folder = request.getfixturevalue(model)
    exact = oracle.load(folder)
    groups = random_groups(2, 4, 4)
    completions = [completion for group in groups for completion in group["completions"]]
    for completion, logprobs in zip(completions, oracle.logprobs(exact, groups, 1), strict=True):
        completion["logprobs"] = logprobs.tolist()  # The run's mismatch is then the mean size of FP8's error.
    settings = replay_settings(
        tmp_path,
        folder,
        groups,
        model={"fp8": recipe, "fp8_emulate": True, "recompute": "full"},
        parallel={"max_tokens_per_microbatch": 64} | parallel,
        loss={"beta": 0.1, "epsilon": 1e-6},
        optimizer={"learning_rate": 0, "steps_per_generation": 2},
    )
    result = run_command(settings)
    assert f"FP8 training: {recipe} (EMULATED" in result.stdout, result.stderr

    steps = training_steps(tmp_path / "run")
    for logged, step_groups in zip(steps, (groups[:4], groups[4:]), strict=True):
        assert logged["kl"] == logged["clip_ratio/region_mean"] == 0
        exact_norm = (gradient_norm(exact, step_groups[:2]) + gradient_norm(exact, step_groups[2:])) / 2
        assert abs(logged["grad_norm"] / exact_norm - 1) < 0.1
        # The norm cannot show that a step was in FP8: its errors cancel, leaving anything from 6e-5 to 0.02.
        # A mean of absolute errors cannot cancel. It is about 0.06 in FP8, and under 1e-6 in float32.
        assert logged["rollout/logprob_mismatch"] > 0.01, "nothing was rounded"


@pytest.mark.slow
def test_layers_at_the_ends_stay_out_of_fp8(tmp_path, tiny):
    """The layer in FP8 gives 0 whatever it rounds, so any rounding would come from another."""
    model = oracle.load(tiny)
    for linear in (model.model.layers[2].self_attn.o_proj, model.model.layers[2].mlp.down_proj):
        linear.weight.data.zero_()
    model.save_pretrained(tmp_path / "model")
    entropies = []
    for first in (None, 2, 1):
        fp8 = {"fp8": "tensorwise", "fp8_emulate": True, "bf16_first_layers": first, "bf16_last_layers": 1}
        settings = replay_settings(tmp_path, tmp_path / "model", random_groups(1, 2, 2), model=fp8 if first else {})
        entropies += [
            training_steps(megatron_grpo.train(merged(settings, output_dir=tmp_path / str(first))))[0]["entropy"]
        ]
    assert math.isclose(entropies[0], entropies[1], abs_tol=2e-6) and abs(entropies[0] - entropies[2]) > 2e-5


@pytest.mark.slow
def test_delayed_scaling_resumes_bit_for_bit(tmp_path, tiny):
    settings = replay_settings(
        tmp_path,
        tiny,
        random_groups(4, 2, 2),
        model={"fp8": "delayed", "fp8_emulate": True},
        loss={"beta": 0.1},
        rollout={"save": True},
        checkpoint={"save_steps": 1, "background": False},
    )
    unbroken = megatron_grpo.train(merged(settings, output_dir=tmp_path / "unbroken"))
    kill = functools.partial(kill_at, "training.learner:Learner.learn", 3)
    assert run_command(merged(settings, parallel={"max_restarts": 0}), prepare=kill).returncode
    assert_same_run(megatron_grpo.train(settings), unbroken)


@pytest.mark.slow
def test_fp8_rollouts_are_quantised_at_each_transfer_and_corrected_by_token(tmp_path, tiny):
    settings = live_settings(tmp_path, tiny, max_steps=2, model={"fp8_emulate": True}, rollout={"fp8": True})
    run = megatron_grpo.train(settings)
    assert all(0.01 < step["rollout/logprob_mismatch"] < 0.3 for step in training_steps(run))
    assert load_config(run / "config.yaml").loss.vllm_importance_sampling_mode == "token_truncate"
