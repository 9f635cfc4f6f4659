"""The norms whose statistics are each sample's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._errors import InvalidArgument, ShapeMismatch
from tenfuse.nn._batch_norm import _NormBase
from tenfuse.nn._module import Module

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike

__all__ = ["GroupNorm", "InstanceNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class GroupNorm(Module):
    """`group_norm` of [N, C, ...]. The weight starts as ones, and the bias as zeros."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise InvalidArgument(
                f"GroupNorm: num_groups is {num_groups}; "
                f"it must be a positive divisor of the {num_channels} channels"
            )
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        if affine:
            self.weight = _core.ones(num_channels, dtype=dtype, device=device).requires_grad_()
            self.bias = _core.zeros_like(self.weight).requires_grad_()

    def forward(self, x: Tensor) -> Tensor:
        return _core.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def __repr__(self) -> str:
        options = f"eps={self.eps}, affine={self.weight is not None}"
        return f"GroupNorm({self.num_groups}, {self.num_channels}, {options})"


class InstanceNorm(_NormBase):
    """`instance_norm` as a layer: the base of InstanceNorm1d, 2d and 3d, whose N is optional.

    With `track_running_stats`, the running statistics serve in eval mode.
    """

    _axes = 2

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim - self._axes not in (1, 2):
            raise ShapeMismatch(
                f"{type(self).__name__}: the input is {list(x.shape)}; "
                f"it must have {self._axes + 2} axes, or without N {self._axes + 1}"
            )
        batch = x if x.ndim == self._axes + 2 else x[None]
        state = self.running_mean, self.running_var, self.weight, self.bias
        measures = self.training or self.running_mean is None
        y = _core.instance_norm(batch, *state, measures, self.momentum or 0, self.eps)
        return y if batch is x else y[0]


class InstanceNorm1d(InstanceNorm):
    """InstanceNorm of [N, C, L]."""

    _axes = 1


class InstanceNorm2d(InstanceNorm):
    """InstanceNorm of [N, C, H, W]."""


class InstanceNorm3d(InstanceNorm):
    """InstanceNorm of [N, C, D, H, W]."""

    _axes = 3
