"""A trained vision tower through checkpoints, resumed jobs and conversions."""

import json
import shutil
import time

import pytest
import torch

from megatron_grpo import cli
from megatron_grpo.checkpoint.stored_weights import MegatronWeights
from megatron_grpo.families import read_architecture
from tests.support import vision_runs
from tests.support.runs import merged, replay_settings, run_command, train_on_stack, training_steps, weights_of
from tests.support.stacks import on

EXACTLY = {"atol": 0, "rtol": 0}


def checkpoint(run, step):
    return run / "checkpoints" / f"iter_{step:07}"


def format_of(run, step):
    return json.loads((checkpoint(run, step) / "manifest.json").read_text())["format_version"]


def tower_state(run, step, prefix="vision."):
    stored = MegatronWeights(checkpoint(run, step), read_architecture(checkpoint(run, step)))
    return {name: stored.read_whole(prefix + name) for name in stored.names(prefix)}


def tower_weights(folder):
    return {name: tensor for name, tensor in weights_of(folder).items() if "visual" in name}


def converted(source, target, *options):
    assert cli.main(["convert", str(source), str(target), "--to", "hf", *options]) == 0
    return target


def write_late():
    """In a rank: the first checkpoint's thread begins only when the next step has changed the tower."""
    from megatron_grpo.checkpoint.saver import Saver
    from megatron_grpo.model.vision.optimizer import TowerOptimizer

    write, step, steps = Saver._write, TowerOptimizer.step, []

    def counting_step(*arguments):
        step(*arguments)
        steps.append(None)

    def late_write(*arguments):
        while len(steps) < 2:
            time.sleep(0.01)
        write(*arguments)

    Saver._write, TowerOptimizer.step = late_write, counting_step


@on("cuda")
def test_another_layout_resumes_the_tower_its_optimizer_and_a_moved_reference(tmp_path, vision_models):
    """The first step's update has no image, so that the tower's count of updates is not the language model's."""
    folder = shutil.copytree(vision_models("gemma3"), tmp_path / "model")
    groups = vision_runs.groups_with_images(tmp_path, folder, 4, 4, 2)
    groups = [groups[3], groups[4], groups[10], groups[13]]
    sections = {
        "loss": {"beta": 0.5},
        "reference": {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5},
        "optimizer": {"adam_epsilon": 1e-4, "learning_rate": 3e-3},
        "checkpoint": {"save_steps": 2, "keep": None, "save_minutes": None},
    }
    settings = replay_settings(tmp_path, folder, groups, **sections)
    run = train_on_stack(merged(settings, parallel={"data": 2}), write_late)
    expected_steps, expected = training_steps(run), weights_of(run / "hf")
    assert tower_state(run, 2)["optimizer.state.step"] == 1
    torch.testing.assert_close(weights_of(converted(run, tmp_path / "converted")), expected, **EXACTLY)

    (run / "checkpoints" / "latest_checkpointed_iteration.txt").write_text("2")
    fields = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps(fields | {"note": "changes no pixel"}))
    result = run_command(settings)
    assert "Resuming after step 2" in result.stdout, result.stderr
    assert f"{folder / 'processor_config.json'} was edited" in result.stdout
    for found, step in zip(training_steps(run), expected_steps, strict=True):
        assert [found["kl"], found["grad_norm"]] == pytest.approx([step["kl"], step["grad_norm"]], rel=1e-3)
    torch.testing.assert_close(weights_of(run / "hf"), expected, atol=2e-5, rtol=0)


@on("cpu")
def test_a_job_that_does_not_train_the_tower_passes_all_of_it_on(tmp_path, vision_models):
    """Each job removes the checkpoint that it resumed from. The files are in float32, and the run is in bfloat16."""
    folder = vision_models("qwen3_vl")
    lines = vision_runs.groups_with_images(tmp_path, folder, 6, 4, 2)
    with_images = lines[0::4]
    without_images = lines[3::4]

    def train_until(step, groups, **model):
        reference = {"sync_ref_model": True, "ref_model_sync_steps": 2}
        sections = {"model": {"dtype": "bfloat16", **model}, "loss": {"beta": 0.1}, "reference": reference}
        saving = {"save_steps": 1, "keep": 1}
        return train_on_stack(replay_settings(tmp_path, folder, groups, max_steps=step, checkpoint=saving, **sections))

    # The tower is loaded, and has no update.
    run = train_until(1, [without_images[0], *with_images[1:]])
    assert (format_of(run, 1), tower_state(run, 1)) == (2, {})
    torch.testing.assert_close(tower_weights(run / "hf"), tower_weights(folder), **EXACTLY)

    train_until(2, with_images)
    state, trained = tower_state(run, 2), tower_weights(run / "hf")
    assert format_of(run, 2) == 3 and any(name.startswith("reference.") for name in state)
    masters = tower_weights(converted(run, tmp_path / "masters", "--dtype", "float32"))
    torch.testing.assert_close({name: each.bfloat16() for name, each in masters.items()}, trained, **EXACTLY)
    for name, initial in tower_weights(folder).items():  # Adam's first update is the learning rate, or less.
        assert (masters[name] - initial.bfloat16().float()).abs().max() == pytest.approx(1e-3, rel=0.05), name

    for step, groups, frozen in ((3, with_images, True), (5, without_images, False)):
        train_until(step, groups, freeze_vision=frozen)
        torch.testing.assert_close(tower_state(run, step), state, **EXACTLY)
        torch.testing.assert_close(tower_weights(run / "hf"), trained, **EXACTLY)
        torch.testing.assert_close(tower_weights(checkpoint(run, step) / "carried"), trained, **EXACTLY)

    train_until(6, with_images)
    later = tower_state(run, 6, "vision.optimizer.state.")
    assert later["step"] == 2
    for name in trained:  # The second update follows from the first one's master weights and the moments.
        mean = later[f"exp_avg.{name}"] / (1 - 0.9**2)
        square = later[f"exp_avg_sq.{name}"] / (1 - 0.999**2)
        assert (later[f"exp_avg_sq.{name}"] >= 0.998 * state[f"optimizer.state.exp_avg_sq.{name}"]).all()
        expected = masters[name].flatten() - 1e-3 * mean / (square.sqrt() + 1e-8)
        torch.testing.assert_close(later[f"param.{name}"], expected, atol=1e-6, rtol=0)
