"""Low-rank adaptation of a Linear."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._autograd import no_grad
from tenfuse._core import Generator, Tensor
from tenfuse._errors import InvalidArgument
from tenfuse._quantized import QuantizedTensor
from tenfuse.nn._linear import Linear
from tenfuse.nn._module import Module
from tenfuse.nn._parameters import narrowed

if TYPE_CHECKING:
    from tenfuse._hints import Activation

__all__ = ["LoRALinear"]


class LoRALinear(Module):
    """A Linear whose weight is `base_weight + alpha / rank * lora_B @ lora_A`.

    It shares the parameters of `base`, and freezes them. `alpha` defaults to `rank`. `lora_B`
    starts as zeros, so the layer starts as `base`. The factors are at least float32. The update is
    added in the epilogue of the layer's own GEMM, before its activation.
    """

    def __init__(
        self,
        base: Linear,
        rank: int,
        alpha: float | None = None,
        *,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(base, Linear):
            raise TypeError(f"LoRALinear: expected a Linear, got {type(base).__name__}")
        if rank < 1:
            raise InvalidArgument(f"LoRALinear: the rank is {rank}; it must be 1 or more")
        if alpha is not None and not math.isfinite(alpha):
            raise InvalidArgument("LoRALinear: alpha must be finite")
        self.scaling = 1.0 if alpha is None else alpha / rank
        self.activation = base.activation
        self._parameter_keys |= {"weight", "bias"}
        vars(self)["weight"], self.bias = base.weight, base.bias
        outputs, inputs = self.base_weight.shape
        dtype, device = _core.compute_type(self._dtype), self.base_weight.device
        self.lora_A, _ = _core._linear_parameters(inputs, rank, False, dtype, device, generator)
        self.lora_B = _core.zeros((outputs, rank), dtype=dtype, device=device, requires_grad=True)
        base.requires_grad_(False)

    @property
    def base_weight(self) -> Any:
        """The frozen parameter or the QuantizedTensor, whose key is "weight"."""
        return vars(self)["weight"]

    @base_weight.setter
    def base_weight(self, value: Tensor | QuantizedTensor) -> None:
        if isinstance(value, Tensor):
            self._declare("weight", value)
        vars(self)["weight"] = value

    @property
    def _dtype(self) -> str:
        return str(getattr(self.base_weight, "dtype", "float32"))

    @property
    def weight(self) -> Tensor:
        """The weight with the update in it, for code that reads a layer's weight directly.

        It is computed at each use, is read-only, and passes its gradient on to the factors.
        """
        base = self.base_weight
        if isinstance(base, QuantizedTensor):
            base = base.dequantize()
        weight = _core.gemm(
            self.lora_B, self.lora_A, alpha=self.scaling, residual=base, out_dtype=base.dtype
        )
        return _core._read_only(weight)

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        """The layer, with another `activation` than its own if one is given."""
        activation = activation or self.activation
        low = _core.gemm(x, narrowed(self.lora_A, x).mT, alpha=self.scaling)
        update = _core.linear(low, narrowed(self.lora_B, x))
        weight, bias = narrowed(self.base_weight, x), narrowed(self.bias, x)
        # A residual's gradient takes no kernel, but it is added after the activation.
        if activation == "none":
            return _core.linear(x, weight, bias, residual=update)
        return _core.gemm(x, weight.mT, beta=1, c=update, bias=bias, activation=activation)

    def forward_fused(self, x: Tensor, activation: Activation) -> Tensor | None:
        return self.forward(x, activation) if self.activation == "none" else None

    def merge(self) -> Linear:
        """A new Linear that has the update in its weight. This layer stays as it is."""
        outputs, inputs = self.base_weight.shape
        merged = Linear(
            inputs,
            outputs,
            self.bias is not None,
            activation=self.activation,
            dtype=self._dtype,
            device=self.base_weight.device,
            generator=Generator(0),
        )
        with no_grad():
            merged.load_state_dict(self.state_dict() | {"weight": self.weight}, strict=False)
        return merged

    def __repr__(self) -> str:
        (rank, inputs), outputs = self.lora_A.shape, self.lora_B.shape[0]
        return f"LoRALinear({inputs}, {outputs}, rank={rank}, alpha={self.scaling * rank})"
