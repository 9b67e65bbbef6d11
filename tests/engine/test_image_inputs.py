"""What vLLM is given for a request with images, and what it is asked for on a GPU."""

import functools
import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.compat.vllm_images import limit_splits, multimodal_prompt
from megatron_grpo.config import load_config
from megatron_grpo.engine import images
from megatron_grpo.engine.images import ImageInputs, ImageSettings
from megatron_grpo.engine.options import engine_options
from megatron_grpo.engine.settings import engine_settings
from megatron_grpo.engine.sync import WeightSync
from megatron_grpo.errors import GRPOError, InputError
from megatron_grpo.images.decoding import read_image
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.model.weights.layouts import TrainerLayout
from megatron_grpo.records import Image
from megatron_grpo.rollout.sources.setup import image_processor
from tests.support import vlms
from tests.support.runs import live_settings, make_model

vllm = pytest.importorskip("vllm")
PLACEHOLDER = 7


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), min_size=1, max_size=3), min_size=1))
def test_each_image_gets_its_own_placeholders_whatever_stands_between_its_tiles(layout):
    """An image is a list of tiles, each with the other tokens before it and its placeholders."""
    ids = []
    places = []
    for tiles in layout:
        places.append([])
        for others, placeholders in tiles:
            ids += [1] * others
            places[-1] += range(len(ids), len(ids) + placeholders)
            ids += [PLACEHOLDER] * placeholders
    pictures = [Image(str(n), 1, 1, placeholder_id=PLACEHOLDER, tokens=len(own)) for n, own in enumerate(places)]

    prompt = multimodal_prompt(np.array(ids), pictures, pictures)
    for span, expected in zip(prompt["mm_placeholders"]["image"], places, strict=True):
        assert [row for first, last in span.extract_embeds_range() for row in range(first, last + 1)] == expected
    with pytest.raises(GRPOError, match=f"has {sum(map(len, places)) + 1} placeholders"):
        multimodal_prompt(np.array([*ids, PLACEHOLDER]), pictures, pictures)


def job_with(tmp_path, folder, **sections):
    return prepare_job(load_config(live_settings(tmp_path, folder, **sections)))


def test_pixels_stay_while_a_request_has_them_and_beyond_that_within_a_bound(tmp_path, vision_models, monkeypatch):
    processor = image_processor(job_with(tmp_path, vision_models("gemma3")))
    monkeypatch.setattr(images, "_RECENT_BYTES", 2 * 3 * 24 * 24 * 4)
    inputs = ImageInputs(processor, torch.float32)
    pictures = [processor.measured(read_image(vlms.png(vlms.picture(seed)))) for seed in range(6)]

    def item(picture):
        return inputs.prompt(np.full(9, picture.placeholder_id), [picture])["mm_kwargs"]["image"][0]

    running = item(pictures[0])
    for picture in pictures[1:]:
        item(picture)
    gc.collect(0)
    assert item(pictures[0]) is running
    assert set(inputs._items) == {pictures[number].digest for number in (0, 4, 5)}


def scheduled_tokens(computed, tokens, encoder_budget, chunked, whole_images):
    """By vLLM's own method, for a request whose image is at tokens 10 to 29."""
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

    feature = MultiModalFeatureSpec(None, "image", "digest", PlaceholderRange(10, 20))
    request = Request("request", [0] * 40, vllm.SamplingParams(), None, mm_features=[feature])
    scheduler = SimpleNamespace(
        scheduler_config=SimpleNamespace(enable_chunked_prefill=chunked, disable_chunked_mm_input=whole_images),
        encoder_cache_manager=EncoderCacheManager(100),
        is_encoder_decoder=False,
        ec_connector=None,
    )
    scheduler._try_schedule_encoder_inputs = functools.partial(Scheduler._try_schedule_encoder_inputs, scheduler)
    limit_splits(scheduler, whole_images)
    return scheduler._try_schedule_encoder_inputs(request, computed, tokens, encoder_budget)[1]


def test_no_step_ends_inside_an_image_that_attends_both_ways():
    for computed in (0, 10, 16):  # A step, or the prefix cache, has ended before it, at its start, or inside it.
        for end in range(computed + 1, 41):
            tokens = scheduled_tokens(computed, end - computed, 100, chunked=True, whole_images=True)
            assert computed + tokens == (max(computed, 10) if 10 < end < 30 else end)


