"""The matcher's pattern for dropout after a GEMM, which would otherwise end a segment.

PyTorch still draws the mask, at the same place in its sequence of random numbers, so that a seed
gives what it gave. The segment takes the mask as an input.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from tenfuse.torch._gemm_patterns import residual_after
from tenfuse.torch._gemms import gemm_at
from tenfuse.torch._guards import DTYPES
from tenfuse.torch._nodes import (
    Match,
    is_number,
    is_reshape,
    is_tensor,
    same_sizes,
    value_of,
    writes,
)
from tenfuse.torch._program import Value


def dropouts(node: Node) -> Iterator[Match]:
    if node.target is not torch.nn.functional.dropout or writes(node):
        return
    given: Any = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    x, p = given["input"], given.get("p", 0.5)
    if not (is_tensor(x) and is_number(p) and 0 < p < 1 and given.get("training", True) is True):
        return
    value = value_of(x)
    sizes = [_argument_for(size, node) for size in value.shape]
    if None in sizes or value.dtype not in DTYPES or not value.is_contiguous():
        return
    source = x
    while is_reshape(source):
        source = source.args[0]
    if not (source.meta.get("is_step") or gemm_at(source)):
        return

    with node.graph.inserting_before(node):
        mask = node.graph.call_function(_draw_mask, (sizes, value.dtype, value.device, p))
    mask.meta.update(node.meta, tenfuse="a mask", example_value=value.new_empty(value.shape).bool())

    def fused_dropout(x: Value, mask: Value, skip: Value | None = None) -> Value:
        return x.then("dropout", mask, skip, number=1 / (1 - p))

    if found := residual_after(node):
        yield Match("dropout with a residual", (node, found[0]), fused_dropout, (x, mask, found[1]))
    yield Match("dropout", [node], fused_dropout, (x, mask))
    node.graph.erase_node(mask)  # The matcher comes back only if it has taken neither.


def _argument_for(size: Any, node: Node) -> int | Node | None:
    """A number, or the graph's input that has that value."""
    if type(size) is int:
        return size
    inputs = node.graph.find_nodes(op="placeholder")
    sizes = [each for each in inputs if isinstance(value_of(each), torch.SymInt)]
    return next((each for each in sizes if same_sizes([value_of(each)], [size])), None)


def _draw_mask(
    shape: list[int], dtype: torch.dtype, device: torch.device, p: float
) -> torch.Tensor:
    """True where `dropout` would keep an element of such a tensor."""
    if device.type == "cpu":
        return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - p)
    return torch.native_dropout(torch.empty(shape, dtype=dtype, device=device), p, True)[1]
