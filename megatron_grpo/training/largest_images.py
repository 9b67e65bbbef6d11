"""Made-up images that take as much memory in the vision tower as any that a run's steps can give a rank."""

import math

import PIL.Image

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.images.decoding import read_image, to_file
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.records import Image

# Images of a fifth of a batch fill it to within that.
_SMALL_SHARE = 0.2


def largest_images(
    size: tuple[int, int], processor: ImageProcessor, parallel: ParallelConfig, most_tokens: int
) -> list[list[Image]]:
    """The images of each pass to try. `size` is the width and the height of the data's largest.

    An update has at most `most_tokens` on a data rank, and so may have room for less than a batch on each rank.
    """
    budget = parallel.max_tokens_per_microbatch // processor.vision.patches_per_token
    largest = _blank(size, processor)
    passes = [_full_batches(largest, budget, parallel.model_ranks, most_tokens)]

    # A large image leaves its batch half empty, or exceeds it and is recomputed. Small ones then take more memory.
    if largest.tokens > _SMALL_SHARE * budget and most_tokens > largest.tokens:
        side = math.isqrt(int(_SMALL_SHARE * budget) * processor.vision.pixels_per_token)
        small = _blank((max(1, side), max(1, side)), processor)
        if small.tokens < largest.tokens:
            passes.append(_full_batches(small, budget, parallel.model_ranks, most_tokens))
    return passes


def _blank(size: tuple[int, int], processor: ImageProcessor) -> Image:
    return processor.measured(read_image(to_file(PIL.Image.new("RGB", size, "white"))))


def _full_batches(image: Image, budget: int, ranks: int, most_tokens: int) -> list[Image]:
    """Copies for one batch of `budget` tokens on each rank. They differ in their digests, so that each is encoded."""
    in_batch = max(1, budget // image.tokens)
    count = min(in_batch * ranks, max(1, most_tokens // image.tokens))
    return [image.changed(digest=f"{number:015x}") for number in range(count)]
