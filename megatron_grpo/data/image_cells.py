"""Images as data sets spell them in a cell or in a message's part: a path, a URL, a file's bytes or a PIL image."""

import base64
import os
import re
import urllib.parse
from typing import Any, NamedTuple

import PIL.Image

from megatron_grpo.data.cells import parse_cell
from megatron_grpo.errors import InputError

_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# How PNG, JPEG, GIF and WebP begin in base64, and then more of it than a path would have.
_BARE_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/\s]{32,}=*")
# How a list or an object begins, in JSON or in Python. A file's name may begin with a bracket too.
_VALUE_AS_TEXT = re.compile(r"""\[\s*(['"{\]]|null|None)|\{\s*['"]|b['"]""")


class ImageCell(NamedTuple):
    """One of a row's images, not yet read. It has a path, a URL, its content or a fault."""

    path: str = ""
    url: str = ""
    content: bytes | PIL.Image.Image | None = None
    fault: str = ""
    """Why there is no image, which rejects the row."""
    place: str = ""
    """Where rewards get it beside `images`: `image` if that column holds it alone, and `image[]` if in a list."""


def cell_value(value: Any) -> Any:
    """The image or the list that a cell holds, which a CSV file has as text. None if it is empty."""
    if isinstance(value, str):
        value = value.strip()
        if _VALUE_AS_TEXT.match(value):
            parsed = parse_cell(value)
            if parsed is None:
                raise InputError(f"this begins as a list of images or an image, but is not valid JSON: {value!r:.80}")
            value = parsed
    if getattr(value, "ndim", None) == 1:  # pandas has an array for a list.
        value = list(value)

    if isinstance(value, float):  # pandas has NaN for a missing value.
        return None if value != value else value
    if isinstance(value, dict) and all(item is None for item in value.values()):
        return None
    if isinstance(value, str | bytes | list | tuple | int) and not value:
        return None
    return value


def looks_like_image(value: Any, folder: str) -> bool:
    """Whether a cell's value is likely to be images, and not, say, the name of a container's image."""
    if isinstance(value, list | tuple):
        return any(looks_like_image(each, folder) for each in value)
    try:
        cell = read_image_cell(value, folder)
    except InputError:
        return False
    if not cell.path:
        return True
    return cell.path.lower().endswith(_SUFFIXES) or os.path.isfile(cell.path)


def source_in(fields: dict[str, Any]) -> Any:
    """What an object, such as a part or `datasets`' image, has as its image. None if it has none."""
    for key in _SIZE_KEYS:
        if fields.get(key) is not None:
            raise InputError(f"has an image with its own {key}: set sizes in model.image_processor_kwargs")

    for key in _SOURCE_KEYS:
        value = fields.get(key)
        if isinstance(value, dict):
            value = source_in(value)
        if value is not None and not (isinstance(value, str | bytes) and not value):
            return value
    return None


def read_image_cell(value: Any, folder: str) -> ImageCell:
    """One image. A relative path begins in `folder`."""
    if isinstance(value, dict):
        try:
            value = source_in(value)
        except InputError as error:
            raise InputError(f"the row {error}") from None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)

    if value is None:
        return ImageCell(fault="it is missing")
    if isinstance(value, bytes | bytearray | memoryview):
        return ImageCell(content=bytes(value))
    if isinstance(value, PIL.Image.Image):
        return ImageCell(content=value)
    if isinstance(value, str):
        return _read_text(value.strip(), folder)
    raise InputError(f"an image should be a path, a data URL, a file's bytes or a PIL image, not {value!r:.80}")


def _read_text(text: str, folder: str) -> ImageCell:
    if not text:
        return ImageCell(fault="it is missing")
    if text[:5].lower() == "data:":
        header, _, body = text.partition(",")
        if header.lower().endswith(";base64"):
            return _read_base64(urllib.parse.unquote(body))
        return ImageCell(content=urllib.parse.unquote_to_bytes(body))
    if _BARE_BASE64.fullmatch(text):
        return _read_base64(text)

    if text[:7].lower() == "file://":
        text = urllib.parse.unquote(text[7:])
    elif _URL.match(text):
        return ImageCell(url=text)
    return ImageCell(path=os.path.join(folder, os.path.expanduser(text)))


def _read_base64(text: str) -> ImageCell:
    try:
        # Writers differ in their alphabet, and some leave out the padding. Padding in excess is ignored.
        return ImageCell(content=base64.b64decode(text + "==", altchars=b"-_"))
    except ValueError as error:
        return ImageCell(fault=f"its base64 is broken: {error}")
