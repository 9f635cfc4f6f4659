"""`linear_cross_entropy` under PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tenfuse import _core
from tenfuse._errors import InvalidArgument
from tenfuse._loss import LogitFunction, Settings, traced_logit_fn
from tenfuse.torch._functional import _autocast_dtype, _cast, _check, _only_result
from tenfuse.torch._layers import Flags, Layer, Shape, Values
from tenfuse.torch._tape import _register

_MOST_KEPT_GRADIENT_BYTES: int = _core._MOST_KEPT_GRADIENT_BYTES


def _of_differentiable(wanted: Flags) -> tuple[bool, bool, bool]:
    return wanted[0], wanted[1], wanted[3]


class LinearCrossEntropy(Layer):
    """Inputs: x, weight, target, bias, class_weight."""

    name = "linear_cross_entropy"

    def __init__(self, options: Settings, recompute: bool) -> None:
        self.options = options
        self.recompute = recompute

    def settings(self) -> tuple[str, Sequence[float]]:
        reduction, ignore_index, smoothing, z_loss, chunk_rows, text, numbers = self.options
        own = [self.recompute, ignore_index, smoothing, z_loss, chunk_rows]
        return f"{reduction}:{text}", [*own, *numbers]

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        reduction, _, function = text.partition(":")
        recompute, ignore_index, smoothing, z_loss, chunk_rows, *rest = numbers
        options = (reduction, int(ignore_index), smoothing, z_loss, int(chunk_rows))
        return cls((*options, function, tuple(rest)), bool(recompute))

    def results(self, inputs: Values) -> Values:
        return [_core._linear_cross_entropy(inputs, self.options)]

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        early = (False, False, False) if self.recompute else _of_differentiable(wanted)
        return _core._linear_cross_entropy_forward(inputs, self.options, early)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs, *outputs[1:]]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        x, weight, bias = _core._linear_cross_entropy_backward(
            grads[0], inputs, self.options, saved, _of_differentiable(wanted)
        )
        return [x, weight, None, bias, None]

    def output_shape(self, index: int, inputs: Values, wanted: Flags) -> Shape:
        rows = inputs[2].shape
        gradients = [x.shape for x, flag in zip(inputs, wanted, strict=True) if flag]
        shapes: list[Shape] = [rows if self.options[0] == "none" else (), rows, *gradients]
        return shapes[index]


_register(LinearCrossEntropy)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_fn: LogitFunction = None,
    z_loss: float = 0.0,
    chunk_rows: int = 0,
) -> Tensor:
    """The cross-entropy of `logit_fn(linear(x, weight, bias))`, without all the logits in memory.

    See `tenfuse.linear_cross_entropy`. Autocast converts `x` and `weight`.
    """
    _check("linear_cross_entropy", (x, weight, target), (bias, class_weight))
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise InvalidArgument(
            "linear_cross_entropy: class_weight requires a gradient, and gets none; detach it"
        )
    dtype = _autocast_dtype(x)
    operands = (x, weight) if dtype is None else (_cast(x, dtype), _cast(weight, dtype))
    recompute = False
    if x.requires_grad and x.numel() * (dtype or x.dtype).itemsize > _MOST_KEPT_GRADIENT_BYTES:
        recompute = True
    function = traced_logit_fn(logit_fn)
    options = (reduction, ignore_index, label_smoothing, z_loss, chunk_rows, *function)
    layer = LinearCrossEntropy(options, recompute)
    return _only_result(layer, (*operands, target, bias, class_weight))
