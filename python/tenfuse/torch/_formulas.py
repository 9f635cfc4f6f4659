"""The elementwise nodes of a graph: as an epilogue, and as algebra, to recognise an activation."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.fx.node import map_arg

import tenfuse as tn
from tenfuse.torch._guards import DTYPES
from tenfuse.torch._nodes import CASTS, is_number, is_tensor, op_of, value_of
from tenfuse.torch._spellings import GELUS

Table = dict[str, Callable[..., Any]]

# An epilogue holds 64 numbers, and some spellings here add their own.
_NUMBERS = 16
_COMPARISONS = ("lt", "le", "gt", "ge")
_ARITHMETIC: Table = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    "div": operator.truediv,
}


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda x, inplace=False: function(x)


def _pow(x: Any, exponent: Any) -> Any:
    if not is_number(exponent):
        raise TypeError("pow: the exponent is not a number")
    return x**exponent


def _hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    # Unlike `tn.clip`, it has no gradient at a bound.
    return tn.where(x <= min_val, min_val, tn.where(x >= max_val, max_val, x))


# A call that does not fit its signature here, as with `alpha=` or `out=`, is not fused. Nor are
# the ops that jump, such as `floor`: an accumulator that is not rounded may land on the other side.
# Nor is `clamp`, whose gradient at a bound differs between PyTorch's releases.
_EPILOGUE: Table = {
    **_ARITHMETIC,
    **{name: getattr(operator, name) for name in _COMPARISONS},
    **{
        name: _unary(getattr(tn, name))
        for name in (
            *("abs", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p"),
            *("sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu"),
        )
    },
    "pow": _pow,
    "maximum": tn.maximum,
    "minimum": tn.minimum,
    "where": tn.where,
    "gelu": lambda x, approximate="none": tn.activate(GELUS[approximate], x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: tn.leaky_relu(x, negative_slope),
    "elu": lambda x, alpha=1.0, inplace=False: tn.elu(x, alpha),
    "softplus": tn.softplus,
    "mish": _unary(lambda x: x * tn.tanh(tn.softplus(x))),
    "hardtanh": _hardtanh,
    "relu6": _unary(lambda x: _hardtanh(x, 0, 6)),
}


def is_elementwise(node: Node) -> bool:
    """Whether an epilogue can compute the node from its tensor arguments."""
    op, inputs = op_of(node), node.all_input_nodes
    if not (is_tensor(node) and node.args and all(map(is_tensor, inputs))):
        return False
    result, values = value_of(node), [value_of(each) for each in inputs]
    dtypes = {each.dtype for each in (result, *values)} - {torch.bool}
    if not (
        all(each.device == result.device for each in values)
        and dtypes <= set(DTYPES)
        and (torch.float64 not in dtypes or len(dtypes) == 1)
        and (result.dtype == torch.bool) == (op in _COMPARISONS)
    ):
        return False
    if op in CASTS:
        return len(inputs) == 1
    # The method `where` takes its arguments in another order than the function.
    if op not in _EPILOGUE or (op == "where" and node.op == "call_method"):
        return False
    return epilogue_of([node], inputs) is not None


def epilogue_of(
    steps: Sequence[Node], leaves: Sequence[Node], has_bias: bool = False
) -> tn.Epilogue | None:
    """The last step as a function of the leaves, unless that is more than an epilogue can say.

    A bias is one more operand, the last, and is added to the first leaf.
    """

    def function(*values: Any) -> Any:
        known = dict(zip(leaves, values, strict=False))
        if has_bias:
            known[leaves[0]] += values[-1]
        for step in steps:
            args, kwargs = _arguments(step, known)
            if op_of(step) in CASTS:
                known[step] = args[0].astype(_dtype(step))
            else:
                known[step] = _EPILOGUE[op_of(step)](*args, **kwargs)
        return known[steps[-1]].astype(_dtype(steps[-1]))

    if sum(is_number(x) for step in steps for x in (*step.args, *step.kwargs.values())) > _NUMBERS:
        return None
    try:
        return tn.Epilogue(function, len(leaves) + has_bias)
    except (TypeError, tn.TraceError):
        return None


def _arguments(step: Node, known: dict[Node, Any]) -> Any:
    return map_arg((step.args, step.kwargs), known.__getitem__)


def _dtype(node: Node) -> str:
    return str(value_of(node).dtype).removeprefix("torch.")


# Functions that SymPy knows nothing about, so that it rewrites none of them.
_relu, _sigmoid, _tanh, _erf = map(sympy.Function, ("Relu", "Sigmoid", "Tanh", "Erf"))
_HALF = sympy.Rational(1, 2)
_ACTIVATIONS: Table = {
    "relu": _relu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: _HALF * x * (1 + _erf(x * sympy.Rational(math.sqrt(0.5)))),
    "gelu_tanh": lambda x: _HALF * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
_ALGEBRA: Table = {
    **_ARITHMETIC,
    **{name: _unary(_ACTIVATIONS[name]) for name in ("relu", "sigmoid", "tanh", "silu")},
    "erf": _erf,
    "pow": lambda x, exponent: x**exponent if exponent == 3 else None,
    "gelu": lambda x, approximate="none": _ACTIVATIONS[GELUS[approximate]](x),
}
# Longer than any spelling of an activation, and short enough to expand.
_LONGEST = 12


def _normal_form(term: Any) -> Hashable:
    """An expanded term, with its numbers to the 10 digits that programs give of a constant."""
    if term.is_Number:
        return f"{float(term):.9e}"
    parts = [_normal_form(each) for each in term.args]
    name = term.name if term.is_Symbol else type(term).__name__
    return name, frozenset(parts) if term.is_Add or term.is_Mul else tuple(parts)


@functools.cache
def _known_forms() -> dict[Hashable, tuple[str, str]]:
    a, b = sympy.symbols("a b")
    forms = {}
    activations: Table = {**_ACTIVATIONS, "none": lambda x: x}
    for name, activation in activations.items():
        y = activation(a)
        for form, term in {"f(a)": y, "f(a) + b": y + b, "f(a) * b": y * b}.items():
            forms[_normal_form(sympy.expand(term))] = form, name
    return forms


def activation_in(steps: Sequence[Node], leaves: Sequence[Node], form: str) -> str | None:
    """The name of `f`, if the last step is `form` of the leaves: "f(a)", "f(a) + b", "f(a) * b"."""
    if len(leaves) > 2 or len(steps) > _LONGEST:
        return None
    known = dict(zip(leaves, sympy.symbols("a b"), strict=False))
    for step in steps:
        numbers: list[Any] = [each for each in step.args if is_number(each)]
        if op_of(step) not in _ALGEBRA or not all(map(math.isfinite, numbers)):
            return None
        args, kwargs = _arguments(step, known)
        args = [sympy.Rational(each) if is_number(each) else each for each in args]
        if any(type(each) is bool for each in args) and op_of(step) in _ARITHMETIC:
            return None
        known[step] = _ALGEBRA[op_of(step)](*args, **kwargs)
        if known[step] is None:
            return None
    found, name = _known_forms().get(_normal_form(sympy.expand(known[steps[-1]])), (None, None))
    return name if found == form else None
