"""The base of every layer and model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._device import is_dtype
from tenfuse._errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tenfuse._quantized import QuantizedTensor
from tenfuse.nn._slots import Slot, quantized_in, slots_of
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
        return [(each.key, each.tensor) for each in self._entries() if not each.is_parameter]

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
        tensors = [(each.key, each.tensor) for each in self._entries()]
        place = None if device is None else _core._device_name(str(device))
        # A GPU may lack one of the two dtypes, and the CPU has them all.
        if place == "cpu" and dtype is not None and _core.is_floating(dtype):
            _core._move_tensors(tensors, place)
        if dtype is not None:
            _core._convert_tensors(tensors, dtype)
        if place is not None:
            _core._move_tensors(tensors, place)
            moved: dict[int, QuantizedTensor] = {}
            for slot, weight in list(quantized_in(self)):
                moved[id(weight)] = moved.get(id(weight)) or weight.to(place)
                slot.put(moved[id(weight)])
        return self

    def state_dict(self) -> dict[str, Any]:
        """The parameters and persistent buffers, detached but not copied, and quantized weights."""
        dense = {each.key: each.tensor.detach() for each in self._all_entries() if each.persistent}
        return dense | {slot.key: weight for slot, weight in quantized_in(self)}

    def load_state_dict(
        self, state: Mapping[str, TensorLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Copies values in.

        A misshapen key, or if `strict` a missing or unknown one, is named, and nothing changes.
        A quantized value takes the place of a frozen weight, and is dequantized into any other.
        """
        own, given = self.state_dict(), dict(state)
        replacements = self._take_quantized(own, given)
        keys = _core._load_state_dict(list(own.items()), given, bool(strict))
        for slot, weight in replacements:
            slot.put(weight)
        return IncompatibleKeys(*keys)

    def _take_quantized(
        self, own: dict[str, Any], given: dict[str, Any]
    ) -> list[tuple[Slot, QuantizedTensor]]:
        """The weights to replace. It leaves the two dicts with tensors alone."""
        slots = {slot.key: slot for slot in slots_of(self) if slot.key in own}
        nothing = _core.empty(0)
        replacements, replaced = [], {}
        for key, value in given.items():
            slot, is_quantized = slots.get(key), isinstance(value, QuantizedTensor)
            if slot is None:
                given[key] = nothing if is_quantized else value
            elif is_quantized and getattr(slot.value, "requires_grad", False):
                given[key] = value.dequantize()
            elif is_quantized:
                if value.shape != slot.value.shape:
                    raise ShapeMismatch(
                        f'load_state_dict: "{key}" is {list(value.shape)}; '
                        f"it must be {list(slot.value.shape)}"
                    )
                replaced[id(slot.value)] = value.to(slot.value.device)
                own[key] = given[key] = nothing
            elif isinstance(slot.value, QuantizedTensor):
                raise DTypeMismatch(
                    f'load_state_dict: "{key}" is quantized in the model, and its new value is '
                    "not; call quantize on that"
                )
        for key, slot in slots.items():
            # A weight that layers share stays shared.
            if id(slot.value) in replaced:
                replacements.append((slot, replaced[id(slot.value)]))
            if isinstance(own[key], QuantizedTensor):
                own[key] = nothing
        return replacements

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
                persistent = key not in self._transient_keys
                yield _Entry(prefix + key, member, kind == "parameter", persistent)


class _Entry(NamedTuple):
    key: str
    tensor: Tensor
    is_parameter: bool
    persistent: bool


_Item = TypeVar("_Item")


def _each_once(named: list[tuple[str, _Item]]) -> list[_Item]:
    return list({id(item): item for _, item in named}.values())
