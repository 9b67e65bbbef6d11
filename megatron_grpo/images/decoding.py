"""Between an image's file and its pixels. A run keeps images as files, which are many times smaller."""

import hashlib
import io
import os
import stat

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


def read_file(path: os.PathLike[str], span: tuple[int, int] | None = None) -> bytes:
    """The bytes of an image's file, or those of a `span`: an offset and a size. A pipe or a device is never opened."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError("it is no regular file")
        offset, size = span or (0, status.st_size)
        _check_file_size(size)
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except ValueError as error:  # A path with a NUL character.
        raise InputError(f"cannot read it: {error}") from None


def read_image(data: bytes) -> Image:
    """The image in a file's bytes. It is decoded once here, so that a broken one is refused with its cause."""
    width, height = decode(data).size
    return Image(hashlib.sha256(data).hexdigest(), width, height, data)


def to_pil(image: Image) -> PIL.Image.Image:
    """The picture as a person sees it: upright, in RGB, and on white where it is transparent."""
    return decode(image.data)


def to_file(picture: PIL.Image.Image) -> bytes:
    """A lossless file of a picture that a program holds, from which `to_pil` gives what a person sees of it."""
    check_size(picture)
    file = io.BytesIO()
    try:
        _as_seen(picture).save(file, "PNG", compress_level=1, icc_profile=None)
    except Exception as error:  # Pillow decodes an opened file only now.
        raise InputError(f"the image is broken: {error}") from None
    return file.getvalue()


def decode(data: bytes) -> PIL.Image.Image:
    """What `to_pil` gives, from a file's bytes."""
    _check_file_size(len(data))
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        check_size(picture)
        return _as_seen(picture)
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"it is no image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InputError(f"the image is broken: {error}") from None


def _check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"the image's file has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")


def check_size(picture: PIL.Image.Image) -> None:
    """Refuse a picture that is too large, before its pixels are decoded."""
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
