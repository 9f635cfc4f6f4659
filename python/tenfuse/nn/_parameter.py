"""Declares a tensor to be a module's parameter."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._interchange import asarray

__all__ = ["Parameter"]

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

    class Parameter(Tensor):
        def __init__(self, data: TensorLike, requires_grad: bool = True) -> None: ...

else:

    class _ParameterType(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, Tensor) and _core._is_parameter(value)

    class Parameter(metaclass=_ParameterType):
        """A new leaf on the memory of the tensor `data`, whatever computed that.

        As a module's attribute it is a parameter, even while it is frozen. The result is a Tensor,
        and `isinstance(x, Parameter)` holds for any leaf that requires a gradient or once did.
        """

        def __new__(cls, data: TensorLike, requires_grad: bool = True) -> Tensor:
            return _core._parameter(asarray(data), requires_grad)
