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
    """A file that a record holds. MessagePack has all of it. JSON has only its path, and the file lies beside it."""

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
        """The arguments from which the class makes it again."""


def _decode(kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is np.ndarray:
        return _to_array(kind, value)
    if isinstance(value, str):
        return kind.at(value)
    if isinstance(value, dict) and isinstance(value.get("data"), bytes):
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


def _for_message(value: np.ndarray | Attachment) -> dict[str, Any]:
    if isinstance(value, Attachment):
        return value.fields()
    return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}


def _for_state(value: np.ndarray | Attachment) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return value.tolist()
    return _for_message(value)


def _for_json(value: np.ndarray | Attachment) -> Any:
    if isinstance(value, Attachment):
        return value.path
    return value.tolist()


# Between ranks, arrays travel as their bytes. Files have lists, which any tool reads, but for a checkpoint's routes.
encode_message = functools.partial(msgspec.msgpack.encode, enc_hook=_for_message)
encode_state = functools.partial(msgspec.msgpack.encode, enc_hook=_for_state)
encode_json = functools.partial(msgspec.json.encode, enc_hook=_for_json)
decode_msgpack = functools.partial(msgspec.msgpack.decode, dec_hook=_decode)
decode_json = functools.partial(msgspec.json.decode, dec_hook=_decode)
