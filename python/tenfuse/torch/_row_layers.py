"""The layers that the matcher puts in the place of a norm and of RoPE."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from tenfuse.torch._layers import Flags, Layer, Native, Shape, Values
from tenfuse.torch._tape import _register


class Norm(Native):
    """Over the last axis. Inputs: x, then parameters of its dtype, each of which may be None."""

    def __init__(self, eps: float) -> None:
        self.setting = eps

    def settings(self) -> tuple[str, Sequence[float]]:
        return "", [self.setting]

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls(numbers[0])

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs, outputs[1]]

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        return inputs[0].shape, (inputs[0].shape[:-1].numel(), 3)


class RmsNorm(Norm):
    name = "rms_norm"


class LayerNorm(Norm):
    name = "layer_norm"


class Rope(Native):
    """Inputs: x, cos and sin, of one rank and width. The tables get no gradient.

    Unlike `rotary_embedding`, it reads both halves of each table. A model repeats the first half,
    but a block that is handed the tables cannot prove that.
    """

    name = "rope"
    has_differentiable_backward = True

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        x, cos, sin = inputs
        # Backward needs the form of x alone.
        return [x.new_empty_strided(x.shape, (0,) * x.ndim), cos, sin]

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
        return [inputs[0].new_empty(inputs[0].shape, dtype=dtype)]


_register(RmsNorm)
_register(LayerNorm)
_register(Rope)
