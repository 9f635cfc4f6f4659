"""Convolutions and pools. tenfuse's have one or two axes, so a third is a loop or a second pass."""

import functools
import math

import tenfuse as tn
from onnx_adapter.elementwise import quantized
from onnx_adapter.node import along, operator
from onnx_adapter.shapes import padded


def geometry(sizes, kernel, strides, dilations, pads, auto_pad):
    """The strides, the dilations, and the padding before and after each axis."""
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pairs = [tuple((pads or [0] * 2 * rank)[axis::rank]) for axis in range(rank)]
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        for axis, (size, k, s, d) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
            pairs[axis] = halves(max((k - 1) * d - (size - 1) % s, 0), auto_pad)
    return strides, dilations, pairs


def halves(total, auto_pad):
    return (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]


@operator
def Conv(x, w, bias=None, *, auto_pad, dilations, group, pads, strides):
    strides, dilations, pads = geometry(
        x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad
    )
    return tn.conv2d(x, w, bias, strides, pads, dilations, group)


@operator
def ConvInteger(x, w, x_zero, w_zero=None, *, auto_pad, dilations, group, pads, strides):
    """Sums this small are exact in float32."""
    w = w.astype("float32") - (0 if w_zero is None else along(w_zero, 0, w.ndim))
    window = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    return Conv(x.astype("float32") - x_zero, w, group=group, **window).astype("int32")


@operator
def QLinearConv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *, pads, strides):
    window = {"auto_pad": None, "dilations": None, "pads": pads, "strides": strides}
    y = ConvInteger(x, w, x_zero, w_zero, group=1, **window)
    return quantized(y * (x_scale * along(w_scale, 1, y.ndim) / y_scale), y_zero, y_zero.dtype)


@operator
def ConvTranspose(x, w, *, auto_pad, dilations, group, output_padding, output_shape, pads, strides):
    """The gradient of a convolution for its input."""
    sizes, kernel = x.shape[2:], w.shape[2:]
    strides, dilations, pads = geometry(sizes, kernel, strides, dilations, pads, None)
    axes = zip(sizes, kernel, strides, dilations, strict=True)
    reach = [(size - 1) * s + (k - 1) * d + 1 for size, k, s, d in axes]
    y = tn.zeros([x.shape[0], w.shape[1] * group, *reach], device=x.device, requires_grad=True)
    (y,) = tn.grad(convolved(y, w, strides, dilations, group), y, x)
    extra = output_padding or [0] * len(sizes)
    if output_shape or auto_pad != "NOTSET":
        wanted = output_shape or [size * s for size, s in zip(sizes, strides, strict=True)]
        totals = [r + e - size for r, e, size in zip(reach, extra, wanted, strict=True)]
        pads = [halves(total, auto_pad) for total in totals]
    return padded(y, {2 + i: (-before, extra[i] - after) for i, (before, after) in enumerate(pads)})


def convolved(x, w, strides, dilations, group):
    if x.ndim < 5:
        return (tn.conv1d, tn.conv2d)[x.ndim - 3](x, w, None, strides, 0, dilations, group)
    starts = range(0, x.shape[2] - (w.shape[2] - 1) * dilations[0], strides[0])
    plane = functools.partial(convolved, strides=strides[1:], dilations=dilations[1:], group=group)
    planes = [
        sum(plane(x[:, :, z + k * dilations[0]], w[:, :, k]) for k in range(w.shape[2]))
        for z in starts
    ]
    return tn.stack(planes, axis=2)


@operator
def CausalConvWithState(x, w, bias=None, past=None, *, activation, dilation):
    dilation = dilation or 1
    held = (w.shape[2] - 1) * dilation
    whole = padded(x, {2: (held, 0)}) if past is None else tn.concat([past, x], axis=2)
    y = tn.conv1d(whole, w, bias, dilation=dilation, groups=x.shape[1]) if x.size else x
    return y if activation == "none" else tn.silu(y), whole[:, :, x.shape[2] :]


