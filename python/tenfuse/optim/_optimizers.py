"""The optimizers and their groups of parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._errors import InvalidArgument

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class _Group(Mapping[str, Any]):
    """A group's "params" and settings. Only its "lr" can be changed."""

    def __init__(self, optimizer: _core._Optimizer, index: int, entries: dict[str, Any]) -> None:
        self._optimizer, self._index, self._entries = optimizer, index, entries

    def __getitem__(self, key: str) -> Any:
        return self._optimizer.lr(self._index) if key == "lr" else self._entries[key]

    def __setitem__(self, key: str, value: float) -> None:
        if key != "lr":
            raise InvalidArgument(f'param_groups: "{key}" is fixed; only "lr" can be changed')
        self._optimizer.set_lr(value, self._index)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))


class Optimizer:
    """Updates parameters in place from their gradients, with one kernel per parameter.

    `params` are tensors, or groups: dicts of "params" and of settings that differ from the
    defaults. State is float32, or float64 for a float64 parameter.
    """

    _optimizer: _core._Optimizer

    def __init__(self, kind: Any, params: Params, **defaults: Any) -> None:
        """`defaults` are in the order in which `kind` takes them."""
        self._kind = kind
        self.defaults = defaults
        self.param_groups: list[_Group] = []
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}: expected a list of tensors, got one tensor")
        listed: list[Any] = list(params)
        for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Adds `group["params"]`, with the settings that `group` gives, and a "name" if it has."""
        op = type(self).__name__
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(f'{op}: a group must be a dict that has "params"')
        if unknown := sorted(group.keys() - self.defaults.keys() - {"params", "name"}):
            choices = ", ".join(self.defaults)
            raise InvalidArgument(f'{op}: there is no setting "{unknown[0]}"; use {choices}')
        given = group["params"]
        tensors = [given] if isinstance(given, Tensor) else list(given)
        entries = {**self.defaults, **group, "params": tensors}
        settings = [entries[key] for key in self.defaults]
        if self.param_groups:
            self._kind.add_param_group(self._optimizer, tensors, *settings)
        else:
            self._optimizer = self._kind(tensors, *settings)
        self.param_groups.append(_Group(self._optimizer, len(self.param_groups), entries))

    def step(self) -> None:
        """Takes one step. Parameters with no gradient are left alone."""
        self._optimizer.step()

    def step_if(self, condition: Tensor) -> None:
        """A step that changes no parameter and no moment unless `condition`, a 0-d bool, holds.

        The host does not wait for it, so the step is counted either way.
        """
        self._optimizer.step_if(condition)

    def zero_grad(self) -> None:
        """Clears every gradient."""
        self._optimizer.zero_grad()

    def parameters(self) -> list[Tensor]:
        """The tensors that a step updates."""
        return [tensor for group in self.param_groups for tensor in group["params"]]

    @property
    def lr(self) -> float:
        """The first group's learning rate.

        A new one is for every group, and takes effect at the next step, also in a captured one.
        """
        return self._optimizer.lr(0)

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def state_dict(self) -> dict[str, Tensor]:
        """What changes in training, ready for `save`. The moments are not copied.

        The keys are "param_groups.0.lr", "state.0.step", "state.0.exp_avg" and so on.
        """
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Resumes exactly, given the same settings and order of parameters.

        A missing, unknown or misshapen key is named, and nothing changes.
        """
        self._optimizer.load_state_dict(dict(state))


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum if asked."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            _core._SGD,
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )


class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient, unless it is decoupled."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            _core._Adam,
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            _core._AdamW,
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
        )


class RMSprop(Optimizer):
    """Divides each gradient by the root of a running mean of its squares."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            _core._RMSprop,
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )
