"""An image's placeholders, which are found from its size alone, against the processor that reads its pixels."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo.errors import InputError
from megatron_grpo.families import read_architecture
from megatron_grpo.images.decoding import read_image
from megatron_grpo.images.processor import ImageProcessor
from tests.support import vlms

SMALL_TILES = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}


def processor_of(folder, **options):
    return ImageProcessor(folder, read_architecture(folder).vision, options)


@pytest.mark.parametrize(
    "name, options",
    [
        ("qwen3_vl", {}),
        ("qwen2_5_vl", {"max_pixels": 900}),
        ("gemma3", CROPS),
        ("smolvlm", {}),
        ("smolvlm", SMALL_TILES | {"image_seq_len": 1}),
    ],
)
def test_placeholders_and_pixels_are_the_processors_own(name, options, vision_models):
    import transformers

    folder = vision_models(name)
    ours = processor_of(folder, **options)
    theirs = transformers.AutoProcessor.from_pretrained(folder, **options)
    theirs = functools.partial(theirs, return_tensors="pt", input_data_format="channels_first")

    @settings(max_examples=12)
    @given(st.integers(1, 150), st.integers(1, 150))
    def compare(width, height):
        picture = vlms.picture(0, width, height)
        image = ours.measured(read_image(vlms.png(picture)))
        text = f"a{ours.marker}b"
        expected = theirs(images=[[picture]], text=[text])
        ids = expected["input_ids"][0].tolist()
        assert ours.processor.tokenizer(ours.expand(text, [image]))["input_ids"] == ids
        assert image.tokens == ids.count(image.placeholder_id)
        assert torch.equal(ours.pixels(image)["pixel_values"], expected["pixel_values"])

    compare()


@pytest.mark.parametrize(
    "name, options, size, message",
    [
        ("qwen3_vl", {"max_pixel": 900}, (30, 30), "has max_pixel, which Qwen3VLProcessor lacks"),
        ("qwen3_vl", {}, (900, 2), "refuses the image: .*aspect ratio"),
        ("smolvlm", SMALL_TILES, (30, 30), "writes 20 placeholders .* makes 5 features"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(name, options, size, message, vision_models):
    with pytest.raises(InputError, match=message):
        processor_of(vision_models(name), **options).measured(read_image(vlms.png(vlms.picture(0, *size))))


def test_the_memory_trial_has_the_largest_image_and_a_batch_full_of_small_ones(vision_models):
    from megatron_grpo.config.model import ParallelConfig
    from megatron_grpo.training.largest_images import largest_images

    parallel = ParallelConfig(tensor=2, max_tokens_per_microbatch=200)  # 50 tokens of 4 patches
    passes = largest_images((64, 64), processor_of(vision_models("qwen3_vl")), parallel, most_tokens=1000)
    assert [[image.tokens for image in images] for images in passes] == [[64] * 2, [9] * 10]
    assert all(len(set(images)) == len(images) for images in passes)
