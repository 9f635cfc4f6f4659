"""The layers that the matcher puts in the place of a written-out RMSNorm and RoPE."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

import tenfuse as tn
from tenfuse import _core
from tenfuse.torch._layers import Flags, Layer, Shape, Values
from tenfuse.torch._tape import _register


class RmsNorm(Layer):
    """Inputs: x, and a weight of its dtype or None."""

    name = "rms_norm"

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def settings(self) -> tuple[str, Sequence[float]]:
        return "", [self.eps]

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls(numbers[0])

    def results(self, inputs: Values) -> Values:
        x, weight = inputs
        return [tn.rms_norm(x, x.shape[-1:], weight, self.eps)]

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return _core._rms_norm_forward(inputs[0], inputs[1], self.eps)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs, outputs[1]]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        return _core._rms_norm_backward(grads[0], inputs[0], inputs[1], saved[0], wanted)

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        return inputs[0].shape, (inputs[0].shape[:-1].numel(), 3)


_TURN = tn.Epilogue(lambda x, other, cos, sin, sign: x * cos + other * (sin * sign))


class Rope(Layer):
    """Inputs: x, cos and sin, of one rank and width. The tables get no gradient.

    Unlike `rotary_embedding`, it reads both halves of each table. A model repeats the first half,
    but a block that is handed the tables cannot prove that.
    """

    name = "rope"
    has_differentiable_backward = True

    def settings(self) -> tuple[str, Sequence[float]]:
        return "", []

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls()

    def results(self, inputs: Values) -> Values:
        return [_turned(inputs, is_transposed=False)]

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return self.results(inputs)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        x = inputs[0]
        return [x.new_empty(1).expand(x.shape), *inputs[1:]]  # Backward needs its form alone.

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        return [_turned((grads[0], *inputs[1:]), is_transposed=True), None, None]

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
        return [inputs[0].new_empty(inputs[0].shape, dtype=dtype)]


def _turned(inputs: Values, is_transposed: bool) -> tn.Tensor:
    """One kernel, in the order of the first input's memory, which the result has too."""
    strides, last = inputs[0].strides, inputs[0].ndim - 1
    order = [*sorted(range(last), key=strides.__getitem__, reverse=True), last]
    permuted = [tn.permute_dims(each, order) for each in inputs]
    x, cos, sin = (each.reshape((*each.shape[:-1], 2, each.shape[-1] // 2)) for each in permuted)
    signs = tn.arange(-1, 2, 2, dtype=x.dtype, device=x.device)[:, None]
    if is_transposed:
        sin, signs = tn.flip(sin, -2), tn.flip(signs, -2)
    y = tn.fused_map(_TURN, x, tn.flip(x, -2), cos, sin, signs).reshape(permuted[0].shape)
    return tn.permute_dims(y, sorted(range(last + 1), key=order.__getitem__))


_register(RmsNorm)
_register(Rope)
