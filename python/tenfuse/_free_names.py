"""Keeps what a function's free names meant, for a later call that must do the same."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any


class Bindings:
    """The values that the closure and the globals of `function` have now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cells: dict[int, Any] = {}
        self._globals: dict[str, Any] = {}
        self._inner: Bindings | None = None
        if isinstance(function, MethodType):
            self._inner = Bindings(function.__func__)
        elif type(function) is functools.partial:
            self._inner = Bindings(function.func)
        elif isinstance(function, FunctionType):
            self._cells = _contents(function)
            scope, names = function.__globals__, _global_names(function.__code__)
            self._globals = {name: scope[name] for name in names if name in scope}

    def restored(self) -> Callable[..., Any]:
        """The function, or if any of those names has been rebound, a copy with the old values."""
        function: Any = self._function
        if self._inner is not None:
            inner = self._inner.restored()
            if isinstance(function, MethodType):
                return MethodType(inner, function.__self__)
            return functools.partial(inner, *function.args, **function.keywords)
        if not isinstance(function, FunctionType):
            return self._function
        cells = _changed(self._cells, _contents(function))
        names = _changed(self._globals, function.__globals__)
        if not cells and not names:
            return function
        closure = tuple(
            CellType(cells[place]) if place in cells else cell
            for place, cell in enumerate(function.__closure__ or ())
        )
        scope = function.__globals__ | names if names else function.__globals__
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


def _changed(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in old.items() if key not in new or new[key] is not value}


def _contents(function: FunctionType) -> dict[int, Any]:
    contents = {}
    for place, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            contents[place] = cell.cell_contents
    return contents


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> frozenset[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    nested = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*nested)
