"""The vision tower in `plan` and in the FLOP count, against transformers' own modules."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_grpo.config import load_config
from megatron_grpo.families import read_architecture
from megatron_grpo.images.decoding import read_image
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.job.prepare import read_models
from megatron_grpo.plan import GIB, Planner
from megatron_grpo.plan.images import expects_images
from tests.families.test_families import published_config
from tests.plan.jobs import as_words
from tests.support import vlms
from tests.support.runs import write_lines

QWEN3_VL = "Qwen--Qwen3-VL-8B-Instruct"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"])
def test_the_towers_flops_and_linear_layers_are_those_of_transformers(name, vision_models):
    folder = vision_models(name)
    vision = read_architecture(folder).vision
    model = vlms.load(folder, attn_implementation="eager")[0].model
    linears = {key: tuple(each.weight.shape) for key, each in model.named_modules() if type(each) is torch.nn.Linear}
    assert {key: shape for key, shape in linears.items() if vision.holds(key)} == {
        **vision.block_linears,
        **vision.projector_linears,
    }

    processor = ImageProcessor(folder, vision, {})
    image = processor.measured(read_image(vlms.png(vlms.picture(0, 64, 32))))
    with FlopCounterMode(display=False) as counter:
        model.get_image_features(**processor.pixels(image))
    # Gemma's projector is a bare matrix, and a thirtieth of the tiny tower's work.
    assert vision.forward_flops(image.tokens) == pytest.approx(counter.get_total_flops(), rel=0.03 * (name == "gemma3"))


def test_a_plan_with_images_has_the_published_tower_on_every_stage(job_file):
    import transformers

    with torch.device("meta"):
        tower = transformers.AutoModel.from_config(
            transformers.Qwen3VLConfig(**published_config(QWEN3_VL)).vision_config
        )
    parameters = tower.num_parameters()

    def plan(has_images, **settings):
        layout = {"parallel.pipeline": 2, "parallel.data": 4, "loss.beta": 0.1}
        config = load_config(job_file(QWEN3_VL), as_words(layout | settings))
        return Planner(read_models(config)[0], 80 * GIB, has_images=has_images).plan(config)

    text, trained, frozen = plan(False), plan(True), plan(True, **{"model.freeze_vision": True})
    for without, with_trained, with_frozen in zip(text.stages, trained.stages, frozen.stages, strict=True):
        assert with_trained.weights - without.weights == pytest.approx(2 * parameters, rel=2e-3)
        assert with_trained.reference - without.reference == pytest.approx(2 * parameters, rel=2e-3)
        assert with_trained.optimizer - without.optimizer == pytest.approx(12 * parameters / 8, rel=2e-3)
        assert with_frozen.optimizer == without.optimizer
    assert trained.engine.memory.weights - text.engine.memory.weights == pytest.approx(2 * parameters, rel=2e-3)
    assert text.peak < frozen.peak <= trained.peak
    assert text.step_seconds < frozen.step_seconds < trained.step_seconds


def test_the_tower_is_planned_for_unless_the_data_shows_that_there_are_no_images(job_file, tmp_path):
    def expects(**settings):
        config = load_config(job_file(QWEN3_VL), as_words(settings))
        return expects_images(config, read_models(config)[0])

    text = str(write_lines(tmp_path / "text.jsonl", [{"question": "Why?", "image": None}]))
    mixed = str(write_lines(tmp_path / "mixed.jsonl", [{"question": "Why?"}, {"question": "Who?", "image": "a.png"}]))
    assert not expects(**{"data.path": text})
    assert expects(**{"data.path": mixed})
    assert expects(**{"data.path": text, "eval.path": mixed})
    assert expects(**{"data.path": "someone/on-the-hub"})
    assert not expects(**{"data.path": "someone/on-the-hub", "model.language_model_only": True})

    for images in ([], ["a.png"]):
        (tmp_path / "rollouts.jsonl").write_text(json.dumps({"images": images}))
        assert expects(**{"rollout.replay": str(tmp_path / "rollouts.jsonl")}) == bool(images)
