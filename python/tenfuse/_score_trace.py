"""The trace of a `score_mod` or a `mask_mod`, which may index the tensors that it captures."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tenfuse import _core
from tenfuse._errors import TraceError
from tenfuse._expr import Expr, Trace, not_elementwise, python_number


class ScoreTrace(Trace):
    """One call of a function. Its tensors may be of any library."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        parameters: Sequence[str],
        device: Any,
        dtypes: Sequence[Any],
    ) -> None:
        super().__init__(device, dtypes)
        if not callable(function):
            raise TypeError(f"{name}: expected a function, got {type(function).__name__}")
        self.name = name
        self.tensors: list[Any] = []
        if name != "score_mod":
            self.recorder = None
        try:
            result = function(*[self.append("operand") for _ in parameters])
        except TraceError:
            raise
        except TypeError:
            self._check_takes(function, parameters)
            raise
        if result is None or isinstance(result, (tuple, list)):
            raise TraceError(f"{name} must return one value, and returned {result!r}")
        last = f"return {self.index_of(result)}"
        self.text = ";".join([*self.steps, last])

    def native(self, tensors: Sequence[Any]) -> _core._Traced:
        """The function, with `tensors` in place of those that it captured."""
        return _core._Traced(self.text, self.numbers, tensors)

    def capture(self, value: Any) -> Expr:
        if isinstance(value, Row):
            raise TraceError(
                f"{self.name} uses a row of a tensor as one value: index each axis, or reduce the "
                "last with sum, any or all"
            )
        if python_number(value) is not None or not hasattr(value, "__dlpack__"):
            return super().capture(value)
        if any(size != 1 for size in value.shape):
            raise TraceError(
                f"{self.name} uses a tensor of shape {tuple(value.shape)} as one value: index it, "
                "as in slopes[head]"
            )
        element: Expr = self.subscript(value, (0,) * len(value.shape))
        return element

    def subscript(self, tensor: Any, indices: tuple[Any, ...]) -> Any:
        if any(each is None or each is ... or isinstance(each, slice) for each in indices):
            raise TraceError(f"{self.name} indexes a tensor by integers only; slice it beforehand")
        if len(indices) < len(tensor.shape):
            return Subtensor(self, tensor, indices)
        if all(tensor is not each for each in self.tensors):
            self.tensors.append(tensor)
        place = next(i for i, each in enumerate(self.tensors) if each is tensor)
        return self.append(" ".join(["at", str(place), *[str(self.index_of(i)) for i in indices]]))

    def unsqueeze(self, value: Expr, dim: int) -> Row:
        return Row([value])

    def reduce(self, op: str, value: Expr, axis: Any, keepdims: bool) -> Expr:
        raise not_elementwise(op)

    def _check_takes(self, function: Callable[..., Any], parameters: Sequence[str]) -> None:
        import inspect

        signature = inspect.signature(function)
        try:
            signature.bind(*parameters)
        except TypeError:
            raise TraceError(
                f"{self.name} takes ({', '.join(parameters)}), and this one takes {signature}"
            ) from None


def _elementwise(op: Callable[[Any, Any], Any]) -> Callable[[Row, Any], Row]:
    def method(self: Row, other: Any) -> Row:
        left, right = self.elements(), other.elements() if isinstance(other, Row) else [other]
        if len(left) != len(right) and 1 not in (len(left), len(right)):
            raise TraceError(f"rows of {len(left)} and of {len(right)} values do not broadcast")
        count = len(right) if len(left) == 1 else len(left)
        return Row([op(left[i % len(left)], right[i % len(right)]) for i in range(count)])

    return method


def _reduction(op: Callable[[Any, Any], Any], empty: float) -> Callable[..., Any]:
    def method(self: Row, dim: int = -1, *, axis: int = -1) -> Any:
        if {dim, axis} - {0, -1}:
            raise TraceError("a row of a captured tensor has one axis")
        return functools.reduce(op, self.elements() or [empty])

    return method


class Row:
    """A few values, on which each op is spelled out one value at a time."""

    def __init__(self, elements: list[Any]) -> None:
        self._elements = elements

    def elements(self) -> list[Any]:
        return self._elements

    def __getitem__(self, key: Any) -> Any:
        return self.elements()[key]

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__ = _elementwise(operator.sub)
    __and__, __or__ = _elementwise(operator.and_), _elementwise(operator.or_)
    __lt__, __le__ = _elementwise(operator.lt), _elementwise(operator.le)
    __gt__, __ge__ = _elementwise(operator.gt), _elementwise(operator.ge)
    __eq__, __ne__ = _elementwise(operator.eq), _elementwise(operator.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
    sum = _reduction(operator.add, 0)
    any = _reduction(lambda a, b: a | b, False)
    all = _reduction(lambda a, b: a & b, True)

    def __matmul__(self, other: Row) -> Any:
        return (self * other).sum()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = "__matmul__" if function.__name__ == "dot" else function.__name__
        if name not in ("__matmul__", "sum", "any", "all") or not isinstance(args[0], Row):
            raise not_elementwise(function.__name__)
        return getattr(args[0], name)(*args[1:], **(kwargs or {}))


class Subtensor(Row):
    """A captured tensor with only its first axes indexed."""

    def __init__(self, trace: ScoreTrace, tensor: Any, indices: tuple[Any, ...]) -> None:
        self._trace, self._tensor, self._indices = trace, tensor, indices

    def elements(self) -> list[Any]:
        if len(self._indices) + 1 != len(self._tensor.shape):
            raise TraceError(f"{self._trace.name} leaves several axes of a tensor without an index")
        return [self[i] for i in range(self._tensor.shape[-1])]

    def __len__(self) -> int:
        return int(self._tensor.shape[len(self._indices)])

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        more = key if isinstance(key, tuple) else (key,)
        return self._trace.subscript(self._tensor, self._indices + more)


_INDICES = ("batch", "head", "q_index", "kv_index")


def trace_score_mod(
    function: Callable[..., Any], device: Any = None, dtypes: Sequence[Any] = ()
) -> ScoreTrace:
    return ScoreTrace("score_mod", function, ("score", *_INDICES), device, dtypes)


def trace_mask_mod(
    function: Callable[..., Any], device: Any = None, dtypes: Sequence[Any] = ()
) -> ScoreTrace:
    return ScoreTrace("mask_mod", function, _INDICES, device, dtypes)
