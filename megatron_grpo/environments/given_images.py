"""Images as tools, environments and agents give them: PIL's, and the parts of TRL, OpenAI, verifiers and MCP.

The model may have chosen any text in them, so nothing here opens a file, whatever a part names.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import PIL.ExifTags
import PIL.Image

from megatron_grpo.data.downloads import fetch, is_allowed, shown_url
from megatron_grpo.data.image_cells import read_image_cell, source_in
from megatron_grpo.data.image_parts import with_own_images_as_parts
from megatron_grpo.data.messages import Message, image_parts, read_messages
from megatron_grpo.environments.content import Part, image_part, text_part, with_images_replaced
from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import check_size, read_image, to_file
from megatron_grpo.records import Image

_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_VIDEO_TYPES = ("video", "video_url", "input_video")
_AUDIO_TYPES = ("audio", "audio_url", "input_audio")
_TYPES = (*_TEXT_TYPES, *_IMAGE_TYPES, *_VIDEO_TYPES, *_AUDIO_TYPES)
# An object with any other key, such as a search's hit with a `type` and a `title`, is a value and no part.
_PART_KEYS = {"type", *_TYPES, "url", "path", "bytes", "base64", "data", "mimeType", "mime_type", "detail", "file_id"}
_PART_KEYS |= {"annotations", "cache_control"}
_VERL_KEYS = {"text", "image", "video"}


class ImageSupport(NamedTuple):
    """A run has this if its model can read images. In any other, partners give text alone."""

    hosts: Sequence[str] = ()
    """`data.image_hosts`."""


class ContentError(ValueError):
    """A partner has given what the model cannot read. Unlike an `InputError`, this does not end the run."""


class ImageReader:
    """Reads one conversation's images. A history that comes again and again has each decoded and held only once."""

    def __init__(self, support: ImageSupport) -> None:
        self._hosts = support.hosts
        self._known: dict[bytes, Image] = {}
        """By the `_fingerprint` of what was given."""

    def remember(self, picture: PIL.Image.Image, image: Image) -> None:
        """Have a picture that the user's code was given count as its own file, if it comes back unchanged."""
        fingerprint = _fingerprint(picture)
        if fingerprint is not None:
            self._known[fingerprint] = image

    def content(self, value: Any) -> list[Part] | None:
        """The parts of what a function has returned. None if it is no image, no part and no list of such."""
        entries = _entries(value)
        texts = sum(isinstance(entry, str) for entry in entries)
        parts = sum(_is_part(entry) for entry in entries)
        if parts and texts + parts == len(entries):
            return [text_part(entry) if isinstance(entry, str) else self._part(entry) for entry in entries]

        if not all(isinstance(entry, dict) and "role" in entry for entry in entries):  # Those are for `messages`.
            _refuse_pictures_in(value)
        return None

    def tool_result(self, value: Any) -> list[Part] | str:
        """What the model reads of a tool's result. What only names an image or a video, as a search's hit, is text."""
        entries = [str(entry) if self._only_names(entry) else entry for entry in _entries(value)]
        parts = self.content(entries)
        if parts:
            return parts
        _refuse_pictures_in(value)
        return str(value)

    def messages(self, value: Any) -> list[Message] | None:
        """As `read_messages`, with images."""
        if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
            return None
        try:
            messages = read_messages([_with_plain_parts(message) for message in value])
            if messages is None:
                return None
            messages = [with_own_images_as_parts(message) for message in messages]
        except InputError as error:
            raise ContentError(str(error)) from None
        messages = with_images_replaced(messages, lambda part: [self._part(part)])
        _refuse_pictures_in(messages)
        return messages

    def _only_names(self, entry: Any) -> bool:
        return _is_part(entry) and entry["type"] not in _TEXT_TYPES and not self._has_payload(entry)

    def _has_payload(self, value: Any) -> bool:
        """Whether a part, or a value in it, holds a file's content, a picture, or a URL that may be fetched."""
        if isinstance(value, dict):
            return bool(value.get("data")) or any(map(self._has_payload, value.values()))
        if isinstance(value, list | tuple):
            return any(map(self._has_payload, value))
        if isinstance(value, str) and value.strip():
            cell = read_image_cell(value, folder="")
            return is_allowed(cell.url, self._hosts) if cell.url else not cell.path
        return isinstance(value, bytes | bytearray | memoryview | PIL.Image.Image)

    def _part(self, given: Part) -> Part:
        kind = given["type"]
        if kind in _VIDEO_TYPES:
            raise ContentError(f"video is not supported (a part of type {kind}): give its frames as images")
        if kind in _AUDIO_TYPES:
            raise ContentError(f"audio is not supported (a part of type {kind})")
        if kind in _TEXT_TYPES:
            return text_part(given["text"])

        try:
            return image_part(self._image(source_in(given)))
        except (InputError, OSError) as error:  # Pillow reads a file that it has opened only now.
            raise ContentError(f"an image cannot be used: {error}") from None

    def _image(self, source: Any) -> Image:
        fingerprint = _fingerprint(source)
        if fingerprint is None:
            return read_image(self._file(source))
        if fingerprint not in self._known:
            self._known[fingerprint] = read_image(self._file(source))
        return self._known[fingerprint]

    def _file(self, source: Any) -> bytes:
        cell = read_image_cell(source, folder="")
        if isinstance(cell.content, bytes):
            return cell.content
        if cell.content is not None:
            return to_file(cell.content)
        if cell.url:
            try:
                return fetch(cell.url, self._hosts)
            except InputError as error:
                raise InputError(f"it is no data URL but {shown_url(cell.url)!r:.200}, and {error}") from None
        raise InputError(cell.fault or "no file is opened for it: give a PIL image, a file's bytes or a data URL")


