"""Gives a module a fused route beside its own `forward`, and changes nothing else about it.

The module's class becomes a subclass of the same name, as under PyTorch's parametrizations. A
`forward` set on the instance would be bound to it, so copies and `DataParallel`'s replicas would
run the original's weights, and the cycle would keep a deleted model's memory.
"""

from __future__ import annotations

import abc
import functools
import types
from typing import Any

from torch import nn


class Route:
    """A faster way to compute what a module's `forward` does. It holds no module and no tensor."""

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The result of `forward(module, *args, **kwargs)`, by that call if by nothing better."""
        raise NotImplementedError

    def describe(self, module: nn.Module) -> list[str]:
        """What is fused, and what is left and why."""
        raise NotImplementedError


def route_of(module: nn.Module) -> Route | None:
    route: Route | None = vars(module).get("_fused_route")
    return route


def own_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module has when it is not taken over."""
    base: type[nn.Module] = vars(type(module)).get("_unfused_class", type(module))
    return base


def obstacle(module: nn.Module) -> str | None:
    """Why the module cannot be taken over, if it cannot."""
    base = own_class(module)
    if "forward" in vars(module):
        return "its forward has been replaced"
    if not isinstance(base.forward, types.FunctionType):
        return "its forward is not a Python function"
    if type(base) not in (type, abc.ABCMeta):
        return "its class has a metaclass"
    if _defines(base, "__reduce__") or _defines(base, "__reduce_ex__"):
        return "its class has its own way to be pickled"
    return None


def take_over(module: nn.Module, route: Route) -> None:
    base: Any = own_class(module)
    module.__class__ = _subclass(base)
    vars(module)["_fused_route"] = route


def hand_back(module: nn.Module) -> bool:
    """Undoes `take_over`, and tells whether there was a route."""
    # Where another tool has subclassed in turn, the class stays, and runs the plain code.
    if own_class(module) is not type(module):
        module.__class__ = own_class(module)
    return vars(module).pop("_fused_route", None) is not None


def renewed(function: Any, names: dict[str, Any], name: str) -> Any:
    """`function` with other globals and a code object of its own, on which Dynamo caches."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, names, name, None, function.__closure__)


def _defines(base: type, method: str) -> bool:
    return any(method in vars(each) for each in base.__mro__[:-1])


def _unpickled(base: Any) -> nn.Module:
    """Stored models refer to this by name."""
    return object.__new__(_subclass(base))


class _Unannounced:
    def __init_subclass__(cls) -> None:
        """Keeps the other base's own hook from running, which might register the class."""


def _is_wrapped_for_each_subclass(base: Any) -> bool:
    """Whether an `__init_subclass__` made its `forward`, and so must make that of a subclass.

    `transformers` checkpoints a layer in such a wrapper, and only in the outermost one.
    """
    hooks = [vars(each).get("__init_subclass__") for each in base.__mro__]
    codes = [hook.__func__.__code__ for hook in hooks if isinstance(hook, classmethod)]
    return any(base.forward.__code__ in code.co_consts for code in codes)


@functools.cache
def _subclass(base: Any) -> type[nn.Module]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        route = self._fused_route
        if route is None:
            return base.forward(self, *args, **kwargs)
        return route.run(base.forward, self, args, kwargs)

    def reduce_ex(self: nn.Module, protocol: int) -> Any:
        reduced: Any = object.__reduce_ex__(self, max(protocol, 2))
        maker, arguments, *state = reduced
        return (
            (_unpickled, (base,), *state) if type(self) is subclass else (maker, arguments, *state)
        )

    # TorchScript reads the wrapped function's source, but takes the wrapper's globals.
    wrapper = renewed(forward, base.forward.__globals__, "forward")
    members = {
        "forward": functools.wraps(base.forward)(wrapper),
        "__reduce_ex__": reduce_ex,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "_unfused_class": base,
        "_fused_route": None,
    }
    bases = (base,) if _is_wrapped_for_each_subclass(base) else (_Unannounced, base)
    subclass: type[nn.Module] = type(base.__name__, bases, members)
    return subclass
