"""Encode records that hold NumPy arrays and files. A field's annotation gives its array's dimensions and type."""

import abc
import functools
import typing
from typing import Any, Self

import msgspec
import numpy as np

Ints = np.ndarray[tuple[int], np.dtype[np.int32]]
Floats = np.ndarray[tuple[int], np.dtype[np.float32]]
Routes = np.ndarray[tuple[int, int, int], np.dtype[np.uint16]]
"""[tokens, layers with experts, experts for each token] In memory, as narrow as the engine gave them."""


class Attachment(abc.ABC):
    """A file that a record holds. MessagePack has all of it. JSON has only its path, and the file lies beside it.

    A message holds each file's bytes once, however many of its records have them.
    """

    __slots__ = ()

    @property
    @abc.abstractmethod
    def path(self) -> str:
        """Relative to the JSON file."""

    @classmethod
    @abc.abstractmethod
    def at(cls, path: str) -> Self:
        """One that JSON has named, and that is still to be read."""

    @abc.abstractmethod
    def fields(self) -> dict[str, Any]:
        """The arguments from which the class makes it again. `data` has the file's bytes."""


def _decode(files: dict[int, bytes], kind: Any, value: Any) -> Any:
    """`files` has those that the message has held so far, by their number."""
    if typing.get_origin(kind) is np.ndarray:
        return _to_array(kind, value)
    if isinstance(value, str):
        return kind.at(value)
    if isinstance(value, dict) and isinstance(value.get("data"), bytes):
        number = value.pop("file", None)
        if value["data"]:
            files[number] = value["data"]
        elif number is not None:
            value["data"] = files[number]
        return kind(**value)
    raise ValueError(f"Expected a file's path, got {value!r:.40}")


def _to_array(kind: Any, value: Any) -> np.ndarray:
    """Decode an array of the annotation `kind`, from its bytes or from nested lists."""
    if isinstance(value, dict) and isinstance(value.get("data"), bytes):
        return np.frombuffer(value["data"], value["dtype"]).reshape(value["shape"])

    shape_annotation, dtype_annotation = typing.get_args(kind)
    dimensions = len(typing.get_args(shape_annotation))
    (dtype,) = typing.get_args(dtype_annotation)
    nested_lists: Any = float if issubclass(dtype, np.floating) else int
    for _ in range(dimensions):
        nested_lists = list[nested_lists]
    try:
        return np.array(msgspec.convert(value, nested_lists), dtype, ndmin=dimensions)
    except (OverflowError, msgspec.ValidationError) as error:  # msgspec adds the field's place to a plain ValueError.
        raise ValueError(str(error).partition(" - at ")[0]) from None


def _for_message(numbers: dict[bytes, int], value: np.ndarray | Attachment) -> dict[str, Any]:
    """`numbers` has the number of each file that the message holds so far."""
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}

    fields = value.fields()
    data = fields["data"]
    if data in numbers:
        return fields | {"file": numbers[data], "data": b""}
    if data:
        numbers[data] = len(numbers)
        return fields | {"file": numbers[data]}
    return fields


def _for_state(numbers: dict[bytes, int], value: np.ndarray | Attachment) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return value.tolist()
    return _for_message(numbers, value)


def _for_json(value: np.ndarray | Attachment) -> Any:
    if isinstance(value, Attachment):
        return value.path
    return value.tolist()


def encode_message(record: Any) -> bytes:
    """For another rank. Arrays travel as their bytes."""
    return msgspec.msgpack.encode(record, enc_hook=functools.partial(_for_message, {}))


def encode_state(record: Any) -> bytes:
    """For a checkpoint. Arrays but for routes are lists, which any tool reads."""
    return msgspec.msgpack.encode(record, enc_hook=functools.partial(_for_state, {}))


def decode_msgpack(content: Any, type: Any = Any) -> Any:
    return msgspec.msgpack.decode(content, type=type, dec_hook=functools.partial(_decode, {}))


encode_json = functools.partial(msgspec.json.encode, enc_hook=_for_json)
decode_json = functools.partial(msgspec.json.decode, dec_hook=functools.partial(_decode, {}))
