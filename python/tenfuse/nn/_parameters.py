"""What layers with weights share."""

from typing import TypeVar

from tenfuse import _core
from tenfuse._core import Tensor

_Parameter = TypeVar("_Parameter", bound=Tensor | None)


def narrowed(parameter: _Parameter, x: Tensor) -> _Parameter | Tensor:
    """`parameter` rounded to the dtype of `x` if that is a narrower floating one, else as it is."""
    if not isinstance(parameter, Tensor) or not isinstance(x, Tensor):
        return parameter
    ours, theirs = parameter.dtype, x.dtype
    if ours == theirs or not _core.is_floating(theirs):
        return parameter
    return parameter.astype(theirs) if _core.itemsize(theirs) < _core.itemsize(ours) else parameter
