"""The optimizers and their groups of parameters."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._errors import InvalidArgument

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]


# Those of all the optimizers, and what people call them. A group refuses a key that is like one of
# these but is no setting of its own, since that would be ignored.
_SETTINGS = (
    *("lr", "learning_rate", "initial_lr", "weight_decay", "decoupled_weight_decay", "maximize"),
    *(
        "momentum",
        "dampening",
        "nesterov",
        "betas",
        "eps",
        "epsilon",
        "amsgrad",
        "alpha",
        "centered",
    ),
)


def _check_key(op: str, key: str, settings: Iterable[str]) -> None:
    if key not in settings and difflib.get_close_matches(key, _SETTINGS, cutoff=0.8):
        raise InvalidArgument(f'{op}: there is no setting "{key}"; use {", ".join(settings)}')


def _listed(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)


def _fixed(setting: Any) -> Any:
    """A list, as of betas, becomes a tuple: an edit to it would never reach the library."""
    return tuple(setting) if isinstance(setting, list) else setting


class _Group(MutableMapping[str, Any]):
    """A group's "params", its settings, and any keys of the user's own."""

    def __init__(
        self, op: str, optimizer: Any, index: int, settings: list[str], entries: dict[str, Any]
    ) -> None:
        self._op, self._optimizer, self._index = op, optimizer, index
        self._settings, self._entries = settings, entries

    def _current(self) -> dict[str, Any]:
        """The entries, with the rates, which a schedule changes on the other side."""
        self._entries["lr"] = self._optimizer.lr(self._index)
        if (initial := self._optimizer.initial_lr(self._index)) is not None:
            self._entries["initial_lr"] = initial
        return self._entries

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        _check_key(self._op, key, self._settings)
        if key == "lr":
            self._optimizer.set_lr(value, self._index)
        elif key in self._settings:
            value = _fixed(value)
            entries = self._current() | {key: value}
            self._optimizer.set_options(self._index, *map(entries.get, self._settings))
        elif key == "params" and not isinstance(value, list):
            value = _listed(value)
        self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        if key in ("params", "initial_lr", *self._settings):
            raise InvalidArgument(f'{self._op}: a group cannot do without "{key}"')
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def __repr__(self) -> str:
        return repr(dict(self))


class Optimizer:
    """Updates parameters in place from their gradients.

    `params` are tensors, or groups: dicts of "params" and of settings that differ from the
    defaults. Both can be changed later, through `param_groups`. State is float32, or float64 for a
    float64 parameter.
    """

    _optimizer: _core._Optimizer

    def __init__(self, kind: Any, params: Params, **defaults: Any) -> None:
        """`defaults` are in the order in which `kind` takes them."""
        self._kind = kind
        self.defaults = defaults
        self.param_groups: list[MutableMapping[str, Any]] = []
        # The groups and their parameters, as the library last saw them.
        self._groups: list[_Group] = []
        self._members: list[list[Tensor]] = []
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}: expected a list of tensors, got one tensor")
        listed: list[Any] = list(params)
        for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Adds `group["params"]`, with the settings that `group` gives. Other keys are kept."""
        self._catch_up()
        self.param_groups.append(self._added(group))

    def _added(self, group: Mapping[str, Any]) -> _Group:
        op = type(self).__name__
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(f'{op}: a group must be a dict that has "params"')
        for key in group:
            _check_key(op, key, self.defaults)
        tensors = _listed(group["params"])
        entries = {**self.defaults, **group, "params": tensors}
        entries |= {key: _fixed(entries[key]) for key in self.defaults}
        settings = [entries[key] for key in self.defaults]
        if self._groups:
            self._kind.add_param_group(self._optimizer, tensors, *settings)
        else:
            self._optimizer = self._kind(tensors, *settings)
        self._groups.append(
            _Group(op, self._optimizer, len(self._groups), [*self.defaults], entries)
        )
        self._members.append(tensors.copy())
        return self._groups[-1]

    def _catch_up(self) -> None:
        """Passes on what has been done to `param_groups` and to their lists of parameters."""
        known = len(self._groups)
        if not _same(self.param_groups[:known], self._groups):
            raise InvalidArgument(
                f"{type(self).__name__}: a group cannot be removed or replaced; "
                'change its "params" and its settings instead'
            )
        members = [group._entries["params"] for group in self._groups]
        if not all(map(_same, members, self._members)):
            self._optimizer.set_parameters(members)
            self._members = [tensors.copy() for tensors in members]
        for index in range(known, len(self.param_groups)):
            self.param_groups[index] = self._added(self.param_groups[index])

    def _current(self) -> _core._Optimizer:
        self._catch_up()
        return self._optimizer

    def step(self) -> None:
        """Takes one step. Parameters with no gradient are left alone."""
        self._current().step()

    def step_if(self, condition: Tensor) -> None:
        """A step that changes nothing, and does not count, unless `condition`, a 0-d bool, holds.

        The host does not wait for it.
        """
        self._current().step_if(condition)

    def zero_grad(self) -> None:
        """Clears every gradient."""
        self._current().zero_grad()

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
        """The settings and the state, ready for `save`. The moments are not copied.

        The keys are "param_groups.0.lr", "state.0.step", "state.0.exp_avg" and so on.
        """
        return self._current().state_dict()

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Resumes exactly, given the same groups and order of parameters.

        A setting that `state` lacks stays as it is. Any other missing, unknown or misshapen key is
        named, and nothing changes.
        """
        self._current().load_state_dict(dict(state))
        loaded = self._optimizer.state_dict()
        for index, group in enumerate(self._groups):
            for key in self.defaults:
                group._entries[key] = _fixed(loaded[f"param_groups.{index}.{key}"].tolist())

    def __getstate__(self) -> dict[str, Any]:
        state = self.state_dict()
        groups = [{k: v for k, v in group.items() if k != "initial_lr"} for group in self._groups]
        own = {
            k: v for k, v in vars(self).items() if k not in ("_optimizer", "_groups", "_members")
        }
        return own | {"param_groups": groups, "_state": state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, _groups=[], _members=[])
        self.load_state_dict(vars(self).pop("_state"))


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments after `params`, in its signature's order."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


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
        super().__init__(_core._SGD, params, **_settings(locals()))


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
        super().__init__(_core._Adam, params, **_settings(locals()))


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
        super().__init__(_core._AdamW, params, **_settings(locals()))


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
        super().__init__(_core._RMSprop, params, **_settings(locals()))
