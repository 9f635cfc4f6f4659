"""Devices, and CUDA streams."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tenfuse import _core
from tenfuse._errors import InvalidArgument

__all__ = ["Device", "stream"]


class Device(str):
    """Where a tensor lives: "cpu", "cuda:N", "webgpu:N" or "metal:N". It is that string."""

    __slots__ = ()

    def __new__(cls, name: str = "cpu") -> Device:
        return super().__new__(cls, _core._device_name(name))

    @property
    def type(self) -> str:
        """The name without its index."""
        return self.partition(":")[0]

    @property
    def index(self) -> int:  # type: ignore[override]
        """Which device of its type this is."""
        return int(self.partition(":")[2] or 0)


def is_dtype(value: object) -> bool:
    """Whether the first argument of a `to` is a dtype, and not a device."""
    if not isinstance(value, str):
        return value is not None
    try:
        _core.itemsize(value)
    except InvalidArgument:
        return False
    return True


@contextlib.contextmanager
def stream(cuda_stream: Any) -> Iterator[None]:
    """Runs this thread's CUDA work on a stream of PyTorch or CuPy, or on a raw `CUstream`.

    As in those libraries, ordering it against other streams is the caller's task.
    """
    handle = getattr(cuda_stream, "cuda_stream", getattr(cuda_stream, "ptr", cuda_stream))
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream: expected a CUDA stream or its handle, got {cuda_stream!r}")
    previous = _core._stream()
    _core._set_stream(handle)
    try:
        yield
    finally:
        _core._set_stream(previous)
