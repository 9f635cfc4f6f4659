"""Operators that read or write at positions that a tensor gives."""

import math

import tenfuse as tn
from onnx_adapter.node import OPERATORS, along, operator

OPERATORS.update(
    ArrayFeatureExtractor=lambda x, indices: x[..., indices],
    Gather=lambda x, indices, *, axis: x[(*[slice(None)] * (axis % x.ndim), indices)],
    GatherElements=lambda x, indices, *, axis: tn.gather(x, axis, indices % x.shape[axis]),
    NonZero=lambda x: tn.stack(tn.nonzero(x)),
)
COMBINE = {"mul": tn.multiply, "max": tn.maximum, "min": tn.minimum}


def positions(x, axis, rank=None):
    return along(tn.arange(x.shape[axis], device=x.device), axis, rank or x.ndim)


@operator
def GatherND(x, indices, *, batch_dims):
    batch = [positions(x, axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[(*batch, *tn.unstack(indices, axis=-1))]


@operator
def Compress(x, condition, *, axis):
    (kept,) = tn.nonzero(condition)
    return tn.take(x.reshape([-1]) if axis is None else x, kept, axis=axis or 0)


@operator
def OneHot(indices, depth, values, *, axis):
    depth = int(depth.item())
    indices = tn.expand_dims(indices.astype("int64"), axis=axis)
    classes = along(tn.arange(depth, device=indices.device), axis, indices.ndim)
    return tn.where((indices == classes) | (indices == classes - depth), values[1], values[0])


@operator
def ScatterElements(x, indices, updates, *, axis, reduction):
    indices = indices % x.shape[axis]
    if reduction == "mean":
        totals = tn.scatter_add(x, axis, indices, updates)
        counts = tn.scatter_add(tn.ones_like(x), axis, indices, tn.ones_like(updates))
        return totals / counts if tn.is_floating(x.dtype) else totals // counts
    if reduction not in COMBINE:
        return (tn.scatter_add if reduction == "add" else tn.scatter)(x, axis, indices, updates)
    # Within one slice along the axis, no two updates meet.
    slices = (tn.split(each, 1, axis=axis) for each in (indices, updates))
    for index, update in zip(*slices, strict=True):
        x = tn.scatter(x, axis, index, COMBINE[reduction](tn.gather(x, axis, index), update))
    return x


@operator
def Scatter(x, indices, updates, *, axis):
    return ScatterElements(x, indices, updates, axis=axis, reduction=None)


@operator
def ScatterND(x, indices, updates, *, reduction):
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    rows = tn.zeros(count, dtype="int64", device=x.device)
    for size, index in zip(
        x.shape, tn.unstack(indices.reshape([count, depth]), axis=1), strict=False
    ):
        rows = rows * size + index % size
    width = math.prod(x.shape[depth:])
    table, updates = x.reshape([math.prod(x.shape[:depth]), width]), updates.reshape([count, width])
    rows = tn.broadcast_to(rows[:, None], updates.shape)
    return ScatterElements(table, rows, updates, axis=0, reduction=reduction).reshape(x.shape)


@operator
def TensorScatter(cache, update, starts, *, axis, mode):
    indices = along(starts, 0, cache.ndim) + positions(update, axis)
    indices = indices % cache.shape[axis] if mode == "circular" else indices
    return tn.scatter(cache, axis, tn.broadcast_to(indices, update.shape), update)


@operator
def ReverseSequence(x, lengths, *, batch_axis, time_axis):
    time, lengths = positions(x, time_axis), along(lengths, batch_axis, x.ndim)
    sources = tn.where(time < lengths, lengths - 1 - time, time)
    return tn.take_along_axis(x, tn.broadcast_to(sources, x.shape), axis=time_axis)


@operator
def TopK(x, k, *, axis, largest):
    return tn.topk(x, k.item(), axis=axis, largest=bool(largest))


@operator
def Unique(x, *, axis, sorted):
    x, axis = (x.reshape([-1]), 0) if axis is None else (x, axis)
    rows = tn.moveaxis(x, axis, 0).reshape([x.shape[axis], -1])
    same = tn.all(rows[:, None] == rows, axis=-1)
    (first,) = tn.nonzero(tn.argmax(same, axis=1) == positions(rows, 0, 1))
    for column in reversed(tn.unstack(rows, axis=1) if sorted else ()):
        first = first[tn.argsort(column[first])]
    members = same[first]
    return tn.take(x, first, axis=axis), first, tn.argmax(members, axis=0), tn.sum(members, axis=1)
