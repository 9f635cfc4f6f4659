"""Questions about dtypes, and the array API's constants."""

from __future__ import annotations

from math import e, inf, nan, pi
from typing import TYPE_CHECKING, Any, NamedTuple

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._dtype import NAMES, DType, dtype_name
from tenfuse._errors import InvalidArgument

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike, Operand

__all__ = [
    "FloatInfo",
    "IntegerInfo",
    "can_cast",
    "e",
    "finfo",
    "iinfo",
    "inf",
    "isdtype",
    "nan",
    "newaxis",
    "pi",
    "result_type",
]

newaxis = None

# In the order of C++'s DTypeKind.
_KINDS = (
    "bool",
    "signed integer",
    "unsigned integer",
    "integral",
    "real floating",
    "complex floating",
    "numeric",
)


class FloatInfo(NamedTuple):
    """The limits of a floating dtype. `eps` is the step from 1 to the next number."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(op: str, x: DTypeLike | Tensor) -> DType:
    return x.dtype if isinstance(x, Tensor) else DType(dtype_name(op, x))


def finfo(dtype: DTypeLike | Tensor, /) -> FloatInfo:
    """The limits of a floating dtype, or of a tensor's."""
    dtype = _dtype_of("finfo", dtype)
    return FloatInfo(*_core._finfo(dtype), dtype)


def iinfo(dtype: DTypeLike | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of("iinfo", dtype)
    return IntegerInfo(*_core._iinfo(dtype), dtype)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Whether promotion can take a dtype, or a tensor's, to another."""
    return _core._can_cast(_dtype_of("can_cast", from_), _dtype_of("can_cast", to))


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is `kind`, or of that kind, or of any in a tuple.

    The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".
    """
    name = dtype_name("isdtype", dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(name, each) for each in kind]
    if not isinstance(kind, str) or kind in NAMES:
        return name == dtype_name("isdtype", kind)
    if kind not in _KINDS:
        raise InvalidArgument(f"isdtype: there is no kind {kind!r}; use {', '.join(_KINDS)}")
    return _core._isdtype(name, _KINDS.index(kind))


def result_type(*arrays_and_dtypes: Operand | DTypeLike) -> DType:
    """The dtype of the sum of these tensors and numbers, and of tensors of these dtypes.

    Numbers, and tensors with no axes, count only if they are of a higher kind.
    """

    def as_operand(x: Any) -> Any:
        is_operand = isinstance(x, int | float) or (hasattr(x, "ndim") and hasattr(x, "dtype"))
        if is_operand and not isinstance(x, type):
            return x
        return _core.empty(0, dtype=dtype_name("result_type", x))

    return _core._result_type([as_operand(x) for x in arrays_and_dtypes])
