"""`topk`, whose two results have names."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tenfuse import _core
from tenfuse._core import Tensor

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["TopK", "topk"]


class TopK(NamedTuple):
    """What `topk` found, and the int64 indices at which it found it."""

    values: Tensor
    indices: Tensor


def topk(x: TensorLike, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest along `axis`, or the smallest, from the most extreme on.

    NaN is the largest, and of equal values the first come first.
    """
    return TopK(*_core._topk(x, k, axis, largest))
