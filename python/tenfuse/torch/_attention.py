"""Attention's public functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tenfuse as tn
from tenfuse.torch._attention_layers import Attention, Function, FusedAttention
from tenfuse.torch._block_mask import BlockMask, traced
from tenfuse.torch._functional import _autocast_dtype, _cast, _check
from tenfuse.torch._tape import _register, apply

_PLAIN, _FUSED = Attention.name, FusedAttention.name
_register(Attention)
_register(FusedAttention)


def _autocast(*operands: Tensor) -> Sequence[Any]:
    dtype = _autocast_dtype(operands[0])
    return operands if dtype is None else [_cast(x, dtype) for x in operands]


def _dropout_seed(dropout_p: float, query: Tensor) -> Tensor | None:
    return torch.randint(2**62, (2,), device=query.device) if dropout_p > 0 else None


def _described(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query is {list(query.shape)}, key is {list(key.shape)}, value is {list(value.shape)}"


def _leading_axes(
    op: str, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> Sequence[int]:
    """The scores' shape, less its last two axes."""
    rank = min(query.ndim, key.ndim, value.ndim)
    if rank < (3 if enable_gqa else 2) or (enable_gqa and key.shape[-3] != value.shape[-3]):
        raise tn.ShapeMismatch(
            f"{op}: {_described(query, key, value)}; they must be [..., L, E], [..., S, E] and "
            "[..., S, V], and with enable_gqa the last two have one number of heads (axis -3)"
        )
    others = [(*x.shape[:-3], 1) if enable_gqa else x.shape[:-2] for x in (key, value)]
    try:
        return torch.broadcast_shapes(query.shape[:-2], *others)  # type: ignore[no-any-return]
    except RuntimeError:
        raise tn.BroadcastIncompatible(
            f"{op}: {_described(query, key, value)}; their leading axes do not broadcast"
        ) from None


def _with_four_axes(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    return x.expand(1, *batch, heads, *x.shape[-2:]).flatten(0, -4)


def _mask_with_four_axes(mask: Tensor, leading: Sequence[int]) -> Tensor:
    sizes = zip(mask.shape[-3::-1], leading[::-1], strict=False)
    if mask.ndim > len(leading) + 2 or any(size not in (1, full) for size, full in sizes):
        raise tn.BroadcastIncompatible(
            f"{_PLAIN}: attn_mask is {list(mask.shape)}, and does not broadcast to scores whose "
            f"leading axes are {list(leading)}"
        )
    if len(leading) > 2 and mask.ndim > 3:
        return _with_four_axes(mask, leading[:-1], mask.shape[-3])
    return mask[(None,) * (4 - mask.ndim)]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name, with the same bits on every run, backward too.

    A mask may be given with `is_causal`. A query with every key masked gives zeros.
    """
    _check(_PLAIN, (query, key, value), (attn_mask,))
    query, key, value = _autocast(query, key, value)
    layer = Attention(dropout_p, is_causal, scale, enable_gqa)
    seed = _dropout_seed(dropout_p, query)
    shape, same = query.shape, 1 if enable_gqa else 2
    is_regular = len(shape) == key.ndim == value.ndim == 4 and (
        key.shape[:2] == value.shape[:2] and key.shape[:same] == shape[:same]
    )
    leading = shape[:2] if is_regular else _leading_axes(_PLAIN, query, key, value, enable_gqa)
    if attn_mask is not None and not (is_regular and attn_mask.ndim == 4):
        attn_mask = _mask_with_four_axes(attn_mask, leading)
    if not is_regular:
        batch, heads = leading[:-1], leading[-1] if leading else 1
        is_shared = all(x.ndim < 3 or x.shape[-3] == 1 for x in (key, value))
        groups = key.shape[-3] if enable_gqa else 1 if is_shared else heads
        query = _with_four_axes(query, batch, heads)
        key, value = _with_four_axes(key, batch, groups), _with_four_axes(value, batch, groups)
    output: Tensor = apply(layer, (query, key, value, attn_mask, seed))[0]
    return output if is_regular else output.reshape(*leading, *output.shape[2:])


def _check_block_mask(mask: BlockMask, query: Tensor, key: Tensor) -> None:
    if mask.device != query.device:
        raise tn.DeviceMismatch(
            f"{_FUSED}: the block mask is on {mask.device}, and query is on {query.device}"
        )
    batch, heads, queries, keys = scores = (*query.shape[:3], key.shape[2])
    broadcasts = mask.shape[0] in (1, batch) and mask.shape[1] in (1, heads)
    if not broadcasts or mask.shape[2:] != (queries, keys):
        raise tn.ShapeMismatch(
            f"{_FUSED}: the block mask was made for {list(mask.shape)}, and the batch, heads, "
            f"queries and keys are {list(scores)}"
        )


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | BlockMask | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    kv_start: Tensor | None = None,
    kv_length: Tensor | None = None,
    q_offset: Tensor | None = None,
) -> Any:
    """Attention over [batch, heads, length, width], with FlexAttention's score and mask functions.

    `score_mod(score, batch, head, q_index, kv_index)` gives the new score, and
    `mask_mod(batch, head, q_index, kv_index)` whether the key is visible; the latter may be a
    BlockMask. Tensors that `score_mod` captures get gradients. The rest is as for
    `tenfuse.fused_attention`.
    """
    _check(_FUSED, (query, key, value), (kv_start, kv_length, q_offset))
    if not query.ndim == key.ndim == value.ndim == 4:
        raise tn.ShapeMismatch(
            f"{_FUSED}: {_described(query, key, value)}; they must be [batch, heads, length, width]"
        )
    query, key, value = _autocast(query, key, value)
    if key.shape[:2] != query.shape[:2] or value.shape[:2] != query.shape[:2]:
        leading = _leading_axes(_FUSED, query, key, value, enable_gqa)
        query = query if query.shape[:2] == leading else query.expand(*leading, -1, -1)

    score, of_score = Function(), []
    if score_mod is not None:
        trace = traced(score_mod, query.device, torch.promote_types(query.dtype, torch.float32))
        score, of_score = Function(trace.text, trace.numbers), trace.tensors
    mask, of_mask, blocks = Function(), [], None
    if isinstance(mask_mod, BlockMask):
        _check_block_mask(mask_mod, query, key)
        blocks, of_mask = mask_mod, mask_mod._tensors
        mask = Function(blocks._text, blocks._numbers)
    elif mask_mod is not None:
        trace = traced(mask_mod, query.device)
        mask, of_mask = Function(trace.text, trace.numbers), [x.detach() for x in trace.tensors]

    layer = FusedAttention(score, mask, len(of_score), return_lse, scale, enable_gqa, dropout_p)
    layer.block_mask = blocks
    states = _dropout_seed(dropout_p, query), None if blocks is None else blocks._key
    results = apply(
        layer, (query, key, value, kv_start, kv_length, q_offset, *states, *of_score, *of_mask)
    )
    return tuple(results) if return_lse else results[0]
