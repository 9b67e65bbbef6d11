"""Give each of a record's images its place among the row's messages, as TRL, verl and LLaVA do."""

import re
from collections.abc import Sequence
from typing import Any

from megatron_grpo.data.columns import find_column
from megatron_grpo.data.image_cells import ImageCell, cell_value, looks_like_image, read_image_cell
from megatron_grpo.data.messages import IMAGE_PART, Message, image_parts
from megatron_grpo.data.rows import Row
from megatron_grpo.data.text_files import fold
from megatron_grpo.errors import InputError

IMAGE_COLUMNS = ("images", "image")
MARK = "<image>"
_MARKS = re.compile(f"({MARK})")
# Tokens that show that a text has been through a chat template.
_TEMPLATE_TOKEN = re.compile(r"<\|\w+\|>|<(start|end)_of_\w+>|\A<s>")


def image_column(cells: dict[str, Any]) -> str | None:
    """The column that holds the record's images, if one is filled. As in TRL, `images` goes before `image`."""
    for name in IMAGE_COLUMNS:
        column = find_column(cells, (name,))
        if column is not None and cell_value(cells[column]) is not None:
            return column
    return None


def has_image_parts(row: Row, completions: Sequence[str]) -> bool:
    """Whether the messages of the prompt, or of a completion in one of these columns, have an image."""
    return any(image_parts(row[name]) for name in ("prompt", *completions) if isinstance(row[name], list))


def has_own_images(row: Row, completions: Sequence[str]) -> bool:
    """The same for the images that Ollama's messages have beside their text."""
    conversations = [row[name] for name in ("prompt", *completions) if isinstance(row[name], list)]
    return any(message.get("images") for messages in conversations for message in messages)


def seems_to_have_images(row: Row, cells: dict[str, Any], completions: Sequence[str], folder: str) -> bool:
    """Whether a record was written for a model that reads images. This is for when there is no model to ask."""
    column = image_column(cells)
    in_column = column is not None and looks_like_image(cell_value(cells[column]), folder)
    return in_column or has_image_parts(row, completions) or has_own_images(row, completions)


def with_images(row: Row, cells: dict[str, Any], completions: Sequence[str], chat: bool | None, folder: str) -> Row:
    """The row with a bare part for each image, and their `ImageCell`s as `images`. One without any stays as it is.

    `cells` are the record that it was read from. Images are in the order of the prompt, and then of the columns of
    `completions`. `chat` is `data.chat`, and a relative path begins in `folder`.
    """
    names = ("prompt", *completions)
    if isinstance(row["prompt"], list):
        row = row | {name: list(map(with_own_images_as_parts, row[name])) for name in names}
    column = image_column(cells)
    has_column = any(fold(name) in IMAGE_COLUMNS for name in cells)
    if not (has_column or has_image_parts(row, completions)):
        return row

    given = _cells_in(cells, column, folder) if column else []
    if isinstance(row["prompt"], str):
        if is_formatted(row["prompt"], chat) or not (given or MARK in row["prompt"]):
            return _with_cells(row, column, given)
        chat_row = as_chat(row, completions)
    else:
        chat_row = row
    conversations = [chat_row[name] for name in names]

    if has_column and all("image" in part for part in _parts(conversations)):
        conversations = [list(map(_with_marks_as_parts, messages)) for messages in conversations]
    if given and not _parts(conversations):
        conversations[0] = _with_images_first(conversations[0], len(given))

    images = _images_of_parts(_parts(conversations), given, has_column, folder)
    if not images:
        return row
    bare = [list(map(_with_bare_parts, messages)) for messages in conversations]
    return _with_cells(row | dict(zip(names, bare, strict=True)), column, images)


def is_formatted(prompt: str, chat: bool | None) -> bool:
    """Whether a text prompt must stay as it is, even among images. `chat` is `data.chat`."""
    return chat is False or bool(_TEMPLATE_TOKEN.search(prompt))


