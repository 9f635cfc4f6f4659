"""Gradients of chosen inputs, and the switches for recording."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tenfuse import _core
from tenfuse._core import Tensor

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["enable_grad", "grad", "no_grad"]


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
