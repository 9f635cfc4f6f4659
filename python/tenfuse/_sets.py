"""The `unique_` functions whose results have names."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tenfuse import _core
from tenfuse._core import Tensor

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = [
    "UniqueAll",
    "UniqueCounts",
    "UniqueInverse",
    "unique_all",
    "unique_counts",
    "unique_inverse",
]


class UniqueCounts(NamedTuple):
    """What `unique_counts` found."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """What `unique_inverse` found."""

    values: Tensor
    inverse_indices: Tensor


class UniqueAll(NamedTuple):
    """What `unique_all` found."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """`unique_values`, and how often each comes."""
    return UniqueCounts(*_core._unique_counts(_core._as_tensor("unique_counts", x)))


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """`unique_values`, and for each element of `x` the index of its value."""
    return UniqueInverse(*_core._unique_inverse(_core._as_tensor("unique_inverse", x)))


def unique_all(x: TensorLike, /) -> UniqueAll:
    """`unique_values`, where each first comes in row-major order, the inverse, and the counts."""
    return UniqueAll(*_core._unique_all(_core._as_tensor("unique_all", x)))