def test_a_prompt_that_may_not_be_split_waits_for_room_in_the_encoder():
    assert scheduled_tokens(0, 40, 19, chunked=True, whole_images=False) == 10
    assert scheduled_tokens(0, 40, 19, chunked=False, whole_images=False) == 0
    assert scheduled_tokens(0, 40, 20, chunked=False, whole_images=False) == 40


@pytest.mark.parametrize(
    ("largest", "max_length", "whole_prompts", "tokens"),
    [
        ((256, 448, 448), 2000, False, 4096),
        ((1000, 1120, 700), 2000, False, 5000),  # Whole images
        ((256, 448, 448), 10_240, False, 10_240),  # A later image may be as long as a sequence.
        ((256, 448, 448), 128_000, False, 2 * 16_384),  # But the processor has a limit too.
        ((256, 448, 448), 128_000, True, 128_000),
        ((0, 0, 0), 2000, False, 13 * 18 * 18),  # 512 pixels are 18 tokens.
    ],
)
def test_the_encoder_has_room_for_any_image(largest, max_length, whole_prompts, tokens, tmp_path, vision_models):
    """With the sizes of Qwen2.5-VL's published processor: a token is 28 x 28 pixels, and an image at most 16,384."""
    sizes = {"patch_size": 14, "size": {"shortest_edge": 3136, "longest_edge": 12_845_056}}
    job = job_with(tmp_path, vision_models("qwen2_5_vl"), model={"image_processor_kwargs": sizes})
    assert ImageSettings(image_processor(job), largest).encoder_tokens(max_length, whole_prompts) == tokens


def gpu_arguments(job):
    settings = engine_settings(job, ImageSettings(image_processor(job), (0, 0, 0)))
    return vllm.EngineArgs(**engine_options(settings, 64, on_gpu=True))


@pytest.mark.parametrize(
    ("name", "in_tower", "language_model"),
    [
        ("qwen3_vl", ["visual.blocks.0.attn.qkv", "visual.merger.linear_fc1"], "language_model.model"),
        ("gemma3", ["vision_tower.vision_model.encoder.layers.0.mlp.fc1"], "language_model.model"),
        ("smolvlm", ["model.vision_model.encoder.layers.0.mlp.fc1", "model.connector.proj"], "model.text_model"),
    ],
)
def test_fp8_rollouts_leave_out_the_tower(name, in_tower, language_model, tmp_path, vision_models):
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    job = job_with(tmp_path, vision_models(name), model={"dtype": "bfloat16"}, rollout={"fp8": True})
    method = OnlineQuantizationConfig(gpu_arguments(job).quantization_config).resolve_quant_method_cls
    assert all(method(RowParallelLinear, prefix) is None for prefix in in_tower)
    assert method(RowParallelLinear, f"{language_model}.layers.0.mlp.down_proj") is not None


def test_an_update_too_small_for_bfloat16_reaches_the_engines_tower_in_the_mean(tmp_path, vision_models):
    job = job_with(tmp_path, vision_models("qwen3_5"))  # Its engine runs in bfloat16 on every device.
    sync = WeightSync(engine_settings(job), TrainerLayout(1), 0, None, torch.device("cpu"))
    merged = 1 + torch.rand(300, 300, generator=torch.Generator().manual_seed(0)) / 500
    ((_, sent),) = sync.update(None, 0, base=False, tower=[("weight", merged)]).tower
    assert sent.dtype == torch.bfloat16 and sent.double().mean().item() == pytest.approx(1.001, abs=1e-4)


def test_vllms_own_options_for_images_are_refused(tmp_path, vision_models):
    rollout = {"vllm_kwargs": {"mm_processor_kwargs": {"max_pixels": 64}}}
    with pytest.raises(InputError, match=r"has mm_processor_kwargs.*model\.image_processor_kwargs"):
        gpu_arguments(job_with(tmp_path, vision_models("qwen3_vl"), rollout=rollout))


def test_tools_bring_no_images_where_the_teacher_could_not_read_them(tmp_path, vision_models):
    from megatron_grpo.rollout.sources.workers import image_support

    model = vision_models("gemma3")
    for has_tower in (True, False):
        teacher = model if has_tower else make_model(tmp_path / "teacher", vocab_size=vlms.VOCAB)
        job = prepare_job(load_config(live_settings(tmp_path, model, teacher={"path": str(teacher)})))
        assert (image_support(job) is not None) == has_tower
