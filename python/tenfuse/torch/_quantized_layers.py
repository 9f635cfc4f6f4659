"""Any layer with quantized weights, whose blocks stand in their place among its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

import tenfuse as tn
from tenfuse import _core
from tenfuse._quantized import on_blocks
from tenfuse.torch import _operators
from tenfuse.torch._layers import Flags, Layer, Values
from tenfuse.torch._tape import _register

Form = tuple[str, bool]
"""A weight's format, and whether it is transposed."""


def shape_of(blocks: torch.Tensor, form: Form) -> list[int]:
    weights, size = _core._quantized_block(form[0])
    count, rest = divmod(int(blocks.shape[-1]), size)
    if rest:
        raise tn.ShapeMismatch(
            f"QuantizedTensor: a row has {blocks.shape[-1]} bytes; a block of {form[0]} has {size}"
        )
    shape = [*blocks.shape[:-1], count * weights]
    return [*shape[:-2], shape[-1], shape[-2]] if form[1] else shape


class OnBlocks(Layer):
    name = "quantized"

    def __init__(self, layer: Layer, forms: Mapping[int, Form]) -> None:
        self.layer, self.forms = layer, forms
        self.has_residual, self.result_count = layer.has_residual, layer.result_count

    def settings(self) -> tuple[str, Sequence[float]]:
        text, numbers = self.layer.settings()
        forms = [f"{index}:{form[0]}:{int(form[1])}" for index, form in self.forms.items()]
        return f"{self.layer.name}|{','.join(forms)}|{text}", numbers

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        name, listed, inner = text.split("|", 2)
        words = [form.split(":") for form in listed.split(",")]
        forms = {int(index): (format, flag == "1") for index, format, flag in words}
        return cls(_operators.KINDS[name].restored(inner, numbers), forms)

    def results(self, inputs: Values) -> Values:
        return self.layer.results(self._as_weights(inputs))

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return self.layer.forward(self._as_weights(inputs), wanted)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        saved = self.layer.saved(self._as_dense(inputs), outputs, wanted)
        return [inputs[i] if i in self.forms else x for i, x in enumerate(saved)]

    def unread(self, wanted: Flags) -> Flags:
        return self.layer.unread(wanted)

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        return self.layer.backward(grads, self._as_weights(inputs), saved, wanted)

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        return _operators.fake_outputs(self.layer, self._as_dense(inputs), wanted)

    def _as_weights(self, inputs: Values) -> Values:
        own = self.forms
        return [on_blocks(x, *own[i])._weights if i in own else x for i, x in enumerate(inputs)]

    def _as_dense(self, inputs: Values) -> Values:
        """With one element in the place of each weight, expanded to its shape."""
        one, own = inputs[0].new_empty(()), self.forms
        return [one.expand(shape_of(x, own[i])) if i in own else x for i, x in enumerate(inputs)]


class Rows(Layer):
    """Inputs: the indices, and a quantized table. It has no gradient."""

    name = "embedding"

    def results(self, inputs: Values) -> Values:
        return [tn.embedding(*inputs)]

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        indices, table = inputs
        return [indices.new_empty((*indices.shape, table.shape[-1]), dtype=torch.float32)]


_register(OnBlocks)
_register(Rows)
