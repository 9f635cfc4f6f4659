"""The layers that bring images down to features. They have no parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse.nn._module import Module

if TYPE_CHECKING:
    from tenfuse._hints import PerAxis, WindowPadding

__all__ = ["AdaptiveAvgPool2d", "AvgPool2d", "Flatten", "MaxPool2d"]


@dataclass(eq=False)
class MaxPool2d(Module):
    """`max_pool2d` as a layer."""

    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: WindowPadding = 0
    dilation: PerAxis = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, x: Tensor) -> Any:
        pool = _core.max_pool2d_with_indices if self.return_indices else _core.max_pool2d
        return pool(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


@dataclass(eq=False)
class AvgPool2d(Module):
    """`avg_pool2d` as a layer."""

    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: WindowPadding = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        windows = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return _core.avg_pool2d(x, *windows, self.count_include_pad, self.divisor_override)


@dataclass(eq=False)
class AdaptiveAvgPool2d(Module):
    """`adaptive_avg_pool2d` as a layer."""

    output_size: int | Sequence[int | None]

    def forward(self, x: Tensor) -> Tensor:
        return _core.adaptive_avg_pool2d(x, self.output_size)


@dataclass(eq=False)
class Flatten(Module):
    """`flatten` as a layer, which by default keeps the batch axis."""

    start_axis: int = 1
    end_axis: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return _core.flatten(x, self.start_axis, self.end_axis)
