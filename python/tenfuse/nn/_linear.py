"""The fully connected layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._elementwise import checked_activation
from tenfuse._errors import InvalidArgument
from tenfuse.nn._initial import bound_for, initializer
from tenfuse.nn._module import Module
from tenfuse.nn._parameters import narrowed

if TYPE_CHECKING:
    from tenfuse._hints import Activation, DTypeLike

__all__ = ["Linear"]


class Linear(Module):
    """`activation(x @ weight.T + bias)`, in one kernel.

    Parameters start uniform within ±1/sqrt(in_features). An `x` of a narrower floating dtype makes
    the layer compute in that dtype, from rounded copies of its parameters, which stay the master
    weights. `weight` may be replaced by a QuantizedTensor.
    """

    weight: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: Activation = "none",
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.activation = checked_activation("Linear", activation)
        if min(in_features, out_features) < 0:
            raise InvalidArgument(
                f"Linear: the sizes are {in_features} and {out_features}; they must be 0 or more"
            )
        uniform, bound = initializer("Linear", dtype, device, generator), bound_for(in_features)
        self.weight = uniform((out_features, in_features), bound)
        self.bias = uniform((out_features,), bound) if bias else None

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        """The layer, with another `activation` than its own if one is given."""
        weight, bias = narrowed(self.weight, x), narrowed(self.bias, x)
        return _core.linear(x, weight, bias, activation or self.activation)

    def forward_fused(self, x: Tensor, activation: Activation) -> Tensor | None:
        return self.forward(x, activation) if self.activation == "none" else None

    def __repr__(self) -> str:
        out_features, in_features = self.weight.shape
        options = f"bias={self.bias is not None}, activation={self.activation!r}"
        return f"Linear({in_features}, {out_features}, {options})"
