"""Takes from attention a mask that the graph builds from numbers alone, and that is causal or full.

Under a compiler `transformers` spells out the mask that it otherwise leaves to `is_causal`, and no
kernel can skip the blocks that a tensor hides.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tenfuse.torch._nodes import are_aliases, is_tensor, op_of, value_of, writes
from tenfuse.torch._sdpa import THEIRS, split_call

# These draw no random number, and read no memory but their arguments'.
_REPEATABLE = frozenset(
    (
        *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu", "to", "bool"),
        *(
            "add",
            "sub",
            "diff",
            "cumsum",
            "eq",
            "ne",
            "le",
            "lt",
            "ge",
            "gt",
            "and",
            "or",
            "invert",
        ),
        *("getitem", "expand", "unsqueeze", "view", "reshape", "contiguous"),
    )
)


def fold_masks(graph: Graph) -> None:
    is_causal = functools.cache(_is_causal)
    for node in list(graph.nodes):
        if node.target is not THEIRS:
            continue
        (*operands, mask), options = split_call(node.args, node.kwargs)
        if not is_tensor(mask) or value_of(mask).dtype != torch.bool or options.get("is_causal"):
            continue
        sizes = [value_of(each).shape[-2] for each in operands[:2]]
        if all(type(n) is int for n in sizes) and (causal := is_causal(mask, *sizes)) is not None:
            node.args, node.kwargs = tuple(operands), options | {"is_causal": causal}
            for each in () if mask.users else reversed(_recipe(mask) or ()):
                if not each.users:
                    graph.erase_node(each)


def _recipe(mask: Node) -> list[Node] | None:
    """The nodes that make the mask, in the graph's order, if it is the same in every call."""
    nodes = [mask]
    for node in nodes:
        if op_of(node) not in _REPEATABLE:
            return None
        nodes += [each for each in node.all_input_nodes if each not in nodes]
    values = [value_of(node) for node in nodes if is_tensor(node)]
    for node in mask.graph.nodes:
        target = node.kwargs.get("out", node.args[0] if node.args and writes(node) else None)
        if is_tensor(target) and any(are_aliases(value_of(target), x) for x in values):
            return None
    return sorted(nodes)


def _is_causal(mask: Node, queries: int, keys: int) -> bool | None:
    """False for a mask that hides nothing, and None for one that has to stay."""
    if (nodes := _recipe(mask)) is None:
        return None
    values: dict[Node, Any] = {}
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        target: Any = node.target
        function = getattr(torch.Tensor, target) if node.op == "call_method" else target
        values[node] = function(*args, **kwargs)
    found = values[mask]
    if found.all():
        return False
    return True if (found == found.new_ones((queries, keys)).tril()).all() else None
