"""Activations as layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenfuse._core import Tensor
from tenfuse._elementwise import activate, checked_activation
from tenfuse.nn._module import Module

if TYPE_CHECKING:
    from tenfuse._hints import Activation

__all__ = ["GELU", "Activate", "ReLU", "SiLU", "Sigmoid", "Tanh"]


class Activate(Module):
    """An activation as a layer."""

    def __init__(self, activation: Activation) -> None:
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
