"""The matcher's patterns that have no GEMM: norms, and RoPE as models write it out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from tenfuse.torch._guards import DTYPES, is_on_gpu
from tenfuse.torch._nodes import (
    CASTS,
    Match,
    are_aliases,
    is_number,
    is_tensor,
    only_user,
    op_of,
    same_sizes,
    value_of,
)
from tenfuse.torch._program import Value


def _is_call(node: Any, *ops: str) -> bool:
    """Whether it is one of the ops, on floating-point tensors of one device, with no keyword."""
    return isinstance(node, Node) and op_of(node) in ops and not node.kwargs and _is_float(node)


def _is_float(node: Node) -> bool:
    tensors = [node, *filter(is_tensor, node.all_input_nodes)]
    return is_tensor(node) and all(
        value_of(x).dtype in DTYPES and value_of(x).device == value_of(node).device for x in tensors
    )


def _other(node: Node, known: Node) -> Any:
    """The other operand of a binary op."""
    return node.args[1] if node.args[0] is known else node.args[0]


def _is_cast_of(node: Any, source: Any) -> bool:
    return op_of(node) in CASTS and node.args[0] is source and _is_float(node)


def _is_last_axis(axis: Any, node: Node) -> bool:
    axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
    return type(axis) is int and axis in (-1, value_of(node).ndim - 1)


def rms_norms(mean: Node) -> Iterator[Match]:
    """`x * rsqrt(mean(x²) + eps)`, with the casts around it and a weight after it."""
    if op_of(mean) != "mean" or not mean.args or not _is_float(mean):
        return
    given = dict(zip(("dim", "keepdim"), mean.args[1:], strict=False)) | mean.kwargs
    square: Any = mean.args[0]
    if set(given) != {"dim", "keepdim"} or given["keepdim"] is not True:
        return
    if not (_is_last_axis(given["dim"], mean) and _is_square(square)):
        return
    add: Any = only_user(mean)
    if not _is_call(add, "add") or not is_number(eps := _other(add, mean)) or not eps >= 0:
        return
    root: Any = only_user(add)
    scaled: Any = root and only_user(root)
    is_inverse = _is_call(root, "rsqrt") or (_is_call(root, "pow") and root.args == (add, -0.5))
    multiplies = is_inverse and _is_call(scaled, "mul")
    divides = _is_call(root, "sqrt") and _is_call(scaled, "truediv") and scaled.args[1] is root
    if not (multiplies or divides) or not is_tensor(_other(scaled, root)):
        return
    copies = {square.args[0], _other(scaled, root)}
    sources = {_before_widening(each) for each in copies}
    if len(sources) != 1 or value_of(scaled).ndim == 0:
        return
    # A widened copy that other code reads has to stay, and is then the input.
    for x in (*sources, *(copies - sources if len(copies) == 1 else ())):
        for after, weight in _scalings(scaled):
            nodes = (*(copies - {x}), square, mean, add, root, scaled, *after)
            function = _norm_call("rms_norm", eps, value_of(nodes[-1]).dtype)
            yield Match("rms_norm", nodes, function, (x, weight))


def called_norms(node: Node) -> Iterator[Match]:
    """PyTorch's `rms_norm` over one axis, which on the CPU is made of several passes."""
    if op_of(node) != "rms_norm" or not _is_float(node) or value_of(node).is_cuda:
        return
    names = ("input", "normalized_shape", "weight", "eps")
    given: Any = dict.fromkeys(names) | dict(zip(names, node.args, strict=False)) | node.kwargs
    x, shape, weight, eps = (given[name] for name in names)
    dtype = value_of(node).dtype
    if eps is None and dtype.itemsize >= 4:
        eps = torch.finfo(dtype).eps
    if isinstance(shape, tuple | list) and len(shape) == 1 and is_number(eps) and eps >= 0:
        yield Match("rms_norm", [node], _norm_call("rms_norm", eps, dtype), (x, weight))


def layer_norms(node: Node) -> Iterator[Match]:
    """PyTorch's `layer_norm` over one axis, whose backward reads its tensors twice on a GPU."""
    if op_of(node) != "layer_norm" or not _is_float(node) or not is_on_gpu(value_of(node)):
        return
    names = ("input", "normalized_shape", "weight", "bias", "eps")
    given: Any = dict.fromkeys(names) | {"eps": 1e-5} | dict(zip(names, node.args, strict=False))
    x, shape, weight, bias, eps = map((given | node.kwargs).get, names)
    if isinstance(shape, tuple | list) and len(shape) == 1 and is_number(eps) and eps >= 0:
        function = _norm_call("layer_norm", eps, value_of(node).dtype)
        yield Match("layer_norm", [node], function, (x, weight, bias))


