"""Each fused op as a forward step and a backward step on tenfuse's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

import tenfuse as tn
from tenfuse import _core

# Tensors, numbers, and None for what is absent.
Values = Sequence[Any]
Flags = Sequence[bool]
Shape = tuple[Any, ...]
Step = Callable[..., Values]


def stand_ins(inputs: Values) -> Values:
    """Single elements of the tensors' ranks and dtypes. A step on them tells what it would do."""
    return [tn.zeros((1,) * x.ndim, dtype=x.dtype) if hasattr(x, "ndim") else x for x in inputs]


class Layer:
    """An op with its settings. Its outputs are its results, then what it keeps for backward."""

    name: ClassVar[str]
    has_residual = False
    """Whether the last input is added to the result. Its gradient needs no kernel."""
    has_differentiable_backward: ClassVar[bool] = False
    """Whether `backward` reads no kept tensor, and is made of differentiable ops."""
    result_count = 1
    is_native = False
    """Whether each step is one call of the extension, which also takes PyTorch's tensors."""

    def settings(self) -> tuple[str, Sequence[float]]:
        """What `restored` needs, in types that an operator's schema has."""
        return "", []

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls()

    def output_shape(self, index: int, inputs: Values, wanted: Flags) -> Shape:
        result, kept = self.shapes(inputs)
        return result if index < self.result_count else kept

    def results(self, inputs: Values) -> Values:
        """The op by tenfuse's public function, which keeps nothing for PyTorch."""
        raise NotImplementedError

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        """The outputs, given which inputs want a gradient."""
        raise NotImplementedError

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        """What `backward` gets as its `inputs`, and then as `saved`."""
        raise NotImplementedError

    def unread(self, wanted: Flags) -> Flags:
        """For the first inputs, whether `backward` has no use for their elements."""
        return ()

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        """For each input but the residual: its gradient, None, or its index among `grads`."""
        raise NotImplementedError

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        """The shape of each result, and of each kept tensor."""
        raise NotImplementedError

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor] | None:
        """Empty tensors like the outputs, from a layer that cannot run on `stand_ins`."""
        return None


class Activated(Layer):
    """A layer with an activation. The inputs are the public function's tensors, in order."""

    def __init__(self, activation: str | tn.Epilogue, recompute: bool = False) -> None:
        self.activation = activation
        self.recompute = recompute

    def settings(self) -> tuple[str, Sequence[float]]:
        if isinstance(self.activation, str):
            return self.activation, [self.recompute]
        return self.activation._text, [self.recompute, *self.activation._numbers]

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        is_named = text in tn.scalar_op.ACTIVATIONS
        return cls(text if is_named else tn.Epilogue._restored(text, numbers[1:]), bool(numbers[0]))


class Dense(Activated):
    """Linear layers and a residual, whose steps the extension knows by the layer's name."""

    has_residual = is_native = True

    def results(self, inputs: Values) -> Values:
        return _core._layer_forward(self.name, self.activation, False, *inputs)

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return _core._layer_forward(self.name, self.activation, not self.recompute, *inputs)

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        values = *inputs, *saved
        return _core._layer_backward(self.name, self.activation, grads[0], tuple(wanted), *values)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs[:-1], None, *outputs[1:]]

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        rows = inputs[0].shape[:-1]
        return (*rows, inputs[3].shape[0]), (*rows, inputs[1].shape[0])


class Linear(Dense):
    name = "linear"

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        # The last output is the kept tensor, or the result where that serves.
        return [*inputs[:-1], None, None if self.activation == "none" else outputs[-1]]

    def unread(self, wanted: Flags) -> Flags:
        return not wanted[1], not wanted[0], True

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        shape = _matmul_shape(inputs[0], inputs[1].mT)
        return shape, shape


class Mlp(Dense):
    name = "mlp"

    def unread(self, wanted: Flags) -> Flags:
        flags = not wanted[1], not wanted[0], True, not any(wanted[:3]), True
        return () if self.recompute else flags


class GatedMlp(Dense):
    name = "gated_mlp"

    def unread(self, wanted: Flags) -> Flags:
        flags = not any(wanted[1:3]), not wanted[0], not wanted[0], not any(wanted[:3])
        return () if self.recompute else flags


