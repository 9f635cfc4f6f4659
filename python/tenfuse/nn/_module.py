"""The base of every layer and model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._device import is_dtype
from tenfuse._errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tenfuse._interchange import from_dlpack, is_pytorchs
from tenfuse._quantized import QuantizedTensor
from tenfuse.nn._state import StateHolder, flattened

if TYPE_CHECKING:
    from tenfuse._hints import Activation, DTypeLike, TensorLike

__all__ = ["IncompatibleKeys", "Module"]

_Self = TypeVar("_Self", bound="Module")


class IncompatibleKeys(NamedTuple):
    """What a `load_state_dict` that is not strict has passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(StateHolder):
    """A layer or a model. Subclass it, and define `forward`, with any arguments.

    An attribute that is a tensor is part of its state: a parameter if it is an `nn.Parameter` or
    another leaf that requires a gradient, and else a buffer. One that is a Module, or a list or
    dict of either, is searched in turn. What `forward` keeps under a new name is not state. A
    QuantizedTensor is in the state dict, and is neither a parameter nor a buffer.
    """

    training = True
    # The `forward` that `forward_fused` was written for.
    _fusable_forward: ClassVar[object] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward_fused" in vars(cls):
            cls._fusable_forward = cls.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def forward_fused(self, x: Tensor, activation: Activation) -> Tensor | None:
        """`activation(self(x))` with the activation in the layer's own kernel, or None.

        Sequential asks this of a layer that an activation follows, unless `forward` or
        `__call__` has since been overridden or replaced.
        """
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_calls()
        return self.forward(*args, **kwargs)

    def register_parameter(self, name: str, parameter: Tensor | None) -> None:
        """Makes a floating leaf require a gradient, and sets it as an attribute."""
        if parameter is not None and not parameter.is_leaf:
            raise InvalidArgument(
                f'register_parameter: "{name}" is not a floating-point leaf; '
                "make one with nn.Parameter"
            )
        setattr(self, name, None if parameter is None else parameter.requires_grad_())

    def register_buffer(self, name: str, buffer: Tensor | None, persistent: bool = True) -> None:
        """Sets an attribute. One that is not `persistent` stays out of the state dict."""
        self._parameter_keys -= {name}
        self._buffer_keys |= {name}
        setattr(self, name, buffer)
        others = self._transient_keys - {name}
        self._transient_keys = others if persistent else others | {name}

    def register_module(self, name: str, child: Module) -> None:
        """Sets an attribute."""
        setattr(self, name, child)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Its own parameters and its children's, such as "0.weight", frozen ones included."""
        return [(each.key, each.tensor) for each in self._all_entries() if each.is_parameter]

    def parameters(self) -> list[Tensor]:
        """Each parameter once, also where layers share it."""
        return _each_once(self.named_parameters())

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Its own and its children's state that is not trained, such as "1.running_mean"."""
        return [(each.key, each.tensor) for each in self._entries() if each.kind == "buffer"]

    def buffers(self) -> list[Tensor]:
        """Each buffer once."""
        return _each_once(self.named_buffers())

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly below it."""
        return [each for each in flattened(self._members()) if isinstance(each[1], Module)]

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

        A dtype may also come first, alone. It waits for the ops that other threads are running.
        """
        if dtype is None and is_dtype(device):
            device, dtype = None, device
        tensors = [(each.key, each.tensor) for each in self._entries() if not each.is_quantized]
        place = None if device is None else _core._device_name(str(device))
        # A GPU may lack one of the two dtypes, and the CPU has them all.
        if place == "cpu" and dtype is not None and _core.is_floating(dtype):
            _core._move_tensors(tensors, place)
        if dtype is not None:
            _core._convert_tensors(tensors, dtype)
        if place is not None:
            _core._move_tensors(tensors, place)
        moved: dict[int, QuantizedTensor] = {}
        for each in [each for each in self._entries() if each.is_quantized]:
            if id(each.tensor) not in moved:
                weight = each.tensor if dtype is None else each.tensor._standing_for(dtype)
                moved[id(each.tensor)] = weight.to(place or weight.device)
            each.owner._replace(each.own_key, moved[id(each.tensor)])
        return self

    def state_dict(self) -> dict[str, Any]:
        """The parameters and persistent buffers, detached but not copied, and quantized weights."""
        return {
            each.key: each.tensor if each.is_quantized else each.tensor.detach()
            for each in self._all_entries()
            if each.persistent
        }

    def load_state_dict(
        self, state: Mapping[str, TensorLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Copies values in: tensors, also PyTorch's, or NumPy arrays.

        A misshapen key, or if `strict` a missing or unknown one, is named, and nothing changes.
        A quantized value takes the place of a frozen matrix, and is dequantized into any other.
        """
        entries = {each.key: each for each in self._all_entries() if each.persistent}
        given: dict[str, Any] = dict(state)
        replacements = {}
        for key in [key for key in entries if key in given]:
            if (weight := entries[key].replacement(given[key])) is not None:
                replacements[id(entries[key].tensor)] = weight
                del given[key], entries[key]
        # The rest are copied. A quantized weight that is left is missing, or has no place.
        nothing = _core.empty(0)
        own = [
            (key, nothing if e.is_quantized else e.tensor.detach()) for key, e in entries.items()
        ]
        for key, value in given.items():
            if isinstance(value, QuantizedTensor):
                given[key] = value.dequantize() if key in entries else nothing
            elif is_pytorchs(value):
                given[key] = from_dlpack(value.detach())
        keys = _core._load_state_dict(own, given, bool(strict))
        for each in list(self._entries()):
            if id(each.tensor) in replacements:
                each.owner._replace(each.own_key, replacements[id(each.tensor)])
        return IncompatibleKeys(*keys)

    def _all_entries(self) -> list[_Entry]:
        """Raises if they would miss a weight."""
        modules: list[Module] = []
        entries = list(self._entries(visited=modules))
        keys: set[str] = set()
        for key, *_ in entries:
            if key in keys:
                raise InvalidArgument(
                    f'{type(self).__name__}: two tensors have the key "{key}"; rename one'
                )
            keys.add(key)
        found = {id(each.tensor) for each in entries}
        for module in modules:
            for name, container, member in module._out_of_sight():
                held = [member]
                if isinstance(member, Module):
                    held = [each.tensor for each in member._entries() if each.is_parameter]
                if any(each.requires_grad and id(each) not in found for each in held):
                    raise InvalidArgument(
                        f'{type(module).__name__}: "{name}" keeps a parameter in a {container}, '
                        "where it would be neither trained nor saved; use a list or a dict, "
                        "or freeze it"
                    )
        return entries

    def _entries(self, prefix: str = "", visited: list[Module] | None = None) -> Iterator[_Entry]:
        if visited is not None:
            visited.append(self)
        # A copy, since another thread's `forward` may set an attribute.
        for key, member in list(flattened(dict(self._members()))):
            if isinstance(member, Module):
                yield from member._entries(f"{prefix}{key}.", visited)
            elif kind := self._kind_of(key, member):
                yield _Entry(prefix + key, member, kind, key not in self._transient_keys, self, key)


class _Entry(NamedTuple):
    key: str
    tensor: Any
    kind: str
    persistent: bool
    owner: Module
    own_key: str

    @property
    def is_parameter(self) -> bool:
        return self.kind == "parameter"

    @property
    def is_quantized(self) -> bool:
        return self.kind == "quantized"

    def replacement(self, value: Any) -> QuantizedTensor | None:
        """What takes this one's place when `value` is loaded, unless that is to be copied in."""
        old = self.tensor._weights if self.is_quantized else self.tensor
        if isinstance(value, QuantizedTensor) and old.ndim > 1 and not old.requires_grad:
            if value.shape != old.shape:
                raise ShapeMismatch(
                    f'load_state_dict: "{self.key}" is {list(value.shape)}; '
                    f"it must be {list(old.shape)}"
                )
            return value.to(old.device)._standing_for(old.dtype)
        if self.is_quantized:
            raise DTypeMismatch(
                f'load_state_dict: "{self.key}" is quantized in the model, and its new value is '
                "not; call quantize on that"
            )
        return None


_Item = TypeVar("_Item")


def _each_once(named: list[tuple[str, _Item]]) -> list[_Item]:
    return list({id(item): item for _, item in named}.values())
