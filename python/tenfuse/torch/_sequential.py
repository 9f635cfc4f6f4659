"""The route of an `nn.Sequential` of PyTorch's own layers.

What those compute is known without a trace. So the route keeps no plan that could go stale: it
reads the children as it reaches them, and `torch.compile` can follow it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tenfuse.torch._functional import linear, mlp
from tenfuse.torch._guards import can_multiply, is_intercepted, is_ordinary, is_small, is_watched
from tenfuse.torch._takeover import Route, own_class
from tenfuse.torch._tracing import is_tracing_a_block

_ACTIVATIONS: dict[Any, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_OTHERS: tuple[Any, ...] = (nn.Sequential, nn.Linear, nn.GELU, nn.Dropout, nn.Identity)
_FORWARDS = {kind: kind.forward for kind in (*_OTHERS, *_ACTIVATIONS)}
# What each one's `forward` calls, which a program may have patched too.
_CALLEES = {
    kind: (owner, name, getattr(owner, name))
    for kind, owner, name in (
        (nn.Linear, nn.functional, "linear"),
        (nn.ReLU, nn.functional, "relu"),
        (nn.SiLU, nn.functional, "silu"),
        (nn.GELU, nn.functional, "gelu"),
        (nn.Dropout, nn.functional, "dropout"),
        (nn.Sigmoid, torch, "sigmoid"),
        (nn.Tanh, torch, "tanh"),
    )
}


class _Span(NamedTuple):
    """Children that one call computes: a Linear and its activation, then perhaps a last Linear."""

    activation: str
    is_mlp: bool
    end: int


class SequentialRoute(Route):
    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or forward is not _FORWARDS[nn.Sequential] or is_watched():
            return forward(module, *args, **kwargs)
        if _is_left(args[0]):
            return forward(module, *args)
        x, layers, index = args[0], list(module._modules.values()), 0
        while index < len(layers):
            first: Any = layers[index]
            span = _span_at(layers, index)
            if span is None or not is_ordinary(x) or x.ndim == 0:
                x, index = first(x), index + 1
                continue
            weight, bias = first.weight, first.bias
            last: Any = layers[span.end - 1]
            if not _fits(x, x.shape[-1], weight, bias):
                x, index = first(x), index + 1
            elif span.is_mlp and _fits(x, weight.shape[0], last.weight, last.bias):
                x, index = mlp(x, weight, bias, last.weight, last.bias, span.activation), span.end
            else:
                x, index = linear(x, weight, bias, span.activation), index + 2
        return x

    def describe(self, module: nn.Module) -> list[str]:
        names, layers = list(module._modules), list(module._modules.values())
        lines, index = [], 0
        while index < len(layers):
            if (span := _span_at(layers, index)) is not None:
                call = f"{'mlp' if span.is_mlp else 'linear'} with {span.activation}"
                lines.append(f"fused {', '.join(names[index : span.end])}: {call}")
                index = span.end
                continue
            if _is_pair(layers, index):
                reason = "a hook, a replaced forward, or parameters that are not ordinary tensors"
                lines.append(f"left {', '.join(names[index : index + 2])}: {reason}")
            index += 1
        return lines or ["left: it holds no nn.Linear that an activation follows"]


def _is_left(x: Any) -> bool:
    if torch.compiler.is_compiling():
        return is_tracing_a_block()  # The matcher then sees the ops, and what follows them.
    return is_ordinary(x) and bool(is_small(x, x.numel()))


def has_pairs(module: nn.Module) -> bool:
    """Whether the module runs its children in order, among them a Linear and its activation."""
    base, layers = own_class(module), list(module._modules.values())
    return (
        base.forward is _FORWARDS[nn.Sequential]
        and getattr(base, "__iter__", None) is nn.Sequential.__iter__
        and any(_is_pair(layers, index) for index in range(len(layers)))
    )


def _is_pair(layers: Sequence[Any], index: int) -> bool:
    return type(layers[index]) is nn.Linear and _activation_at(layers, index + 1) is not None


def _activation_at(layers: Sequence[Any], index: int) -> str | None:
    if index == len(layers):
        return None
    kind = type(layers[index])
    return _GELUS.get(layers[index].approximate) if kind is nn.GELU else _ACTIVATIONS.get(kind)


def _is_stock(layer: nn.Module) -> bool:
    kind = type(layer)
    if kind in _CALLEES:
        owner, name, function = _CALLEES[kind]
        if getattr(owner, name) is not function:
            return False
    return (
        kind.forward is _FORWARDS[kind]
        and kind.__call__ is nn.Module.__call__
        and not is_intercepted(layer)
    )


def is_stock_linear(layer: Any) -> bool:
    if type(layer) is not nn.Linear or not _is_stock(layer):
        return False
    return is_ordinary(layer.weight) and (layer.bias is None or is_ordinary(layer.bias))


def _does_nothing(layer: Any) -> bool:
    if type(layer) is nn.Dropout:
        return (layer.p == 0 or not layer.training) and _is_stock(layer)
    return type(layer) is nn.Identity and _is_stock(layer)


def _span_at(layers: Sequence[Any], index: int) -> _Span | None:
    activation = _activation_at(layers, index + 1)
    if activation is None or not (is_stock_linear(layers[index]) and _is_stock(layers[index + 1])):
        return None
    last = index + 2
    while last < len(layers) and _does_nothing(layers[last]):
        last += 1
    # A Linear with an activation of its own starts the next span.
    if last < len(layers) and is_stock_linear(layers[last]) and not _is_pair(layers, last):
        return _Span(activation, True, last + 1)
    return _Span(activation, False, index + 2)


def _fits(x: torch.Tensor, width: int, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether the layer takes rows of that width. If not, the error is PyTorch's to raise."""
    if weight.ndim != 2 or weight.shape[1] != width or not can_multiply(x, weight):
        return False
    return bias is None or (bias.shape == weight.shape[:1] and can_multiply(x, bias))
