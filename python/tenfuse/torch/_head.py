"""The route of a model that is given labels: its last projection waits for the cross-entropy."""

from __future__ import annotations

import inspect
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tenfuse.torch._checkpoints import agreed
from tenfuse.torch._guards import (
    can_multiply,
    is_ordinary,
    is_small,
    is_waiting_for_a_loss,
    is_watched,
    recording_state,
)
from tenfuse.torch._logits import Head
from tenfuse.torch._loss_ahead import start_compiling
from tenfuse.torch._sequential import is_stock_linear
from tenfuse.torch._takeover import Route, own_class

# These decide what is tried, never what is fused.
_LABELS = ("labels", "label", "targets", "target", "y")


def can_wait(x: Any, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the projection is worth putting off, and PyTorch would raise no error for it."""
    tensors = [each for each in (x, weight, bias) if each is not None]
    return (
        torch.is_grad_enabled()
        and all(is_ordinary(each) and can_multiply(x, each) for each in tensors)
        and any(each.requires_grad for each in tensors)
        and x.ndim >= 2
        and weight.ndim == 2
        and weight.shape[0] > weight.shape[1] == x.shape[-1]
        and (bias is None or bias.shape == weight.shape[:1])
        and not is_small(x, x.shape[:-1].numel() * weight.shape[0])
    )


def lazy_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (
        Head(x, weight, bias).logits() if can_wait(x, weight, bias) else F.linear(x, weight, bias)
    )


def head_route(model: nn.Module) -> HeadRoute | None:
    """A route, if the model takes labels and has a projection onto an embedding's words."""
    forward = own_class(model).forward
    if not (model._modules and inspect.isfunction(forward)):
        return None
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    place = next((i for i, each in enumerate(parameters) if each.name in _LABELS), None)
    if place is None:
        return None
    sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    heads = [
        path
        for path, each in model.named_modules()
        if type(each) is nn.Linear and each.in_features < each.out_features in sizes
    ]
    return HeadRoute(heads[-1], parameters[place].name, place) if heads else None


class HeadRoute(Route):
    def __init__(self, path: str, labels: str, place: int) -> None:
        self.path, self.labels, self.place = path, labels, place
        self.finding = "not tried: it has not been called with labels and gradients"
        self.has_run = False

    def head_of(self, model: nn.Module) -> Any:
        layer: Any = model
        for name in self.path.split("."):
            layer = None if layer is None else layer._modules.get(name)
        return layer

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(module, *args, **kwargs)
        labels = args[self.place] if len(args) > self.place else kwargs.get(self.labels)
        if labels is None:
            return forward(module, *args, **kwargs)
        if not (is_stock := is_stock_linear(layer := self.head_of(module))):
            self.finding = (
                "its loss is tried by the model around it"
                if layer is not None and is_waiting_for_a_loss(layer)
                else f"left {self.path}: it has a hook, or is no longer a plain nn.Linear"
            )
        if not agreed(self, (is_stock and not is_watched()) or None):
            return forward(module, *args, **kwargs)
        call = _Call(None if self.has_run else start_compiling(layer, labels))
        self.has_run = True
        # Hooks for the time of the call leave the head's class, which other tools look up, alone.
        with layer.register_forward_pre_hook(call.before), layer.register_forward_hook(call.after):
            try:
                result = forward(module, *args, **kwargs)
            finally:
                call.wait_for_kernels()
        self.finding = f"left {self.path}: its result is small, or is not only a cross_entropy's"
        for head in call.heads:
            if head.has_fused_loss:
                self.finding = f"fused {self.path}: linear_cross_entropy"
            else:
                head.compute()
        return result

    def describe(self, module: nn.Module) -> list[str]:
        return [self.finding]


class _Call:
    """Gives the head no rows to work on, then puts lazy logits in the place of its result."""

    def __init__(self, compiling: threading.Thread | None) -> None:
        self.compiling = compiling
        # A checkpoint that begins inside the model would recompute without these hooks.
        self.state = threading.get_ident(), recording_state()
        self.heads: list[Head] = []
        self.is_waiting = False

    def wait_for_kernels(self) -> None:
        if self.compiling:
            self.compiling.join()

    def before(self, layer: Any, args: Any) -> Any:
        if torch.compiler.is_compiling() or self.state != (
            threading.get_ident(),
            recording_state(),
        ):
            return None
        if len(args) != 1 or is_watched() or not can_wait(args[0], layer.weight, layer.bias):
            return None
        self.wait_for_kernels()  # The loss then has the memory that the thread had.
        self.heads.append(Head(args[0], layer.weight, layer.bias))
        self.is_waiting = True
        return args[0].detach()[:0]

    def after(self, layer: Any, args: Any, result: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or threading.get_ident() != self.state[0]
            or not self.is_waiting
        ):
            return None
        self.is_waiting = False
        return self.heads[-1].logits()
