"""Images in the engine: their pixels for its requests, and the room that vLLM keeps for encoding them."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch

from megatron_grpo.compat.vllm_images import image_item, multimodal_prompt
from megatron_grpo.images.decoding import MAX_PIXELS, read_image, to_file
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.records import Image
from megatron_grpo.serialization import Ints

_RECENT_BYTES = 512 * 2**20
_USUAL_SIDE = 512
# A token is 4 to 16 patches, so this many keep a GPU busy. More would only take memory from the KV cache.
_ENCODER_STEP_TOKENS = 4096


@dataclass(frozen=True)
class ImageSettings:
    """What an engine needs to know of a run that may have images."""

    processor: ImageProcessor
    largest: tuple[int, int, int]
    """The tokens, the width and the height of the data's largest image, or zeros. Later ones may be larger."""

    @property
    def profile_size(self) -> tuple[int, int]:
        """The width and height of the images with which vLLM measures the tower's memory."""
        tokens, width, height = self.largest
        return (width, height) if tokens else (_USUAL_SIDE, _USUAL_SIDE)

    @property
    def profile_tokens(self) -> int:
        return self._tokens(*self.profile_size)

    def profile_item(self) -> Any:
        """vLLM's inputs for one such image."""
        # SmolVLM would take a tile of zeros for padding, and normalising makes zeros of some grey.
        image = read_image(to_file(PIL.Image.new("RGB", self.profile_size, "white")))
        return image_item(self.processor.pixels(image), self.processor.vision.tile_axis)

    def encoder_tokens(self, max_length: int, whole_prompts: bool) -> int:
        """The most tokens of images that one engine step encodes. vLLM's profile fills this with whole images.

        Any image must fit, and with `whole_prompts` all of a request's.
        """
        needed = max_length
        if not whole_prompts:
            # Rounding to whole patches can give another shape more tokens than a square, but not twice as many.
            side = math.isqrt(MAX_PIXELS)
            needed = min(max_length, 2 * self._tokens(side, side))
        images = math.ceil(max(needed, _ENCODER_STEP_TOKENS) / self.profile_tokens)
        return images * self.profile_tokens

    def _tokens(self, width: int, height: int) -> int:
        return self.processor.measured(Image("", width, height)).tokens


class ImageInputs:
    """Makes vLLM's prompts with images. An image is prepared once for all requests that have it at the same time.

    The latest are kept a while longer, for a conversation's next turn and for rollouts that go on after a weight sync.
    """

    def __init__(self, processor: ImageProcessor, dtype: torch.dtype) -> None:
        self._processor = processor
        self._dtype = dtype
        self._items: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """By digest, all that a request or `_recent` still holds."""
        self._recent: deque[tuple[Any, int]] = deque()
        """Items with their bytes, oldest first."""
        self._recent_bytes = 0

    def prompt(self, context: Ints, images: Sequence[Image]) -> dict[str, Any]:
        """vLLM's input for these ids, among which these images have their placeholders."""
        return multimodal_prompt(context, images, [self._item(image) for image in images])

    def _item(self, image: Image) -> Any:
        item = self._items.get(image.digest)
        if item is not None:
            return item

        pixels = self._processor.pixels(image)
        pixels["pixel_values"] = pixels["pixel_values"].to(self._dtype)
        if "pixel_attention_mask" in pixels:  # In int64, it would be larger than the pixels.
            pixels["pixel_attention_mask"] = pixels["pixel_attention_mask"].bool()
        item = image_item(pixels, self._processor.vision.tile_axis)
        self._items[image.digest] = item

        size = sum(values.nbytes for values in pixels.values())
        self._recent.append((item, size))
        self._recent_bytes += size
        while self._recent_bytes > _RECENT_BYTES:
            _, oldest_size = self._recent.popleft()
            self._recent_bytes -= oldest_size
        return item
