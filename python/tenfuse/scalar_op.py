"""The table of scalar ops: their names, and their definitions in float64."""

from tenfuse import _core

UNARY, BINARY, REDUCTIONS, ACTIVATIONS = map(tuple, _core._scalar_op_names())


def eval(op: str, a: float, b: float | None = None) -> float:
    """A unary op of `a`, or a binary op of `a` and `b`. A comparison gives 0 or 1."""
    return _core._eval_unary(op, a) if b is None else _core._eval_binary(op, a, b)


def identity(reduction: str) -> float:
    """The value that a reduction starts from."""
    return _core._identity(reduction)


def combine(reduction: str, a: float, b: float) -> float:
    """One step of a reduction."""
    return _core._combine(reduction, a, b)