def _is_square(node: Any) -> bool:
    if not (_is_call(node, "square", "pow", "mul") and is_tensor(node.args[0])):
        return False
    second = {"square": (), "pow": (2,), "mul": node.args[:1]}[op_of(node)]
    return bool(node.args[1:] == second)


def _before_widening(node: Any) -> Any:
    if op_of(node) in CASTS and is_tensor(source := node.args[0]) and _is_float(node):
        narrow, wide = value_of(source).dtype, value_of(node).dtype
        return source if torch.promote_types(narrow, wide) == wide else node
    return node


def _scalings(node: Node) -> list[tuple[Sequence[Node], Node | None]]:
    """Each run of casts and one weight that follows the node, the longest first."""
    found: list[tuple[Sequence[Node], Node | None]] = [((), None)]
    while (user := only_user(node)) is not None:
        steps, weight = found[0]
        if weight is None and _is_call(user, "mul") and is_tensor(other := _other(user, node)):
            if other is node or not same_sizes(value_of(other).shape, value_of(node).shape[-1:]):
                break
            weight = other
        elif not _is_cast_of(user, node):
            break
        found.insert(0, ((*steps, user), weight))
        node = user
    return found


def _norm_call(name: str, eps: float, dtype: torch.dtype) -> Any:
    def fused_norm(*inputs: Any) -> Any:
        wide = functools.reduce(torch.promote_types, [x.dtype for x in inputs if x], dtype)
        x, *parameters = (each and each.to(wide) for each in inputs)
        return x.then(name, *parameters, number=eps).to(dtype)

    return fused_norm


def ropes(cat: Node) -> Iterator[Match]:
    """`x * cos + cat((-second half, first half)) * sin`."""
    if op_of(cat) != "cat" or not cat.args or not _is_float(cat):
        return
    given = dict(zip(("dim",), cat.args[1:], strict=False)) | cat.kwargs
    pieces: Any = cat.args[0]
    if set(given) != {"dim"} or not _is_last_axis(given["dim"], cat):
        return
    if not (isinstance(pieces, tuple | list) and len(pieces) == 2 and _is_call(pieces[0], "neg")):
        return
    with_sin: Any = only_user(cat)
    add: Any = with_sin and only_user(with_sin)
    if not (_is_call(with_sin, "mul") and _is_call(add, "add")):
        return
    with_cos = _other(add, with_sin)
    x, first = _half(pieces[1], 0)
    also_x, second = _half(pieces[0].args[0], 1)
    if x is None or also_x is not x or not (_is_call(with_cos, "mul") and x in with_cos.args):
        return
    tables = _other(with_cos, x), _other(with_sin, cat)
    whole = value_of(x)
    fits = whole.ndim >= 2 and same_sizes(value_of(add).shape, whole.shape)
    if fits and all(_is_table(each, x) for each in tables):
        nodes = (*first, *second, pieces[0], cat, with_sin, with_cos, add)
        yield Match("rope", nodes, _rope_call(add, x), (x, *tables), has_any_layout=True)


def _half(node: Any, index: int) -> tuple[Node | None, Sequence[Node]]:
    """The tensor of whose last axis the node is that half, and the nodes that cut it."""
    if not is_tensor(node) or op_of(node) != "getitem":
        return None, ()
    source = node.args[0]
    nodes = (source, node) if op_of(source) in ("chunk", "split") else (node,)
    x = nodes[0].args[0] if nodes[0].args else None
    if not is_tensor(x) or value_of(x).ndim == 0:
        return None, ()
    part, whole = value_of(node), value_of(x)
    width = part.shape[-1] if part.ndim else 0
    offset = whole.storage_offset() + index * width * whole.stride(-1)
    is_half = are_aliases(part, whole) and same_sizes(
        (*part.shape[:-1], 2 * width, *part.stride(), part.storage_offset(), 1),
        (*whole.shape, *whole.stride(), offset, whole.stride(-1)),
    )
    return (x, nodes) if is_half else (None, ())


def _is_table(node: Any, x: Node) -> bool:
    return (
        is_tensor(node)
        and not value_of(node).requires_grad
        and same_sizes(value_of(node).shape[-1:], value_of(x).shape[-1:])
    )


def _rope_call(result: Node, x: Node) -> Any:
    """It reads both halves of each table: a block cannot prove that a model repeats the first."""
    dtype, user = value_of(result).dtype, only_user(result)
    # Under autocast, attention would only narrow a wider result again.
    if user and op_of(user) == "scaled_dot_product_attention":
        dtype = value_of(x).dtype if value_of(x).dtype == value_of(user).dtype else dtype

    def fused_rope(x: Value, cos: Value, sin: Value) -> Value:
        return x.to(dtype).then("rope", cos, sin)

    return fused_rope
