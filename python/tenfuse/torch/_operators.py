"""The layers as registered operators, which PyTorch's compilers and tracers can see.

Each layer has `torch.ops.tenfuse.<name>` and `<name>_backward`, all of one schema: the tensors, the
numbers, a string that gives each its place, and the layer's settings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tenfuse._core import _run_on_torch as run
from tenfuse.torch._layers import Flags, Layer, Values, stand_ins

SCHEMA = "(Tensor[] tensors, Scalar[] numbers, str roles, str settings) -> Tensor[]"

KINDS: dict[str, type[Layer]] = {}
"""The registered layers, by name."""

# The letters of `roles`. A space ends a group of values.
_ABSENT, _NUMBER, _TENSOR, _WANTED = "-", "n", "t", "w"

Arguments = tuple[list[torch.Tensor], list[float], str, str]


def arguments(layer: Layer, inputs: Values, wanted: Flags, *more: Values) -> Arguments:
    """An operator's arguments: the inputs, then `more` groups of values."""
    text, constants = layer.settings()
    tensors: list[torch.Tensor] = []
    numbers: list[float] = []
    words = []
    for place, group in enumerate((inputs, constants, *more)):
        word = ""
        for index, value in enumerate(group):
            if isinstance(value, torch.Tensor):
                tensors.append(value)
                word += _WANTED if place == 0 and wanted[index] else _TENSOR
            elif value is None:
                word += _ABSENT
            else:
                numbers.append(value)
                word += _NUMBER
        words.append(word)
    return tensors, numbers, " ".join(words), text


def _constant(number: Any) -> Any:
    """A compiler's symbol is fixed to its value, which may decide what backward needs."""
    plain = {torch.SymFloat: float, torch.SymInt: int, torch.SymBool: bool}.get(type(number))
    return plain(number) if plain else number


def unpacked(
    kind: type[Layer], tensors: Values, numbers: Values, roles: str, settings: str
) -> tuple[Layer, Values, Flags, Sequence[Values]]:
    """The inverse of `arguments`."""
    next_tensor = iter(tensors)
    sources = {
        _ABSENT: iter(()),
        _NUMBER: map(_constant, numbers),
        _TENSOR: next_tensor,
        _WANTED: next_tensor,
    }
    words = roles.split(" ")
    groups: list[Values] = [[next(sources[role], None) for role in word] for word in words]
    inputs, constants, *more = groups
    return kind.restored(settings, constants), inputs, [role == _WANTED for role in words[0]], more


def forward_step(layer: Layer, inputs: Values, wanted: Flags) -> Values:
    return layer.forward(inputs, wanted) if any(wanted) else layer.results(inputs)


def fake_outputs(layer: Layer, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
    if (fakes := layer.fakes(inputs, wanted)) is not None:
        return fakes
    outputs = forward_step(layer, stand_ins(inputs), wanted)
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    like = next((x for x in tensors if x.device.type != "cpu"), tensors[0])
    return [
        like.new_empty(layer.output_shape(i, inputs, wanted), dtype=getattr(torch, y.dtype))
        for i, y in enumerate(outputs)
    ]


def _as_promised(gradient: torch.Tensor | int | None, x: torch.Tensor, grads: Values) -> Any:
    """An operator's result is new, and has the form that its fake gave."""
    if gradient is None:
        return x.new_zeros(x.shape)
    if isinstance(gradient, int):
        return grads[gradient].clone(memory_format=torch.contiguous_format)
    return gradient.to(x.dtype).contiguous()


def register(kind: type[Layer]) -> Any:
    """Registers the layer's two operators, and returns the forward one."""
    KINDS[kind.name] = kind

    def forward(*given: Any) -> list[torch.Tensor]:
        layer, inputs, wanted, _ = unpacked(kind, *given)
        return [output.contiguous() for output in run(forward_step, layer, inputs, wanted)]

    def fake_forward(*given: Any) -> list[torch.Tensor]:
        layer, inputs, wanted, _ = unpacked(kind, *given)
        return fake_outputs(layer, inputs, wanted)

    def backward(*given: Any) -> list[torch.Tensor]:
        layer, inputs, wanted, (grads, saved) = unpacked(kind, *given)
        gradients = run(layer.backward, grads, inputs, saved, wanted)
        return [_as_promised(gradients[i], x, grads) for i, x in enumerate(inputs) if wanted[i]]

    def fake_backward(*given: Any) -> list[torch.Tensor]:
        _, inputs, wanted, _ = unpacked(kind, *given)
        return [x.new_empty(x.shape) for i, x in enumerate(inputs) if wanted[i]]

    def define(name: str, real: Any, fake: Any) -> Any:
        operator = torch.library.custom_op(f"tenfuse::{name}", real, mutates_args=(), schema=SCHEMA)
        operator.register_fake(fake)
        return operator

    define(f"{kind.name}_backward", backward, fake_backward)
    return define(kind.name, forward, fake_forward)


def call_forward(layer: Layer, inputs: Values, wanted: Flags) -> Values:
    outputs: Values = getattr(torch.ops.tenfuse, layer.name)(*arguments(layer, inputs, wanted))
    return outputs


def call_backward(
    layer: Layer, grads: Values, inputs: Values, saved: Values, wanted: Flags
) -> Values:
    operator = getattr(torch.ops.tenfuse, f"{layer.name}_backward")
    gradients = iter(operator(*arguments(layer, inputs, wanted, grads, saved)))
    return [next(gradients) if flag else None for flag in wanted]
