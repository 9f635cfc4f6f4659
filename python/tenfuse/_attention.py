"""Attention with a score function and a mask function of one's own, in one kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

from tenfuse import _core
from tenfuse._core import BlockMask, Generator, Tensor
from tenfuse._score_trace import ScoreTrace, trace_mask_mod, trace_score_mod

if TYPE_CHECKING:
    from tenfuse._hints import TensorLike

__all__ = ["create_block_mask", "fused_attention"]


def _native(trace: ScoreTrace) -> _core._Traced:
    return trace.native(trace.tensors)


@overload
def fused_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | BlockMask | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def fused_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | BlockMask | None = None,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
def fused_attention(  # type: ignore[misc]
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | BlockMask | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    kv_start: TensorLike | None = None,
    kv_length: TensorLike | None = None,
    q_offset: TensorLike | None = None,
    generator: Generator | None = None,
) -> Any:
    """Attention over [batch, heads, length, width], with its scores changed and masked in place.

    `score_mod(score, batch, head, q_index, kv_index)` gives the new score, and
    `mask_mod(batch, head, q_index, kv_index)` whether the key is visible; the latter may be a
    BlockMask. Both are traced on each call. They may index tensors that they capture, which get
    gradients. An index out of range at an unmasked position raises IndexOutOfRange.

    `kv_start`, `kv_length` and `q_offset` are integer tensors on the device, with a value for each
    sequence. Only the `kv_length` keys from `kv_start` on are read, and `q_offset` is added to
    `q_index`. With `return_lse`, the log-sum-exp of each query's scores is a second, differentiable
    result. The rest is as for `scaled_dot_product_attention`.
    """
    blocks = mask_mod if isinstance(mask_mod, BlockMask) else None
    score = None if score_mod is None else _native(trace_score_mod(score_mod))
    mask = None
    if mask_mod is not None and not isinstance(mask_mod, BlockMask):
        mask = _native(trace_mask_mod(mask_mod))
    results = _core._FusedAttention(
        *(query, key, value, score, mask, blocks, scale, enable_gqa, dropout_p),
        *(kv_start, kv_length, q_offset, None),
    ).results(return_lse, generator)
    return tuple(results) if return_lse else results[0]


def create_block_mask(
    mask_mod: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    q_length: int,
    kv_length: int,
    device: str | None = None,
) -> BlockMask:
    """Finds the empty and the full blocks of `mask_mod` once, for many calls of `fused_attention`.

    None for `batch` or `heads` broadcasts. Using the result after a tensor that the function
    captured has changed raises InvalidArgument.
    """
    mask = _native(trace_mask_mod(mask_mod))
    return _core._create_block_mask(mask, batch, heads, q_length, kv_length, device)
