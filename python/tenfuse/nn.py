"""Layers, with PyTorch's names, defaults and state-dict keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._elementwise import activate, checked_activation

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike, TensorLike

__all__ = [
    "GELU",
    "Activate",
    "Linear",
    "Module",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
]


class Module:
    """A layer or a model. Subclass it, and define `forward`.

    An attribute that is a tensor is part of its state, and a parameter if it requires a gradient.
    One that is a Module, or a list or dict of either, is searched in turn.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _members(self) -> dict[str, Any]:
        return vars(self)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Its own parameters and its children's, such as "0.weight"."""
        return [(name, tensor) for name, tensor in _tensors_in(self) if tensor.requires_grad]

    def parameters(self) -> list[Tensor]:
        """Each parameter once, also where layers share it."""
        return list({id(tensor): tensor for _, tensor in self.named_parameters()}.values())

    def zero_grad(self) -> None:
        """Clears every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Its tensors, detached but not copied."""
        return {name: tensor.detach() for name, tensor in _tensors_in(self)}

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Copies values in. A missing, unknown or misshapen key is named, and nothing changes."""
        _core._load_state_dict(list(_tensors_in(self)), dict(state))


def _tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_leaf:
            yield ".".join(path), value
    elif isinstance(value, Module):
        yield from _tensors_in(value._members(), path)
    elif isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for name, member in members:
            yield from _tensors_in(member, (*path, str(name)))


class Linear(Module):
    """`activation(x @ weight.T + bias)`, in one kernel.

    Parameters start uniform within ±1/sqrt(in_features). An `x` of a narrower floating dtype makes
    the layer compute in that dtype, from rounded copies of its parameters, which stay the master
    weights.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: str = "none",
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.activation = checked_activation("Linear", activation)
        self.weight, self.bias = _core._linear_parameters(
            in_features, out_features, bias, dtype, device, generator
        )

    def forward(self, x: Tensor, activation: str | None = None) -> Tensor:
        """The layer, with another `activation` than its own if one is given."""
        weight, bias = self.weight, self.bias
        if isinstance(x, Tensor) and x.dtype != weight.dtype and _is_narrower(x, weight):
            weight = weight.astype(x.dtype)
            bias = None if bias is None else bias.astype(x.dtype)
        return _core.linear(x, weight, bias, activation or self.activation)

    def __repr__(self) -> str:
        out_features, in_features = self.weight.shape
        options = f"bias={self.bias is not None}, activation={self.activation!r}"
        return f"Linear({in_features}, {out_features}, {options})"


def _is_narrower(x: Tensor, than: Tensor) -> bool:
    return _core.is_floating(x.dtype) and _core.itemsize(x.dtype) < _core.itemsize(than.dtype)


class Activate(Module):
    """An activation as a layer."""

    def __init__(self, activation: str) -> None:
        self.activation = checked_activation("Activate", activation)

    def forward(self, x: Tensor) -> Tensor:
        return activate(self.activation, x)

    def __repr__(self) -> str:
        return f"Activate({self.activation!r})"


class ReLU(Activate):
    """max(x, 0)."""

    def __init__(self) -> None:
        super().__init__("relu")


class GELU(Activate):
    """The exact (erf) form, or with `approximate="tanh"` the approximation."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__("gelu" if approximate == "none" else f"gelu_{approximate}")


class SiLU(Activate):
    """x * sigmoid(x)."""

    def __init__(self) -> None:
        super().__init__("silu")


class Sigmoid(Activate):
    """1 / (1 + exp(-x))."""

    def __init__(self) -> None:
        super().__init__("sigmoid")


class Tanh(Activate):
    """The hyperbolic tangent."""

    def __init__(self) -> None:
        super().__init__("tanh")


class Sequential(Module):
    """Layers applied in turn. A Linear and the activation after it run as one kernel."""

    def __init__(self, *layers: Module) -> None:
        self._layers: list[Module] = []
        for layer in layers:
            self.append(layer)

    def append(self, layer: Module) -> None:
        """Adds a last layer."""
        if not isinstance(layer, Module):
            raise TypeError(f"Sequential: expected a Module, got {type(layer).__name__}")
        self._layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        layers = self._layers[::-1]
        while layers:
            layer = layers.pop()
            fused = _fused_activation(layer, layers[-1]) if layers else None
            if fused:
                layers.pop()
            x = layer(x, fused) if fused else layer(x)
        return x

    def _members(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name != "_layers"}
        return {**{str(index): layer for index, layer in enumerate(self._layers)}, **others}

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: int) -> Module:
        return self._layers[index]

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self._layers))})"


def _fused_activation(layer: Module, following: Module) -> str | None:
    """The activation of `following`, if `layer` can apply it."""
    is_plain = type(layer) is Linear and layer.activation == "none"
    if is_plain and isinstance(following, Activate) and type(following).forward is Activate.forward:
        return following.activation
    return None
