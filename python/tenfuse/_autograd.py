"""Gradients of chosen inputs, the switches for recording, and recomputation."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tenfuse import _core
from tenfuse._core import Tensor

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["checkpoint", "enable_grad", "grad", "no_grad"]

_Result = TypeVar("_Result")
# Whether this is the second run of a checkpoint, whose side effects have been had already.
repeating = contextvars.ContextVar("repeating", default=False)


@contextlib.contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    previous = _core.is_grad_enabled()
    _core.set_grad_enabled(enabled)
    try:
        yield
    finally:
        _core.set_grad_enabled(previous)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A context manager, or a decorator, within which this thread records no gradients."""
    return _grad_mode(False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """A context manager, or a decorator, that undoes an outer `no_grad`."""
    return _grad_mode(True)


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
    results: list[_Result] = []
    first = True

    def run(tensors: Sequence[Tensor]) -> None:
        given = others | dict(zip(places, tensors, strict=True))
        outer = repeating.set(repeating.get() or not first)
        try:
            result = function(*map(given.get, range(count)), **{key: given[key] for key in names})
        finally:
            repeating.reset(outer)
        if first:
            results.append(result)

    _core._checkpoint(run, inputs)
    first = False
    # The graph holds `run`, which must not hold the graph.
    return results.pop()
