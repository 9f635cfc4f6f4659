"""Operators that make tensors, or move their elements about."""

import math

import tenfuse as tn
from onnx_adapter.node import OPERATORS, dtype_of, operator

OPERATORS.update(
    Concat=lambda *all, axis: tn.concat(all, axis=axis),
    Constant=lambda *, value: value,
    ConstantOfShape=lambda shape, *, value: tn.broadcast_to(value.reshape([]), shape.tolist()),
    Expand=lambda x, shape: tn.broadcast_to(x, tn.broadcast_shapes(x.shape, shape.tolist())),
    Flatten=lambda x, *, axis: x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])]),
    Shape=lambda x, *, start, end: tn.asarray(x.shape[start:end], dtype="int64", device=x.device),
    Size=lambda x: tn.asarray(x.size, device=x.device),
    Squeeze=lambda x, axes: tn.squeeze(x, tuple(axes.tolist())),
    Tile=lambda x, counts: tn.tile(x, counts.tolist()),
    Transpose=lambda x, *, perm: tn.permute_dims(x, perm or list(range(x.ndim))[::-1]),
)


def listed(values, default):
    return list(default) if values is None else values.tolist()


@operator
def EyeLike(x, *, dtype, k):
    return tn.eye(*x.shape, k=k, dtype=dtype_of(dtype) if dtype else x.dtype, device=x.device)


@operator
def Range(start, limit, delta):
    ends = (each.item() for each in (start, limit, delta))
    return tn.arange(*ends, dtype=start.dtype, device=start.device)


@operator
def Trilu(x, k=None, *, upper):
    return (tn.triu if upper else tn.tril)(x, k=0 if k is None else k.item())


@operator
def Reshape(x, shape, *, allowzero):
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


@operator
def Unsqueeze(x, axes):
    for axis in sorted(each % (x.ndim + axes.size) for each in axes.tolist()):
        x = tn.expand_dims(x, axis=axis)
    return x


@operator
def Slice(x, starts, ends, axes=None, steps=None):
    axes, steps = listed(axes, range(starts.size)), listed(steps, [1] * starts.size)
    for bounds in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
        x = tn.slice(x, *bounds)
    return x


@operator
def Split(x, sizes=None, *, axis, outputs):
    return tn.split(x, -(-x.shape[axis] // outputs) if sizes is None else sizes.tolist(), axis=axis)


def padded(x, widths, mode="constant", value=0):
    """`widths` has the padding before and after each axis that has any."""
    pairs = [widths.get(axis, (0, 0)) for axis in reversed(range(min(widths), x.ndim))]
    return tn.pad(x, [width for pair in pairs for width in pair], mode, value)


@operator
def Pad(x, pads, value=None, axes=None, *, mode):
    axes, pads = listed(axes, range(x.ndim)), pads.tolist()
    widths = {axis % x.ndim: pads[i :: len(axes)] for i, axis in enumerate(axes)}
    if mode != "constant":
        return padded(x, widths, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    # ONNX may crop what it pads, and tenfuse crops first.
    wider = {axis: [max(width, 0) for width in pair] for axis, pair in widths.items()}
    x = padded(x, wider, mode, 0 if value is None else value.item())
    return padded(x, {axis: [min(width, 0) for width in pair] for axis, pair in widths.items()})


@operator
def CenterCropPad(x, shape, *, axes):
    widths = {}
    for axis, size in zip(axes or range(x.ndim), shape.tolist(), strict=True):
        extra = size - x.shape[axis]
        widths[axis % x.ndim] = (int(extra / 2), extra - int(extra / 2))
    return padded(x, widths)


@operator
def DepthToSpace(x, *, blocksize, mode):
    n, _, h, w = x.shape
    if mode == "DCR":
        x = tn.permute_dims(x.reshape([n, blocksize, blocksize, -1, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        x = tn.permute_dims(x.reshape([n, -1, blocksize, blocksize, h, w]), [0, 1, 4, 2, 5, 3])
    return x.reshape([n, -1, h * blocksize, w * blocksize])


@operator
def SpaceToDepth(x, *, blocksize, mode):
    n, c, h, w = *x.shape[:2], *(size // blocksize for size in x.shape[2:])
    order = [0, 1, 3, 5, 2, 4] if mode == "CRD" else [0, 3, 5, 1, 2, 4]
    x = tn.permute_dims(x.reshape([n, c, h, blocksize, w, blocksize]), order)
    return x.reshape([n, -1, h, w])
