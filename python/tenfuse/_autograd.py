"""Gradients of chosen inputs, the switches for recording, and recomputation."""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._free_names import Bindings

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["checkpoint", "enable_grad", "grad", "no_grad"]

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
# Whether this is the second run of a checkpoint, whose side effects have been had already.
repeating = contextvars.ContextVar("repeating", default=False)


class _GradMode:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._previous: list[bool] = []

    def __enter__(self) -> None:
        self._previous.append(_core.is_grad_enabled())
        _core.set_grad_enabled(self._enabled)

    def __exit__(self, *error: object) -> None:
        _core.set_grad_enabled(self._previous.pop())

    def __call__(self, function: _Function) -> _Function:
        """The mode holds while `function` runs, and not while it is suspended."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with _GradMode(self._enabled):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from _resumed_in(self._enabled, function(*args, **kwargs)))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            return await _resumed_in(self._enabled, function(*args, **kwargs))

        async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            source = function(*args, **kwargs)
            resume, message = source.asend, None
            while True:
                try:
                    item = await _resumed_in(self._enabled, resume(message))
                except StopAsyncIteration:
                    return
                try:
                    resume, message = source.asend, (yield item)
                except BaseException as error:
                    resume, message = source.athrow, error

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        elif inspect.isasyncgenfunction(function):
            wrapper = stream
        return cast("_Function", functools.wraps(function)(wrapper))


@types.coroutine
def _resumed_in(enabled: bool, source: Any) -> Generator[Any, Any, Any]:
    """`yield from source`, with the mode set for each stretch that `source` runs."""
    resume, message = source.send, None
    while True:
        outer = _core.is_grad_enabled()
        _core.set_grad_enabled(enabled)
        try:
            item = resume(message)
        except StopIteration as stop:
            return stop.value
        finally:
            # It may be suspended inside a mode of its own.
            enabled = _core.is_grad_enabled()
            _core.set_grad_enabled(outer)
        try:
            resume, message = source.send, (yield item)
        except BaseException as error:
            resume, message = source.throw, error


def no_grad() -> _GradMode:
    """A context manager, or a decorator, within which this thread records no gradients.

    On a generator or a coroutine, the decorator applies only while that runs.
    """
    return _GradMode(False)


def enable_grad() -> _GradMode:
    """A context manager, or a decorator, that undoes an outer `no_grad`."""
    return _GradMode(True)


def grad(
    y: Tensor,
    inputs: Tensor | Iterable[Tensor],
    grad_output: TensorLike | None = None,
    create_graph: bool = False,
    retain_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradient of `y` for each of `inputs`, leaving every `.grad` alone.

    `grad_output` may be left out for a single element. With `create_graph` the results can be
    differentiated again. What the graph saved is freed, unless either flag is set. An input that
    `y` does not depend on raises InvalidArgument.
    """
    listed = [inputs] if isinstance(inputs, Tensor) else inputs
    return tuple(_core._grad(y, listed, grad_output, create_graph, retain_graph))


def checkpoint(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """`function(*args, **kwargs)`, keeping nothing that it saves for backward, which runs it again.

    The gradients are those of the plain call, bit for bit: the second run gets the random numbers
    of the first, and tensors that `function` captures get their gradients. It must run the same
    ops on the same values both times, and must not call backward.
    """
    others: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    count, names = len(args), list(kwargs)
    places = [place for place, value in others.items() if isinstance(value, Tensor)]
    inputs = [others.pop(place) for place in places]
    # The caller may refill a NumPy array before the second run.
    numpy = sys.modules.get("numpy") if _core.is_grad_enabled() else None
    copies = {
        key: x.copy("K") for key, x in others.items() if numpy and isinstance(x, numpy.ndarray)
    }
    results: list[_Result] = []
    bindings: Bindings | None = None

    def run(tensors: Sequence[Tensor]) -> None:
        given = others | dict(zip(places, tensors, strict=True))
        first = bindings is None
        call = function if bindings is None else bindings.restored()
        outer = repeating.set(repeating.get() or not first)
        try:
            result = call(*map(given.get, range(count)), **{key: given[key] for key in names})
        finally:
            repeating.reset(outer)
        if first:
            results.append(result)

    _core._checkpoint(run, inputs)
    # A loop may rebind what the function captures before the second run.
    bindings = Bindings(function)
    others |= copies
    # The graph holds `run`, which must not hold the graph.
    return results.pop()
