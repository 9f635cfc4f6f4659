"""Convolutional layers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, TypeVar

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._elementwise import checked_activation
from tenfuse._errors import InvalidArgument
from tenfuse.nn._batch_norm import BatchNorm
from tenfuse.nn._initial import bound_for, initializer
from tenfuse.nn._module import Module
from tenfuse.nn._parameters import narrowed

if TYPE_CHECKING:
    from tenfuse._hints import Activation, DTypeLike, PerAxis, WindowPadding

__all__ = [
    "Conv",
    "Conv1d",
    "Conv2d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "fuse_conv_bn_eval",
]

_Conv = TypeVar("_Conv", bound="Conv | ConvTranspose")


def _for_each_axis(layer: str, name: str, given: PerAxis, axes: int) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else (given,)
    if len(sizes) not in (1, axes):
        raise InvalidArgument(f"{layer}: {name} is {given}; give one number, or one for each axis")
    return sizes * (axes // len(sizes))


def _weight_shape(
    layer: str, axes: int, inputs: int, outputs: int, kernel_size: PerAxis, groups: int
) -> tuple[int, ...]:
    if min(inputs, outputs) < 0 or groups < 1 or inputs % groups or outputs % groups:
        raise InvalidArgument(
            f"{layer}: the channels are {inputs} and {outputs}, and groups is {groups}; "
            "the channels must be 0 or more, and groups a positive divisor of both"
        )
    kernel = _for_each_axis(layer, "kernel_size", kernel_size, axes)
    if min(kernel) < 1:
        raise InvalidArgument(f"{layer}: kernel_size is {kernel_size}; it must be 1 or more")
    return outputs, inputs // groups, *kernel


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
        activation: Activation = "none",
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.activation = checked_activation(type(self).__name__, activation)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        layer = f"Conv{self._axes}d"
        shape = _weight_shape(layer, self._axes, in_channels, out_channels, kernel_size, groups)
        uniform, bound = initializer(layer, dtype, device, generator), bound_for(prod(shape[1:]))
        self.weight = uniform(shape, bound)
        self.bias = uniform((out_channels,), bound) if bias else None

    def forward(
        self, x: Tensor, activation: Activation | None = None, skip: Tensor | None = None
    ) -> Tensor:
        """The layer, with another `activation` if one is given, and `skip` added before that."""
        convolve = _core.conv1d if self._axes == 1 else _core.conv2d
        weight, bias = narrowed(self.weight, x), narrowed(self.bias, x)
        windows = self.stride, self.padding, self.dilation, self.groups
        return convolve(
            x, weight, bias, *windows, activation=activation or self.activation, skip=skip
        )

    def forward_fused(self, x: Tensor, activation: Activation) -> Tensor | None:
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


class ConvTranspose(Module):
    """`activation(transposed convolution(x) + bias)`: the base of ConvTranspose1d and 2d.

    Parameters start uniform within ±1/sqrt(the weights of one input channel). A narrower `x` works
    as in Linear.
    """

    _axes = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        *,
        activation: Activation = "none",
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.activation = checked_activation(type(self).__name__, activation)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation
        layer = f"ConvTranspose{self._axes}d"
        shape = _weight_shape(layer, self._axes, out_channels, in_channels, kernel_size, groups)
        uniform, bound = initializer(layer, dtype, device, generator), bound_for(prod(shape[1:]))
        self.weight = uniform(shape, bound)
        self.bias = uniform((out_channels,), bound) if bias else None

    def forward(
        self,
        x: Tensor,
        output_size: Sequence[int] | None = None,
        *,
        activation: Activation | None = None,
        skip: Tensor | None = None,
    ) -> Tensor:
        """As Conv's. The last sizes of `output_size` choose the output padding."""
        convolve = _core.conv_transpose1d if self._axes == 1 else _core.conv_transpose2d
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        weight, bias = narrowed(self.weight, x), narrowed(self.bias, x)
        windows = self.stride, self.padding, extra, self.groups, self.dilation
        return convolve(
            x, weight, bias, *windows, activation=activation or self.activation, skip=skip
        )

    def forward_fused(self, x: Tensor, activation: Activation) -> Tensor | None:
        return self.forward(x, activation=activation) if self.activation == "none" else None

    def _padding_for(self, x: Tensor, output_size: Sequence[int]) -> list[int]:
        layer, axes = type(self).__name__, self._axes
        stride, padding, dilation = (
            _for_each_axis(layer, name, getattr(self, name), axes)
            for name in ("stride", "padding", "dilation")
        )
        if isinstance(output_size, str) or callable(output_size):
            raise TypeError(
                f"{layer}: output_size is {output_size!r}; give an activation by its keyword"
            )
        if x.ndim < axes or len(output_size) not in (axes, x.ndim):
            raise InvalidArgument(
                f"{layer}: the input is {list(x.shape)}, output_size is {list(output_size)}; "
                "give a size for each spatial axis"
            )
        extra = []
        for axis in range(-axes, 0):
            span = dilation[axis] * (self.weight.shape[axis] - 1) + 1
            least = (x.shape[axis] - 1) * stride[axis] + span - 2 * padding[axis]
            if not least <= output_size[axis] < least + stride[axis]:
                raise InvalidArgument(
                    f"{layer}: output_size is {list(output_size)}; for this input, axis {axis} "
                    f"must be from {least} to {least + stride[axis] - 1}"
                )
            extra.append(output_size[axis] - least)
        return extra

    def __repr__(self) -> str:
        inputs, outputs, *kernel = self.weight.shape
        names = "stride", "padding", "output_padding", "groups", "dilation", "activation"
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        sizes = f"{inputs}, {outputs * self.groups}, {tuple(kernel)}"
        return f"{type(self).__name__}({sizes}, {options}, bias={self.bias is not None})"


class ConvTranspose1d(ConvTranspose):
    """`conv_transpose1d` as a layer."""

    _axes = 1


class ConvTranspose2d(ConvTranspose):
    """`conv_transpose2d` as a layer."""


def fuse_conv_bn_eval(conv: _Conv, norm: BatchNorm) -> _Conv:
    """A new layer that computes `norm(conv(x))` as `norm` does in eval mode, for inference."""
    if not isinstance(conv, Conv | ConvTranspose):
        raise TypeError(f"fuse_conv_bn_eval: expected a convolution, got {type(conv).__name__}")
    if conv.activation != "none" or norm.training:
        raise InvalidArgument(
            "fuse_conv_bn_eval: the convolution must have no activation, "
            "and the norm be in eval mode"
        )

    def outputs_first(weight: Tensor) -> Tensor:
        """This is its own inverse."""
        if isinstance(conv, Conv):
            return weight
        first, second, *kernel = weight.shape
        grouped = _core.reshape(weight, (conv.groups, first // conv.groups, second, -1))
        swapped = _core.permute_dims(grouped, (0, 2, 1, 3))
        return _core.reshape(swapped, (conv.groups * second, first // conv.groups, *kernel))

    weight, bias = _core.fuse_conv_bn_weights(
        outputs_first(conv.weight),
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    fused = copy.copy(conv)
    fused.register_parameter("weight", outputs_first(weight).detach())
    fused.register_parameter("bias", bias.detach())
    fused.eval()
    return fused
