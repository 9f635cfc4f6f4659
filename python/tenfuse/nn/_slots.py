"""The places in which a module holds weights, for those that are replaced and not written to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tenfuse._core import Tensor
from tenfuse._errors import InvalidArgument
from tenfuse._quantized import QuantizedTensor
from tenfuse.nn._state import StateHolder


class Slot(NamedTuple):
    key: str
    value: Tensor | QuantizedTensor
    owner: StateHolder
    path: tuple[Any, ...]
    """The attribute's name, and then indices into it."""

    def put(self, value: QuantizedTensor) -> None:
        name, *indices = self.path
        members = vars(self.owner)
        members[name] = _replaced(members[name], indices, value)
        own_key = ".".join(map(str, self.path))
        self.owner._parameter_keys -= {own_key}
        self.owner._buffer_keys -= {own_key}


def _replaced(holder: Any, indices: list[Any], value: QuantizedTensor) -> Any:
    if not indices:
        return value
    first, inner = indices[0], _replaced(holder[indices[0]], indices[1:], value)
    if type(holder) is tuple:
        return (*holder[:first], inner, *holder[first + 1 :])
    if isinstance(holder, tuple):
        raise InvalidArgument(f"a {type(holder).__name__} holds a quantized weight; use a list")
    holder[first] = inner
    return holder


def slots_of(module: StateHolder, prefix: str = "") -> Iterator[Slot]:
    """Every tensor and quantized tensor, here and below."""

    def search(value: Any, path: tuple[Any, ...]) -> Iterator[Slot]:
        if isinstance(value, Tensor | QuantizedTensor):
            yield Slot(prefix + ".".join(map(str, path)), value, module, path)
        elif isinstance(value, StateHolder):
            yield from slots_of(value, prefix + "".join(f"{each}." for each in path))
        elif isinstance(value, dict | list | tuple):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            for index, member in list(members):
                yield from search(member, (*path, index))

    return search(module._members(), ())


def quantized_in(module: StateHolder) -> Iterator[tuple[Slot, QuantizedTensor]]:
    return ((s, s.value) for s in slots_of(module) if isinstance(s.value, QuantizedTensor))
