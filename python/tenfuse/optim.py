"""Optimizers, with PyTorch's names, defaults and formulas."""

from collections.abc import Iterable

from tenfuse import _core
from tenfuse._core import Tensor

__all__ = ["SGD", "AdamW", "Optimizer"]


class Optimizer:
    """Updates parameters in place from their gradients, with one kernel per parameter.

    State is float32, or float64 for a float64 parameter.
    """

    _parameters: list[Tensor]
    _optimizer: _core._Optimizer

    def step(self) -> None:
        """Takes one step. Parameters with no gradient are left alone."""
        self._optimizer.step()

    def zero_grad(self) -> None:
        """Clears every gradient."""
        self._optimizer.zero_grad()

    def parameters(self) -> list[Tensor]:
        """The tensors that a step updates."""
        return list(self._parameters)

    @property
    def lr(self) -> float:
        """The learning rate. A new one takes effect at the next step, also in a captured one."""
        return self._optimizer.lr()

    @lr.setter
    def lr(self, value: float) -> None:
        self._optimizer.set_lr(value)


def _listed(op: str, parameters: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, Tensor):
        raise TypeError(f"{op}: expected a list of tensors, got one tensor")
    return list(parameters)


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if asked."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        self._parameters = _listed("SGD", params)
        self._optimizer = _core._sgd(
            self._parameters, lr, momentum, dampening, weight_decay, nesterov
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        self._parameters = _listed("AdamW", params)
        self._optimizer = _core._adamw(self._parameters, lr, betas, eps, weight_decay)
