"""Batch normalisation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenfuse import _core
from tenfuse._autograd import repeating
from tenfuse._core import Tensor
from tenfuse._errors import ShapeMismatch
from tenfuse.nn._module import Module

if TYPE_CHECKING:
    from tenfuse._hints import Activation, DTypeLike

__all__ = ["BatchNorm", "BatchNorm1d", "BatchNorm2d"]


class _NormBase(Module):
    """The state of BatchNorm and InstanceNorm, under the keys of PyTorch's checkpoints."""

    def __init__(
        self,
        num_features: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        track_running_stats: bool,
        dtype: DTypeLike,
        device: str | None,
    ) -> None:
        def filled(value: float) -> Tensor:
            return _core.full(num_features, value, dtype=dtype, device=device)

        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = filled(1).requires_grad_() if affine else None
        self.bias = filled(0).requires_grad_() if affine else None
        self.running_mean = filled(0) if track_running_stats else None
        self.running_var = filled(1) if track_running_stats else None
        self.num_batches_tracked = _core.full((), 0, device=device) if track_running_stats else None

    def __repr__(self) -> str:
        options = f"eps={self.eps}, momentum={self.momentum}, affine={self.weight is not None}"
        return f"{type(self).__name__}({self.num_features}, {options})"


class BatchNorm(_NormBase):
    """`batch_norm` of [N, C, ...], with its parameters and running statistics.

    With a `momentum` of None, those are the mean over all batches so far. Without
    `track_running_stats`, the batch's statistics serve in eval mode too.
    """

    _ranks: tuple[int, ...] = ()
    _layouts = ""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype, device)

    def forward(
        self, x: Tensor, activation: Activation = "none", skip: Tensor | None = None
    ) -> Tensor:
        """`activation(batch_norm(x) + skip)`, with both in the kernel that normalises."""
        if self._ranks and x.ndim not in self._ranks:
            name = type(self).__name__
            raise ShapeMismatch(f"{name}: the input is {list(x.shape)}; it must be {self._layouts}")
        count = self.num_batches_tracked if self.training and not repeating.get() else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0 if count is None else 1 / (count.item() + 1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        training = self.training or self.running_mean is None
        y = _core.batch_norm(
            x, *state, training, momentum, self.eps, activation=activation, skip=skip
        )
        if count is not None:
            count += 1
        return y

    def forward_fused(self, x: Tensor, activation: Activation) -> Tensor:
        return self.forward(x, activation)


class BatchNorm1d(BatchNorm):
    """BatchNorm of [N, C] or [N, C, L]."""

    _ranks, _layouts = (2, 3), "[N, C] or [N, C, L]"


class BatchNorm2d(BatchNorm):
    """BatchNorm of [N, C, H, W]."""

    _ranks, _layouts = (4,), "[N, C, H, W]"
