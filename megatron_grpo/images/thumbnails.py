"""Small copies of images, for a run's logs and its report."""

import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from megatron_grpo.images.decoding import to_pil
from megatron_grpo.records import Image, Thumbnail

LONGEST_SIDE = 256
_MOST_THREADS = 8


def thumbnail(image: Image) -> Thumbnail:
    """A JPEG of at most `LONGEST_SIDE` pixels a side, which takes about 10 KB."""
    picture = to_pil(image)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=75, comment=b"")  # Pillow would copy the original's comment.
    return Thumbnail(image.path, file.getvalue())


def thumbnails(images: Iterable[Image]) -> dict[Image, Thumbnail]:
    """One for each distinct image. Pillow decodes without Python's lock, so threads share the work."""
    distinct = list(dict.fromkeys(images))
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        return dict(zip(distinct, threads.map(thumbnail, distinct), strict=True))
