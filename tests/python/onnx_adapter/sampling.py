"""Operators that interpolate: each is a matrix of weights along an axis, times the input."""

import math

import tenfuse as tn
from onnx_adapter.node import operator


def cubic(distance, a):
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return tn.where(distance <= 1, near, tn.where(distance < 2, far, 0))


def source_places(x, size, count, scale, mode, box):
    """Where in an axis of `size` each of `count` results lies."""
    index, exact = tn.arange(count, dtype="float32", device=x.device), size * scale
    if mode == "asymmetric":
        return index / scale
    if mode == "align_corners":
        return index * (size - 1) / max(count - 1, 1)
    if mode == "tf_crop_and_resize":
        return (box[0] + index * (box[1] - box[0]) / (exact - 1)) * (size - 1)
    if mode == "pytorch_half_pixel" and count == 1:
        return index - 0.5
    shift = size / 2 * (1 - count / exact) if mode == "half_pixel_symmetric" else 0
    return (index + 0.5) / scale - 0.5 + shift


NEAREST = {
    "floor": tn.floor,
    "ceil": tn.ceil,
    "round_prefer_floor": lambda place: tn.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: tn.floor(place + 0.5),
}


def interpolation(places, size, kernel, squeeze, exclude_outside):
    """The weight of each source at each place. Taps past an end take the element at that end."""
    reach = math.ceil(2 / squeeze) + 1
    taps = tn.arange(-reach, size + reach, device=places.device)
    weights = kernel(abs(places[:, None] - taps) * squeeze)
    weights = weights * ((taps >= 0) & (taps < size)) if exclude_outside else weights
    weights = weights / tn.maximum(tn.sum(weights, 1, keepdims=True), 1e-30)
    zeros = tn.zeros((places.size, size), device=places.device)
    return tn.index_add(zeros, 1, tn.clip(taps, 0, size - 1), weights)


@operator
def Resize(
    x, roi=None, scales=None, sizes=None, *, antialias, axes, coordinate_transformation_mode, mode,
    cubic_coeff_a, exclude_outside, extrapolation_value, keep_aspect_ratio_policy, nearest_mode,
):  # fmt: skip
    axes, how = axes or range(x.ndim), coordinate_transformation_mode
    if sizes is None:
        scales = scales.tolist()
        sizes = [int(x.shape[axis] * scale) for axis, scale in zip(axes, scales, strict=True)]
    else:
        sizes = sizes.tolist()
        scales = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(
                axes
            )
            sizes = [int(x.shape[axis] * scales[0] + 0.5) for axis in axes]
    kernel = (lambda d: cubic(d, cubic_coeff_a)) if mode == "cubic" else (lambda d: tn.relu(1 - d))
    for i, (axis, count, scale) in enumerate(zip(axes, sizes, scales, strict=True)):
        size, box = x.shape[axis], None if roi is None else roi.tolist()[i :: len(axes)]
        if scale == 1 and box in (None, [0, 1]):
            continue
        places = source_places(x, size, count, scale, how, box)
        if mode == "nearest":
            sources = tn.clip(NEAREST[nearest_mode](places), 0, size - 1).astype("int64")
            x = tn.index_select(x, axis, sources)
            continue
        weights = interpolation(
            places, size, kernel, min(scale, 1) if antialias else 1, exclude_outside
        )
        y = tn.transpose(x, axis, -1) @ weights.mT
        if how == "tf_crop_and_resize":
            y = tn.where((places < 0) | (places > size - 1), extrapolation_value, y)
        x = tn.transpose(y, axis, -1)
    return x


@operator
def Upsample(x, scales):
    for axis, scale in enumerate(scales.tolist()):
        x = tn.repeat(x, int(scale), axis=axis)
    return x


def to_pixels(unit, size, align_corners):
    return (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2


def folded(place, size, padding_mode, align_corners):
    """A place outside the image, as the one inside that stands for it."""
    if padding_mode == "reflection":
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        place = low + span - abs((place - low) % (2 * span) - span)
    return place if padding_mode == "zeros" else tn.clip(place, 0, size - 1)


@operator
def GridSample(x, grid, *, align_corners, mode, padding_mode):
    weights = tn.ones((x.shape[0], math.prod(grid.shape[1:-1]), 1), device=x.device)
    for size, unit in zip(x.shape[2:], tn.unstack(grid, axis=-1)[::-1], strict=True):
        place = to_pixels(unit.reshape([*weights.shape[:2], 1, 1]), size, align_corners)
        place = tn.round(place) if mode == "nearest" else place
        taps = tn.floor(place) + tn.arange(-1, 3, device=x.device)[:, None]
        shares = (
            cubic(abs(place - taps), -0.75) if mode == "cubic" else tn.relu(1 - abs(place - taps))
        )
        hits = folded(taps, size, padding_mode, align_corners) == tn.arange(size, device=x.device)
        weights = weights[..., None] * tn.sum(shares * hits, 2, keepdims=True)
        weights = weights.reshape([*weights.shape[:2], -1])
    y = x.reshape([*x.shape[:2], -1]) @ weights.mT
    return y.reshape([*x.shape[:2], *grid.shape[1:-1]])


@operator
def AffineGrid(theta, size, *, align_corners):
    sizes = size.tolist()[2:]
    ends = [1 if align_corners else 1 - 1 / count for count in sizes]
    lines = [tn.linspace(-e, e, n, device=theta.device) for e, n in zip(ends, sizes, strict=True)]
    points = tn.stack(tn.meshgrid(*lines, indexing="ij")[::-1], axis=-1).reshape([-1, len(sizes)])
    y = points @ theta[:, :, :-1].mT + theta[:, None, :, -1]
    return y.reshape([-1, *sizes, len(sizes)])
