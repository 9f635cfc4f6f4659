"""The first values of a layer's weights, or none, where a checkpoint will give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._errors import DTypeMismatch

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike

__all__ = ["skip_init"]

_Arguments = ParamSpec("_Arguments")
_Built = TypeVar("_Built")

skipping = ContextVar("skipping", default=False)


def skip_init(
    build: Callable[_Arguments, _Built], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Built:
    """`build(*args, **kwargs)`, a module's class for one, without drawing its layers' weights.

    Those are unspecified until `load_state_dict` fills them. Buffers and norms start as usual.
    """
    token = skipping.set(True)
    try:
        return build(*args, **kwargs)
    finally:
        skipping.reset(token)


def initializer(
    layer: str, dtype: DTypeLike, device: str | None, generator: Generator | None
) -> Callable[[Sequence[int], float], Tensor]:
    """A function of a shape and a bound, which gives a parameter that is uniform within that."""
    if not _core.is_floating(dtype):
        raise DTypeMismatch(f"{layer}: the dtype is {dtype}; it must be a floating one")

    def uniform(shape: Sequence[int], bound: float) -> Tensor:
        if skipping.get():
            return _core.empty(shape, dtype=dtype, device=device, requires_grad=True)
        wide = _core.compute_type(dtype)
        values = _core.rand(shape, dtype=wide, device=device, generator=generator)
        values -= 0.5
        values *= 2 * bound
        return values.astype(dtype).requires_grad_()

    return uniform


def bound_for(fan_in: int) -> float:
    """That of a layer each of whose outputs has `fan_in` weights."""
    return float(fan_in**-0.5) if fan_in > 0 else 0.0
