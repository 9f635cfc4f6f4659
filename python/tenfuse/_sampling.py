"""`randint`, whose first argument may be left out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Generator, Tensor

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike

__all__ = ["randint"]


def randint(
    low: int | None = None,
    high: int | Sequence[int] | None = None,
    size: int | Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform integers in [low, high), int64 by default. `randint(high, size)` starts at 0."""
    given: list[Any] = [each for each in (low, high, size) if each is not None]
    if len(given) < 2 or (size is None and not isinstance(high, Sequence)):
        raise TypeError("randint: expected (high, size) or (low, high, size), with a tuple as size")
    first, last, shape = [0, *given][-3:]
    return _core._randint(first, last, shape, generator, dtype, device).requires_grad_(
        requires_grad
    )
