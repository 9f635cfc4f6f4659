"""Joins a graph's fused calls, and what lies between them, into segments.

A segment grows in the graph's order. It ends before an op that only PyTorch has and that reads one
of its values, before one that changes a tensor or a mode, and with the model's layer.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from tenfuse.torch._glue import Lowering, gemm_lowering, glue_lowering
from tenfuse.torch._kernels_ahead import Rehearsals
from tenfuse.torch._nodes import are_aliases, axes_by_stride, is_size, op_of, value_of
from tenfuse.torch._program import Program
from tenfuse.torch._segment import call_of

_NUMBERED = re.compile(r"\d+('?\])?$")


def join_segments(graph: Graph, is_pure: Callable[[Node], bool], rehearsals: Rehearsals) -> None:
    layers, run = _layers_of(graph), _Run(rehearsals)
    for node in list(graph.nodes):
        is_elsewhere = bool(run.members) and layers.get(node, run.layer) != run.layer
        if is_elsewhere or any(_is_exposed(x) for x in node.all_input_nodes if x in run.members):
            run.end_before(node)
        follows = any(each in run.nodes for each in node.all_input_nodes)
        if node.meta.get("is_step"):
            call: Any = node.target, node.args
            lowering: Lowering | None = Lowering(*call)
        else:
            lowering = gemm_lowering(node) or (
                glue_lowering(node, run.members) if follows else None
            )
        if lowering:
            run.members[node], run.layer = lowering, layers.get(node, run.layer)
            run.nodes[node] = None
        elif follows and is_size(node):
            run.nodes[node] = None
        elif follows or not is_pure(node):
            run.end_before(node)


def _layers_of(graph: Graph) -> dict[Node, str]:
    """For each call, the outermost numbered module that it is in and that has children, or ""."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    stacks = [[path for path, _ in x.meta.get("nn_module_stack", {}).values()] for x in calls]
    layers = {path for stack in stacks for path in stack[:-1] if _NUMBERED.search(path)}
    return {
        node: next((path for path in stack if path in layers), "")
        for node, stack in zip(calls, stacks, strict=True)
    }


def _is_exposed(node: Node) -> bool:
    """Whether other code may ask for the value's gradient, which must then be the whole of it."""
    value = value_of(node)
    return getattr(value, "requires_grad", False) and any(
        op_of(user) in ("retain_grad", "register_hook")
        or not (op_of(user) or is_size(user) or "tenfuse" in user.meta)
        or (value_of(user) is value and _is_exposed(user))
        for user in node.users
    )


def _is_view(node: Node) -> bool:
    values, sources = (tree_leaves(value_of(each)) for each in (node, node.all_input_nodes[0]))
    return "tenfuse" not in node.meta and are_aliases(values[0], sources[0])


class _Run:
    """The nodes that have been gathered since the last segment ended."""

    def __init__(self, rehearsals: Rehearsals) -> None:
        self.rehearsals = rehearsals
        self.members: dict[Node, Lowering] = {}
        self.nodes: dict[Node, None] = {}
        """The members, and the nodes that compute sizes from theirs."""
        self.layer = ""

    def end_before(self, end: Node) -> None:
        """A view that others read stays PyTorch's, of an output: its tape must know of it."""
        groups = [x for x in self._connected() if any("tenfuse" in node.meta for node in x)]
        replaced = {node for group in groups for node in group if not _is_view(node)}
        joined = {node for group in groups for node in group}
        for node in reversed(self.nodes):
            if (node in joined or node not in self.members) and replaced.issuperset(node.users):
                replaced.add(node)
        for group in groups:
            read = [node for node in group if not replaced.issuperset(node.users)]
            self._replace(group, [node for node in read if node in replaced], end, replaced)
        for node in self.nodes:
            if groups and node not in replaced:
                end.prepend(node)
        for node in reversed(self.nodes):
            if node in replaced:
                node.graph.erase_node(node)
        self.members, self.nodes = {}, {}

    def _connected(self) -> Iterator[list[Node]]:
        """Results that share no step can then be differentiated one after the other."""
        groups: list[set[Node]] = []
        for node, (_, arguments) in self.members.items():
            touched = [group for group in groups if not group.isdisjoint(arguments)]
            groups = [group for group in groups if group not in touched]
            groups.append({node}.union(*touched))
        return ([node for node in self.members if node in group] for group in groups)

    def _replace(
        self, group: list[Node], outputs: list[Node], end: Node, replaced: set[Node]
    ) -> None:
        lowerings = {node: self.members[node] for node in group}
        for node in group:
            if not _is_view(node):
                self.rehearsals.add(node, partial(_lowered, {node: lowerings[node]}, [node]))
        if not outputs:
            return
        function, inputs = _lowered(lowerings, outputs)
        with end.graph.inserting_before(end):
            call = end.graph.call_function(function, tuple(inputs))
            for index, node in enumerate(outputs):
                result = end.graph.call_function(operator.getitem, (call, index))
                result.meta.update(node.meta)
                node.replace_all_uses_with(result, lambda user: user not in replaced)


def _lowered(
    lowerings: dict[Node, Lowering], outputs: Sequence[Node]
) -> tuple[Callable[..., Sequence[Tensor]], list[Node]]:
    """The function that computes the outputs, and its arguments."""
    needed = dict.fromkeys(outputs)
    for node in reversed(lowerings):
        if node in needed:
            needed |= dict.fromkeys(filter(None, lowerings[node].arguments))
    steps = {node: lowering for node, lowering in lowerings.items() if node in needed}
    read = [each for _, arguments in steps.values() for each in arguments if each]
    inputs = [*dict.fromkeys(each for each in read if each not in steps)]
    program = Program([value_of(each) for each in inputs])
    values: dict[Any, Any] = {None: None, **dict(zip(inputs, program.inputs, strict=True))}
    for node, (function, arguments) in steps.items():
        values[node] = function(*[values[each] for each in arguments])
    for node in outputs:
        program.add_output(values[node], axes_by_stride(value_of(node)))
    return call_of(program), inputs
