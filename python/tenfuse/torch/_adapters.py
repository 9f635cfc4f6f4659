"""A float32 LoRA adapter on a bfloat16 layer, which is how PEFT makes them.

Written out, it widens the layer's input, and stores a float32 update only to round the sum. That
moves more bytes than the layer's own GEMM takes time. So on a GPU its two GEMMs work as they would
under autocast: in bfloat16, on float32 master weights. float16 is left, as it lacks the range.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from tenfuse.torch._gemms import Gemm, gemm_at
from tenfuse.torch._guards import is_on_gpu
from tenfuse.torch._nodes import (
    CASTS,
    Match,
    is_number,
    is_tensor,
    only_user,
    op_of,
    same_sizes,
    value_of,
    writes,
)

ADAPTER = "an adapter in bfloat16"
# Above this share of the layer's width, two GEMMs in float32 are no adapter.
_MOST_RANK = 1 / 4


def adapter_at(add: Node) -> Match | None:
    """The update in `(base + linear(linear(x, a), b) * scale).to(bfloat16)`, in bfloat16."""
    cast: Any = only_user(add)
    if not (op_of(add) == "add" and _is_binary(add) and cast and _is_cast(cast, torch.bfloat16)):
        return None
    base: Any
    update: Any
    base, update = add.args
    if not (_has(base, torch.bfloat16) and _has(update, torch.float32)):
        return None
    if not (is_on_gpu(value_of(add)) and same_sizes(value_of(update).shape, value_of(add).shape)):
        return None
    scale, nodes = 1, [update]
    if op_of(update) == "mul" and _is_binary(update) and is_number(update.args[1]):
        scale, nodes = update.args[1], [update.args[0], update]
    if (up := _projection(nodes[0])) is None or (down := _projection(up.x)) is None:
        return None
    rank, width = value_of(down.weight).shape
    if not (isinstance(rank, int) and isinstance(width, int) and rank <= _MOST_RANK * width):
        return None
    x: Any = down.x
    nodes = [up.x, *nodes]
    if _is_cast(x, torch.float32) and _has(x.args[0], torch.bfloat16) and only_user(x):
        x, nodes = x.args[0], [x, *nodes]
    return Match(ADAPTER, nodes, _update(scale), (x, down.weight, up.weight))


def narrow_sum(update: Node) -> None:
    """Once the update is in bfloat16, so is the sum, and its cast goes."""
    add: Any = only_user(update)
    cast: Any = only_user(add)
    update.meta["example_value"] = torch.empty_like(value_of(update), dtype=torch.bfloat16)
    add.meta["example_value"] = value_of(cast)
    cast.replace_all_uses_with(add)
    add.graph.erase_node(cast)


def _has(node: Any, dtype: torch.dtype) -> bool:
    return is_tensor(node) and value_of(node).dtype == dtype


def _is_binary(node: Node) -> bool:
    return len(node.args) == 2 and not node.kwargs and not writes(node)


def _is_cast(node: Node, dtype: torch.dtype) -> bool:
    """Whether it changes the dtype of its one tensor, and nothing else."""
    if op_of(node) not in CASTS or len(node.all_input_nodes) != 1 or not _has(node, dtype):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return is_tensor(before) and before.device == after.device and after.is_contiguous()


def _projection(node: Any) -> Gemm | None:
    gemm = gemm_at(node) if isinstance(node, Node) and op_of(node) == "linear" else None
    is_plain = gemm and gemm.result is node and not gemm.bias and only_user(node)
    return gemm if is_plain and _has(node, torch.float32) else None


def _update(scale: float) -> Callable[..., Tensor]:
    def adapter_update(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        up = up if scale == 1 else up * scale
        return F.linear(F.linear(x.bfloat16(), down.bfloat16()), up.bfloat16())

    return adapter_update
