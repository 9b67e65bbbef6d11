"""A row's images, as light references from which any process of the run reads them when it needs them.

Files stay where they are. Images that the data itself holds are written once, end to end, into one file of the run's.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar

import PIL.Image

from megatron_grpo.data.downloads import Downloads, download, shown_url
from megatron_grpo.data.image_cells import ImageCell
from megatron_grpo.data.messages import with_pictures_in
from megatron_grpo.data.rows import Row
from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import decode, read_file, read_image, to_file
from megatron_grpo.records import Image

_Made = TypeVar("_Made")


class Reference(TypedDict):
    """What `row["images"]` has for each image."""

    image_file: str
    name: str
    """What the data's digest has of it. That is the same wherever the data and the run lie."""
    place: str
    """As in `ImageCell`."""
    span: NotRequired[tuple[int, int]]
    """The offset and the size, if the file holds many images."""
    url: NotRequired[str]
    """Where the file comes from, if it is not there yet."""
    hosts: NotRequired[list[str]]
    """`data.image_hosts`."""
    fault: NotRequired[str]


class ImageError(InputError):
    """One of a row's images is missing, broken or too large."""


class ImageWriter:
    """Turns the cells of one dataset's rows into references."""

    def __init__(self, path: Path, downloads: Downloads) -> None:
        """`path` is the file for the images that the data holds. It is made only if there are any."""
        self._path = path
        self._downloads = downloads
        self._spans: dict[str, tuple[int, int]] = {}
        """By the hash of each image that is written. Many data sets ask several questions about one."""
        path.unlink(missing_ok=True)

    def reference(self, cell: ImageCell) -> Reference:
        reference = Reference(image_file=cell.path, name=os.path.basename(cell.path), place=cell.place)
        if cell.fault:
            reference["fault"] = cell.fault
        elif cell.url:
            reference["image_file"] = str(self._downloads.path(cell.url))
            reference["name"] = shown_url(cell.url)
            reference["url"] = cell.url
            reference["hosts"] = list(self._downloads.hosts)
        elif cell.content is not None:
            try:
                self._write(cell.content, reference)
            except InputError as error:
                reference["fault"] = str(error)
        return reference

    def _write(self, content: bytes | PIL.Image.Image, reference: Reference) -> None:
        data = content if isinstance(content, bytes) else to_file(content)
        digest = hashlib.sha256(data).hexdigest()
        if digest not in self._spans:
            self._path.touch(0o600)
            with self._path.open("ab") as file:
                self._spans[digest] = (file.tell(), len(data))
                file.write(data)
        reference["image_file"] = str(self._path)
        reference["name"] = digest
        reference["span"] = self._spans[digest]


def references(row: Row) -> list[Reference]:
    """Those of the row's images. For a model without a vision tower, `images` is a column like any other."""
    value = row.get("images")
    if isinstance(value, list) and value and isinstance(value[0], dict) and "image_file" in value[0]:
        return value
    return []


def portable(row: Row) -> Row:
    """The row with nothing that depends on where its images lie."""
    names = [reference["name"] for reference in references(row)]
    return row | {"images": names} if names else row


def row_images(row: Row) -> list[Image]:
    """Read and check the row's images, in the order of their parts. Raises `ImageError` for one that is unusable."""
    return each_image(row, read_image)


def with_pictures(row: Row) -> Row:
    """The row as TRL gives it to a user's code: with PIL images in `images`, in `image`, and in the prompt's parts."""
    found = references(row)
    if not found:
        return row

    pictures = each_image(row, decode)
    columns: dict[str, Any] = {"images": pictures}
    for reference, picture in zip(found, pictures, strict=True):
        if reference["place"] == "image":
            columns["image"] = picture
        elif reference["place"] == "image[]":
            columns.setdefault("image", []).append(picture)
    if isinstance(row["prompt"], list):
        columns["prompt"] = with_pictures_in(row["prompt"], pictures)
    return row | columns


def each_image(row: Row, make: Callable[[bytes], _Made]) -> list[_Made]:
    """What `make` gives for the file of each of the row's images. Its `InputError` becomes an `ImageError`."""
    made = []
    for number, reference in enumerate(references(row), start=1):
        try:
            made.append(make(_read(reference)))
        except InputError as error:
            raise ImageError(f"{_described(number, reference)} cannot be used: {error}") from None
    return made


def _described(number: int, reference: Reference) -> str:
    """The words that name a row's image in a message."""
    if "span" in reference or "fault" in reference:
        return f"image {number}"
    location = reference["name"] if "url" in reference else reference["image_file"]
    return f"image {number} ({location!r:.300})"


def _read(reference: Reference) -> bytes:
    if "fault" in reference:
        raise InputError(reference["fault"])
    path = Path(reference["image_file"])
    if "url" in reference:
        download(reference["url"], reference["hosts"], path)
    return read_file(path, reference.get("span"))
