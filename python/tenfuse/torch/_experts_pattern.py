"""Finds the calls of a mixture's experts in one of Dynamo's graphs.

`transformers` promises that each of its implementations computes the same, so the nodes are known
by the module that they come from. Dynamo guards on all the settings that the module's code read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import Graph, Node

from tenfuse import Epilogue
from tenfuse.torch._experts_route import ExpertsRoute, is_experts_class
from tenfuse.torch._functional import _autocast_dtype
from tenfuse.torch._guards import AUTOCAST_DTYPES, can_multiply, has_global_hooks, is_intercepted
from tenfuse.torch._nodes import Match, is_tensor, same_sizes, value_of
from tenfuse.torch._program import Value
from tenfuse.torch._takeover import route_of

_WEIGHTS = ("gate_up_proj", "down_proj")


def experts_in(graph: Graph) -> Iterator[Match]:
    calls: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
            if node.op.startswith("call_") and is_experts_class(kind):
                calls[key, path].append(node)
    for (_, path), nodes in calls.items():
        module = _module_at(path)
        if _is_whole_and_stock(module) and (match := _matched(module, nodes)):
            yield match


def _module_at(path: str) -> Any:
    """`path` is Dynamo's own expression, over the variables of the frame that it is compiling."""
    frame = InstructionTranslator.current_tx().output
    # It spells a list's entry as an attribute.
    path = re.sub(r"\.(\d+)\b", r"._modules['\1']", path)
    try:
        return eval(path, {"L": frame.local_scope, "G": frame.global_scope})
    except (NameError, AttributeError, LookupError, SyntaxError):
        return None


def _is_whole_and_stock(module: Any) -> bool:
    """Dynamo counts a hook's nodes, and a parametrization's, among the module's own."""
    kind = type(module)
    if not is_experts_class(kind) or kind.__call__ is not nn.Module.__call__:
        return False
    if is_intercepted(module) or has_global_hooks():
        return False
    if any(name not in module._parameters or hasattr(kind, name) for name in _WEIGHTS):
        return False
    # The module's own loop breaks the graph, which may then hold a part of it.
    has_loop = module.config._experts_implementation in (None, "eager") and not route_of(module)
    return not has_loop and ExpertsRoute(module).obstacle(module) is None


def _is_under_its_graphs_autocast(node: Node) -> bool:
    """If not, the setting is that of the compiler's thread."""
    names = [getattr(each.target, "__name__", "") for each in node.graph.nodes if each < node]
    return names.count("_enter_autocast") != names.count("_exit_autocast")


def _matched(module: Any, nodes: list[Node]) -> Match | None:
    members = set(nodes)
    results = [node for node in nodes if not members.issuperset(node.users)]
    read = {each for node in nodes for each in node.all_input_nodes} - members
    tensors = [each for each in read if isinstance(value_of(each), Tensor)]
    if results != nodes[-1:] or len(tensors) != 5 or not all(map(is_tensor, (*tensors, *results))):
        return None

    def only(shape: Any, is_floating: bool = True) -> Any:
        found = [
            each
            for each in tensors
            if same_sizes(value_of(each).shape, shape)
            and value_of(each).is_floating_point() == is_floating
        ]
        return found[0] if len(found) == 1 else None

    routing = [value_of(each).shape for each in tensors if not value_of(each).is_floating_point()]
    if len(routing) != 1 or len(routing[0]) != 2:
        return None
    x, ids, shares = only(value_of(nodes[-1]).shape), only(routing[0], False), only(routing[0])
    weights = only(module.gate_up_proj.shape), only(module.down_proj.shape)
    if {x, ids, shares, *weights} != set(tensors):
        return None
    if not all(can_multiply(value_of(x), value_of(each)) for each in weights):
        return None
    if _is_under_its_graphs_autocast(nodes[0]):
        return None
    activation, is_transposed = Epilogue(module.act_fn, 1), module.is_transposed
    dtype = value_of(x).dtype
    if dtype in AUTOCAST_DTYPES:
        dtype = _autocast_dtype(value_of(x)) or dtype

    def fused_moe(x: Value, ids: Value, shares: Value, *weights: Value) -> Value:
        gate_up, down = (w.to(dtype).mT if is_transposed else w.to(dtype) for w in weights)
        operands = *gate_up.split(1), down, ids, shares
        return x.to(dtype).then("moe", *operands, activation=activation).to(x.dtype)

    return Match("moe", nodes, fused_moe, (x, ids, shares, *weights))
