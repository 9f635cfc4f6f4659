"""Where a model calls PyTorch's attention: whether ours takes its place, and how."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tenfuse.torch._attention import scaled_dot_product_attention
from tenfuse.torch._guards import DTYPES, OwnMode, is_ordinary, recording_state
from tenfuse.torch._nodes import Match, axes_by_stride, is_tensor, laid_out, value_of

_THEIRS = torch._C._nn.scaled_dot_product_attention
_TENSORS = ("query", "key", "value", "attn_mask")
_PARAMETERS = (*_TENSORS, "dropout_p", "is_causal")


def _split(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """A call's tensors, of which the last may be None, and its other arguments."""
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    return [given.pop(name, None) for name in _TENSORS], given


def _is_faster(node: Node, query: Node, mask: Node | None, options: dict[str, Any]) -> bool:
    """Dropout is left out, since ours would draw other masks."""
    x = value_of(node)
    if x.is_cuda:
        # With wider heads cuDNN is as fast, and on other GPUs FlashAttention is.
        is_hopper = torch.cuda.get_device_capability(x.device) == (9, 0)
        is_narrow = all(guard_or_false(each.shape[-1] == 64) for each in (x, value_of(query)))
        suits = is_hopper and is_narrow and x.itemsize == 2
    else:
        suits = x.dtype == torch.float32
    return (
        suits
        and not options.get("dropout_p")
        and (mask is None or value_of(mask).dtype == torch.bool)
        and guard_or_false(x.shape[-2] >= 128)
    )


def attentions(node: Node) -> Iterator[Match]:
    """Ours is taken where it is the faster, and wherever gradients must repeat their bits."""
    if node.target is not _THEIRS:
        return
    tensors, options = _split(node.args, node.kwargs)
    given = [each for each in tensors if each is not None]
    if not all(map(is_tensor, given)) or any(isinstance(x, Node) for x in options.values()):
        return
    is_required = torch.are_deterministic_algorithms_enabled()
    if not (is_required or _is_faster(node, tensors[0], tensors[3], options)):
        return

    def fused_attention(query: Any, key: Any, value: Any, mask: Any) -> torch.Tensor:
        return scaled_dot_product_attention(query, key, value, mask, **options)

    if value_of(node).dtype in DTYPES:
        yield Match(
            "attention",
            [node],
            fused_attention,
            tensors,
            has_any_layout=True,
            is_required=is_required,
        )


class AttentionMode(OwnMode):
    """Takes the attention of a block that has no graph, such as one with a static cache."""

    def __init__(self) -> None:
        super().__init__()
        self.state = recording_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _THEIRS and not torch.compiler.is_compiling():
            tensors, options = _split(args, kwargs)
            query, key, value, mask = tensors
            # A checkpoint inside the block recomputes outside this mode, with other dropout masks.
            if (
                recording_state() == self.state
                and not options.get("dropout_p")
                and all(is_ordinary(each) for each in tensors if each is not None)
                and query.dtype in DTYPES
            ):
                result = scaled_dot_product_attention(query, key, value, mask, **options)
                order = axes_by_stride(query) if query.ndim == result.ndim else None
                return laid_out(result, order) if order else result
        return func(*args, **kwargs)
