"""Tells which of a module's tensors are parameters, which are buffers, and which are neither."""

from __future__ import annotations

import dataclasses
import inspect
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator
from types import FrameType, MappingProxyType, SimpleNamespace
from typing import Any

from tenfuse import _core
from tenfuse._core import Tensor
from tenfuse._errors import InvalidArgument
from tenfuse._quantized import QuantizedTensor

_METHODS = ("__init__", "__call__", "forward")
_KEY_SETS = ("_parameter_keys", "_buffer_keys", "_transient_keys", "_scratch_names")
# Not any Mapping, since reading one may load a file.
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_UNSEARCHED = (set, frozenset, deque, UserList, SimpleNamespace, *_MAPPINGS)
_ADVICE = "wrap it in nn.Parameter to train it"


class StateHolder:
    """The attributes of a Module, sorted as they are assigned."""

    # Keys within this module. Each set is replaced when it changes, so copies stay apart.
    _parameter_keys: frozenset[str] = frozenset()
    _buffer_keys: frozenset[str] = frozenset()
    # Buffers that stay out of the state dict.
    _transient_keys: frozenset[str] = frozenset()
    # Attributes in which `forward` keeps what it has computed.
    _scratch_names: frozenset[str] = frozenset()
    _has_been_called = False

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor | dict | list | tuple):
            self._declare(name, value)
        elif isinstance(value, QuantizedTensor):
            # A parameter's key stays one, for the day that it is dequantized.
            method = _running_method()
            is_declared = name in self._parameter_keys or name in self._buffer_keys
            if method is not None and method.f_code.co_name != "__init__" and not is_declared:
                self._scratch_names |= {name}
        elif name in self._parameter_keys:
            self._parameter_keys -= {name}
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for keys in _KEY_SETS:
            setattr(self, keys, _without(getattr(self, keys), name))

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        for key, tensor in tensors_in(vars(self)):
            if key in self._parameter_keys or key in self._buffer_keys:
                _core._mark_module_state(tensor)

    def _members(self) -> dict[str, Any]:
        return vars(self)

    def _declare(self, name: str, value: Any) -> None:
        tensors = list(tensors_in(value, (name,)))
        method = _running_method() if tensors else None
        in_forward = method is not None and method.f_code.co_name != "__init__"
        arguments = _arguments_of(method) if method is not None and in_forward else []
        parameters = set()
        for key, tensor in tensors:
            if self._is_parameter(key, tensor) and id(tensor) not in arguments:
                parameters.add(key)
            elif key in self._parameter_keys:
                self._check_replacement(key, tensor)
                parameters.add(key)
            elif tensor.is_leaf or not self._is_undeclared(key):
                continue
            elif not in_forward or self._is_made_in_forward(tensor):
                self._check_trained(key, tensor, is_new=method is not None and not in_forward)

        others = {key for key, tensor in tensors if tensor.is_leaf} - parameters
        if in_forward and any(key not in parameters | self._buffer_keys for key, _ in tensors):
            self._scratch_names |= {name}
        if name in self._scratch_names:
            others &= self._buffer_keys
        self._parameter_keys = _without(self._parameter_keys, name) | parameters
        self._buffer_keys = self._buffer_keys - parameters | others
        for key, tensor in tensors:
            if key in parameters or key in others:
                _core._mark_module_state(tensor)

    def _is_parameter(self, key: str, tensor: Tensor) -> bool:
        if key in self._buffer_keys:
            return tensor.is_leaf and tensor.requires_grad
        return _core._is_parameter(tensor)

    def _is_undeclared(self, key: str) -> bool:
        return key not in self._buffer_keys and key.partition(".")[0] not in self._scratch_names

    def _check_replacement(self, key: str, tensor: Tensor) -> None:
        """A frozen parameter may be replaced by plain values, since it is not trained anyway."""
        old = dict(tensors_in(self._members())).get(key)
        if not tensor.is_leaf or (old is not None and old.requires_grad):
            raise InvalidArgument(
                f'{type(self).__name__}: "{key}" is a parameter, and its new value is not; '
                f"{_ADVICE}, or delete the attribute first"
            )

    def _check_trained(self, key: str, result: Tensor, is_new: bool) -> None:
        """Refuses a result whose gradient would go to a leaf that no optimizer will be given.

        `is_new` says that a module is being built, so that every leaf should be a module's.
        """
        if is_new:
            for _, tensor in tensors_in(self._members()):
                if _core._is_parameter(tensor):
                    _core._mark_module_state(tensor)
        from_module, from_other, from_dropped = _core._sources_of(result)
        if from_other if is_new else from_dropped and not from_module:
            raise InvalidArgument(
                f'{type(self).__name__}: "{key}" is computed from a tensor that requires a '
                f"gradient and is no module's parameter; {_ADVICE}, or detach it"
            )

    def _is_made_in_forward(self, result: Tensor) -> bool:
        """Whether `result` has a leaf that nobody holds, and no input can have brought that."""
        from_module, _, from_dropped = _core._sources_of(result)
        if from_module or not from_dropped:
            return False
        given: list[Any] = [self._members()]
        method = _running_method()
        while method is not None:
            arguments = inspect.getargvalues(method)
            names = [*arguments.args, arguments.varargs, arguments.keywords]
            given += [arguments.locals.get(name) for name in names if name]
            method = _method_from(method.f_back)
        inputs = (each for each, _ in _contents(given, set()) if isinstance(each, Tensor))
        return not any(_core._sources_of(each)[2] for each in inputs)

    def _out_of_sight(self) -> Iterator[tuple[str, str, Any]]:
        """Each module or parameter in a container that is not searched.

        It comes after the attribute's name and the container's type.
        """
        for name, value in dict(self._members()).items():
            if name in _KEY_SETS or isinstance(value, Tensor | StateHolder | int | float | str):
                continue
            for member, container in _contents(value, set()):
                if container and (
                    isinstance(member, StateHolder)
                    or (name not in self._scratch_names and _core._is_parameter(member))
                ):
                    yield name, container, member

    def _kind_of(self, key: str, tensor: Tensor | QuantizedTensor) -> str | None:
        """Gives "parameter", "buffer", "quantized" or None.

        Lists and dicts change unseen, so it looks again.
        """
        if isinstance(tensor, QuantizedTensor):
            return None if key.partition(".")[0] in self._scratch_names else "quantized"
        if not tensor.is_leaf:
            if key in self._parameter_keys:
                self._check_replacement(key, tensor)
            if self._is_undeclared(key):
                self._check_trained(key, tensor, is_new=False)
            return "buffer" if key in self._buffer_keys else None
        is_new = key not in self._parameter_keys and key not in self._scratch_names
        if is_new and self._is_parameter(key, tensor):
            self._parameter_keys |= {key}
        is_parameter = key in self._parameter_keys
        if not (is_parameter or key in self._buffer_keys or self._is_undeclared(key)):
            return None
        _core._mark_module_state(tensor)
        return "parameter" if is_parameter else "buffer"

    def _replace(self, key: str, weight: QuantizedTensor) -> None:
        """Puts `weight` in the place of the tensor that has `key` in this module."""
        _replaced(vars(self), key, weight)

    def _begin_calls(self) -> None:
        """A list or dict that holds no state at the first call is `forward`'s to fill."""
        if self._has_been_called:
            return
        self._has_been_called = True
        self._scratch_names |= {
            name
            for name, value in dict(self._members()).items()
            if name not in _KEY_SETS
            and (isinstance(value, dict | list) or _is_unsearched(value))
            and next(_contents(value, set()), None) is None
        }


