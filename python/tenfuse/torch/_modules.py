"""The fused layer as a module."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tenfuse._elementwise import checked_activation
from tenfuse.torch._functional import linear

if TYPE_CHECKING:
    from tenfuse._hints import Activation


class Linear(nn.Linear):
    """`torch.nn.Linear`, with an activation and a residual in the GEMM's epilogue."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "none",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = checked_activation("Linear", activation)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, self.activation, residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"
