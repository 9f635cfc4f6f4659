"""The backend's pattern for a projection that leads to a cross-entropy."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import Node

from tenfuse.torch._gemms import gemm_at
from tenfuse.torch._head import head_route, lazy_linear
from tenfuse.torch._nodes import CASTS, Match, op_of

_BEFORE_A_LOSS = (
    *CASTS,
    *("view", "reshape", "flatten", "contiguous", "getitem", "mul", "truediv", "tanh"),
)


def heads(node: Node) -> Iterator[Match]:
    """Its lazy logits see to the rest as they run."""
    if op_of(node) != "linear" or (gemm := gemm_at(node)) is None or gemm.result is not node:
        return
    reached = [node]
    for each in reached:
        reached += [
            user for user in each.users if op_of(user) in _BEFORE_A_LOSS and user not in reached
        ]
    users = [user for each in reached for user in each.users]
    if any(op_of(user) == "cross_entropy" for user in users) or (
        any(user.op == "output" for user in users) and _has_its_loss_to_come(gemm.weight)
    ):
        arguments = gemm.x, gemm.weight, gemm.bias
        yield Match("linear_cross_entropy", [node], lazy_linear, arguments, is_step=False)


def _has_its_loss_to_come(weight: Node) -> bool:
    """Whether the graph breaks in a model that has been given labels, and this is its head."""
    frame = InstructionTranslator.current_tx().output
    model = frame.local_scope.get("self")
    if not (frame.compile_subgraph_reason.graph_break and isinstance(model, nn.Module)):
        return False
    route, source = head_route(model), weight.meta.get("grapharg")
    if route is None or source is None or source.example is not route.head_of(model).weight:
        return False
    if route.labels not in frame.local_scope:
        return False
    # The graph itself may not have read them.
    install_guard(LocalSource(route.labels, is_input=True).make_guard(GuardBuilder.TYPE_MATCH))
    return isinstance(frame.local_scope[route.labels], Tensor)
