"""Compiles the GPU kernels of a graph's segments side by side, before its first run.

A kernel is compiled when it is first launched, which takes up to a second. So each kind of step is
taken once both ways, on a thread of its own and on zeros, and its results are dropped.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

import tenfuse as tn
from tenfuse.torch._guards import is_capturing, is_on_gpu
from tenfuse.torch._nodes import hint_of, is_tensor, value_of

Call = tuple[Callable[..., Sequence[Tensor]], Sequence[Node]]


class Rehearsals(dict[Hashable, Call]):
    """For each kind of step on a GPU, a segment of that step alone, and its arguments."""

    def add(self, node: Node, make: Callable[[], Call]) -> None:
        tensors = [each for each in node.all_input_nodes if is_tensor(each)]
        kind = node.meta.get("tenfuse", node.target), *map(_form, tensors)
        if is_on_gpu(value_of(node)) and kind not in self:
            self[kind] = make()


def compile_ahead(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Does nothing after its first call for a graph."""
    calls = [*module.meta.pop("rehearsals", {}).values()]
    # Once the main thread has ended, a pool takes no work.
    if len(calls) < 2 or not threading.main_thread().is_alive():
        return
    device = value_of(calls[0][1][0]).device
    if is_capturing(device):
        return
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    # These settings are each thread's own.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    has_gradients = torch.is_grad_enabled()

    def rehearse(function: Any, arguments: Sequence[Node]) -> None:
        with (
            # The run itself reports these, if they are its errors too.
            suppress(torch.OutOfMemoryError, tn.Error),
            torch.cuda.stream(stream),
            torch.set_grad_enabled(has_gradients),
            # Else every backward pass would queue for autograd's one thread per device.
            torch.autograd.set_multithreading_enabled(False),
        ):
            (result,) = function(*[_stand_in(each, given, has_gradients) for each in arguments])
            if result.requires_grad:
                result.backward(torch.zeros_like(result))

    with ThreadPoolExecutor(tn.get_num_threads()) as pool:
        list(pool.map(rehearse, *zip(*calls, strict=True)))


def _form(node: Any) -> tuple[Any, ...]:
    x = value_of(node)
    return tuple(map(hint_of, x.shape)), tuple(map(hint_of, x.stride())), x.dtype, x.requires_grad


def _stand_in(node: Any, given: dict[Node, Tensor], has_gradients: bool) -> Tensor:
    shape, strides, dtype, requires_grad = _form(node)
    if node in given:
        x = given[node].detach()
    else:
        x = torch.empty_strided(shape, strides, dtype=dtype, device=value_of(node).device)
        x.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return x.requires_grad_(requires_grad and has_gradients)
