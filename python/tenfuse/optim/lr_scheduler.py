"""Learning-rate schedules, with PyTorch's names and defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._interchange import asarray
from tenfuse.optim._optimizers import Optimizer

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR"]


class LRScheduler:
    """Sets the learning rate of each of an optimizer's groups. Making one sets that of step 0.

    The base rate is the one that a group had when its first schedule was made. LinearLR and
    CosineAnnealingLR scale the present rate, so they combine with each other and with a rate that
    is set by hand.
    """

    _copied_state: dict[str, Tensor]

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            given = type(optimizer).__name__
            raise TypeError(f"{type(self).__name__}: expected a tenfuse Optimizer, got {given}")
        self.optimizer = optimizer
        self._schedule = self._build(optimizer._current())

    def _build(self, optimizer: _core._Optimizer) -> _core._LRScheduler:
        raise NotImplementedError(f"{type(self).__name__}: use LambdaLR for a schedule of your own")

    @functools.cached_property
    def _schedule(self) -> _core._LRScheduler:
        """That of a copy. It is built on first use, when all that a function refers to is whole."""
        rates = asarray([group["lr"] for group in self.optimizer.param_groups], "float64")
        schedule = self._build(self.optimizer._current())
        state = {"last_epoch": self._copied_state["last_epoch"], "last_lrs": rates}
        schedule.load_state_dict({**schedule.state_dict(), **state})
        return schedule

    def __getstate__(self) -> dict[str, Any]:
        state = self.state_dict()
        return {k: v for k, v in vars(self).items() if k != "_schedule"} | {"_copied_state": state}

    def step(self) -> None:
        """Moves on by one step; call it after the optimizer's. Captured, it runs on each replay."""
        self.optimizer._catch_up()
        self._schedule.step()

    @property
    def last_epoch(self) -> int:
        """The steps so far."""
        return self._schedule.last_epoch()

    def get_last_lr(self) -> list[float]:
        """Each group's rate."""
        return self._schedule.get_last_lr()

    def state_dict(self) -> dict[str, Tensor]:
        """The keys "last_epoch", "base_lrs" and "last_lrs", ready for `save`."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Resumes exactly, and sets the rates. A bad key is named, and nothing changes."""
        self._schedule.load_state_dict(dict(state))


class LambdaLR(LRScheduler):
    """The base rate times `lr_lambda(step)`. A list has a function for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Iterable[Callable[[int], float]],
    ) -> None:
        # The library refers to these weakly, which not every callable allows.
        self._for_all = callable(lr_lambda)
        functions = [lr_lambda] if callable(lr_lambda) else lr_lambda
        self._factors = [functools.partial(function) for function in functions]
        super().__init__(optimizer)

    def _build(self, optimizer: _core._Optimizer) -> _core._LRScheduler:
        if self._for_all:
            return _core._lambda_lr(optimizer, self._factors[0])
        return _core._lambda_lrs(optimizer, self._factors)


class LinearLR(LRScheduler):
    """A warm-up: the base rate times a factor that changes linearly for `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1,
        total_iters: int = 5,
    ) -> None:
        self._settings = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def _build(self, optimizer: _core._Optimizer) -> _core._LRScheduler:
        return _core._linear_lr(optimizer, *self._settings)


class CosineAnnealingLR(LRScheduler):
    """A cosine that falls from the base rate to `eta_min` in `T_max` steps, then rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0) -> None:
        self._settings = T_max, eta_min
        super().__init__(optimizer)

    def _build(self, optimizer: _core._Optimizer) -> _core._LRScheduler:
        return _core._cosine_lr(optimizer, *self._settings)


class SequentialLR(LRScheduler):
    """The first of `schedulers`, and from each of the `milestones` on the next from its start."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Iterable[LRScheduler], milestones: Iterable[int]
    ) -> None:
        self._parts, self._milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)

    def _build(self, optimizer: _core._Optimizer) -> _core._LRScheduler:
        parts = [each._schedule for each in self._parts]
        return _core._sequential_lr(optimizer, parts, self._milestones)
