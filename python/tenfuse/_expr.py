"""The values that a fused function sees while it is traced.

This is plain Python, so that `torch.compile` can follow a trace. The result is a short text, which
the compiled part turns into an expression: steps such as "add 0 1", each defining the next value.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tenfuse._core import MAX_EXPR_NODES
from tenfuse._dtype import dtype_name
from tenfuse._errors import TraceError

__all__ = ["Expr"]

_REDUCTIONS = (
    *("sum", "mean", "prod", "max", "min", "amax", "amin", "argmax", "argmin", "reduce"),
    *("std", "var", "norm", "any", "all", "cumsum", "softmax", "log_softmax", "logsumexp"),
)

# Those that a function may return.
FUSED_REDUCTIONS = ("sum", "max", "min", "logsumexp")

_NUMPY_OPERATORS = {
    "power": "pow",
    **{op: op for op in ("add", "subtract", "multiply", "divide", "equal", "not_equal")},
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    **{op: op for op in ("floor_divide", "remainder", "bitwise_and", "bitwise_or", "bitwise_xor")},
    **{op: op for op in ("less", "less_equal", "greater", "greater_equal")},
}

# Methods such as `x.float()`.
_CONVERSIONS = {
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "bfloat16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "bool": "bool",
}

# PyTorch's names for the elementwise functions, which `tenfuse.torch` fills in. They serve as
# `torch.tanh(x)` and as `x.tanh()`.
TORCH_SPELLINGS: dict[str, Callable[..., Expr]] = {}


def _misuse(what: str, advice: str) -> TraceError:
    return TraceError(f"a fused function cannot {what}: {advice}")


def not_elementwise(op: str) -> TraceError:
    """The error for an op that needs more than one element."""
    if op in _REDUCTIONS:
        advice = "it sees one element at a time, so reduce its result afterwards"
        if op in FUSED_REDUCTIONS:
            advice += f", or return tenfuse.{op}(value, axis=-1) from a fused matmul or map"
        if op in ("max", "min"):
            advice += f", or compare two values with tenfuse.{op}imum(a, b)"
        return _misuse(f"reduce with {op}", advice)
    return _misuse(
        f"call {op}",
        "it sees one element at a time, and has tenfuse's elementwise functions, where, clip and "
        "astype; do the rest to its operands or its result",
    )


def _calls_numpy(name: str) -> TraceError:
    return _misuse(
        f"call NumPy's {name}",
        "use tenfuse's elementwise functions, such as tenfuse.tanh and tenfuse.where",
    )


def _captures_a_tensor() -> TraceError:
    return _misuse(
        "capture a tensor or an array",
        "give the function another parameter, and pass the tensor as an operand, as in "
        "fused_matmul(a, b, lambda acc, bias: acc + bias, bias)",
    )


def python_number(value: Any) -> float | None:
    """`value` as a bool, an int or a float, if it is a number of Python or NumPy."""
    if type(value) in (float, int, bool):
        number: float = value
        return number
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray) and value.ndim == 0:
        return python_number(value.item()) if value.dtype.kind in "biuf" else None
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float) else None


def _captured(value: Any) -> float:
    """`value` as a number, which is all that a function may capture."""
    number = python_number(value)
    if number is not None:
        return number
    if hasattr(value, "__dlpack__"):
        raise _captures_a_tensor()
    raise _misuse(f"compute with a {type(value).__name__}", "use its parameters, and numbers")


class Trace:
    """The steps that one call of a function has taken."""

    def __init__(self, device: Any = None, dtypes: Sequence[Any] = ()) -> None:
        """`device` and `dtypes` are those of the parameters, where the caller knows them."""
        self.device, self.dtypes = device, dtypes
        self.steps: list[str] = []
        self.numbers: list[float] = []
        self.operations = 0
        self.reduced: list[int] = []
        torch = sys.modules.get("torch")
        # PyTorch, if it is recording gradients.
        self.recorder = torch if torch is not None and torch.is_grad_enabled() else None

    def append(self, step: str) -> Expr:
        self.steps.append(step)
        return Expr(self, len(self.steps) - 1)

    def capture(self, value: Any) -> Expr:
        """The step for something that the function takes from outside."""
        self.numbers.append(_captured(value))
        return self.append(f"number {len(self.numbers) - 1}")

    def subscript(self, tensor: Any, indices: tuple[Any, ...]) -> Any:
        """`tensor[indices]`, which only attention's functions have."""
        raise _captures_a_tensor()

    def unsqueeze(self, value: Expr, dim: int) -> Any:
        """`value` as a row, which only attention's functions have."""
        raise not_elementwise("unsqueeze")

    def reduce(self, op: str, value: Expr, axis: Any, keepdims: bool) -> Expr:
        """The step for a result that is reduced along one of the last two axes."""
        if isinstance(axis, (tuple, list)) and len(axis) == 1:
            axis = axis[0]
        if type(axis) is not int or axis not in (-1, -2):
            raise not_elementwise(op)
        reduced = self.record(op, (value,), f"{axis} {'keepdims' if keepdims else 'drop'}")
        self.reduced.append(reduced._index)
        return reduced

    def index_of(self, value: Any) -> int:
        """Which step gives `value`; a number gets one now."""
        if not isinstance(value, Expr):
            value = self.capture(value)
        if value._trace is not self:
            raise _misuse("use a value of another function's trace", "pass it as an operand")
        return int(value._index)

    def record(self, op: str, arguments: tuple[Any, ...], dtype: str = "") -> Expr:
        # PyTorch turns gradients off around the forward of a Function.
        if self.recorder is not None and not self.recorder.is_grad_enabled():
            raise _misuse(
                "compute inside a torch.autograd.Function or torch.no_grad, which its derived "
                "gradient would ignore",
                "write the formula out, with detach where no gradient is to pass",
            )
        self.operations += 1
        if self.operations > MAX_EXPR_NODES:
            raise _misuse(
                f"have more than {MAX_EXPR_NODES} operations",
                "split it over several fused_map calls",
            )
        step = op
        for argument in arguments:
            is_own = type(argument) is Expr and argument._trace is self
            index = argument._index if is_own else self.index_of(argument)
            if index in self.reduced:
                raise _misuse(
                    "compute with a reduced value",
                    "it is complete only after the kernel, so return it, and pass it to a second "
                    "call",
                )
            step = f"{step} {index}"
        return self.append(f"{step} {dtype}" if dtype else step)


