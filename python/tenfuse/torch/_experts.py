"""`grouped_linear` and `moe` under PyTorch's autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

import tenfuse as tn
from tenfuse import _core
from tenfuse.torch._functional import (
    _activation,
    _autocast_dtype,
    _cast,
    _check,
    _narrowed,
    _only_result,
)
from tenfuse.torch._layers import Activated, Flags, Step, Values
from tenfuse.torch._tape import _register

if TYPE_CHECKING:
    import torch

    from tenfuse._hints import Activation


class _Grouped(Activated):
    def results(self, inputs: Values) -> Values:
        return [getattr(tn, self.name)(*inputs, self.activation)]

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        step: Step = getattr(_core, f"_{self.name}_forward")
        return step(inputs, self.activation)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs, *outputs[1:]]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        step: Step = getattr(_core, f"_{self.name}_backward")
        return step(grads[0], inputs, saved, self.activation, wanted)


class GroupedLinear(_Grouped):
    name = "grouped_linear"

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        x, weight = inputs[:2]
        count = 2 if any(wanted) and self.activation != "none" else 1
        return [x.new_empty((x.shape[0], weight.shape[1])) for _ in range(count)]


class Moe(_Grouped):
    name = "moe"

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        x, w_gate, _, w_down, ids, _ = inputs
        result = x.new_empty((*x.shape[:-1], w_down.shape[1]))
        places = ids.flatten(0, -2).long() if ids.ndim > 1 else ids[None].long()
        routing = places.new_empty(ids.numel()), places.new_empty(places.shape)
        ends = ids.new_empty(w_gate.shape[0]).int()
        hidden = [x.new_empty((ids.numel(), w_gate.shape[1])) for _ in range(3)]
        return [result, *routing, ends, *hidden] if any(wanted) else [result]


_register(GroupedLinear)
_register(Moe)


def _autocast(*tensors: Tensor | None) -> Values:
    dtype = None if tensors[0] is None else _autocast_dtype(tensors[0])
    return tensors if dtype is None else [_cast(x, dtype) for x in tensors]


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "none",
) -> Tensor:
    """`linear(x[rows of e], weight[e], bias[e], activation)` for each group e, in one launch.

    `weight` is [E, N, K], and `offsets[e]`, on the device, the row where group e ends. Rows past
    the last end give zeros.
    """
    _check("grouped_linear", (x, weight, offsets), (bias,))
    layer = GroupedLinear(_activation("grouped_linear", activation))
    return _only_result(layer, _autocast(x, weight, offsets, bias))


def moe(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: Activation = "silu",
) -> Tensor:
    """For each row of `x`, the weighted sum of its experts' `gated_mlp`, in a fixed order.

    The weights have a leading axis of experts, and the ids and their weights are [..., top_k].
    """
    _check("moe", (x, w_gate, w_up, w_down, expert_ids, expert_weights))
    operands = _autocast(x, *[_narrowed(w, x) for w in (w_gate, w_up, w_down)])
    layer = Moe(_activation("moe", activation))
    return _only_result(layer, (*operands, expert_ids, expert_weights))