def flattened(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors, quantized or not, and the modules in nested lists and dicts."""
    if isinstance(value, Tensor | QuantizedTensor | StateHolder):
        yield ".".join(path), value
    elif isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for name, member in members:
            yield from flattened(member, (*path, str(name)))


def _replaced(holder: Any, key: str, weight: QuantizedTensor) -> Any:
    """`holder`, changed in place, or a copy if it is a tuple."""
    for name in list(holder) if isinstance(holder, dict) else range(len(holder)):
        member = holder[name]
        if key == str(name):
            member = weight
        elif key.startswith(f"{name}.") and isinstance(member, dict | list | tuple):
            member = _replaced(member, key.removeprefix(f"{name}."), weight)
        else:
            continue
        if isinstance(holder, tuple):
            members = [*holder[:name], member, *holder[name + 1 :]]
            return getattr(holder, "_make", tuple)(members)
        holder[name] = member
    return holder


def tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    return ((key, each) for key, each in flattened(value, path) if isinstance(each, Tensor))


def _is_unsearched(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | type | StateHolder):
        return False
    return isinstance(value, _UNSEARCHED) or dataclasses.is_dataclass(value)


def _contents(value: Any, seen: set[int], within: str = "") -> Iterator[tuple[Any, str]]:
    """The tensors and modules in any containers, each with the type of one that hides it, or ""."""
    if isinstance(value, Tensor | StateHolder):
        yield value, within
        return
    if _is_unsearched(value):
        within = type(value).__name__
    elif not isinstance(value, dict | list | tuple):
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, _MAPPINGS):
        members = list(value.values())
    elif isinstance(value, list | tuple | set | frozenset | deque | UserList):
        members = list(value)
    elif isinstance(value, SimpleNamespace):
        members = list(vars(value).values())
    else:
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    for member in members:
        if not isinstance(member, int | float | str):
            yield from _contents(member, seen, within)


def _without(keys: frozenset[str], name: str) -> frozenset[str]:
    return frozenset(key for key in keys if key.partition(".")[0] != name)


def _running_method() -> FrameType | None:
    """The innermost call that builds or runs a module.

    Reading the stack at an assignment costs a call nothing, and also sees a direct `forward`.
    """
    return _method_from(inspect.currentframe())


def _method_from(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        code = frame.f_code
        is_method = code.co_name in _METHODS and code.co_argcount > 0
        if is_method and isinstance(frame.f_locals.get(code.co_varnames[0]), StateHolder):
            return frame
        frame = frame.f_back
    return None


def _arguments_of(frame: FrameType) -> list[int]:
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [id(frame.f_locals.get(name)) for name in names]
