"""The matcher's patterns that start at a GEMM: its elementwise tail, and MLPs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from tenfuse import Epilogue
from tenfuse.torch._formulas import activation_in, epilogue_of, is_elementwise
from tenfuse.torch._gemms import Gemm, gemm_at
from tenfuse.torch._nodes import Match, only_user, op_of, same_sizes, value_of
from tenfuse.torch._program import Value

Activation = str | Epilogue

_LONGEST_TAIL = 24


def _steps_after(sources: Sequence[Node]) -> list[Node]:
    """The elementwise nodes of the sources' shape that follow from them, in the graph's order."""
    shape, reached = value_of(sources[0]).shape, list(sources)
    for node in reached:
        for user in node.users:
            is_new = user not in reached and len(reached) < _LONGEST_TAIL
            if is_new and is_elementwise(user) and same_sizes(value_of(user).shape, shape):
                reached.append(user)
    return sorted(reached[len(sources) :])


def prefixes(sources: Sequence[Node]) -> Iterator[tuple[list[Node], list[Node]]]:
    """Each run of steps after the sources, the longest first, and the other tensors it reads."""
    steps = _steps_after(sources)
    while steps:
        read = dict.fromkeys(each for step in steps for each in step.all_input_nodes)
        yield steps, [each for each in read if each not in (*sources, *steps)]
        steps = steps[:-1]


def is_like(node: Node, other: Node, ignores_dtype: bool = False) -> bool:
    a, b = value_of(node), value_of(other)
    return (ignores_dtype or a.dtype == b.dtype) and same_sizes(a.shape, b.shape)


def rows_of(weight: Value, is_transposed: bool) -> Value:
    """A weight as [N, K]."""
    return weight.mT if is_transposed else weight


def dense(
    name: str, activation: Activation, dtype: torch.dtype, inputs: Sequence[Any], skip: Value | None
) -> Value:
    """A step whose GEMMs work in `dtype`, which under autocast may not be that of the inputs."""
    x, *parameters = (each and each.to(dtype) for each in inputs)
    result: Value = x.then(name, *parameters, skip, activation=activation)
    return result


def tails(node: Node) -> Iterator[Match]:
    """A GEMM, and the elementwise work after it."""
    if (gemm := gemm_at(node)) is None:
        return
    for steps, operands in prefixes([gemm.result]):
        if not value_of(steps[-1]).is_floating_point():
            continue
        if match := _named_tail(gemm, steps, operands) or _any_tail(gemm, steps, operands):
            yield match


def _named_tail(gemm: Gemm, steps: list[Node], operands: list[Node]) -> Match | None:
    if not all(is_like(each, gemm.result) for each in (steps[-1], *operands)):
        return None
    activation = activation_in(steps, [gemm.result, *operands], "f(a) + b" if operands else "f(a)")
    if activation is None:
        return None
    dtype, is_transposed = value_of(gemm.result).dtype, gemm.is_transposed

    def fused_linear(x: Value, weight: Value, bias: Any, skip: Any = None) -> Value:
        return dense("linear", activation, dtype, (x, rows_of(weight, is_transposed), bias), skip)

    arguments = (gemm.x, gemm.weight, gemm.bias, *operands)
    description = _described("linear", activation, bool(operands))
    return Match(description, (*gemm.nodes, *steps), fused_linear, arguments)


def _any_tail(gemm: Gemm, steps: list[Node], operands: list[Node]) -> Match | None:
    epilogue = epilogue_of(steps, [gemm.result, *operands], has_bias=gemm.bias is not None)
    if epilogue is None:
        return None
    dtype, is_transposed = value_of(gemm.result).dtype, gemm.is_transposed
    result_dtype = value_of(steps[-1]).dtype

    def fused_tail(x: Value, weight: Value, *others: Value) -> Value:
        columns = rows_of(weight.to(dtype), not is_transposed)
        result = x.to(dtype).then("fused", columns, *others, epilogue=epilogue)
        return result._replace(dtype=result_dtype)

    arguments = (gemm.x, gemm.weight, *operands, *([gemm.bias] if gemm.bias else []))
    description = f"fused_matmul with {', '.join(map(op_of, steps))}"
    return Match(description, (*gemm.nodes, *steps), fused_tail, arguments)


def mlps(node: Node) -> Iterator[Match]:
    """Two GEMMs around an activation, or three around a gate."""
    if (first := gemm_at(node)) is None:
        return
    for steps, operands in prefixes([first.result]):
        if (down := _gemm_of_rows(steps[-1], first)) is None:
            continue
        if (activation := _activation_of(steps, first.result, operands)) is None:
            continue
        if not operands:
            yield from _plain_mlp(first, steps, down, activation)
        else:
            up = gemm_of_result(operands[0])
            if up and up.x is first.x and is_like(up.result, first.result):
                yield from _gated_mlp(first, up, steps, down, activation)
    yield from _merged_mlp(first)


def _activation_of(steps: list[Node], a: Node, others: list[Node]) -> Activation | None:
    """`f`, by its name if it has one, where the last step is `f(a)`, or `f(a) * other`."""
    if name := activation_in(steps, [a, *others], "f(a) * b" if others else "f(a)"):
        return name
    if others:
        *steps, last = steps
        if not (steps and op_of(last) == "mul" and {*last.args} == {steps[-1], *others}):
            return None
        if any(each not in (a, *steps) for step in steps for each in step.all_input_nodes):
            return None
    return epilogue_of(steps, [a]) if is_like(steps[-1], a) else None


def _plain_mlp(
    first: Gemm, steps: list[Node], down: Gemm, activation: Activation
) -> Iterator[Match]:
    first_is_transposed, down_is_transposed = first.is_transposed, down.is_transposed
    dtype = value_of(first.result).dtype

    def fused_mlp(x: Value, w1: Value, b1: Any, w2: Value, b2: Any, skip: Any = None) -> Value:
        w1, w2 = rows_of(w1, first_is_transposed), rows_of(w2, down_is_transposed)
        return dense("mlp", activation, dtype, (x, w1, b1, w2, b2), skip)

    arguments = (first.x, first.weight, first.bias, down.weight, down.bias)
    nodes = (*first.nodes, *steps, *down.nodes)
    return _with_residual("mlp", activation, nodes, fused_mlp, arguments)


def _gated_mlp(
    gate: Gemm, up: Gemm, steps: list[Node], down: Gemm, activation: Activation
) -> Iterator[Match]:
    if gate.bias or up.bias or down.bias:
        return iter(())
    layouts = gate.is_transposed, up.is_transposed, down.is_transposed
    dtype = value_of(gate.result).dtype

    def fused_gated_mlp(x: Value, w1: Value, w2: Value, w3: Value, skip: Any = None) -> Value:
        return dense(
            "gated_mlp", activation, dtype, (x, *map(rows_of, (w1, w2, w3), layouts)), skip
        )

    arguments = (gate.x, gate.weight, up.weight, down.weight)
    nodes = (*gate.nodes, *up.nodes, *steps, *down.nodes)
    return _with_residual("gated_mlp", activation, nodes, fused_gated_mlp, arguments)


def _merged_mlp(both: Gemm) -> Iterator[Match]:
    """A gated MLP whose gate and up projection are the halves of one weight, in either order."""
    split = only_user(both.result)
    if both.bias or split is None or op_of(split) not in ("chunk", "split"):
        return
    # Two pieces of half the width can only come from a cut along the last axis.
    *rows, width = value_of(both.result).shape
    pieces = value_of(split)
    if len(pieces) != 2 or not all(same_sizes(x.shape, (*rows, width // 2)) for x in pieces):
        return
    halves = {user.args[1]: user for user in split.users if op_of(user) == "getitem"}
    if set(halves) != {0, 1}:
        return
    for steps, operands in prefixes([halves[0], halves[1]]):
        down = _gemm_of_rows(steps[-1], both)
        if operands or down is None or down.bias:
            continue
        for gate in (0, 1):
            if activation := _activation_of(steps, halves[gate], [halves[1 - gate]]):
                function = _merged_call(activation, gate, both, down)
                nodes = (*both.nodes, split, *halves.values(), *steps, *down.nodes)
                arguments = (both.x, both.weight, down.weight)
                yield from _with_residual("gated_mlp", activation, nodes, function, arguments)


def _merged_call(activation: Activation, gate: int, both: Gemm, down: Gemm) -> Callable[..., Value]:
    dtype, layouts = value_of(both.result).dtype, (both.is_transposed, down.is_transposed)

    def fused_gated_mlp(x: Value, w_both: Value, w_down: Value, skip: Any = None) -> Value:
        halves = rows_of(w_both.to(dtype), layouts[0]).split(0)
        weights = halves[gate], halves[1 - gate], rows_of(w_down, layouts[1])
        return dense("gated_mlp", activation, dtype, (x, *weights), skip)

    return fused_gated_mlp


def _gemm_of_rows(hidden: Node, first: Gemm) -> Gemm | None:
    """The GEMM that alone takes `hidden` as its rows, and works in the precision of `first`."""
    user = only_user(hidden)
    for node in (user, user and only_user(user)):
        if node and (gemm := gemm_at(node)) and gemm.x is hidden:
            return gemm if value_of(gemm.result).dtype == value_of(first.result).dtype else None
    return None


def gemm_of_result(result: Node) -> Gemm | None:
    gemms = map(gemm_at, (result, *result.all_input_nodes))
    return next((gemm for gemm in gemms if gemm and gemm.result is result), None)


def residual_after(result: Node) -> tuple[Node, Node] | None:
    """The addition that alone reads the result, and its other term, if that is like the result."""
    add = only_user(result)
    if not (add and op_of(add) == "add" and is_elementwise(add)):
        return None
    others = [each for each in add.all_input_nodes if each is not result]
    return (add, others[0]) if others and is_like(others[0], result) else None


def _with_residual(
    call: str,
    activation: Activation,
    nodes: Sequence[Node],
    function: Callable[..., Value],
    arguments: Sequence[Node | None],
) -> Iterator[Match]:
    """The match with the addition after it, as the function's last argument; then without."""
    if found := residual_after(nodes[-1]):
        description = _described(call, activation, True)
        yield Match(description, (*nodes, found[0]), function, (*arguments, found[1]))
    yield Match(_described(call, activation, False), nodes, function, arguments)


def _described(call: str, activation: Activation, has_residual: bool) -> str:
    name = activation if isinstance(activation, str) else "its own activation"
    terms = [name] * (name != "none") + ["a residual"] * has_residual
    return f"{call} with {' and '.join(terms) or 'no activation'}"
