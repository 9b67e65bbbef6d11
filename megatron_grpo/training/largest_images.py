"""Made-up images that take as much memory in the vision tower as any that a run's steps can give a rank."""

import PIL.Image

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.images.decoding import read_image, to_file
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.records import Image


def largest_images(
    size: tuple[int, int], processor: ImageProcessor, parallel: ParallelConfig, most_tokens: int
) -> list[Image]:
    """Images of this width and height, which give each rank of one copy of the model a full batch.

    An update has at most `most_tokens` on a data rank, and so may have room for fewer.
    """
    file = to_file(PIL.Image.new("RGB", size, "white"))
    image = processor.measured(read_image(file))
    in_batch = max(1, parallel.max_tokens_per_microbatch // (image.tokens * processor.vision.patches_per_token))
    count = min(in_batch * parallel.model_ranks, max(1, most_tokens // image.tokens))
    # Equal images would be encoded once.
    return [image.changed(digest=f"{number:015x}") for number in range(count)]
