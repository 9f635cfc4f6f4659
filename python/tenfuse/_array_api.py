"""The array API standard's inspection of a library, and the namespace of each device."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from tenfuse import _core
from tenfuse._device import Device
from tenfuse._dtype import DType
from tenfuse._dtype_info import isdtype
from tenfuse._errors import DTypeMismatch
from tenfuse._runtime import device_reports

__all__ = ["__array_api_version__", "__array_namespace_info__"]

__array_api_version__ = "2024.12"
VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)

_STANDARD_DTYPES = ("bool", "int8", "int32", "int64", "uint8", "float32", "float64")
_CREATORS = ("arange", "empty", "eye", "full", "linspace", "ones", "zeros")


def _has(device: str, dtype: str) -> bool:
    try:
        _core.zeros(1, dtype=dtype, device=device)
    except DTypeMismatch:
        return False
    return True


class __array_namespace_info__:
    """Answers the array API standard's questions about devices and dtypes."""

    def __init__(self, device: str = "cpu", /) -> None:
        self._device = Device(device)

    def capabilities(self) -> dict[str, Any]:
        """Which of the standard's optional features there are."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": _core.MAX_RANK,
        }

    def default_device(self) -> Device:
        """Where a new tensor lives if no device is named."""
        return self._device

    def devices(self) -> list[Device]:
        """The usable devices."""
        return [report.device for report in device_reports() if report.available]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """They are the same on every device."""
        return {"real floating": DType.float32, "integral": DType.int64, "indexing": DType.int64}

    def dtypes(
        self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes that `device` has, or only those of a `kind`, as for `isdtype`."""
        return {
            name: DType(name)
            for name in _STANDARD_DTYPES
            if (kind is None or isdtype(name, kind)) and _has(device or self._device, name)
        }


def _creating_on(default: Device, create: Callable[..., Any]) -> Callable[..., Any]:
    def on_device(*arguments: Any, device: str | None = None, **options: Any) -> Any:
        return create(*arguments, device=device or default, **options)

    return on_device


@functools.cache
def namespace_of(default: Device) -> types.ModuleType:
    """`tenfuse`, with new tensors on this device unless another is named.

    Libraries often make arrays without saying where, and then combine them with their arguments.
    """
    library = sys.modules["tenfuse"]
    if default.type == "cpu":
        return library

    def asarray(x: Any, dtype: Any = None, device: str | None = None, **options: Any) -> Any:
        stays = isinstance(x, _core.Tensor)
        return library.asarray(x, dtype, device or (None if stays else default), **options)

    namespace = types.ModuleType(library.__name__, library.__doc__)
    vars(namespace).update(
        vars(library),
        **{name: _creating_on(default, getattr(library, name)) for name in _CREATORS},
        asarray=asarray,
        __array_namespace_info__=functools.partial(__array_namespace_info__, default),
    )
    return namespace
