"""Where a model calls PyTorch's attention: whether ours takes its place, and how."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tenfuse.torch._attention import scaled_dot_product_attention
from tenfuse.torch._guards import DTYPES, OwnMode, is_hopper, is_ordinary, recording_state
from tenfuse.torch._nodes import (
    Match,
    axes_by_stride,
    is_reshape,
    is_tensor,
    op_of,
    same_sizes,
    value_of,
)
from tenfuse.torch._program import Value, laid_out

THEIRS = torch._C._nn.scaled_dot_product_attention
_TENSORS = ("query", "key", "value", "attn_mask")
_PARAMETERS = (*_TENSORS, "dropout_p", "is_causal")


def split_call(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """A call's tensors, of which the last may be None, and its other arguments."""
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    return [given.pop(name, None) for name in _TENSORS], given


def _is_faster(node: Node, query: Node, mask: Node | None, options: dict[str, Any]) -> bool:
    """Dropout is left out, since ours would draw other masks."""
    x = value_of(node)
    if x.is_cuda:
        # With wider heads cuDNN is as fast, and on other GPUs FlashAttention is.
        is_narrow = all(guard_or_false(each.shape[-1] == 64) for each in (x, value_of(query)))
        suits = is_hopper(x.device) and is_narrow and x.itemsize == 2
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
    if node.target is not THEIRS:
        return
    tensors, options = split_call(node.args, node.kwargs)
    given = [each for each in tensors if each is not None]
    if not all(map(is_tensor, given)) or any(isinstance(x, Node) for x in options.values()):
        return
    is_required = torch.are_deterministic_algorithms_enabled()
    if not (is_required or _is_faster(node, tensors[0], tensors[3], options)):
        return
    if (dtype := value_of(node).dtype) not in DTYPES:
        return
    flags = {"has_any_layout": True, "is_required": is_required}
    if options.pop("dropout_p", 0) or not _is_regular(given, options.get("enable_gqa", False)):
        function = _attention_call(node)
        yield Match("attention", [node], function, tensors, is_step=False, **flags)
        return
    query, key, value, mask = tensors
    keys, values = _before_repeating(key), _before_repeating(value)
    if keys and values and _is_regular([query, keys[0], values[0]], True):
        function = _attention_step(dtype, options | {"enable_gqa": True})
        nodes = *keys[1:], *values[1:], node
        yield Match("attention", nodes, function, (query, keys[0], values[0], mask), **flags)
    yield Match("attention", [node], _attention_step(dtype, options), tensors, **flags)


def _is_regular(tensors: list[Node], enable_gqa: bool) -> bool:
    """Whether all have four axes, and only the mask is broadcast."""
    query, key, value, *_ = shapes = [value_of(each).shape for each in tensors]
    same = 1 if enable_gqa else 2
    return (
        all(len(shape) == 4 for shape in shapes)
        and same_sizes(key[:2], value[:2])
        and same_sizes(key[:same], query[:same])
    )


def _before_repeating(node: Any) -> list[Node] | None:
    """The heads that the node repeats, each for a group of queries, and the nodes that do so."""
    if not (is_reshape(node) and op_of(expanded := node.args[0]) == "expand"):
        return None
    if not is_reshape(opened := expanded.args[0]) or value_of(expanded).ndim != 5:
        return None
    batch, heads, repeats, *rest = value_of(expanded).shape
    chain = [opened.args[0], opened, expanded, node]
    middles = [heads], [heads, 1], [heads, repeats], [heads * repeats]
    shapes = zip(chain, middles, strict=True)
    is_repeat = all(same_sizes(value_of(x).shape, [batch, *middle, *rest]) for x, middle in shapes)
    return chain if is_repeat else None


def _attention_step(dtype: torch.dtype, options: dict[str, Any]) -> Any:
    def fused_attention(query: Value, key: Value, value: Value, mask: Value | None) -> Value:
        return query.to(dtype).then("attention", key.to(dtype), value.to(dtype), mask, **options)

    return fused_attention


def _attention_call(node: Node) -> Any:
    options, axes = split_call(node.args, node.kwargs)[1], axes_by_stride(value_of(node))

    def fused_attention(*tensors: Any) -> torch.Tensor:
        return laid_out(scaled_dot_product_attention(*tensors, **options), axes)

    return fused_attention


class AttentionMode(OwnMode):
    """Takes the attention of a block that has no graph, such as one with a static cache."""

    def __init__(self) -> None:
        super().__init__()
        self.state = recording_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is THEIRS and not torch.compiler.is_compiling():
            tensors, options = split_call(args, kwargs)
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
