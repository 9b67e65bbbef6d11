"""LoRA against PEFT, and against the chain rule on transformers' gradient of the merged weights."""

import functools
import shutil

import oracle
import peft
import pytest
import torch
import transformers
import zoo
from stacks import cases, on
from support import (
    fp8_model,
    live_settings,
    merged,
    random_groups,
    replay_settings,
    run_command,
    train_on_stack,
    training_steps,
    weights_of,
)
from test_live import assert_engine_follows

from megatron_grpo import InputError, cli
from megatron_grpo.cli.memory import Planner
from megatron_grpo.compat.processor import lacks_bfloat16
from megatron_grpo.config import load_config
from megatron_grpo.launch.job import prepare_job

LORA = {"r": 3, "lora_alpha": 5, "use_rslora": True}
SEQUENCE = {"tensor": 2, "sequence": True}


def load(folder):
    vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32)


@cases(
    "name, parallel, recompute",
    [
        ("cpu", "qwen2", {"tensor": 4}, "none"),
        ("cpu", "mixtral", {"data": 2, "expert": 2}, "none"),
        ("cuda", "qwen3_next", {"tensor": 2}, "full"),
        ("cuda", "deepseek_v3", {"pipeline": 2}, "none"),
        ("te", "gpt_oss", {"context": 2}, "none"),
        ("te-image", "gemma3", SEQUENCE, "full"),
        ("te-image", "qwen3_5", {"tensor": 4}, "none"),
        ("te-image", "moonlight", {"tensor": 2, "expert": 2}, "none"),
    ],
)
def test_peft_reads_the_adapter_and_its_gradient_is_right(name, parallel, recompute, tmp_path, models):
    folder, groups = models(name), random_groups(1, 3, 4)
    settings = replay_settings(tmp_path, folder, groups, lora=LORA, optimizer={"learning_rate": 0.01})
    first, ids = train_on_stack(merged(settings, output_dir=str(tmp_path / "first"))), torch.arange(20, 40)[None]
    model, adapted = load(first / "hf"), peft.PeftModel.from_pretrained(load(folder), first / "adapter")
    assert (model(ids).logits - load(folder)(ids).logits).abs().max() > 0.05
    torch.testing.assert_close(adapted(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)

    # As in test_gradients, a huge epsilon makes the update the gradient times a gain.
    linear = {"learning_rate": 1e8, "adam_epsilon": 1e8, "max_grad_norm": 0}
    more = {"parallel": parallel, "model": {"recompute": recompute}, "optimizer": linear, "loss": {"beta": 0.1}}
    second = train_on_stack(merged(settings | {"lora": {"adapter": str(first / "adapter")}}, **more))
    assert training_steps(second)[0]["kl"] < 1e-10, "the reference has the adapter that the run started from"
    old = oracle.logprobs(model, groups, 1)
    oracle.dapo_loss(model, groups, old, old).backward()
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    model.save_pretrained(tmp_path / "gradients")  # under the names of the files

    def short(key):
        return key[key.find("layers.") :]

    by_weight = {short(key): value for key, value in weights_of(tmp_path / "gradients").items() if "vis" not in key}
    before, after, scale = weights_of(first / "adapter"), weights_of(second / "adapter"), 5 / 3**0.5
    assert any("experts" in key for key in before) == (name in zoo.MIXTURES and name != "gpt_oss")
    for a, b in ((key, key.replace("lora_A", "lora_B")) for key in before if "lora_A" in key):
        gradient = scale * by_weight[short(a).replace("lora_A.", "")]
        for key, expected in ((a, before[b].T @ gradient), (b, gradient @ before[a].T)):
            torch.testing.assert_close(before[key] - after[key], expected, atol=3e-6, rtol=1e-3, msg=key)


@on("cpu", "te-image")
def test_a_checkpoint_has_only_the_adapter_and_resumes_on_any_layout(tmp_path, moe):
    groups, lora = random_groups(3, 4, 3), {"r": 2, "target_modules": ["v_proj", "down_proj"]}
    settings = replay_settings(tmp_path, moe, groups, lora=lora, loss={"beta": 0.1}, optimizer={"adam_epsilon": 1e-5})
    whole = train_on_stack(merged(settings, output_dir=str(tmp_path / "whole")))
    run = train_on_stack(merged(settings, max_steps=2))
    stored = sum(file.stat().st_size for file in run.glob("checkpoints/iter_0000002/*.distcp"))
    assert stored < (moe / "model.safetensors").stat().st_size / 3
    assert cli.main(["convert", str(run), str(tmp_path / "converted"), "--to", "hf"]) == 0
    torch.testing.assert_close(weights_of(tmp_path / "converted"), weights_of(run / "adapter"), atol=0, rtol=0)
    assert (
        "differs from what that run started from in its lora"
        in run_command(merged(settings, lora={"lora_alpha": 1})).stderr
    )

    shutil.copytree(run, tmp_path / "other")
    other = train_on_stack(merged(settings, output_dir=str(tmp_path / "other"), parallel={"tensor": 2, "expert": 2}))
    torch.testing.assert_close(
        weights_of(train_on_stack(settings) / "adapter"), weights_of(whole / "adapter"), atol=0, rtol=0
    )
    torch.testing.assert_close(weights_of(other / "adapter"), weights_of(whole / "adapter"), atol=1e-5, rtol=0)
    changed = {key for key, value in weights_of(run / "hf").items() if not torch.equal(value, weights_of(moe)[key])}
    assert changed == {key for key in weights_of(moe) if "v_proj" in key or "down_proj" in key}


@cases("recipe", [("te-image", "delayed"), ("te", "blockwise"), ("cuda", None)])
def test_a_new_adapter_learns_beside_fp8_and_the_base_is_its_reference(recipe, tmp_path, wide_models):
    model = fp8_model(recipe) if recipe else {"dtype": "bfloat16", "fp8": "tensorwise", "fp8_emulate": True}
    sections = {"model": model, "lora": LORA, "loss": {"beta": 0.1}}
    first, second = training_steps(
        train_on_stack(replay_settings(tmp_path, wide_models("qwen3_moe"), random_groups(2, 3, 3), **sections))
    )
    assert first["kl"] == 0 < first["grad_norm"] and second["kl"] > 1e-6


def record_syncs(folder):
    from megatron_grpo.rollout.engine.vllm_engine import Engine

    reload = Engine._reload
    Engine._reload = lambda *arguments: (reload(*arguments), print("reload", file=(folder / "syncs").open("a")))


@pytest.mark.parametrize(
    ("name", "dtype", "rollout", "reloads"),
    [
        ("tiny", "bfloat16", {}, 1),
        ("tiny", "bfloat16", {"offload": True, "vllm_tensor_parallel_size": 2}, 2 * 4),
        ("moe", "float32", {}, 4),
    ],
)
def test_the_engine_follows_the_adapter(name, dtype, rollout, reloads, tmp_path, request):
    """In bfloat16 a dense model's base is sent once, unless the engine sleeps. Else the two are merged."""
    if dtype == "bfloat16" and lacks_bfloat16():
        pytest.skip("on this processor the engine runs in float32")
    sections = {
        "model": {"dtype": dtype},
        "rollout": rollout,
        "optimizer": {"learning_rate": 0.01},
        "loss": {"beta": 1e-6},
    }
    sections["parallel"] = {"data": rollout.get("vllm_tensor_parallel_size", 1)}
    settings = live_settings(tmp_path, request.getfixturevalue(name), lora=LORA, max_steps=4, **sections)
    run = train_on_stack(settings, functools.partial(record_syncs, tmp_path))
    steps = assert_engine_follows(run, 4, 1e-3 if dtype == "float32" else 0.04)
    assert steps[-1]["kl"] > 0.1 and (tmp_path / "syncs").read_text().count("reload") == reloads


def test_the_plan_has_state_for_the_adapter_alone(tmp_path, tiny):
    """Each of 4 layers has A [4, 64] and B for q_proj, whose B also has zeros for the keys and values."""
    lora, trained = {"r": 4, "target_modules": ["q_proj"]}, 4 * (4 * 64 + 4 * (256 + 128 + 128))
    job = prepare_job(load_config(live_settings(tmp_path, tiny, lora=lora, loss={"beta": 0.1})))
    plan = Planner(job.architecture, 2**30).plan(job.config)
    (stage,) = plan.stages
    assert (stage.gradients, stage.optimizer, stage.reference, plan.checkpoint) == (
        4 * trained,
        8 * trained,
        0,
        12 * trained,
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"lora": {"r": 2, "target_modules": ["q_proj", "lm_head"]}}, "'lm_head', but the linear layers are down_proj"),
        ({"lora": {"r": 2, "target_modules": "(q"}}, "no regular expression"),
        ({"lora": {"r": 2}, "loss": {"beta": 0.1}, "reference": {"sync_ref_model": True}}, "the reference cannot move"),
        ({"lora": {"adapter": "dora"}}, "use_dora is True"),
        ({"lora": {"adapter": "plain", "r": 2}}, "lora.r is 2, but lora.adapter has 4"),
    ],
)
def test_what_cannot_be_honoured_is_refused(sections, message, tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("plain", "dora"):
        peft.LoraConfig(r=4, target_modules=["q_proj"], use_dora=name == "dora").save_pretrained(name)
    with pytest.raises(InputError, match=message):
        prepare_job(load_config(live_settings(tmp_path, tiny, **sections)))
