"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tenfuse._core import Tensor
from tenfuse.nn._activations import Activate
from tenfuse.nn._module import Module

__all__ = ["Identity", "ModuleList", "Sequential"]


class Identity(Module):
    """Returns its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def __repr__(self) -> str:
        return "Identity()"


class ModuleList(Module):
    """Modules under the names "0", "1" and so on. It has no `forward`."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._layers: list[Module] = []
        self.extend(modules)

    def append(self, layer: Module) -> None:
        """Adds a last layer."""
        self._layers.append(self._checked(layer))

    def extend(self, modules: Iterable[Module]) -> None:
        """Adds each in turn."""
        for layer in list(modules):
            self.append(layer)

    def _checked(self, layer: Module) -> Module:
        if not isinstance(layer, Module):
            raise TypeError(f"{type(self).__name__}: expected a Module, got {type(layer).__name__}")
        return layer

    def _members(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).copy().items() if name != "_layers"}
        return {**{str(index): layer for index, layer in enumerate(self._layers)}, **others}

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __getitem__(self, index: int | slice) -> Any:
        """A layer, or a list of them."""
        return self._layers[index]

    def __setitem__(self, index: int, layer: Module) -> None:
        self._layers[index] = self._checked(layer)

    def __repr__(self) -> str:
        return f"ModuleList({self._layers})"


class Sequential(ModuleList):
    """Layers applied in turn. A Linear or a convolution runs the next activation in its kernel."""

    def __init__(self, *layers: Module) -> None:
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        layers = self._layers[::-1]
        while layers:
            layer = layers.pop()
            both = _fused(layer, layers[-1], x) if layers else None
            if both is not None:
                layers.pop()
            x = layer(x) if both is None else both
        return x

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._layers))})"


_PLAIN_CALL, _PLAIN_ACTIVATION = Module.__call__, Activate.forward


def _runs(layer: Module, forward: object) -> bool:
    """Whether calling `layer` does nothing but run the function `forward`."""
    kind = type(layer)
    return kind.__call__ is _PLAIN_CALL and kind.forward is forward and "forward" not in vars(layer)


def _fused(layer: Module, following: Module, x: Tensor) -> Tensor | None:
    """`following(layer(x))` in one kernel, if that can be done."""
    if not isinstance(following, Activate) or not _runs(following, _PLAIN_ACTIVATION):
        return None
    if not _runs(layer, type(layer)._fusable_forward):
        return None
    layer._begin_calls()
    return layer.forward_fused(x, following.activation)
