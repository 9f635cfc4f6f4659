"""The route of an `nn.Sequential` of PyTorch's own layers.

What those compute is known without a trace. So the route keeps no plan that could go stale: it
reads the children as it reaches them, and `torch.compile` can follow it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tenfuse._core import _are_stacked
from tenfuse.torch._checkpoints import agreed, has_saving_hooks
from tenfuse.torch._functional import linear, mlp
from tenfuse.torch._guards import can_multiply, is_intercepted, is_ordinary, is_small, is_watched
from tenfuse.torch._layers import Linear, Mlp
from tenfuse.torch._spellings import GELUS
from tenfuse.torch._takeover import Route, own_class
from tenfuse.torch._tape import apply_natively
from tenfuse.torch._tracing import is_tracing_a_block

_ACTIVATIONS: dict[Any, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}
_SEQUENTIAL_FORWARD: Any = nn.Sequential.forward
# Each one's `forward`, and what that calls, which a program may have patched too.
_STOCK: dict[Any, Any] = {
    kind: (kind.forward, owner, name, getattr(owner, name))
    for kind, owner, name in (
        (nn.Linear, nn.functional, "linear"),
        (nn.ReLU, nn.functional, "relu"),
        (nn.SiLU, nn.functional, "silu"),
        (nn.GELU, nn.functional, "gelu"),
        (nn.Dropout, nn.functional, "dropout"),
        (nn.Sigmoid, torch, "sigmoid"),
        (nn.Tanh, torch, "tanh"),
        (nn.Identity, nn.Identity, "forward"),
    )
}
_TENSORS = (torch.Tensor, nn.Parameter)
_is_autocast = torch._C._is_any_autocast_enabled
# Children that one call computes: a Linear and its activation, then perhaps a last Linear. This has
# the activation, the index after them, and the weight and the bias of each Linear.
_Span = tuple[str, int, tuple[Any, ...]]


class SequentialRoute(Route):
    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or forward is not _SEQUENTIAL_FORWARD:
            return forward(module, *args, **kwargs)
        x, is_compiling = args[0], torch.compiler.is_compiling()
        layers: list[Any] = [*module._modules.values()]
        # While a block is traced, the matcher sees the ops, and what follows them.
        is_left = is_watched() or (
            is_tracing_a_block() if is_compiling else type(x) in _TENSORS and is_small(x, x.numel())
        )
        if not is_compiling and has_saving_hooks():
            is_left = agreed(self, None if is_left else _plan(layers)) is None
        if is_left:
            return forward(module, x)
        index, count = 0, len(layers)
        while index < count:
            if (span := _span_at(layers, index)) is not None:
                activation, end, parameters = span
                # What the rest comes to, where there is no dtype to convert.
                if not (is_compiling or _is_autocast()) and _are_stacked(x, *parameters):
                    layer = (Linear if len(parameters) == 2 else Mlp)(activation)
                    x, index = apply_natively(layer, x, *parameters, None), end
                    continue
                if is_ordinary(x) and x.ndim and _fits(x, x.shape[-1], *parameters[:2]):
                    weight, bias, *last = parameters
                    if last and _fits(x, weight.shape[0], *last):
                        x, index = mlp(x, weight, bias, last[0], last[1], activation), end
                    else:
                        x, index = linear(x, weight, bias, activation), index + 2
                    continue
            x, index = layers[index](x), index + 1
        return x

    def describe(self, module: nn.Module) -> list[str]:
        names, layers = list(module._modules), list(module._modules.values())
        lines, index = [], 0
        while index < len(layers):
            span = _span_at(layers, index)
            if span is not None and _are_ordinary(*span[2][:2]):
                activation, end, parameters = span
                is_mlp = len(parameters) == 4 and _are_ordinary(*parameters[2:])
                call, end = ("mlp", end) if is_mlp else ("linear", index + 2)
                lines.append(f"fused {', '.join(names[index:end])}: {call} with {activation}")
                index = end
                continue
            if _is_pair(layers, index):
                reason = "a hook, a replaced forward, or parameters that are not ordinary tensors"
                lines.append(f"left {', '.join(names[index : index + 2])}: {reason}")
            index += 1
        return lines or ["left: it holds no nn.Linear that an activation follows"]


def has_pairs(module: nn.Module) -> bool:
    """Whether the module runs its children in order, among them a Linear and its activation."""
    base, layers = own_class(module), list(module._modules.values())
    return (
        base.forward is _SEQUENTIAL_FORWARD
        and getattr(base, "__iter__", None) is nn.Sequential.__iter__
        and any(_is_pair(layers, index) for index in range(len(layers)))
    )


def _is_pair(layers: Sequence[Any], index: int) -> bool:
    return type(layers[index]) is nn.Linear and _activation_at(layers, index + 1) is not None


def _activation_at(layers: Sequence[Any], index: int) -> str | None:
    if index == len(layers):
        return None
    kind = type(layers[index])
    return GELUS.get(layers[index].approximate) if kind is nn.GELU else _ACTIVATIONS.get(kind)


def _is_stock(layer: nn.Module) -> bool:
    kind = type(layer)
    forward, owner, name, callee = _STOCK[kind]
    return (
        kind.forward is forward
        and getattr(owner, name) is callee
        and kind.__call__ is nn.Module.__call__
        and not is_intercepted(layer)
    )


def _parameters_of(layer: Any) -> tuple[Any, Any] | None:
    """The weight and the bias, if it is PyTorch's own Linear."""
    if type(layer) is not nn.Linear or not _is_stock(layer):
        return None
    own = layer._parameters
    # A module's attribute takes a microsecond to find. Some tools set plain tensors instead.
    if (
        "weight" in own
        and "bias" in own
        and "weight" not in layer.__dict__
        and "bias" not in layer.__dict__
    ):
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def _are_ordinary(weight: Any, bias: Any) -> bool:
    return is_ordinary(weight) and (bias is None or is_ordinary(bias))


def is_stock_linear(layer: Any) -> bool:
    parameters = _parameters_of(layer)
    return parameters is not None and _are_ordinary(*parameters)


def _does_nothing(layer: Any) -> bool:
    if type(layer) is nn.Dropout:
        return (layer.p == 0 or not layer.training) and _is_stock(layer)
    return type(layer) is nn.Identity and _is_stock(layer)


def _span_at(layers: Sequence[Any], index: int) -> _Span | None:
    activation = _activation_at(layers, index + 1)
    first = _parameters_of(layers[index]) if activation else None
    if activation is None or first is None or not _is_stock(layers[index + 1]):
        return None
    for last in range(index + 2, len(layers)):
        # A Linear with an activation of its own starts the next span.
        if (second := _parameters_of(layers[last])) and _activation_at(layers, last + 1) is None:
            return activation, last + 1, first + second
        if not _does_nothing(layers[last]):
            break
    return activation, index + 2, first


def _plan(layers: Sequence[Any]) -> list[Any] | None:
    spans = [(index, _span_at(layers, index)) for index in range(len(layers))]
    return [(index, *span[:2]) for index, span in spans if span] or None


def _fits(x: torch.Tensor, width: int, weight: Any, bias: Any) -> bool:
    """Whether the layer takes rows of that width. If not, the error is PyTorch's to raise."""
    if not (_are_ordinary(weight, bias) and weight.ndim == 2 and weight.shape[1] == width):
        return False
    if not can_multiply(x, weight):
        return False
    return bias is None or (bias.shape == weight.shape[:1] and can_multiply(x, bias))
