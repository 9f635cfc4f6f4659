"""The matcher's patterns for a linear layer with a low-rank adapter, and for the work after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from tenfuse import Epilogue
from tenfuse.torch._formulas import epilogue_of, is_elementwise
from tenfuse.torch._gemm_patterns import (
    gemm_of_result,
    is_like,
    prefixes,
    residual_after,
    rows_of,
)
from tenfuse.torch._gemms import Gemm, gemm_at
from tenfuse.torch._nodes import CASTS, Match, is_number, only_user, op_of, value_of
from tenfuse.torch._program import Value

_NAME = "linear with a LoRA update"


def loras(node: Node) -> Iterator[Match]:
    """`linear(x) + up(down(x)) * factor`, where the adapter may be wider than the layer."""
    if (base := gemm_at(node)) is None:
        return
    add: Any = only_user(base.result)
    if not _is_op(add, "add") or len(add.all_input_nodes) != 2:
        return
    (update,) = (each for each in add.all_input_nodes if each is not base.result)
    nodes, factor = [add], 1.0
    if _is_op(update, "mul") and (numbers := [*filter(is_number, update.args)]):
        nodes, factor, update = [update, add], numbers[0], update.all_input_nodes[0]
    up = gemm_of_result(update)
    down = up and gemm_of_result(up.x)
    if not up or not down or up.bias or down.bias or not _is_adapter(base, down, up):
        return
    if not is_like(add, base.result):
        cast: Any = only_user(add)
        if not _is_op(cast, *CASTS) or not is_like(cast, base.result):
            return
        nodes.append(cast)
    widening = [down.x] if down.x is not base.x and only_user(down.x) else []
    nodes = [*base.nodes, *widening, *down.nodes, *up.nodes, *nodes]
    dtype, adapter_dtype = value_of(base.result).dtype, value_of(up.result).dtype
    layouts = base.is_transposed, down.is_transposed, up.is_transposed

    def fused_lora(x: Value, w: Value, bias: Any, a: Value, b: Value, skip: Any = None) -> Value:
        w, a, b = map(rows_of, (w.to(dtype), a.to(adapter_dtype), b.to(adapter_dtype)), layouts)
        return x.to(dtype).then("lora", w, bias and bias.to(dtype), a, b, skip, number=factor)

    arguments = (base.x, base.weight, base.bias, down.weight, up.weight)
    if found := residual_after(nodes[-1]):
        description = f"{_NAME} and a residual"
        yield Match(description, (*nodes, found[0]), fused_lora, (*arguments, found[1]))
    yield Match(_NAME, nodes, fused_lora, arguments)


def _is_op(node: Any, *ops: str) -> bool:
    return node is not None and op_of(node) in ops and is_elementwise(node)


def _is_adapter(base: Gemm, down: Gemm, up: Gemm) -> bool:
    """Whether the two read the layer's own input, and work in a dtype that the native layer has."""
    x, dtype, own = value_of(base.x), value_of(base.result).dtype, value_of(up.result).dtype
    if down.x is not base.x and not (
        _is_op(down.x, *CASTS)
        and down.x.args[0] is base.x
        and torch.promote_types(x.dtype, value_of(down.x).dtype) == value_of(down.x).dtype
    ):
        return False
    return (
        (own == dtype or (x.dtype == dtype == torch.bfloat16 and own == torch.float32))
        and value_of(down.result).dtype == own
        and is_like(up.result, base.result, ignores_dtype=True)
    )


def lora_tails(node: Node) -> Iterator[Match]:
    """The elementwise work after an adapted layer, whose epilogue is taken, in one kernel."""
    if not node.meta.get("tenfuse", "").startswith(_NAME):
        return
    for steps, operands in prefixes([node]):
        epilogue = epilogue_of(steps, [node, *operands])
        # A map keeps all its operands for backward, which a sum would not.
        if epilogue and is_like(steps[-1], node) and op_of(steps[-1]) != "add":
            description = f"fused_map with {', '.join(map(op_of, steps))}"
            yield Match(description, steps, _map_call(epilogue), (node, *operands))


def _map_call(epilogue: Epilogue) -> Callable[..., Value]:
    def fused_map(x: Value, *others: Value) -> Value:
        inputs = None, None, x, *others
        return x._replace(number=x.program.add("fused", inputs, {"epilogue": epilogue}))

    return fused_map
