"""Ops with a backward of the user's own."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from tenfuse import _core
from tenfuse._core import Tensor

__all__ = ["Function", "FunctionContext"]


class FunctionContext:
    """What one call of a Function passes from its forward to its backward.

    Tensors go through `save_for_backward`, so that they are checked and freed. Anything else may
    be set as an attribute.
    """

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Makes these the `saved_tensors` of backward."""
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Says that these outputs have no gradient."""
        self._constants = outputs


class Function:
    """An op with a backward of your own: subclass it, define both methods, and call `apply`.

    `ctx` is a FunctionContext. A backward that is built of differentiable ops, on the gradients
    and on saved inputs and outputs, can be differentiated again.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """Gives a tensor or a tuple of them. It runs with gradients off, and changes no input."""
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Takes a gradient for each output, and gives one, or None, for each argument."""
        raise NotImplementedError("a Function must define backward to have a gradient")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Runs `forward`, and records `backward` as its gradient."""
        inputs = [each if isinstance(each, Tensor) else None for each in args]
        records = _core.is_grad_enabled()
        context = FunctionContext([records and x is not None and x.requires_grad for x in inputs])
        single = False

        def forward() -> tuple[list[Tensor], list[Tensor | None], list[int]]:
            nonlocal single
            result = cls.forward(context, *args)
            single = isinstance(result, Tensor)
            outputs = _tensors(cls, "forward must give", result, Tensor)
            saved = _tensors(cls, "save_for_backward takes", context.saved_tensors, Tensor | None)
            constants = {id(each) for each in context._constants}
            # The graph holds the context, which must not hold the graph.
            context.saved_tensors = context._constants = ()
            return outputs, saved, [i for i, each in enumerate(outputs) if id(each) in constants]

        def backward(
            saved: Sequence[Tensor | None], wanted: Sequence[bool], grads: Sequence[Tensor]
        ) -> list[Tensor | None]:
            own = copy.copy(context)
            own.saved_tensors, own.needs_input_grad = tuple(saved), tuple(wanted)
            return _tensors(cls, "backward must give", cls.backward(own, *grads), Tensor | None)

        outputs = _core._apply_function(cls.__name__, forward, backward, inputs)
        return outputs[0] if single else tuple(outputs)


def _tensors(function: type, rule: str, value: Any, kind: Any) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    for each in values:
        if not isinstance(each, kind):
            raise TypeError(f"{function.__name__}: {rule} tensors, got {type(each).__name__}")
    return values
