"""The elementwise functions.

Each takes tensors, and runs one differentiable kernel, or takes the values of a fused function, and
adds a step to it. Operands broadcast, dtypes promote as in PyTorch, and a number may stand in for
all operands but one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, cast

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._dtype import dtype_name
from tenfuse._errors import InvalidArgument
from tenfuse._expr import Expr, record
from tenfuse._fused import Epilogue, traced_activation
from tenfuse.scalar_op import ACTIVATIONS

if TYPE_CHECKING:
    from tenfuse._hints import Activation, DTypeLike

__all__ = [
    "abs",
    "activate",
    "add",
    "astype",
    "binary",
    "clip",
    "cos",
    "divide",
    "equal",
    "erf",
    "exp",
    "gelu",
    "gelu_tanh",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "log",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "pow",
    "random_uniform",
    "relu",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sqrt",
    "subtract",
    "tanh",
    "unary",
    "where",
]

T = TypeVar("T", Tensor, Expr)
A = TypeVar("A", bound="Activation")


def unary(op: str, x: T) -> T:
    """The function of one argument that is named `op`."""
    return record(op, x) if isinstance(x, Expr) else _core._unary(op, x)


def binary(op: str, a: T | float, b: T | float) -> T:
    """The function of two arguments that is named `op`."""
    traced = isinstance(a, Expr) or isinstance(b, Expr)
    apply: Any = record if traced else _core._binary
    result: T = apply(op, a, b)
    return result


def checked_operand(op: str, x: T) -> T:
    """`x` as a tensor or a fused function's value. An error names `op`."""
    return x if isinstance(x, Expr) else _core._as_tensor(op, x)


def checked_activation(op: str, activation: A) -> A:
    """`activation`, if it names one or is a function."""
    if not (callable(activation) or isinstance(activation, Epilogue) or activation in ACTIVATIONS):
        raise InvalidArgument(
            f"{op}: there is no activation {activation!r}; use one of {', '.join(ACTIVATIONS)}"
        )
    return activation


def activate(activation: Activation, x: T) -> T:
    """The activation of that name, or that function, as in `linear`; "none" gives `x`."""
    if isinstance(checked_activation("activate", activation), str):
        return x if activation == "none" else unary(str(activation), x)
    if isinstance(x, Expr) and callable(activation):
        return cast(T, activation(x))
    results: Any = traced_activation("activate", activation)._native.map([cast(Any, x)])
    return cast(T, results[0])


def composite(op: str, *operands: T | float) -> T:
    """The function named `op` that has no row in the table of scalar ops."""
    traced = any(isinstance(operand, Expr) for operand in operands)
    apply: Any = record if traced else _core._composite
    result: T = apply(op, *operands) if traced else apply(op, operands)
    return result


def where(condition: T, a: T | float, b: T | float) -> T:
    """`a` where `condition`, a bool, holds, and `b` elsewhere."""
    return composite("where", condition, a, b)


def clip(x: T, min: T | float | None = None, max: T | float | None = None) -> T:
    """`x` limited to [min, max]; NaN stays NaN. At a bound, the gradient goes to `x`."""
    if not isinstance(x, Expr) and str(getattr(x, "dtype", "")) in ("int8", "uint8"):
        # A bound beyond the dtype's range may clip nothing, which `where` alone cannot know.
        if min is None and isinstance(max, int):
            return minimum(x, max)
        if max is None and isinstance(min, int):
            return maximum(x, min)
    if min is None:
        return x if max is None else where(greater(x, max), max, x)
    if max is None:
        return where(less(x, min), min, x)
    return composite("clip", x, min, max)


def astype(x: T, dtype: DTypeLike, *, copy: bool = True, device: str | None = None) -> T:
    """`x` converted to `dtype`, on `device`. Unless `copy`, that may be `x` itself.

    Floats round to the nearest even; float8_e4m3fn, which has no infinity, saturates. A float
    becomes an integer by truncation, saturating at 32 or 64 bits, with NaN as 0.
    """
    if isinstance(x, Expr):
        return x.astype(dtype)
    if device is None:
        converted = Tensor.astype(x, dtype)
    else:
        converted = Tensor.to(x, device, dtype_name("astype", dtype))
    is_same = converted.dtype == x.dtype and converted.device == x.device
    return converted.clone() if copy and is_same else converted


def random_uniform(key: Expr | int, counter: Expr | int, dtype: DTypeLike = "float32") -> Expr:
    """In a fused function, a number in [0, 1) that depends on the two integers alone."""
    return record("random_uniform", key, counter, dtype=dtype_name("random_uniform", dtype))


def negative(x: T) -> T:
    """-x."""
    return unary("negative", x)


def abs(x: T) -> T:
    """|x|."""
    return unary("abs", x)


def sign(x: T) -> T:
    """-1, 0 or 1; 0 for NaN."""
    return unary("sign", x)


def exp(x: T) -> T:
    """e to the x."""
    return unary("exp", x)


def log(x: T) -> T:
    """The natural logarithm."""
    return unary("log", x)


def sqrt(x: T) -> T:
    """The square root."""
    return unary("sqrt", x)


def sin(x: T) -> T:
    """The sine of x radians."""
    return unary("sin", x)


def cos(x: T) -> T:
    """The cosine of x radians."""
    return unary("cos", x)


def tanh(x: T) -> T:
    """The hyperbolic tangent."""
    return unary("tanh", x)


def erf(x: T) -> T:
    """The error function."""
    return unary("erf", x)


def relu(x: T) -> T:
    """max(x, 0); NaN stays NaN."""
    return unary("relu", x)


def gelu(x: T) -> T:
    """x * Phi(x), the exact (erf) form."""
    return unary("gelu", x)


def gelu_tanh(x: T) -> T:
    """GELU's tanh approximation."""
    return unary("gelu_tanh", x)


def sigmoid(x: T) -> T:
    """1 / (1 + exp(-x))."""
    return unary("sigmoid", x)


def silu(x: T) -> T:
    """x * sigmoid(x)."""
    return unary("silu", x)


def add(a: T | float, b: T | float) -> T:
    """a + b."""
    return binary("add", a, b)


def subtract(a: T | float, b: T | float) -> T:
    """a - b."""
    return binary("subtract", a, b)


def multiply(a: T | float, b: T | float) -> T:
    """a * b."""
    return binary("multiply", a, b)


def divide(a: T | float, b: T | float) -> T:
    """a / b; integers give float32."""
    return binary("divide", a, b)


def pow(a: T | float, b: T | float) -> T:
    """a to the b."""
    return binary("pow", a, b)


def maximum(a: T | float, b: T | float) -> T:
    """The larger; NaN if either is."""
    return binary("maximum", a, b)


def minimum(a: T | float, b: T | float) -> T:
    """The smaller; NaN if either is."""
    return binary("minimum", a, b)


def equal(a: T | float, b: T | float) -> T:
    """a == b, as bool."""
    return binary("equal", a, b)


def not_equal(a: T | float, b: T | float) -> T:
    """a != b, as bool."""
    return binary("not_equal", a, b)


def less(a: T | float, b: T | float) -> T:
    """a < b, as bool."""
    return binary("less", a, b)


def less_equal(a: T | float, b: T | float) -> T:
    """a <= b, as bool."""
    return binary("less_equal", a, b)


def greater(a: T | float, b: T | float) -> T:
    """a > b, as bool."""
    return binary("greater", a, b)


def greater_equal(a: T | float, b: T | float) -> T:
    """a >= b, as bool."""
    return binary("greater_equal", a, b)
