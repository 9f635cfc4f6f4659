"""The ways in which a graph may spell `x @ weight.T + bias`."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from tenfuse.torch._guards import can_multiply
from tenfuse.torch._nodes import is_tensor, only_user, op_of, same_sizes, value_of, writes

GEMM_OPS = ("linear", "addmm", "matmul", "mm")
_RESHAPES = ("view", "reshape")


class Gemm(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool
    """Whether the weight is stored as [K, N]."""
    nodes: tuple[Node, ...]
    """All that it is made of. The last is its result."""

    @property
    def result(self) -> Node:
        return self.nodes[-1]


def gemm_at(node: Node) -> Gemm | None:
    """The GEMM that the node computes, with the reshapes that only flatten its rows for it."""
    gemm = bare_gemm_at(node)
    return gemm and _unflattened(gemm)


def bare_gemm_at(node: Node) -> Gemm | None:
    op = op_of(node)
    given: list[Any] = list(node.args)
    if op not in GEMM_OPS or set(node.kwargs) - {"bias"} or not is_tensor(node):
        return None
    if op == "addmm":
        given = [*given[1:], *given[:1]]
    elif len(given) == 2:
        given.append(node.kwargs.get("bias"))
    if len(given) != 3 or writes(node):
        return None
    x, weight, bias = given
    if not all(map(is_tensor, (x, weight) if bias is None else given)):
        return None
    rows, matrix, result = value_of(x), value_of(weight), value_of(node)
    if rows.ndim < 2 or matrix.ndim != 2 or not can_multiply(rows, matrix):
        return None
    if bias is not None and not (
        same_sizes(value_of(bias).shape, result.shape[-1:]) and can_multiply(rows, value_of(bias))
    ):
        return None
    return Gemm(x, weight, bias, op != "linear", (node,))


def _unflattened(gemm: Gemm) -> Gemm:
    before, after = gemm.x, only_user(gemm.result)
    if (
        after is None
        or only_user(before) is None
        or not (_keeps_rows(before) and _keeps_rows(after))
    ):
        return gemm
    source: Any = before.args[0]
    if not same_sizes(value_of(source).shape[:-1], value_of(after).shape[:-1]):
        return gemm
    return gemm._replace(x=source, nodes=(before, gemm.result, after))


def _keeps_rows(node: Node) -> bool:
    if op_of(node) not in _RESHAPES or not (node.args and is_tensor(node.args[0])):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return (
        before.dtype == after.dtype
        and min(before.ndim, after.ndim) >= 2
        and same_sizes(before.shape[-1:], after.shape[-1:])
    )
