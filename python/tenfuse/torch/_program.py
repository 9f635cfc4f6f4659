"""A segment's program: steps of the extension's native layers, on values that stand for tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfuse import _core
from tenfuse.torch._attention import scaled_dot_product_attention
from tenfuse.torch._experts import moe
from tenfuse.torch._functional import _only_result, gated_mlp, linear, mlp, rotary_embedding
from tenfuse.torch._layers import Fused

_ABSENT = -1
_VIEWS = ("cast", "reshape", "permute", "split")


class Value(NamedTuple):
    """A tensor of the program, which has a rank and a dtype but no sizes yet."""

    program: Program
    number: int
    dtype: torch.dtype
    ndim: int

    def then(self, name: str, *others: Value | None, **settings: Any) -> Value:
        """The result of a step that takes this value first, and keeps its rank and dtype."""
        return self._replace(number=self.program.add(name, (self, *others), settings))

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        return self.then("cast", dtype=str(dtype).removeprefix("torch."))._replace(dtype=dtype)

    def permute(self, axes: Sequence[int]) -> Value:
        return self.then("permute", axes=tuple(axes))

    @property
    def mT(self) -> Value:
        return self.permute((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def reshape(self, shape: Sequence[int | tuple[Value, int]]) -> Value:
        """Each size is a number, or a value and the axis of it whose size it is."""
        extents = [(_ABSENT, x) if isinstance(x, int) else (x[0].number, x[1]) for x in shape]
        number = self.program.add("reshape", (self,), {}, shape=tuple(extents))
        return self._replace(number=number, ndim=len(shape))

    def split(self, axis: int, sizes: Sequence[int] = ()) -> list[Value]:
        """With no sizes, into halves."""
        count, settings = len(sizes) or 2, {"axes": (axis,), "sizes": tuple(sizes)}
        first = self.program.add("split", (self,), settings, count)
        return [self._replace(number=first + index) for index in range(count)]


class _Step(NamedTuple):
    name: str
    inputs: tuple[int, ...]
    result_count: int
    shape: tuple[tuple[int, int], ...]
    settings: dict[str, Any]


class Program:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = [Value(self, i, x.dtype, x.ndim) for i, x in enumerate(inputs)]
        self.steps: list[_Step] = []
        self.outputs: list[tuple[int, Sequence[int]]] = []
        self.native = _core._Segment(len(inputs))
        self._casts: dict[Hashable, int] = {}

    def add(
        self,
        name: str,
        inputs: Sequence[Value | None],
        settings: dict[str, Any],
        result_count: int = 1,
        shape: tuple[tuple[int, int], ...] = (),
    ) -> int:
        """Appends a step, and returns the number of its first result. A cast is made only once."""
        numbers = tuple(_ABSENT if x is None else x.number for x in inputs)
        key = name, numbers, settings.get("dtype")
        if key in self._casts:
            return self._casts[key]
        self.steps.append(_Step(name, numbers, result_count, shape, settings))
        if "epilogue" in settings:
            settings = {"epilogue": settings["epilogue"]._native}
        first: int = self.native.add_step(name, numbers, result_count, shape, settings)
        if name == "cast":
            self._casts[key] = first
        return first

    def add_output(self, value: Value, axes: Sequence[int]) -> None:
        """The output is dense, with its axes in that order, the outermost first."""
        self.outputs.append((value.number, axes))
        self.native.add_output(value.number, axes)

    def inputs_read(self, has_gradient: Sequence[bool], wanted: Sequence[bool]) -> set[int]:
        """A bound on the inputs that backward reads, from those outputs to the wanted inputs."""
        leads, results = [*wanted], []
        for step in self.steps:
            results.append(range(len(leads), len(leads) + step.result_count))
            leads += [any(leads[i] for i in step.inputs if i != _ABSENT)] * step.result_count
        reached = {x for (x, _), flag in zip(self.outputs, has_gradient, strict=True) if flag}
        read: set[int] = set()
        for step, own in zip(reversed(self.steps), reversed(results), strict=True):
            if leads[own[0]] and not reached.isdisjoint(own):
                reached.update(step.inputs)
                read.update(step.inputs)
            elif step.name in _VIEWS and not read.isdisjoint(own):
                read.update(step.inputs)
        return read

    def step_by_step(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs by a call for each step, which a mode can watch and PyTorch differentiate."""
        values: list[Any] = [*inputs]
        with torch._C._DisableAutocast():
            for name, numbers, _, shape, settings in self.steps:
                given = [None if i == _ABSENT else values[i] for i in numbers]
                if name == "reshape":
                    given.append([n if i == _ABSENT else values[i].shape[n] for i, n in shape])
                found = _CALLS[name](*given, **settings)
                values += found if name == "split" else [found]
        return [laid_out(values[number], axes) for number, axes in self.outputs]


def laid_out(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x`, dense with its axes in that order: a `view` further on may depend on it."""
    shape, strides, span = x.shape, x.stride(), 1
    for axis in reversed(axes):
        if shape[axis] != 1 and strides[axis] != span:
            inverse = sorted(range(x.ndim), key=axes.__getitem__)
            return x.permute(*axes).contiguous().permute(*inverse)
        span *= shape[axis]
    return x


def _lora(x: Tensor, w: Tensor, b: Any, down: Tensor, up: Tensor, skip: Any, number: float) -> Any:
    y = (F.linear(x, w, b) + F.linear(F.linear(x.to(down.dtype), down), up) * number).to(x.dtype)
    return y if skip is None else y + skip


_CALLS: dict[str, Callable[..., Any]] = {
    "linear": lambda x, w, b, skip, activation="none": linear(x, w, b, activation, skip),
    "mlp": lambda *x, activation: mlp(*x[:-1], activation, x[-1]),  # type: ignore[call-arg]
    "gated_mlp": lambda *x, activation: gated_mlp(*x[:-1], activation, x[-1]),  # type: ignore[call-arg]
    "lora": _lora,
    "moe": moe,
    "fused": lambda *x, epilogue: _only_result(Fused(epilogue), x),
    "rms_norm": lambda x, w, number: F.rms_norm(x, x.shape[-1:], w, number),
    "layer_norm": lambda x, w, b, number: F.layer_norm(x, x.shape[-1:], w, b, number),
    "rope": lambda x, cos, sin: rotary_embedding(x, cos.expand_as(x), sin.expand_as(x)),
    "attention": scaled_dot_product_attention,
    "dropout": lambda x, mask, skip, number: x * mask * number + (0 if skip is None else skip),
    "add": torch.add,
    "mul": torch.mul,
    "scale": lambda x, number: x * number,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "reshape": torch.reshape,
    "permute": lambda x, axes: x.permute(axes),
    "split": lambda x, axes, sizes: x.split(sizes, *axes) if sizes else x.chunk(2, *axes),
}
