"""Finds what tenfuse fuses in one of Dynamo's graphs, by what the nodes compute, and rewrites it.

A pattern is a function from a node to the matches that start there, the best first. `_is_safe` has
what they all need, so a pattern for another kernel only has to recognise its arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tenfuse.torch._dropout_pattern import dropouts
from tenfuse.torch._experts_pattern import experts_in
from tenfuse.torch._formulas import is_elementwise
from tenfuse.torch._gemm_patterns import mlps, tails
from tenfuse.torch._gemms import GEMM_OPS
from tenfuse.torch._guards import is_ordinary, is_small
from tenfuse.torch._head_pattern import heads
from tenfuse.torch._kernels_ahead import Rehearsals
from tenfuse.torch._lora_pattern import lora_tails, loras
from tenfuse.torch._masks import fold_masks
from tenfuse.torch._nodes import (
    CASTS,
    Match,
    are_aliases,
    is_size,
    is_tensor,
    only_user,
    op_of,
    simplify,
    value_of,
    writes,
)
from tenfuse.torch._partition import join_segments
from tenfuse.torch._row_patterns import called_norms, layer_norms, rms_norms, ropes
from tenfuse.torch._sdpa import attentions

# Beside the elementwise ones, the ops that a GEMM may be moved past.
_PURE = (
    *GEMM_OPS,
    *CASTS,
    *("view", "reshape", "transpose", "permute", "unsqueeze", "expand", "contiguous", "t"),
    *("chunk", "split", "getitem", "size", "dropout", "layer_norm", "cat", "mean"),
)
# The tails come last, since one would take the first ops of another pattern.
_PATTERNS = (
    *(rms_norms, called_norms, layer_norms, ropes, attentions, loras, mlps),
    *(tails, lora_tails, dropouts),
)


def fuse_graph(module: GraphModule, inputs: Sequence[Any], loss: bool = False) -> list[str]:
    """Rewrites the graph in place, and returns a description of each fused call."""
    graph, rehearsals = module.graph, module.meta.setdefault("rehearsals", Rehearsals())
    if any(isinstance(x, Tensor) and not is_ordinary(x) for x in inputs):
        return []
    if any(map(_starts_a_transform, graph.nodes)):
        return []
    found = []
    for experts in filter(_pays, experts_in(graph)):
        _replace(experts)
        found.append(experts.description)
    simplify(graph)
    fold_masks(graph)
    has_steps = False
    for pattern in (heads, *_PATTERNS) if loss else _PATTERNS:
        for node in list(graph.nodes):
            matches = () if node._erased else pattern(node)
            paying = (each for each in matches if (has_steps and each.is_step) or _pays(each))
            if match := next(filter(_is_safe, paying), None):
                _replace(match)
                found.append(match.description)
                # Beside others in a segment, a small step costs the host less than PyTorch's ops.
                has_steps |= match.is_step and not match.is_required
    join_segments(graph, _is_pure, rehearsals)
    for node in graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            body = getattr(module, node.args[0].target)
            if "_checkpoint_context_fn" not in body.meta:  # A policy names PyTorch's own ops.
                found += fuse_graph(body, ())
    module.recompile()
    return found


def _starts_a_transform(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return name.endswith(("_increment_nesting", "_enter_dual_level"))


def _pays(match: Match) -> bool:
    values = [value_of(node) for node in (match.arguments[0], *match.nodes) if is_tensor(node)]
    return match.is_required or not all(
        statically_known_true(is_small(x, math.prod(x.shape))) for x in values
    )


def _is_safe(match: Match) -> bool:
    """Whether nothing else in the graph could tell the fused call from the nodes."""
    members, last = set(match.nodes), match.nodes[-1]
    if not (match.has_any_layout or value_of(last).is_contiguous()):
        return False
    if members & set(match.arguments):
        return False
    for node in members:
        if node is not last and not members.issuperset(node.users):
            return False
        if writes(node) and not (node.args[0] in members and only_user(node.args[0])):  # type: ignore[arg-type]
            return False
    node = min(members)
    while node is not last:
        if node not in members and not _is_pure(node):
            return False
        node = node.next
    # A fused call may save other tensors for backward than PyTorch's ops would.
    saved = [value_of(each) for each in (last, *match.arguments) if each is not None]
    while (node := node.next).op != "output":
        if writes(node) and node.args and is_tensor(node.args[0]):
            target = value_of(node.args[0])
            if any(are_aliases(target, each) for each in saved):
                return False
    return True


def _is_pure(node: Node) -> bool:
    """Whether the node changes no tensor, and no mode such as autocast."""
    if node.op in ("placeholder", "get_attr") or "tenfuse" in node.meta:
        return True
    if node.target in (getattr, torch.ops.aten.numpy_T):
        return True
    if writes(node) or "out" in node.kwargs:
        return False
    return is_size(node) or op_of(node) in _PURE or is_elementwise(node)


def _replace(match: Match) -> None:
    last = match.nodes[-1]
    with last.graph.inserting_after(last):
        fused = last.graph.call_function(match.function, tuple(match.arguments))
    fused.meta.update(last.meta, tenfuse=match.description, is_step=match.is_step)
    last.replace_all_uses_with(fused)
    for node in sorted(set(match.nodes), reverse=True):
        last.graph.erase_node(node)