def pooled(pool, x, kernel, strides, dilations, pads):
    def on_last_two(x, axes):
        k, s, d, p = (
            [default, *values[axes]][-2:]
            for default, values in ((1, kernel), (1, strides), (1, dilations), ((0, 0), pads))
        )
        return pool(x, k, s, p, dilation=d)

    if x.ndim == 4:
        return on_last_two(x, slice(None))
    if x.ndim == 3:
        return on_last_two(x[:, :, None], slice(None))[:, :, 0]
    n, c = x.shape[:2]
    y = on_last_two(x.reshape([n, -1, *x.shape[3:]]), slice(1, None))
    lines = y.reshape([n, c, x.shape[2], -1]).mT
    return on_last_two(lines, slice(1)).mT.reshape([n, c, -1, *y.shape[2:]])


@operator
def MaxPool(
    x, *, auto_pad, ceil_mode, dilations, kernel_shape, pads, storage_order, strides, outputs
):
    window = geometry(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    pool = functools.partial(tn.max_pool2d, ceil_mode=bool(ceil_mode), return_indices=outputs > 1)
    y = pooled(pool, x.astype("float32"), kernel_shape, *window)
    if outputs == 1:
        return y.astype(x.dtype)
    (y, index), (n, c, h, w) = y, x.shape
    index = index % w * h + index // w if storage_order else index
    return y, index + h * w * tn.arange(n * c, device=x.device).reshape([n, c, 1, 1])


@operator
def AveragePool(
    x, *, auto_pad, ceil_mode, count_include_pad, dilations, kernel_shape, pads, strides
):
    window = geometry(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    pool = functools.partial(tn.avg_pool2d, ceil_mode=bool(ceil_mode), count_include_pad=False)
    if not count_include_pad:
        return pooled(pool, x, kernel_shape, *window)
    # ONNX counts what `ceil_mode` adds as padding too, and PyTorch does not.
    add_up = functools.partial(pool, divisor_override=1)
    return pooled(add_up, x, kernel_shape, *window) / math.prod(kernel_shape)


@operator
def LpPool(x, *, auto_pad, ceil_mode, dilations, kernel_shape, p, pads, strides):
    window = geometry(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    add_up = functools.partial(tn.avg_pool2d, ceil_mode=bool(ceil_mode), divisor_override=1)
    return pooled(add_up, abs(x) ** p, kernel_shape, *window) ** (1 / p)


@operator
def MaxUnpool(x, indices, shape=None, *, kernel_shape, strides):
    axes = zip(x.shape[2:], kernel_shape, strides, strict=True)
    inferred = [*x.shape[:2], *((size - 1) * s + k for size, k, s in axes)]
    shape = inferred if shape is None else shape.tolist()
    y = tn.zeros(math.prod(shape), dtype=x.dtype, device=x.device)
    return tn.scatter(y, 0, indices.reshape([-1]), x.reshape([-1])).reshape(shape)


@operator
def Col2Im(x, image_shape, block_shape, *, dilations, pads, strides):
    """A transposed convolution, each of whose kernels has a single 1."""
    sizes, block = image_shape.tolist(), block_shape.tolist()
    strides, dilations, pairs = geometry(sizes, block, strides, dilations, pads, None)
    axes = zip(sizes, block, strides, dilations, pairs, strict=True)
    steps = [divmod(size + sum(p) - (k - 1) * d - 1, s) for size, k, s, d, p in axes]
    ones = tn.eye(x.shape[1], device=x.device).reshape([x.shape[1], -1, *block])
    x = x.reshape([*x.shape[:2], *(count + 1 for count, _ in steps)])
    window = {"auto_pad": "NOTSET", "dilations": dilations, "pads": pads, "strides": strides}
    rests = [rest for _, rest in steps]
    return ConvTranspose(x, ones, group=1, output_padding=rests, output_shape=None, **window)