class Softmax(Layer):
    """Inputs: x."""

    name = "softmax"
    has_differentiable_backward = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def settings(self) -> tuple[str, Sequence[float]]:
        return "", [self.axis]

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls(int(numbers[0]))

    def results(self, inputs: Values) -> Values:
        return [tn.softmax(inputs[0], self.axis)]

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return self.results(inputs)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        # The result has the shape and dtype of `x`, and takes its place.
        return outputs

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        return [tn.softmax_bwd(grads[0], inputs[0], self.axis)]

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        return inputs[0].shape, ()


class Rotary(Layer):
    """Inputs: x, cos and sin."""

    name = "rotary_embedding"
    has_differentiable_backward = True

    def __init__(self, rotary_dim: int | None, interleaved: bool) -> None:
        self.rotary_dim, self.interleaved = rotary_dim, interleaved
        self.strides: Sequence[int] | None = None
        """Those of x, once `forward` has run."""

    def settings(self) -> tuple[str, Sequence[float]]:
        return "", [self.interleaved, *([] if self.rotary_dim is None else [self.rotary_dim])]

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls(int(numbers[1]) if len(numbers) > 1 else None, bool(numbers[0]))

    def results(self, inputs: Values) -> Values:
        x, cos, sin = inputs
        return [
            tn.rotary_embedding(
                x, cos, sin, rotary_dim=self.rotary_dim, interleaved=self.interleaved
            )
        ]

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        self.strides = inputs[0].strides
        return self.results(inputs)

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        return [inputs[0].new_empty(inputs[0].shape)]

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        # Only the angles' gradients read x. Else one element stands for its shape and dtype.
        x, cos, sin = inputs
        return [x if any(wanted[1:]) else x.new_empty(()).expand(x.shape), cos, sin]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        x, cos, sin = inputs
        options = self.rotary_dim, self.interleaved, self.strides or grads[0].strides
        found = _core._rotary_backward(grads[0], x if any(wanted[1:]) else None, cos, sin, *options)
        return [each if flag else None for each, flag in zip(found, wanted, strict=True)]


class Fused(Layer):
    """Inputs: a and b, which are None where there is no GEMM, then the operands."""

    name = "fused"

    def __init__(self, epilogue: tn.Epilogue) -> None:
        self.epilogue = epilogue
        self.result_count = epilogue.result_count
        self.reads: Flags = ()
        """Which results backward reads, once `forward` has run."""

    def settings(self) -> tuple[str, Sequence[float]]:
        return self.epilogue._text, self.epilogue._numbers

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls(tn.Epilogue._restored(text, numbers))

    def results(self, inputs: Values) -> Values:
        a, b, *operands = inputs
        native = self.epilogue._native
        return native.map(operands) if a is None else native.matmul(a, b, operands)

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        a, b, *operands = inputs
        outputs, self.reads = _core._fused_forward(self.epilogue._native, a, b, operands, wanted)
        return outputs

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        if not self.reads:
            self.forward(stand_ins(inputs), wanted)
        results = [outputs[index] if reads else None for index, reads in enumerate(self.reads)]
        return [*inputs, *results, *outputs[self.result_count :]]

    def unread(self, wanted: Flags) -> Flags:
        return not wanted[1], not wanted[0]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        a, b, *operands = inputs
        results, kept = saved[: self.result_count], saved[self.result_count :]
        native = self.epilogue._native
        found = _core._fused_backward(native, grads, a, b, operands, results, kept, wanted)
        given = {_identity(grad): index for index, grad in enumerate(grads) if grad is not None}
        return [None if each is None else given.get(_identity(each), each) for each in found]

    def shapes(self, inputs: Values) -> tuple[Shape, Shape]:
        a, b, *operands = inputs
        shapes = [x.shape for x in operands if torch.is_tensor(x)]
        shape = torch.broadcast_shapes(*shapes) if a is None else _matmul_shape(a, b)
        return shape, shape

    def output_shape(self, index: int, inputs: Values, wanted: Flags) -> Shape:
        shape = self.shapes(inputs)[0]
        return self.epilogue._result_shape(index, shape) if index < self.result_count else shape


def _matmul_shape(a: torch.Tensor, b: torch.Tensor) -> Shape:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def _identity(x: tn.Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.dtype, x.shape, x.strides


LAYERS: tuple[type[Layer], ...] = (Linear, Mlp, GatedMlp, Softmax, Rotary, Fused)
