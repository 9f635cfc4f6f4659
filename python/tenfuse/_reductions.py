"""The reductions that a fused function may also return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._expr import Expr

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tenfuse._hints import DTypeLike, TensorLike

    Axes = int | Sequence[int] | None

__all__ = ["logsumexp", "max", "min", "sum"]


@overload
def sum(x: Expr, axis: int, keepdims: bool = ..., dtype: DTypeLike | None = ...) -> Expr: ...
@overload
def sum(
    x: TensorLike, axis: Axes = ..., keepdims: bool = ..., dtype: DTypeLike | None = ...
) -> Tensor: ...
def sum(x: Any, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None) -> Any:
    """The sum over one axis, several, or with None all; an empty tuple reduces nothing.

    Half precision adds up in float32, and integers and bools in int64, unless `x` is first
    converted to a `dtype`. An empty sum is 0.
    """
    if isinstance(x, Expr):
        return x._trace.reduce("sum", x if dtype is None else x.astype(dtype), axis, keepdims)
    return _core.sum(x, axis, keepdims, dtype)


@overload
def max(x: Expr, axis: int, keepdims: bool = ...) -> Expr: ...
@overload
def max(x: TensorLike, axis: Axes = ..., keepdims: bool = ...) -> Tensor: ...
def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The largest; axes are as for `sum`.

    NaN wins, and ties share the gradient evenly. An empty axis raises InvalidArgument.
    """
    if isinstance(x, Expr):
        return x._trace.reduce("max", x, axis, keepdims)
    return _core.max(x, axis, keepdims)


@overload
def min(x: Expr, axis: int, keepdims: bool = ...) -> Expr: ...
@overload
def min(x: TensorLike, axis: Axes = ..., keepdims: bool = ...) -> Tensor: ...
def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The smallest; otherwise as `max`."""
    if isinstance(x, Expr):
        return x._trace.reduce("min", x, axis, keepdims)
    return _core.min(x, axis, keepdims)


@overload
def logsumexp(x: Expr, axis: int, keepdims: bool = ...) -> Expr: ...
@overload
def logsumexp(x: TensorLike, axis: Axes = ..., keepdims: bool = ...) -> Tensor: ...
def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))` with no overflow; axes are as for `sum`.

    Of nothing, or of -inf alone, it is -inf, with a gradient of 0.
    """
    if isinstance(x, Expr):
        return x._trace.reduce("logsumexp", x, axis, keepdims)
    return _core.logsumexp(x, axis, keepdims)