def text_messages(value: Any) -> list[Message] | None:
    """As `read_messages`, for a model that reads no images."""
    messages = read_messages(value)
    if messages and (image_parts(messages) or any(message.get("images") for message in messages)):
        raise InputError(
            "a message has an image or image_url part, but the model has no vision tower or no processor, "
            "or model.language_model_only is set"
        )
    return messages


def _entries(value: Any) -> list[Any]:
    """What a function has returned, as a list in which each picture is a part."""
    fields = vars(value) if hasattr(value, "model_dump") else value  # verl's `ToolResponse`
    if isinstance(fields, dict) and fields.keys() <= _VERL_KEYS and not fields.get("video"):
        images = _as_list(fields.get("image"))
        if images and all(isinstance(image, PIL.Image.Image) for image in images):
            value = [*images, fields["text"]] if fields.get("text") else images
    return [_plain(entry) for entry in _as_list(value)]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _refuse_pictures_in(value: Any) -> None:
    """As text, the model would read a picture's address in memory, and nobody would notice."""
    waiting = [value]
    seen = set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | bytes | Image) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Mapping):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
        elif isinstance(item, PIL.Image.Image) or "<PIL." in repr(item):
            if isinstance(item, PIL.Image.Image) or not hasattr(item, "__dict__"):
                raise ContentError("an image must be returned alone, or in a list of texts, images and parts")
            waiting += vars(item).values()  # It may only have a text that mentions one.


def _with_plain_parts(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, PIL.Image.Image):
        content = [content]
    if not isinstance(content, list):
        return message
    return message | {"content": [_plain(entry) for entry in content]}


def _plain(entry: Any) -> Any:
    """A picture, or a library's object for a part, as a dict that `source_in` reads. Anything else stays as it is."""
    if isinstance(entry, PIL.Image.Image):
        return image_part(entry)
    if hasattr(entry, "model_dump") and getattr(entry, "type", None) in _TYPES:
        entry = entry.model_dump(exclude_none=True)
    if _is_part(entry) and entry["type"] == "image" and isinstance(entry.get("data"), str):  # MCP's form
        return image_part(f"data:;base64,{entry['data']}")
    return entry


def _is_part(entry: Any) -> bool:
    if not isinstance(entry, dict) or entry.get("type") not in _TYPES:
        return False
    if isinstance(entry.get("image"), PIL.Image.Image):
        return True
    if entry["type"] in _TEXT_TYPES and not isinstance(entry.get("text"), str):
        return False
    return entry.keys() <= _PART_KEYS


def _fingerprint(source: Any) -> bytes | None:
    """A digest of all that decides which image this is, for the sources that are worth remembering."""
    if isinstance(source, str):
        return hashlib.sha256(source.encode(errors="replace")).digest()
    if isinstance(source, PIL.Image.Image) and source.mode == "RGB":
        check_size(source)
        orientation = source.getexif().get(PIL.ExifTags.Base.Orientation)
        header = repr((source.size, orientation, source.info.get("transparency")))
        return hashlib.sha256(header.encode()).digest() + hashlib.sha256(source.tobytes()).digest()
    return None
