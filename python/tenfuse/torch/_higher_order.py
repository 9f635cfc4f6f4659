"""Gradients that PyTorch can differentiate again, to any order.

tenfuse's own autograd computes them, from the inputs alone. That repeats the forward pass, so the
ordinary backward pass does not come here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import tenfuse as tn
from tenfuse._core import _run_on_torch as run
from tenfuse.torch._layers import Flags, Layer, Values

Function = Callable[[Values], Values]
_NUMBER_TYPES = frozenset((bool, int, float))


def _pullback(function: Function, wanted: Flags) -> Function:
    """From the inputs of `function`, then its results' gradients, to the wanted gradients."""

    def pullback(values: Values) -> Values:
        inputs, grads = values[: len(wanted)], values[len(wanted) :]
        leaves = [x.requires_grad_() for x, flag in zip(inputs, wanted, strict=True) if flag]
        with tn.enable_grad():
            # An empty slice makes the total depend on a leaf that no result uses.
            terms = [tn.sum(x[None][:0]) for x in leaves]
            for result, grad in zip(function(inputs), grads, strict=True):
                if grad is not None and result.requires_grad:
                    terms.append(tn.sum(result * grad))
            return tn.grad(sum(terms[1:], terms[0]), leaves, create_graph=True)

    return pullback


def _gradients(function: Function, grads: Values, inputs: Values, wanted: Flags) -> Values:
    """A gradient or None for each of the inputs of `function`."""
    found = iter(_Differentiable.apply(_pullback(function, wanted), *inputs, *grads))
    return [next(found) if flag else None for flag in wanted]


def layer_gradients(layer: Layer, grads: Values, inputs: Values, wanted: Flags) -> Values:
    """What `layer.backward` gives, on PyTorch's tape."""
    if not layer.has_differentiable_backward:
        return _gradients(layer.results, grads, inputs, wanted)
    count = len(grads)
    gradients: Values = _Differentiable.apply(
        lambda values: layer.backward(values[:count], values[count:], (), wanted), *grads, *inputs
    )
    return gradients


def save(ctx: Any, values: Values) -> None:
    """`save_for_backward` for values that may be numbers."""
    if not _NUMBER_TYPES.isdisjoint(map(type, values)):
        ctx.numbers = {i: value for i, value in enumerate(values) if type(value) in _NUMBER_TYPES}
        values = [None if i in ctx.numbers else value for i, value in enumerate(values)]
    ctx.save_for_backward(*values)


def load(ctx: Any) -> Values:
    """The inverse of `save`."""
    tensors: Values = ctx.saved_tensors
    numbers = getattr(ctx, "numbers", None)
    return [numbers.get(i, x) for i, x in enumerate(tensors)] if numbers else tensors


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *values: Any) -> tuple[torch.Tensor, ...]:
        ctx.function = function
        ctx.set_materialize_grads(False)
        save(ctx, values)
        return tuple(run(function, values))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(ctx.function, grads, load(ctx), ctx.needs_input_grad[1:])
