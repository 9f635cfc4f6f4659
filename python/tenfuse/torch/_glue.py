"""The nodes between fused calls as steps of a segment: bare GEMMs, views, casts, sums, products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tenfuse.torch._formulas import is_elementwise
from tenfuse.torch._gemm_patterns import dense, rows_of
from tenfuse.torch._gemms import bare_gemm_at
from tenfuse.torch._guards import MOST_AXES, is_hopper
from tenfuse.torch._nodes import (
    CASTS,
    hint_of,
    is_number,
    is_reshape,
    is_tensor,
    op_of,
    same_sizes,
    value_of,
    writes,
)
from tenfuse.torch._program import Value


class Lowering(NamedTuple):
    """`function` takes the value of each argument, and gives the node's."""

    function: Callable[..., Any]
    arguments: Sequence[Node | None]


def gemm_lowering(node: Node) -> Lowering | None:
    """On a GPU other than Hopper, cuBLAS has the faster bare GEMM."""
    gemm, result = bare_gemm_at(node), value_of(node)
    if gemm is None or (result.is_cuda and not is_hopper(result.device)):
        return None
    dtype, is_transposed = result.dtype, gemm.is_transposed

    def bare_linear(x: Value, weight: Value, bias: Value | None) -> Value:
        return dense("linear", "none", dtype, (x, rows_of(weight, is_transposed), bias), None)

    return Lowering(bare_linear, (gemm.x, gemm.weight, gemm.bias))


def glue_lowering(node: Node, members: Collection[Node]) -> Lowering | None:
    """For a node that continues the segment which `members` have begun."""
    op, result = op_of(node), value_of(node)
    if not op or not node.args or not isinstance(source := node.args[0], Node):
        return _arithmetic(node) if op else None
    if op == "getitem" and source in members and isinstance(value_of(source), tuple | list):
        index = node.args[1]
        return Lowering(operator.itemgetter(index), [source]) if type(index) is int else None
    if source not in members or not is_tensor(source):
        return _arithmetic(node)
    if op in ("split", "chunk"):
        return _split(node, source)
    if not is_tensor(node) or result.ndim > MOST_AXES or writes(node):
        return None
    if op in ("transpose", "permute", "t"):
        return _permutation(node, source)
    return _reshape(node, source, members) if is_reshape(node) else _arithmetic(node)


def _arithmetic(node: Node) -> Lowering | None:
    op, operands = op_of(node), node.all_input_nodes
    if op not in ("add", "mul", *CASTS) or not is_elementwise(node) or writes(node):
        return None
    dtype = value_of(node).dtype
    if not all(value_of(each).is_floating_point() and value_of(each).ndim for each in operands):
        return None
    if op in CASTS:
        return Lowering(lambda x: x.to(dtype), operands)
    if node.kwargs or all(value_of(each).dtype != dtype for each in operands):
        return None
    ndim = value_of(node).ndim
    if factors := [each for each in node.args if is_number(each)]:
        factor = factors[0]
        return Lowering(lambda x: x.then("scale", number=factor), operands) if op == "mul" else None
    terms: Any = node.args
    return Lowering(lambda a, b: a.then(op, b)._replace(dtype=dtype, ndim=ndim), terms)


def _permutation(node: Node, source: Node) -> Lowering | None:
    ndim, given = value_of(source).ndim, node.args[1:]
    axes: Any = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    if node.kwargs or ndim == 0 or any(type(axis) is not int for axis in axes):
        return None
    order = [axis % ndim for axis in axes]
    if op_of(node) != "permute":
        first, second = order or (0, ndim - 1)
        order = list(range(ndim))
        order[first], order[second] = second, first
    return Lowering(lambda x: x.permute(order), [source])


def _split(node: Node, source: Node) -> Lowering | None:
    given: Any = dict(zip(("size", "dim"), node.args[1:], strict=False)) | node.kwargs
    axis = given.get("dim", 0)
    if type(axis) is not int:
        return None
    sizes = [piece.shape[axis] for piece in value_of(node)]
    if not all(type(size) is int and size > 0 for size in sizes):
        return None
    return Lowering(lambda x: x.split(axis, sizes), [source])


def _reshape(node: Node, source: Node, members: Collection[Node]) -> Lowering | None:
    """A size that varies from call to call is read from an earlier value, or is all the rest."""
    shape = value_of(node).shape
    if math.prod(map(hint_of, shape)) == 0:
        return None
    places = {
        i: _axis_of_size(n, source, members) for i, n in enumerate(shape) if type(n) is not int
    }
    if [*places.values()].count(None) > 1:
        return None
    found = {i: place for i, place in places.items() if place}

    def reshaped(x: Value, *owners: Value) -> Value:
        sizes: list[Any] = [-1 if i in places else size for i, size in enumerate(shape)]
        for (i, (_, axis)), owner in zip(found.items(), owners, strict=True):
            sizes[i] = owner, axis
        return x.reshape(sizes)

    return Lowering(reshaped, [source, *[owner for owner, _ in found.values()]])


def _axis_of_size(
    size: torch.SymInt, source: Node, members: Collection[Node]
) -> tuple[Node, int] | None:
    reached = [source]
    for node in reached:
        for axis, own in enumerate(value_of(node).shape if is_tensor(node) else ()):
            if same_sizes([own], [size]):
                return node, axis
        if node in members:
            reached += [each for each in node.all_input_nodes if each not in reached]
    return None
