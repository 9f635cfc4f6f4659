"""PyTorch's attention layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tenfuse import _core
from tenfuse._core import Generator, Tensor
from tenfuse._elementwise import where
from tenfuse._errors import DTypeMismatch, InvalidArgument, ShapeMismatch
from tenfuse._quantized import QuantizedTensor, on_blocks
from tenfuse.nn._initial import initializer
from tenfuse.nn._linear import Linear
from tenfuse.nn._module import Module
from tenfuse.nn._parameters import narrowed

if TYPE_CHECKING:
    from tenfuse._hints import DTypeLike

__all__ = ["MultiheadAttention"]

_NAME = "MultiheadAttention"


class MultiheadAttention(Module):
    """Projections around `scaled_dot_product_attention`, with PyTorch's arguments and keys.

    Inputs are [L, N, E], or with `batch_first` [N, L, E], or [L, E]. A narrower one works as in
    Linear.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DTypeLike = "float32",
        device: str | None = None,
        generator: Generator | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise InvalidArgument(
                f"{_NAME}: embed_dim is {embed_dim}, num_heads is {num_heads}; "
                "the first must be a positive multiple of the second"
            )
        if not 0 <= dropout <= 1:
            raise InvalidArgument(f"{_NAME}: dropout is {dropout}; it must be in [0, 1]")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.add_zero_attn, self.batch_first, self.generator = add_zero_attn, batch_first, generator
        uniform = initializer(_NAME, dtype, device, generator)

        def xavier(rows: int, columns: int) -> Tensor:
            return uniform((rows, columns), math.sqrt(6 / (rows + columns)))

        def zeros(size: int) -> Tensor:
            return _core.zeros(size, dtype=dtype, device=device, requires_grad=True)

        def extra_token() -> Tensor:
            drawn = _core.randn((1, 1, embed_dim), dtype=dtype, device=device, generator=generator)
            return (drawn / math.sqrt(embed_dim)).requires_grad_()

        self.in_proj_weight: Tensor | None = None
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = xavier(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = xavier(embed_dim, embed_dim)
            self.k_proj_weight = xavier(embed_dim, self.kdim)
            self.v_proj_weight = xavier(embed_dim, self.vdim)
        self.in_proj_bias = zeros(3 * embed_dim) if bias else None
        self.bias_k = extra_token() if add_bias_kv else None
        self.bias_v = extra_token() if add_bias_kv else None
        self.out_proj = Linear(
            embed_dim, embed_dim, False, dtype=dtype, device=device, generator=generator
        )
        self.out_proj.bias = zeros(embed_dim) if bias else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the attention weights if they are needed, which stores every score.

        A bool mask is True where a key is hidden, and a floating one is added to the scores.
        `key_padding_mask` is [N, S], and `attn_mask` [L, S] or [N * num_heads, L, S]. `is_causal`
        needs no `attn_mask`, and is a promise that one which is given is causal. A query with no
        key to see gives the output's bias.
        """
        self._check_inputs(query, key, value)
        q, k, v = (self._split_heads(x) for x in self._projections(query, key, value))
        batch, length, keys = q.shape[0], q.shape[2], k.shape[2]
        k, v = self._with_extra_tokens(k, self.bias_k), self._with_extra_tokens(v, self.bias_v)
        extra = k.shape[2] - keys

        masks = []
        if key_padding_mask is not None:
            shape = (batch, keys) if query.ndim == 3 else (keys,)
            _check_mask("key_padding_mask", key_padding_mask, shape)
            masks.append(key_padding_mask.reshape(batch, 1, 1, keys))
        if attn_mask is not None:
            each_head = (batch * self.num_heads, length, keys)
            _check_mask("attn_mask", attn_mask, (length, keys), each_head)
        if attn_mask is not None and not is_causal:
            heads = (batch, self.num_heads) if attn_mask.ndim == 3 else ()
            masks.append(attn_mask.reshape(*heads, length, keys))
        if is_causal and (need_weights or extra):
            masks.append(_core.triu(_core.full((length, keys), True, device=q.device), 1))
            is_causal = False
        mask = _joined_mask(masks, extra, q.dtype)

        chance = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            weights = _core.dropout(
                _attention_weights(q, k, mask), chance, generator=self.generator
            )
            y = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if query.ndim == 3 else weights[0]
        else:
            y = _core.scaled_dot_product_attention(
                q, k, v, mask, chance, is_causal, generator=self.generator
            )
        order = (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)
        return self.out_proj(_core.permute_dims(y, order).reshape(query.shape)), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        axis = 0 if self.batch_first else 1
        if not (
            query.ndim in (2, 3)
            and key.ndim == value.ndim == query.ndim
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[axis] == key.shape[axis])
            and [x.shape[-1] for x in (query, key, value)] == [self.embed_dim, self.kdim, self.vdim]
        ):
            layout = "[N, {}, {}]" if self.batch_first else "[{}, N, {}]"
            sizes = ("L", self.embed_dim), ("S", self.kdim), ("S", self.vdim)
            given = ", ".join(str(list(x.shape)) for x in (query, key, value))
            wanted = ", ".join(layout.format(*each) for each in sizes)
            raise ShapeMismatch(
                f"{_NAME}: the inputs are {given}; they must be {wanted}, or lack N"
            )

    def _projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        packed, bias = narrowed(self.in_proj_weight, query), narrowed(self.in_proj_bias, query)
        if packed is not None and query is key is value:
            return _core.split(_core.linear(query, packed, bias), self.embed_dim, -1)
        if packed is None:
            own = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            weights: list[Any] = [narrowed(weight, query) for weight in own]
        elif isinstance(packed, QuantizedTensor):
            parts = _core.split(packed.blocks, self.embed_dim)
            weights = [on_blocks(part, packed.format) for part in parts]
        else:
            weights = _core.split(packed, self.embed_dim)
        biases = [None] * 3 if bias is None else _core.split(bias, self.embed_dim)
        layers = zip((query, key, value), weights, biases, strict=True)
        return [_core.linear(*layer) for layer in layers]

    def _split_heads(self, x: Tensor) -> Tensor:
        """The view [N, heads, length, width]."""
        if x.ndim == 2:
            x = x[None] if self.batch_first else x[:, None]
        x = x.reshape(*x.shape[:2], self.num_heads, self.embed_dim // self.num_heads)
        return _core.permute_dims(x, (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def _with_extra_tokens(self, x: Tensor, learned: Tensor | None) -> Tensor:
        shape = (*x.shape[:2], 1, x.shape[3])
        parts = [x]
        if learned is not None:
            parts.append(_core.broadcast_to(learned.astype(x.dtype).reshape(shape[1:]), shape))
        if self.add_zero_attn:
            parts.append(_core.zeros(shape, dtype=x.dtype, device=x.device))
        return _core.concat(parts, 2) if len(parts) > 1 else x

    def __repr__(self) -> str:
        options = f"dropout={self.dropout}, batch_first={self.batch_first}"
        return f"{_NAME}({self.embed_dim}, {self.num_heads}, {options})"


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if mask.dtype != "bool" and not _core.is_floating(mask.dtype):
        raise DTypeMismatch(f"{_NAME}: {name} is {mask.dtype}; it must be bool or floating")
    if mask.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeMismatch(f"{_NAME}: {name} is {list(mask.shape)}; it must be {wanted}")


def _joined_mask(masks: list[Tensor], extra_keys: int, dtype: DTypeLike) -> Tensor | None:
    """One mask as `scaled_dot_product_attention` takes it, which hides none of the extra keys."""
    if not masks:
        return None
    are_bool = all(mask.dtype == "bool" for mask in masks)
    if not are_bool:
        masks = [where(mask, -math.inf, 0.0) if mask.dtype == "bool" else mask for mask in masks]
    joined = sum(masks[1:], masks[0])
    if extra_keys:
        joined = _core.pad(joined, (0, extra_keys))
    return ~joined if are_bool else joined.astype(dtype)


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT
    if mask is None:
        return _core.softmax(scores)
    visible = mask if mask.dtype == "bool" else mask != -math.inf
    if mask.dtype != "bool":
        scores = scores + mask
    # A query with no key gets zeros, where a softmax of -inf alone would give NaN.
    has_key = visible.any(-1, keepdims=True)
    hidden = where(has_key, -math.inf, 0.0).astype(scores.dtype)
    return _core.softmax(where(visible, scores, hidden)) * has_key
