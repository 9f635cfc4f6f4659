"""Functions with no parameters, as layers."""

from __future__ import annotations

from collections.abc import Sequence

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse.nn._module import Module

__all__ = ["GLU", "CosineSimilarity", "Upsample"]


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return _core.interpolate(x, self.size, self.scale_factor, *options)

    def __repr__(self) -> str:
        return f"Upsample(size={self.size}, scale_factor={self.scale_factor}, mode={self.mode!r})"


class GLU(Module):
    """`glu` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return _core.glu(x, self.axis)

    def __repr__(self) -> str:
        return f"GLU(axis={self.axis})"


class CosineSimilarity(Module):
    """`cosine_similarity` as a layer."""

    def __init__(self, axis: int = 1, eps: float = 1e-8) -> None:
        self.axis, self.eps = axis, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return _core.cosine_similarity(x1, x2, self.axis, self.eps)

    def __repr__(self) -> str:
        return f"CosineSimilarity(axis={self.axis}, eps={self.eps})"
