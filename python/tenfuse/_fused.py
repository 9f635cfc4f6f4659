"""A function of one's own as a single kernel, with a derived backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import MAX_FUSED_OPERANDS, MAX_FUSED_RESULTS
from tenfuse._errors import InvalidArgument, TraceError
from tenfuse._expr import FUSED_REDUCTIONS, Trace

if TYPE_CHECKING:
    from tenfuse._hints import Operand, TensorLike

__all__ = ["Epilogue", "fused_map", "fused_matmul"]


def _required_parameters(fn: Callable[..., Any]) -> int:
    import inspect

    parameters = inspect.signature(fn).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise TraceError("Epilogue: the function takes *args, so say how many with arity=")
    return sum(
        each.kind < each.VAR_POSITIONAL and each.default is each.empty for each in parameters
    )


def _check_takes(fn: Callable[..., Any], arity: int) -> None:
    import inspect

    signature = inspect.signature(fn)
    try:
        signature.bind(*range(arity))
    except TypeError:
        raise TraceError(
            f"a fused function takes one parameter per operand, after the accumulator if it "
            f"follows a matmul: this one takes {signature}, and was given {arity}"
        ) from None


class Epilogue:
    """An elementwise function, traced once.

    `fn` takes one value per operand, the accumulator first if it follows a matmul, and returns a
    value or a tuple of them. A result may be a value's `sum`, `max`, `min` or `logsumexp` along
    axis -1 or -2. `arity` defaults to the number of its required parameters.

    Numbers that it captures are fixed now: pass one that changes as an operand. No number ever
    causes a recompile, but for a small integer exponent. Printing an Epilogue shows its forward
    and its derived formulas.
    """

    def __init__(self, fn: Callable[..., Any], arity: int | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"Epilogue: expected a function, got {type(fn).__name__}")
        self.arity = _required_parameters(fn) if arity is None else arity
        if not 1 <= self.arity <= MAX_FUSED_OPERANDS + 1:
            raise TraceError(
                f"a fused function takes at least one parameter, and at most {MAX_FUSED_OPERANDS} "
                f"operands beside the accumulator; this one would take {self.arity}"
            )
        trace = Trace()
        try:
            returned = fn(*[trace.append("operand") for _ in range(self.arity)])
        except TraceError:
            raise
        except TypeError:
            _check_takes(fn, self.arity)
            raise
        self._returns_tuple = isinstance(returned, (tuple, list))
        results = _checked_results(returned if self._returns_tuple else [returned])
        self.result_count = len(results)
        last = "return"
        for result in results:
            last = f"{last} {trace.index_of(result)}"
        self._text = ";".join([*trace.steps, last])
        self._numbers = tuple(trace.numbers)
        self._built: _core._Epilogue | None = None

    @classmethod
    def _restored(cls, text: str, numbers: Sequence[float]) -> Epilogue:
        """The Epilogue of an earlier trace. It returns a tuple."""
        epilogue = cls.__new__(cls)
        epilogue.arity = text.count("operand")
        epilogue.result_count = text.rpartition(";")[2].count(" ")
        epilogue._returns_tuple, epilogue._built = True, None
        epilogue._text, epilogue._numbers = text, tuple(numbers)
        return epilogue

    @property
    def _native(self) -> _core._Epilogue:
        # Built on first use, so that `torch.compile` never meets the compiled part.
        if self._built is None:
            self._built = _core._Epilogue(self._text, self._numbers)
        return self._built

    def matmul(self, a: TensorLike, b: TensorLike, *operands: Operand) -> Any:
        """The results for the accumulator `a @ b` and `operands`, in one kernel."""
        return self._shaped(self._native.matmul(a, b, operands))

    def map(self, *operands: Operand) -> Any:
        """The results for `operands`, in one kernel."""
        return self._shaped(self._native.map(operands))

    def source(self, device: str = "cpu") -> str:
        """The code that the device's backend generates for float32 operands."""
        return self._native.source(device)

    def _result_shape(self, index: int, shape: Sequence[Any]) -> tuple[Any, ...]:
        """That of result `index`, where the function runs over `shape`."""
        steps = self._text.split(";")
        op, *words = steps[int(steps[-1].split()[index + 1])].split()
        sizes = list(shape)
        if op in FUSED_REDUCTIONS:
            axis = len(sizes) + int(words[1])
            sizes[axis : axis + 1] = [1] if words[2] == "keepdims" else []
        return tuple(sizes)

    def _shaped(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self._returns_tuple else results[0]

    def __repr__(self) -> str:
        return str(self._native)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_built": None}


def _checked_results(results: Sequence[Any]) -> Sequence[Any]:
    if not results or type(None) in [type(result) for result in results]:
        raise TraceError(
            "a fused function returned nothing: it must return its result, or a tuple of them, "
            "as in lambda acc: tenfuse.relu(acc)"
        )
    if len(results) > MAX_FUSED_RESULTS:
        raise TraceError(
            f"a fused function returned {len(results)} results; the most is {MAX_FUSED_RESULTS}"
        )
    return results


def traced(op: str, fn: Callable[..., Any] | Epilogue, operands: int, after_gemm: bool) -> Epilogue:
    """`fn` as an Epilogue of that many operands, after the accumulator if there is a matmul."""
    if not isinstance(fn, Epilogue):
        return Epilogue(fn, operands + after_gemm)
    if fn.arity != operands + after_gemm:
        raise InvalidArgument(
            f"{op}: the Epilogue takes {fn.arity - after_gemm} operands, and {operands} were given"
        )
    return fn


def traced_activation(op: str, fn: Any) -> Epilogue:
    """A function that stands for an activation, as an Epilogue."""
    if not callable(fn) and not isinstance(fn, Epilogue):
        raise TypeError(f"{op}: expected a name or a function, got {type(fn).__name__}")
    epilogue = fn if isinstance(fn, Epilogue) else Epilogue(fn, 1)
    if (epilogue.arity, epilogue.result_count) != (1, 1):
        raise InvalidArgument(
            f"{op}: an activation takes one value and returns one; this one takes "
            f"{epilogue.arity} and returns {epilogue.result_count}"
        )
    if any(step.partition(" ")[0] in FUSED_REDUCTIONS for step in epilogue._text.split(";")):
        raise InvalidArgument(f"{op}: an activation sees one element at a time, and cannot reduce")
    return epilogue


def fused_matmul(
    a: TensorLike, b: TensorLike, fn: Callable[..., Any] | Epilogue, *operands: Operand
) -> Any:
    """`fn(a @ b, *operands)` in one kernel, with a derived backward.

    Operands are numbers, or tensors of any dtype that broadcast to `a @ b`. A plain function
    is traced on each call, so the numbers that it captures stay fresh. If it returns a tuple, so
    does this.
    """
    return traced("fused_matmul", fn, len(operands), after_gemm=True).matmul(a, b, *operands)


def fused_map(fn: Callable[..., Any] | Epilogue, *operands: Operand) -> Any:
    """`fn(*operands)` in one kernel, with a derived backward. The operands broadcast together."""
    return traced("fused_map", fn, len(operands), after_gemm=False).map(*operands)