def as_chat(row: Row, completions: Sequence[str]) -> Row:
    """A row of texts, with the prompt as the user's message and each completion as the assistant's."""
    answers = {name: [{"role": "assistant", "content": row[name]}] for name in completions}
    return row | {"prompt": [{"role": "user", "content": row["prompt"]}]} | answers


def with_empty_image_columns(row: Row) -> Row:
    """A row without images, whose columns for them are named as in the other rows. A table has text there, as `[]`."""
    changed = {}
    for name, value in row.items():
        if fold(name) in IMAGE_COLUMNS and cell_value(value) is None:
            name = fold(name)
            value = [] if name == "images" else None
        changed[name] = value
    return changed


def _cells_in(cells: dict[str, Any], column: str, folder: str) -> list[ImageCell]:
    value = cell_value(cells[column])
    is_list = isinstance(value, list | tuple)
    place = ""
    if fold(column) == "image":
        place = "image[]" if is_list else "image"
    values = value if is_list else [value]
    return [read_image_cell(each, folder)._replace(place=place) for each in values]


def _with_cells(row: Row, column: str | None, images: list[ImageCell]) -> Row:
    """The row with these as its `images`. Where it has kept the column that they came from, that is emptied."""
    if not images:
        return row
    row = dict(row)
    if column in row:
        del row[column]
        row[fold(column)] = None
    row["images"] = images
    return row


def _parts(conversations: list[list[Message]]) -> list[dict[str, Any]]:
    return [part for messages in conversations for part in image_parts(messages)]


def _images_of_parts(
    parts: list[dict[str, Any]], given: list[ImageCell], has_column: bool, folder: str
) -> list[ImageCell]:
    """Each part's image: the one that it brings, or else the next of those `given` in a column."""
    open_places = sum("image" not in part for part in parts)
    if has_column and not given:
        given = [ImageCell(fault="the messages have a place for it, but its column is empty")] * open_places

    remaining = iter(given)
    images = []
    for part in parts:
        if "image" in part:
            images.append(read_image_cell(part["image"], folder))
        else:
            images.append(next(remaining, ImageCell()))

    if not open_places and images == [cell._replace(place="") for cell in given]:
        return given  # The column repeats what the parts bring.
    if open_places != len(given):
        raise InputError(
            f"the row has {len(given)} images in a column named image or images, but its messages have "
            f"{open_places} places for them: parts of type image that bring none, or {MARK} marks"
        )
    return images


def _as_parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def with_own_images_as_parts(message: Message) -> Message:
    """Ollama's messages have their images in a list beside their text."""
    images = message.get("images")
    if not images:
        return message
    if not isinstance(images, list | tuple):
        images = [images]
    if message["role"] == "assistant":
        raise InputError("a message of the assistant's has images, but a model writes only text")
    parts = [IMAGE_PART | {"image": image} for image in images]
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": parts + _as_parts(message)}


def _with_marks_as_parts(message: Message) -> Message:
    """The message with a part in place of each `<image>`. What the assistant writes is only text."""
    if message["role"] == "assistant" or not any(MARK in part.get("text", "") for part in _as_parts(message)):
        return message

    parts = []
    for part in _as_parts(message):
        if part["type"] != "text":
            parts.append(part)
            continue
        for piece in filter(None, _MARKS.split(part["text"])):
            parts.append(IMAGE_PART if piece == MARK else part | {"text": piece})
    return message | {"content": parts}


def _with_images_first(messages: list[Message], count: int) -> list[Message]:
    """The messages with so many images before the text of the user's first."""
    for place, message in enumerate(messages):
        if message["role"] == "user":
            changed = message | {"content": [IMAGE_PART] * count + _as_parts(message)}
            return [*messages[:place], changed, *messages[place + 1 :]]
    raise InputError("the row has images, but its prompt has no message of the user's to show them in")


def _with_bare_parts(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    return message | {"content": [IMAGE_PART if part["type"] == "image" else part for part in message["content"]]}
