"""Attention as a forward step and a backward step on tenfuse's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tenfuse import _core
from tenfuse.torch._block_mask import BlockMask, blocks_for
from tenfuse.torch._layers import Flags, Layer, Step, Values

_FORWARD: Step = _core._attention_forward
_BACKWARD: Step = _core._attention_backward


def _fakes(inputs: Values, with_lse: bool, with_statistics: bool) -> list[torch.Tensor]:
    query, _, value = inputs[:3]
    rows = tuple(query.shape[:3])
    wide = torch.promote_types(query.dtype, torch.float32)
    more = [rows] * with_lse + [(*rows, 2)] * with_statistics
    return [
        query.new_empty((*rows, value.shape[3])),
        *[query.new_empty(shape, dtype=wide) for shape in more],
    ]


class Attention(Layer):
    """Inputs: query, key and value with four axes, the mask, and dropout's seed."""

    name = "scaled_dot_product_attention"

    def __init__(
        self, dropout_p: float, is_causal: bool, scale: float | None, enable_gqa: bool
    ) -> None:
        self.options = dropout_p, is_causal, scale, enable_gqa

    def settings(self) -> tuple[str, Sequence[Any]]:
        return "", self.options

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        return cls(numbers[0], bool(numbers[1]), numbers[2], bool(numbers[3]))

    def results(self, inputs: Values) -> Values:
        return _FORWARD(*inputs, *self.options, False)

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return _FORWARD(*inputs, *self.options, True)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs, *outputs]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        return [*_BACKWARD(*inputs, *self.options, *saved, *grads, wanted), None]

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        return _fakes(inputs, False, any(wanted))


class Function(NamedTuple):
    """A traced `score_mod` or `mask_mod`, without its tensors. An absent one has no text."""

    text: str = ""
    numbers: Sequence[float] = ()

    def native(self, tensors: Values) -> _core._Traced | None:
        return _core._Traced(self.text, self.numbers, tensors) if self.text else None


class FusedAttention(Layer):
    """Inputs: query, key, value, kv_start, kv_length, q_offset, dropout's seed, a block mask's key,
    the `score_tensors` tensors that the score function reads, and those that the mask reads.
    """

    name = "fused_attention"

    def __init__(
        self,
        score: Function,
        mask: Function,
        score_tensors: int,
        with_lse: bool,
        scale: float | None,
        enable_gqa: bool,
        dropout_p: float,
    ) -> None:
        self.score, self.mask, self.score_tensors = score, mask, score_tensors
        self.with_lse = with_lse
        self.result_count = 2 if with_lse else 1
        self.options = scale, enable_gqa, dropout_p
        self.block_mask: BlockMask | None = None
        """Only held, so that backward still finds it."""

    def settings(self) -> tuple[str, Sequence[Any]]:
        counts = len(self.score.numbers), self.score_tensors
        numbers = [*counts, self.with_lse, *self.options, *self.score.numbers, *self.mask.numbers]
        return f"{self.score.text}|{self.mask.text}", numbers

    @classmethod
    def restored(cls, text: str, numbers: Sequence[float]) -> Layer:
        count, tensors, with_lse, scale, enable_gqa, dropout_p, *rest = numbers
        texts = text.split("|")
        score, mask = Function(texts[0], rest[: int(count)]), Function(texts[1], rest[int(count) :])
        return cls(score, mask, int(tensors), bool(with_lse), scale, bool(enable_gqa), dropout_p)

    def _call(self, inputs: Values) -> _core._FusedAttention:
        query, key, value, kv_start, kv_length, q_offset, seed, mask_key, *captured = inputs
        of_score, of_mask = captured[: self.score_tensors], captured[self.score_tensors :]
        blocks = blocks_for(mask_key, of_mask)
        mask = self.mask.native(of_mask) if blocks is None else None
        return _core._FusedAttention(
            *(query, key, value, self.score.native(of_score), mask, blocks, *self.options),
            *(kv_start, kv_length, q_offset, seed),
        )

    def results(self, inputs: Values) -> Values:
        return self._call(inputs).results(self.with_lse)

    def forward(self, inputs: Values, wanted: Flags) -> Values:
        return self._call(inputs).forward(self.with_lse)

    def saved(self, inputs: Values, outputs: Values, wanted: Flags) -> Values:
        return [*inputs, outputs[0], outputs[-1]]

    def backward(self, grads: Values, inputs: Values, saved: Values, wanted: Flags) -> Values:
        leaves = [x.requires_grad_() for x, flag in zip(inputs, wanted, strict=True) if flag]
        found = iter(self._call(inputs).backward(saved[0], saved[1], leaves, *grads))
        return [next(found) if flag else None for flag in wanted]

    def fakes(self, inputs: Values, wanted: Flags) -> list[torch.Tensor]:
        return _fakes(inputs, self.with_lse, any(wanted))
