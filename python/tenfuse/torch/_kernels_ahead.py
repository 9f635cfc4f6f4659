"""Compiles the GPU kernels of a graph's fused calls side by side, before its first run.

A kernel is compiled when it is first launched, which takes up to a second. So each fused call is
made once both ways, on a thread of its own and on zeros, and its results are dropped.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

import tenfuse as tn
from tenfuse.torch._guards import is_on_gpu
from tenfuse.torch._nodes import hint_of, value_of


def compile_ahead(graph: Graph, inputs: Sequence[Any]) -> None:
    calls = [node for node in graph.nodes if "tenfuse" in node.meta and is_on_gpu(value_of(node))]
    # Once the main thread has ended, a pool takes no work.
    if len(calls) < 2 or not threading.main_thread().is_alive():
        return
    device = value_of(calls[0]).device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    # These settings are each thread's own.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    has_gradients = torch.is_grad_enabled()

    def rehearse(node: Node) -> None:
        with (
            # The run itself reports these, if they are its errors too.
            suppress(torch.OutOfMemoryError, tn.Error),
            torch.cuda.stream(stream),
            torch.set_grad_enabled(has_gradients),
            # Else every backward pass would queue for autograd's one thread per device.
            torch.autograd.set_multithreading_enabled(False),
        ):
            arguments = [each and _stand_in(each, given, has_gradients) for each in node.args]
            with torch.autocast(device.type, *autocast, cache_enabled=False):
                result = node.target(*arguments)  # type: ignore[operator]
            if result.requires_grad:
                result.backward(torch.zeros_like(result))

    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices), ThreadPoolExecutor(tn.get_num_threads()) as pool:
        list(pool.map(rehearse, {_kind_of(node): node for node in calls}.values()))


def _form(node: Any) -> tuple[Any, ...]:
    x = value_of(node)
    return tuple(map(hint_of, x.shape)), tuple(map(hint_of, x.stride())), x.dtype, x.requires_grad


def _kind_of(call: Node) -> tuple[Any, ...]:
    return call.meta["tenfuse"], *[each and _form(each) for each in call.args]


def _stand_in(node: Any, given: dict[Node, Tensor], has_gradients: bool) -> Tensor:
    shape, strides, dtype, requires_grad = _form(node)
    if node in given:
        x = given[node].detach()
    else:
        x = torch.empty_strided(shape, strides, dtype=dtype, device=value_of(node).device)
        x.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return x.requires_grad_(requires_grad and has_gradients)