def record(op: str, *arguments: Any, dtype: str = "") -> Expr:
    """Adds a step to the trace that the arguments belong to."""
    for argument in arguments:
        if isinstance(argument, Expr):
            return argument._trace.record(op, arguments, dtype)
    raise TraceError(f"{op}: no argument is a parameter of a fused function, or computed from one")


def index_captured(tensor: Any, key: Any) -> Any:
    """`tensor[key]`, where `key` is or holds a value of a trace."""
    indices = key if isinstance(key, tuple) else (key,)
    for index in indices:
        if isinstance(index, Expr):
            return index._trace.subscript(tensor, indices)
    raise TypeError("index: expected integers, slices, None, ..., or arrays of integers or bools")


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    def method(self: Expr, other: Expr | float) -> Expr:
        return self._trace.record(op, (other, self) if reflected else (self, other))

    return method


class Expr:
    """One element of an operand, or something computed from such, inside a fused function.

    It has the arithmetic, bitwise and comparison operators, and the elementwise functions take it
    in place of a tensor. It gets its type when the function meets its operands.
    """

    def __init__(self, trace: Trace, index: int) -> None:
        self._trace = trace
        self._index = index

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return record("negative", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return record("abs", self)

    def __invert__(self) -> Expr:
        return record("bitwise_invert", self)

    def astype(self, dtype: object) -> Expr:
        """Rounds to `dtype`."""
        return record("astype", self, dtype=dtype_name("astype", dtype))

    def detach(self) -> Expr:
        """The same value, through which no gradient passes."""
        return record("detach", self)

    def masked_fill(self, mask: Expr, value: Expr | float) -> Expr:
        """`value` where `mask` is true, and this elsewhere."""
        return record("where", mask, value, self)

    def _reduced(
        self,
        op: str,
        axis: Any = None,
        keepdims: bool = False,
        *,
        dim: Any = None,
        keepdim: bool = False,
    ) -> Expr:
        return self._trace.reduce(op, self, axis if dim is None else dim, keepdims or keepdim)

    def __repr__(self) -> str:
        return f"<tenfuse.Expr: {self._trace.steps[self._index]}>"

    def __bool__(self) -> NoReturn:
        raise _misuse(
            "branch on a value (if, and, or, not, max, min)",
            "use tenfuse.where(condition, a, b), tenfuse.maximum or tenfuse.minimum, and &, | or ~",
        )

    def __float__(self) -> NoReturn:
        raise _misuse(
            "turn a value into a Python number, as the math module does",
            "use tenfuse's elementwise functions, such as tenfuse.exp, and astype",
        )

    __int__ = __index__ = __float__

    def __getitem__(self, key: object) -> NoReturn:
        raise _misuse(
            "index a value or reduce over it",
            "it sees one element at a time; index or reshape the operand before the call",
        )

    def __matmul__(self, other: object) -> NoReturn:
        raise not_elementwise("matmul")

    __rmatmul__ = __matmul__

    def __getattr__(self, name: str) -> Any:
        if name == "device" and self._trace.device is not None:
            return self._trace.device
        if name == "dtype" and self._index < len(self._trace.dtypes):
            return self._trace.dtypes[self._index]
        if name in _CONVERSIONS:
            return lambda: self.astype(_CONVERSIONS[name])
        if name in TORCH_SPELLINGS:
            function = TORCH_SPELLINGS[name]
            if name == "where":  # The one method whose object is not the function's first argument.
                return lambda condition, other: function(condition, self, other)
            return lambda *rest, **keywords: function(self, *rest, **keywords)
        if name in ("sum", "logsumexp"):  # PyTorch's `max` and `min` would give indices too.
            return lambda *rest, **keywords: self._reduced(name, *rest, **keywords)
        if name in _REDUCTIONS:
            raise not_elementwise(name)
        raise AttributeError(f"a value in a fused function is one element, and has no {name!r}")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise _calls_numpy("functions")

    def __array_function__(self, function: Any, *rest: object) -> NoReturn:
        raise _calls_numpy(function.__name__)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Expr:
        # `numpy.sqrt(2) * acc` comes here too, since NumPy's operator is asked first.
        op = _NUMPY_OPERATORS.get(ufunc.__name__)
        if op is None or method != "__call__" or isinstance(inputs[0], Expr):
            raise _calls_numpy(ufunc.__name__)
        return record(op, *inputs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, keywords = function.__name__, kwargs or {}
        if name == "__getitem__":
            return index_captured(*args)
        traces = [each._trace for each in (*args, *keywords.values()) if isinstance(each, Expr)]
        if traces:
            args = tuple(traces[0].capture(x) if hasattr(x, "__dlpack__") else x for x in args)
            if name.startswith("__") and name in vars(cls):
                return vars(cls)[name](*args)
        if name not in TORCH_SPELLINGS:
            raise not_elementwise(name)
        return TORCH_SPELLINGS[name](*args, **keywords)
