"""Between an image's file and its pixels. A run keeps images as files, which are many times smaller."""

import hashlib
import io

import PIL.Image
import PIL.ImageOps

from megatron_grpo.errors import InputError
from megatron_grpo.records import Image

MAX_FILE_BYTES = 128 * 2**20
MAX_PIXELS = 80_000_000
"""Above a photograph of 64 megapixels, and below the size at which Pillow warns of a decompression bomb."""
# Pillow's other readers are for rare formats, and one of them starts Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_SIXTEEN_BITS = ("I;16", "I;16L", "I;16B", "I")


def read_image(data: bytes) -> Image:
    """The image in a file's bytes. It is decoded once here, so that a broken one is refused with its cause."""
    width, height = _decode(data).size
    return Image(hashlib.sha256(data).hexdigest(), width, height, data)


def to_pil(image: Image) -> PIL.Image.Image:
    """The picture as a person sees it: upright, in RGB, and on white where it is transparent."""
    return _decode(image.data)


def to_file(picture: PIL.Image.Image) -> bytes:
    """A lossless file of a picture that a program holds, from which `to_pil` gives what a person sees of it."""
    _check_size(picture)
    file = io.BytesIO()
    _as_seen(picture).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def _decode(data: bytes) -> PIL.Image.Image:
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the image's file has {len(data):,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(picture)
        return _as_seen(picture)
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"it is no image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InputError(f"the image is broken: {error}") from None


def _check_size(picture: PIL.Image.Image) -> None:
    width, height = picture.size
    if width * height > MAX_PIXELS:
        raise InputError(f"the image has {width} x {height} pixels, and the limit is {MAX_PIXELS:,} in all")


def _as_seen(picture: PIL.Image.Image) -> PIL.Image.Image:
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode in _SIXTEEN_BITS:  # Converting would make all values above 255 white.
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
