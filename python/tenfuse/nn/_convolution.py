"""Convolutional layers."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, TypeVar

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._elementwise import checked_activation
from tenfuse._errors import InvalidArgument
from tenfuse.nn._batch_norm import BatchNorm
from tenfuse.nn._module import Module
from tenfuse.nn._parameters import narrowed

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike, PerAxis, WindowPadding

__all__ = ["Conv", "Conv1d", "Conv2d", "fuse_conv_bn_eval"]

_Conv = TypeVar("_Conv", bound="Conv")


class Conv(Module):
    """`activation(convolution(x) + bias)`: the base of Conv1d and Conv2d.

    Parameters start uniform within ±1/sqrt(the weights of one output channel). A narrower `x` works
    as in Linear.
    """

    _axes = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: WindowPadding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        activation: str = "none",
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.activation = checked_activation(type(self).__name__, activation)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.weight, self.bias = _core._conv_parameters(
            self._axes,
            in_channels,
            out_channels,
            kernel_size,
            groups,
            bias,
            dtype,
            device,
            generator,
        )

    def forward(
        self, x: Tensor, activation: str | None = None, skip: Tensor | None = None
    ) -> Tensor:
        """The layer, with another `activation` if one is given, and `skip` added before that."""
        convolve = _core.conv1d if self._axes == 1 else _core.conv2d
        weight, bias = narrowed(self.weight, x), narrowed(self.bias, x)
        windows = self.stride, self.padding, self.dilation, self.groups
        return convolve(
            x, weight, bias, *windows, activation=activation or self.activation, skip=skip
        )

    def forward_fused(self, x: Tensor, activation: str) -> Tensor | None:
        return self.forward(x, activation) if self.activation == "none" else None

    def __repr__(self) -> str:
        outputs, inputs, *kernel = self.weight.shape
        names = "stride", "padding", "dilation", "groups", "activation"
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        sizes = f"{inputs * self.groups}, {outputs}, {tuple(kernel)}"
        return f"{type(self).__name__}({sizes}, {options}, bias={self.bias is not None})"


class Conv1d(Conv):
    """`conv1d` as a layer."""

    _axes = 1


class Conv2d(Conv):
    """`conv2d` as a layer."""


def fuse_conv_bn_eval(conv: _Conv, norm: BatchNorm) -> _Conv:
    """A new layer that computes `norm(conv(x))` as `norm` does in eval mode, for inference."""
    if conv.activation != "none" or norm.training:
        raise InvalidArgument(
            "fuse_conv_bn_eval: the convolution must have no activation, "
            "and the norm be in eval mode"
        )
    weight, bias = _core.fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    fused = copy.copy(conv)
    fused.register_parameter("weight", weight.detach())
    fused.register_parameter("bias", bias.detach())
    return fused.eval()
