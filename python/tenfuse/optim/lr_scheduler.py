"""Learning-rate schedules, with PyTorch's names and defaults."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse.optim._optimizers import Optimizer

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR"]


class LRScheduler:
    """Sets the learning rate of each of an optimizer's groups. Making one sets that of step 0.

    The rate follows from the number of steps so far, and from the base rate: the one that the
    group had when its first schedule was made.
    """

    _schedule: _core._LRScheduler

    def step(self) -> None:
        """Moves on by one step; call it after the optimizer's. Captured, it runs on each replay."""
        self._schedule.step()

    @property
    def last_epoch(self) -> int:
        """The steps so far."""
        return self._schedule.last_epoch()

    def get_last_lr(self) -> list[float]:
        """Each group's rate."""
        return self._schedule.get_last_lr()

    def state_dict(self) -> dict[str, Tensor]:
        """The keys "last_epoch" and "base_lrs", ready for `save`."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Resumes exactly, and sets the rates. A bad key is named, and nothing changes."""
        self._schedule.load_state_dict(dict(state))

    def _driving(self, optimizer: Optimizer) -> _core._Optimizer:
        if not isinstance(optimizer, Optimizer):
            given = type(optimizer).__name__
            raise TypeError(f"{type(self).__name__}: expected a tenfuse Optimizer, got {given}")
        self.optimizer = optimizer
        return optimizer._optimizer


class LambdaLR(LRScheduler):
    """The base rate times `lr_lambda(step)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self._schedule = _core._lambda_lr(self._driving(optimizer), lambda i: float(lr_lambda(i)))


class LinearLR(LRScheduler):
    """A warm-up: the base rate times a factor that changes linearly for `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1,
        total_iters: int = 5,
    ) -> None:
        driven = self._driving(optimizer)
        self._schedule = _core._linear_lr(driven, start_factor, end_factor, total_iters)


class CosineAnnealingLR(LRScheduler):
    """A cosine that falls from the base rate to `eta_min` in `T_max` steps, then rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0) -> None:
        self._schedule = _core._cosine_lr(self._driving(optimizer), T_max, eta_min)


class SequentialLR(LRScheduler):
    """The first of `schedulers`, and from each of the `milestones` on the next from its start."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Iterable[LRScheduler], milestones: Iterable[int]
    ) -> None:
        parts = [each._schedule for each in schedulers]
        self._schedule = _core._sequential_lr(self._driving(optimizer), parts, list(milestones))
