"""The base of every layer and model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._errors import InvalidArgument

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike, TensorLike

__all__ = ["IncompatibleKeys", "Module"]

_Self = TypeVar("_Self", bound="Module")


class IncompatibleKeys(NamedTuple):
    """What a `load_state_dict` that is not strict has passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model. Subclass it, and define `forward`, with any arguments.

    An attribute that is a tensor is part of its state: a parameter if it requires a gradient, or
    did before it was frozen, and else a buffer. One that is a Module, or a list or dict of either,
    is searched in turn. A result with a gradient's history is not state, unless its name has been
    given to `register_buffer`.
    """

    training = True
    # Keys within this module. Each set is replaced when it changes, so copies stay apart.
    _parameter_keys: frozenset[str] = frozenset()
    _buffer_keys: frozenset[str] = frozenset()
    _transient_keys: frozenset[str] = frozenset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def forward_fused(self, x: Tensor, activation: str) -> Tensor | None:
        """`activation(self(x))` with the activation in the layer's own kernel, or None.

        Sequential asks this of a layer that an activation follows, unless a subclass has since
        overridden `forward`.
        """
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            others = self._parameter_keys - {name}
            is_parameter = value.requires_grad and value.is_leaf
            self._parameter_keys = others | {name} if is_parameter else others
        super().__setattr__(name, value)

    def register_parameter(self, name: str, parameter: Tensor | None) -> None:
        """Makes a floating leaf require a gradient, and sets it as an attribute."""
        if parameter is not None and not parameter.is_leaf:
            raise InvalidArgument(f'register_parameter: "{name}" is not a floating-point leaf')
        setattr(self, name, None if parameter is None else parameter.requires_grad_())

    def register_buffer(self, name: str, buffer: Tensor | None, persistent: bool = True) -> None:
        """Sets an attribute. One that is not `persistent` stays out of the state dict."""
        setattr(self, name, buffer)
        self._buffer_keys |= {name}
        others = self._transient_keys - {name}
        self._transient_keys = others if persistent else others | {name}

    def register_module(self, name: str, child: Module) -> None:
        """Sets an attribute."""
        setattr(self, name, child)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Its own parameters and its children's, such as "0.weight", frozen ones included."""
        return [(each.key, each.tensor) for each in self._entries() if each.is_parameter]

    def parameters(self) -> list[Tensor]:
        """Each parameter once, also where layers share it."""
        return _each_once(self.named_parameters())

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Its own and its children's state that is not trained, such as "1.running_mean"."""
        return [(each.key, each.tensor) for each in self._entries() if not each.is_parameter]

    def buffers(self) -> list[Tensor]:
        """Each buffer once."""
        return _each_once(self.named_buffers())

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly below it."""
        return [(key, each) for key, each in _flat(self._members()) if isinstance(each, Module)]

    def children(self) -> list[Module]:
        """The modules directly below it, each once."""
        return _each_once(self.named_children())

    def named_modules(self) -> list[tuple[str, Module]]:
        """Itself, under "", and every module below it."""
        return [("", self)] + [
            (f"{name}.{key}" if key else name, module)
            for name, child in self.named_children()
            for key, module in child.named_modules()
        ]

    def modules(self) -> list[Module]:
        """Itself and every module below it, each once."""
        return _each_once(self.named_modules())

    def train(self: _Self, mode: bool = True) -> _Self:
        """Sets `training`, on which dropout and batch normalisation depend, here and below."""
        self.training = bool(mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: _Self) -> _Self:
        """`train(False)`."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Clears every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        """Freezes every parameter, or lets it collect a gradient again."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self: _Self, device: DTypeLike | None = None, dtype: DTypeLike | None = None) -> _Self:
        """Moves its tensors and their gradients in place, and converts the floating ones.

        A dtype may also come first, alone.
        """
        if dtype is None and _is_dtype(device):
            device, dtype = None, device
        tensors = [(each.key, each.tensor) for each in self._entries()]
        place = None if device is None else _core._device_name(str(device))
        # A GPU may lack one of the two dtypes, and the CPU has them all.
        if place == "cpu" and dtype is not None and _core.is_floating(dtype):
            _core._move_tensors(tensors, place)
        if dtype is not None:
            _core._convert_tensors(tensors, dtype)
        if place is not None:
            _core._move_tensors(tensors, place)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and the persistent buffers, detached but not copied."""
        return {each.key: each.tensor.detach() for each in self._entries() if each.persistent}

    def load_state_dict(
        self, state: Mapping[str, TensorLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Copies values in.

        A misshapen key, or if `strict` a missing or unknown one, is named, and nothing changes.
        """
        own = list(self.state_dict().items())
        return IncompatibleKeys(*_core._load_state_dict(own, dict(state), bool(strict)))

    def _members(self) -> dict[str, Any]:
        return vars(self)

    def _entries(self, prefix: str = "") -> Iterator[_Entry]:
        for key, member in list(_flat(self._members())):
            if isinstance(member, Module):
                yield from member._entries(f"{prefix}{key}.")
            elif member.is_leaf or key in self._buffer_keys:
                if member.is_leaf and member.requires_grad and key not in self._parameter_keys:
                    self._parameter_keys |= {key}
                is_parameter = key in self._parameter_keys
                yield _Entry(prefix + key, member, is_parameter, key not in self._transient_keys)


class _Entry(NamedTuple):
    key: str
    tensor: Tensor
    is_parameter: bool
    persistent: bool


def _flat(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor | Module]]:
    """The tensors and modules in nested lists and dicts."""
    if isinstance(value, Tensor | Module):
        yield ".".join(path), value
    elif isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for name, member in members:
            yield from _flat(member, (*path, str(name)))


_Item = TypeVar("_Item")


def _each_once(named: list[tuple[str, _Item]]) -> list[_Item]:
    return list({id(item): item for _, item in named}.values())


def _is_dtype(value: DTypeLike | None) -> bool:
    if not isinstance(value, str):
        return value is not None
    try:
        _core.itemsize(value)
    except InvalidArgument:
        return False
    return True
