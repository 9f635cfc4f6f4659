"""What the nodes of a graph from Dynamo mean. Each has a fake tensor or a symbol as its value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

_NAMESPACES = (operator, torch, torch.nn.functional)
_AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ipow")
# These never return a tensor that shares memory with its argument, unless it is the argument.
CASTS = ("to", "type_as", "float", "double", "half", "bfloat16")
_RESHAPES = ("view", "reshape", "contiguous", "flatten", "unflatten", "squeeze", "unsqueeze")


class Match(NamedTuple):
    """`function(*arguments)` computes the last of `nodes`, and takes the place of them all."""

    description: str
    nodes: Sequence[Node]
    function: Callable[..., Any]
    arguments: Sequence[Node | None]
    has_any_layout: bool = False
    """Whether the result's axes, and those of the last node, may lie in any order."""
    is_required: bool = False
    """Whether it is taken for more than its speed."""
    is_step: bool = True
    """Whether `function` adds steps to a segment's program. If not, it runs on tensors."""


def _spelling(node: Node) -> str:
    if node.op == "call_method":
        return "eq" if node.target == "__eq__" else str(node.target)
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name if any(getattr(each, name, None) is node.target for each in _NAMESPACES) else ""


def op_of(node: Node) -> str:
    """The name of the PyTorch op or Python operator, in its out-of-place form; else ""."""
    name = _spelling(node)
    return name[1:] if name in _AUGMENTED else name.removesuffix("_")


def writes(node: Node) -> bool:
    """Whether the node is an in-place op on its first argument."""
    name = _spelling(node)
    is_in_place = name.endswith("_") and node.target not in (operator.and_, operator.or_)
    if is_in_place or name in (*_AUGMENTED, "setitem") or node.kwargs.get("inplace"):
        return True
    # `inplace` may have been given by position.
    returns_argument = bool(node.args) and value_of(node) is value_of(node.args[0])
    return returns_argument and is_tensor(node) and name not in (*CASTS, "contiguous")


def value_of(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    """Whether it is a dense tensor, on a device that tenfuse has."""
    value = value_of(argument)
    return (
        type(value) is FakeTensor
        and value.device.type in ("cpu", "cuda")
        and value.layout == torch.strided
        and not value.is_nested
    )


def is_size(node: Node) -> bool:
    """Whether the node asks for sizes, or computes with them."""
    is_query = bool(op_of(node)) or node.target is getattr
    return is_query and isinstance(value_of(node), torch.SymInt | torch.Size)


def is_reshape(node: Node) -> bool:
    """Whether the tensor has the elements of the node's first argument, in their order."""
    if not (is_tensor(node) and node.args and is_tensor(node.args[0])) or writes(node):
        return False
    if op_of(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        return all(each is None or each is ... or each == slice(None) for each in index)
    return op_of(node) in _RESHAPES and value_of(node).dtype == value_of(node.args[0]).dtype


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they are equal in every call that the graph's guards let through."""
    return len(a) == len(b) and all(
        statically_known_true(m == n) for m, n in zip(a, b, strict=True)
    )


def hint_of(size: Any) -> int:
    """A size in the call that is being traced. Unlike `int`, this adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def axes_by_stride(x: torch.Tensor) -> list[int]:
    """The axes, the outermost in memory first. For a fake tensor this adds no guard."""
    strides = [hint_of(n) for n in x.stride()]
    return sorted(range(x.ndim), key=strides.__getitem__, reverse=True)


def are_aliases(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def simplify(graph: Graph) -> None:
    """Removes the nodes that use a tensor without computing anything from its elements."""
    sizes: dict[Any, Node] = {}
    for node in list(graph.nodes):
        value = value_of(node)
        if isinstance(value, torch.SymInt):
            first = sizes.setdefault(value.node.expr, node)
            if first is not node and node.op != "placeholder":
                node.replace_all_uses_with(first)
        elif _returns_its_argument(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in reversed(list(graph.nodes)):
        is_query = op_of(node) in ("size", "getitem") or node.target is getattr
        if is_query and not node.users and not isinstance(value_of(node), torch.Tensor):
            graph.erase_node(node)


def _returns_its_argument(node: Node) -> bool:
    if not node.args or not is_tensor(node.args[0]):
        return False
    if node.target is torch.nn.functional.dropout:
        given = dict(zip(("p", "training"), node.args[1:], strict=False)) | node.kwargs
        return bool(given.get("p") == 0) or given.get("training") is False
    return op_of(node) in CASTS and value_of(node) is value_of(node.args[0])
