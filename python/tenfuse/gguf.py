"""The types of a GGUF file's metadata. Each is an int, a float or a list that keeps its type.

`save` also takes plain values: an int is written as the first of uint32, int32, int64 and uint64
that holds it, and a float as float32 if that is exact, else as float64. NumPy's keep their dtype.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from tenfuse._errors import InvalidArgument

__all__ = [
    "Array",
    "Float32",
    "Float64",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "UInt8",
    "UInt16",
    "UInt32",
    "UInt64",
]


class UInt8(int):
    """From 0 to 255."""


class Int8(int):
    """From -128 to 127."""


class UInt16(int):
    """From 0 to 65535."""


class Int16(int):
    """From -32768 to 32767."""


class UInt32(int):
    """From 0 to 2**32 - 1. llama.cpp wants this for a size."""


class Int32(int):
    """From -2**31 to 2**31 - 1."""


class UInt64(int):
    """From 0 to 2**64 - 1."""


class Int64(int):
    """From -2**63 to 2**63 - 1."""


class Float32(float):
    """Rounded as it is written. llama.cpp wants this for a real number."""


class Float64(float):
    """Written as it is."""


class Array(list[Any]):
    """Items of one `type`: a class of this module, `bool` or `str`. Numbers are plain in it."""

    def __init__(self, type: type, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.type = type

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self.type, list(self))


# In the order of their numbers in a file, with their codes in `struct`.
_TYPES: dict[type, str] = {
    **{UInt8: "B", Int8: "b", UInt16: "H", Int16: "h", UInt32: "I", Int32: "i", Float32: "f"},
    **{bool: "?", str: "", Array: "", UInt64: "Q", Int64: "q", Float64: "d"},
}
_BY_NUMBER = list(_TYPES)
_BY_DTYPE = {kind.__name__.lower(): kind for kind in _TYPES}


def _decoded(kind: type, value: Any) -> Any:
    if kind is Array:
        own = _BY_NUMBER[value[0]]
        return Array(own, value[1] if _TYPES[own] else [_decoded(own, each) for each in value[1]])
    # A token may be part of a character. Such bytes come back when it is written.
    return value.decode(errors="surrogateescape") if kind is str else kind(value)


def _from_entries(entries: Iterable[tuple[bytes, int, Any]]) -> dict[str, Any]:
    return {_decoded(str, key): _decoded(_BY_NUMBER[kind], value) for key, kind, value in entries}


def _holds(kind: type, values: list[Any]) -> bool:
    layout = f"<{len(values)}{_TYPES[kind]}"
    try:
        back = struct.unpack(layout, struct.pack(layout, *values))
    except (struct.error, OverflowError):
        return False
    return all(a == b or math.isnan(a) for a, b in zip(back, values, strict=True))


def _own_type(value: Any) -> type:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return Array
    if hasattr(value, "dtype") and str(value.dtype) in _BY_DTYPE:
        return _BY_DTYPE[str(value.dtype)]
    for kind in (*_TYPES, int, float):
        if isinstance(value, kind):
            return kind
    raise TypeError(f"GGUF has no type for {type(value).__name__}")


def _type_of(values: list[Any], integers: tuple[type, ...]) -> type:
    kinds = {_own_type(each) for each in values} or {int}
    if len(kinds) == 1 and (kind := next(iter(kinds))) in _TYPES:
        return kind
    if kinds <= {int, float}:
        for kind in integers if kinds == {int} else (Float32, Float64):
            if _holds(kind, values):
                return kind
    raise ValueError("no one type holds it")


def _encoded(kind: type, value: Any) -> Any:
    if kind is Array:
        items = list(value)
        own = value.type if isinstance(value, Array) else _type_of(items, (Int32, Int64, UInt64))
        return _BY_NUMBER.index(own), [_encoded(own, each) for each in items]
    if kind is str:
        return str.encode(value, errors="surrogateescape")
    return struct.unpack(f"<{_TYPES[kind]}", struct.pack(f"<{_TYPES[kind]}", value))[0]


def _to_entries(metadata: Mapping[str, Any]) -> list[tuple[bytes, int, Any]]:
    entries = []
    for key, value in metadata.items():
        try:
            kind = _type_of([value], (UInt32, Int32, Int64, UInt64))
            entries.append((_encoded(str, key), _BY_NUMBER.index(kind), _encoded(kind, value)))
        except (TypeError, ValueError, OverflowError, RecursionError, struct.error) as error:
            raise InvalidArgument(f"save: the metadata's {key!r}: {error}") from None
    return entries
