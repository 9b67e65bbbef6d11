"""The images that a rollout file names by their paths."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import read_file, read_image
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.model.packing.images import image_places
from megatron_grpo.records import Group, Image
from megatron_grpo.serialization import Ints


class StoredImages:
    """Checks each image when it is first named, and keeps all of it but its file."""

    def __init__(self, folder: Path, processor: ImageProcessor | None) -> None:
        """Paths count from `folder`. There is a `processor` if the model can read images."""
        self._folder = folder
        self._processor = processor
        self._known: dict[str, Image] = {}

    @property
    def digests(self) -> list[str]:
        """Of all images so far, in the order in which they were first named."""
        return [image.digest for image in self._known.values()]

    def resolve(self, group: Group, with_files: bool) -> Group:
        """The group that was read from JSON, with the images that its paths name."""
        if not any(group.all_images()):
            return group
        return group.with_images(self._with_file if with_files else self._without_file)

    def _without_file(self, named: Image) -> Image:
        if self._processor is None:
            raise InputError("it has images, but the model has no vision tower or model.language_model_only is set")
        if named.path not in self._known:
            try:
                image = self._processor.measured(read_image(read_file(self._folder / named.path)))
            except InputError as error:
                raise InputError(f"cannot use the image {named.path!r}: {error}") from None
            self._known[named.path] = image.changed(data=b"")
        return self._known[named.path]

    def _with_file(self, named: Image) -> Image:
        image = self._without_file(named)
        data = read_file(self._folder / named.path)
        if hashlib.sha256(data).hexdigest() != image.digest:
            raise InputError(f"{self._folder / named.path} has changed since the run began")
        return image.changed(data=data)


def placeholder_errors(group: Group, placeholder_id: int) -> Iterator[str]:
    """Where a stored group's tokens do not have the placeholders of its images."""
    parts = [("the prompt", group.prompt_ids, group.images)]
    for number, completion in enumerate(group.completions, start=1):
        parts += [(f"a turn of completion {number}", turn.token_ids, turn.images) for turn in completion.turns]

    # A prompt of text may mention the token. A run of them is an image whose file the line does not name.
    is_placeholder = group.prompt_ids == placeholder_id
    if not (any(group.all_images()) or (is_placeholder[1:] & is_placeholder[:-1]).any()):
        return
    for label, token_ids, images in parts:
        error = _placeholder_error(token_ids, images, placeholder_id)
        if error:
            yield f"{label} {error}"


def _placeholder_error(token_ids: Ints, images: Sequence[Image], placeholder_id: int) -> str | None:
    found = np.count_nonzero(token_ids == placeholder_id)
    needed = sum(image.tokens for image in images)
    if found != needed:
        return (
            f"has {found} placeholders, but the model's processor makes {needed} of its {len(images)} images: "
            "use the model.image_processor_kwargs with which it was written"
        )
    if not images:
        return None
    for image, places in zip(images, image_places(token_ids, images), strict=True):
        if image.columns and places[-1] - places[0] >= image.tokens:
            return "has other tokens among the placeholders of one image: are its images in order?"
    return None
