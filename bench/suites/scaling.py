"""Whether ten times the rows costs ten times the time and the memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import tenfuse as tn
from cases import Case, Contender, Settings, Table, ours

FACTOR = 10
CPU_SHAPE = (8192, 256)
GPU_SHAPE = (32768, 1024)

Op = Callable[[tn.Tensor, tn.Tensor], tn.Tensor]


def _filled(x: tn.Tensor, *shape: int) -> tn.Tensor:
    return tn.full(shape, 0.01, dtype=x.dtype, device=x.device, requires_grad=True)


def _images(x: tn.Tensor) -> tn.Tensor:
    """One image, as tall as there are rows."""
    return tn.reshape(x, (1, 1, *x.shape))


def _attention(x: tn.Tensor, _: tn.Tensor) -> tn.Tensor:
    """The keys stay as many: with them, the work is quadratic by definition."""
    return tn.scaled_dot_product_attention(x, x[:32], x[:32])


# Each takes x and as many indices of its rows, in no order.
FAMILIES: dict[str, Op] = {
    "elementwise": lambda x, _: tn.gelu(x) * x,
    "random": lambda x, _: tn.dropout(x, 0.1),
    "transposed copy": lambda x, _: tn.contiguous(x.T),
    "sum of each row": lambda x, _: tn.sum(x, 1),
    "var of each column": lambda x, _: tn.var(x, 0),
    "cumulative_sum down the rows": lambda x, _: tn.cumulative_sum(x, 0),
    "sort of each row": lambda x, _: tn.sort(x[:, :32], 1),
    "sort down the rows": lambda x, _: tn.sort(x[:, :8], 0),
    "topk down the rows": lambda x, _: tn.topk(x, 1, 0)[0],
    "index_select": lambda x, rows: tn.index_select(x, 0, rows),
    "index_add": lambda x, rows: tn.index_add(x, 0, rows, x),
    "gather": lambda x, rows: tn.take_along_axis(x, rows[:, None] % x.shape[1], 1),
    "mask": lambda x, rows: x[rows % 2 == 0],
    "split and concat, 64 rows a piece": lambda x, _: tn.concat(tn.split(x, 64)),
    "pad": lambda x, _: tn.pad(x, (1, 1, 1, 1), "reflect"),
    "linear": lambda x, _: tn.linear(x, _filled(x, 64, x.shape[1]), None, "gelu"),
    "einsum": lambda x, _: tn.einsum("ri,rj->ij", x, x[:, :64]),
    "softmax": lambda x, _: tn.softmax(x),
    "cross_entropy": lambda x, rows: tn.cross_entropy(x, rows % x.shape[1]),
    "layer_norm": lambda x, _: tn.layer_norm(x, x.shape[1], _filled(x, x.shape[1])),
    "batch_norm": lambda x, _: tn.batch_norm(x, None, None, training=True),
    "attention, 32 keys": _attention,
    "conv2d": lambda x, _: tn.conv2d(_images(x), _filled(x, 4, 1, 3, 3), stride=2, padding=1),
    "max_pool2d": lambda x, _: tn.max_pool2d(_images(x), 3, 2, 1),
}


def _both_ways(op: Op, x: tn.Tensor, rows: tn.Tensor) -> tn.Tensor:
    leaf = x.detach().requires_grad_()
    y = op(leaf, rows)
    y.backward(y.detach())
    return y


def _in_parts(op: Op, x: tn.Tensor, rows: tn.Tensor, *rows_of_parts: tn.Tensor) -> list[tn.Tensor]:
    """The parts differ, so that the input comes from as far away as that of the whole."""
    for part, its_rows in zip(tn.split(x, len(x) // FACTOR), rows_of_parts, strict=True):
        _both_ways(op, part, its_rows)
    return []


def growth(settings: Settings) -> Iterator[Table]:
    """each op family and its backward on ten times the rows; near 1 is linear, less is worse."""
    default = GPU_SHAPE if settings.on_gpu else CPU_SHAPE
    shapes = [shape for shape in settings.shapes or [default] if len(shape) == 2]

    def inputs(rows: int, columns: int) -> list[torch.Tensor]:
        counts = [FACTOR * rows] + [rows] * FACTOR
        indices = [torch.randperm(count, device=settings.peer_device) for count in counts]
        return [settings.randn(FACTOR * rows, columns), *indices]

    def peak_bytes(op: Op, rows: int, columns: int) -> int:
        dtype = str(settings.dtype).removeprefix("torch.")
        x = tn.ones((rows, columns), dtype=dtype, device=settings.device)
        indices = tn.arange(rows, device=settings.device)
        tn.reset_stats()
        before = tn.stats().live_bytes
        _both_ways(op, x, indices)
        return tn.stats().peak_bytes - before

    def memory(op: Op, rows: int, columns: int) -> dict[str, Any]:
        ratio = peak_bytes(op, FACTOR * rows, columns) / peak_bytes(op, rows, columns)
        return {"memory over a tenth's": round(ratio, 1)}

    def case(label: str, op: Op, rows: int, columns: int) -> Case:
        return Case(
            label,
            partial(inputs, rows, columns),
            ours(lambda x, indices, *_: _both_ways(op, x, indices)),
            [Contender("ten calls on a tenth", partial(_in_parts, op), "tenfuse", is_peer=False)],
            notes=partial(memory, op, rows, columns),
        )

    for rows, columns in shapes:
        cases = [case(label, op, rows, columns) for label, op in FAMILIES.items()]
        yield Table(f"scaling, {FACTOR * rows}x{columns}", cases, in_graphs=False)
