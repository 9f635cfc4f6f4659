"""Joining, cutting, rearranging, padding and patterns."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from arrays import (
    check_case,
    check_second_derivative,
    every,
    raises,
    resized,
    some_axes,
    some_axis,
    some_shape,
)
from reference import assert_close, launches, trials


def weighed(library, pieces):
    """One tensor that tells each piece's shape, values and place, and leaves one without a use."""
    shapes = [size for piece in pieces for size in piece.shape]
    used = [piece.reshape(-1) for piece in pieces[::-1][: max(len(pieces) - 1, 1)]]
    return library.concat(used).reshape([1] * (hash(tuple(shapes)) % 7) + [-1])


def concat(rng, draw):
    shape = some_shape(rng)
    axis = some_axis(rng, shape)
    inputs = [draw(resized(shape, axis, rng.randrange(4))) for _ in range(rng.randint(1, 4))]
    return lambda *x: tn.concat(x, axis=axis), lambda *x: torch.cat(x, axis), inputs


def stack(rng, draw):
    shape = some_shape(rng, (0, 3))
    axis = some_axis(rng, [*shape, 1])
    inputs = [draw(shape) for _ in range(rng.randint(1, 4))]
    return lambda *x: tn.stack(x, axis=axis), lambda *x: torch.stack(x, axis), inputs


def unstack(rng, draw):
    shape = some_shape(rng, smallest=1)
    axis = some_axis(rng, shape)
    return (
        lambda x: weighed(tn, tn.unstack(x, axis=axis)),
        lambda x: weighed(torch, torch.unbind(x, axis)),
        [draw(shape)],
    )


def split(rng, draw):
    shape = some_shape(rng, smallest=1)
    axis = some_axis(rng, shape)
    first = rng.randint(0, shape[axis] - 1)
    sizes = rng.choice([rng.randint(1, 5), [first, 0, shape[axis] - first]])
    return (
        lambda x: weighed(tn, tn.split(x, sizes, axis)),
        lambda x: weighed(torch, torch.split(x, sizes, axis)),
        [draw(shape)],
    )


def flatten(rng, draw):
    shape = some_shape(rng)
    ends = sorted(rng.choices(range(len(shape)), k=2))
    return lambda x: tn.flatten(x, *ends), lambda x: torch.flatten(x, *ends), [draw(shape)]


def squeeze(rng, draw):
    shape = some_shape(rng)
    axes = some_axes(rng, shape, 0)
    for axis in axes:
        shape[axis] = 1
    if rng.random() < 0.3:
        return tn.squeeze, torch.squeeze, [draw(shape)]
    return lambda x: tn.squeeze(x, axes), lambda x: torch.squeeze(x, axes), [draw(shape)]


def flip(rng, draw):
    shape = some_shape(rng)
    axes = rng.choice([None, some_axes(rng, shape, 0)])
    named = list(range(len(shape))) if axes is None else axes
    return lambda x: tn.flip(x, axis=axes), lambda x: torch.flip(x, named), [draw(shape)]


def moveaxis(rng, draw):
    shape = some_shape(rng)
    source = some_axes(rng, shape)
    ends = source, rng.sample(range(len(shape)), len(source))
    return lambda x: tn.moveaxis(x, *ends), lambda x: torch.moveaxis(x, *ends), [draw(shape)]


def diagonal(rng, draw):
    shape = some_shape(rng, (2, 4))
    where = rng.randint(-4, 4), *some_axes(rng, shape, 2)[:2]
    return lambda x: tn.diagonal(x, *where), lambda x: torch.diagonal(x, *where), [draw(shape)]


def roll(rng, draw):
    shape = some_shape(rng)
    axes = rng.choice([None, some_axes(rng, shape)])
    shifts = [rng.randint(-12, 12) for _ in axes or [0]]
    return lambda x: tn.roll(x, shifts, axes), lambda x: torch.roll(x, shifts, axes), [draw(shape)]


def tile(rng, draw):
    counts = [rng.choice([0, *[1, 2, 3] * 4]) for _ in range(rng.randint(1, 4))]
    inputs = [draw(some_shape(rng, (0, 3)))]
    return lambda x: tn.tile(x, counts), lambda x: torch.tile(x, counts), inputs


def repeat(rng, draw):
    shape = some_shape(rng, (1, 3), smallest=1)
    axis = rng.choice([None, some_axis(rng, shape)])
    if rng.random() < 0.4:
        n = rng.randrange(4)
        return (
            lambda x: tn.repeat(x, n, axis),
            lambda x: x.repeat_interleave(n, axis),
            [draw(shape)],
        )
    counts = torch.randint(0, 4, [rng.choice([1, np.prod(shape) if axis is None else shape[axis]])])
    return (
        lambda x, counts: tn.repeat(x, counts, axis=axis),
        lambda x, counts: torch.repeat_interleave(x, counts, axis),
        [draw(shape), counts],
    )


def broadcast_arrays(rng, draw):
    shape = some_shape(rng)
    return (
        lambda *x: tn.stack(tn.broadcast_arrays(*x)),
        lambda *x: torch.stack(torch.broadcast_tensors(*x)),
        [draw(resized(shape, 0, 1)), draw(shape[-1:]), draw([])],
    )


def pad_with_a_constant(rng, draw):
    shape = some_shape(rng, smallest=2)
    widths = [rng.randint(-(size // 3), 3) for size in shape[::-1] for _ in "ba"]
    widths = widths[: 2 * rng.randint(1, len(shape))]
    return lambda x: tn.pad(x, widths, value=1), lambda x: F.pad(x, widths, value=1), [draw(shape)]


def pad_with_entries(rng, draw):
    shape = some_shape(rng, (1, 3), smallest=1)
    widths = [(rng.choice([0, 1, 2, 11]), rng.choice([0, 1, 3, 8])) for _ in shape]
    mode = rng.choice(["reflect", "edge", "wrap"])
    places = np.pad(np.arange(np.prod(shape)).reshape(shape), widths, mode)
    return (
        lambda x: tn.pad(x, [width for pair in widths[::-1] for width in pair], mode),
        lambda x: x.flatten()[torch.from_numpy(places)],
        [draw(shape)],
    )


def triangles(rng, draw):
    name, k = rng.choice(["tril", "triu"]), rng.randint(-4, 4)
    inputs = [draw(some_shape(rng, (2, 4)))]
    return lambda x: getattr(tn, name)(x, k=k), lambda x: getattr(torch, name)(x, k), inputs


def meshgrid(rng, draw):
    indexing = rng.choice(["xy", "ij"])
    return (
        lambda *x: tn.stack(tn.meshgrid(*x, indexing=indexing)),
        lambda *x: torch.stack(torch.meshgrid(*x, indexing=indexing)),
        [draw([size]) for size in some_shape(rng)],
    )


CASES = every(
    *(concat, stack, unstack, split, flatten, squeeze, flip, moveaxis, diagonal, roll, tile),
    *(repeat, broadcast_arrays, pad_with_a_constant, pad_with_entries, triangles, meshgrid),
)


@CASES
def test_values_and_gradients_are_pytorchs(case, device):
    check_case(case, device)


@CASES
def test_second_derivatives_are_pytorchs(case):
    check_second_derivative(case)


def test_concat_promotes_and_gives_each_gradient_its_own_dtype(device):
    half = tn.ones(2, dtype="float16", device=device, requires_grad=True)
    y = tn.concat([half, tn.arange(2, device=device), tn.full(1, 0.1, device=device)])
    assert y.dtype == "float32" and y.tolist() == [1, 1, 0, 1, np.float32(0.1)]
    (grad,) = tn.grad(y, [half], tn.arange(5.0, device=device))
    assert grad.dtype == "float16" and grad.tolist() == [0, 1]


def test_concat_with_no_axis_flattens():
    assert tn.concat([tn.eye(2), tn.full((), 7.0)], axis=None).tolist() == [1, 0, 0, 1, 7]


def test_concat_writes_each_piece_once_and_views_write_nothing():
    x = tn.ones((4, 6))
    assert launches(lambda: tn.concat([x, x.T.T, x], axis=1)) == 3
    assert launches(lambda: (tn.split(x, 2), tn.unstack(x), tn.flip(x), tn.diagonal(x))) == 0


def test_copies_share_no_memory_with_their_input():
    x = tn.ones((1, 1))
    for y in (tn.concat([x]), tn.tile(x, 1), tn.tile(x, 2), tn.roll(x, 0), tn.pad(x, [0, 0])):
        y[...] = 5
    assert x.item() == 1


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_pad_has_pytorchs_modes_and_crops(mode):
    x = torch.randn(1, 2, 5, 6)
    assert_close(tn.pad(x.numpy(), (2, -1, 0, 3), mode), F.pad(x, (2, -1, 0, 3), mode))


def test_a_triangle_drops_nan_and_infinity(device):
    x = tn.asarray([[1, np.nan], [np.inf, 4]], device=device)
    assert tn.triu(tn.tril(x)).tolist() == [[1, 0], [0, 4]]


def test_a_mask_of_any_size_is_pytorchs(device):
    for rows, columns, k in [(70, 131, -3), (131, 70, 2**63 - 1), (64, 64, 0)]:
        x = torch.randn(2, rows, columns)
        assert_close(tn.tril(tn.asarray(x, device=device), k), x.tril(min(k, columns)), factor=0)


def test_eye_and_linspace_are_numpys(device):
    rng = random.Random(0)
    for _ in range(trials(device, 40)):
        dtype = rng.choice(["float32", "float16", "int64", "int8"])
        where = rng.randrange(5), rng.choice([None, 0, 1, 7]), rng.randint(-3, 3)
        actual = tn.eye(*where, dtype=dtype, device=device)
        np.testing.assert_array_equal(actual, np.eye(*where, dtype=dtype), strict=True)
        span = rng.uniform(0, 99), rng.uniform(0, 99), rng.choice([0, 1, 2, 3, 50])
        options = {"endpoint": rng.random() < 0.5, "dtype": dtype}
        actual = tn.linspace(*span, **options, device=device)
        assert (actual.dtype, actual.device.type) == (dtype, device)
        assert_close(actual, torch.from_numpy(np.linspace(*span, **options)))


def test_linspace_meets_both_ends_exactly(device):
    ends = tn.linspace(0.1, 3e38, 1001, device=device)[::1000]
    assert ends.tolist() == [np.float32(0.1), np.float32(3e38)]


def test_a_tensor_like_another_can_differ_in_dtype_and_device(device):
    x = tn.zeros((2, 1), dtype="int32", device=device)
    y = tn.full_like(x, 2.5, dtype="float16", requires_grad=True)
    assert (y.tolist(), y.device, y.requires_grad) == ([[2.5], [2.5]], x.device, True)
    for like in (tn.empty_like, tn.zeros_like, tn.ones_like):
        y = like(x, device="cpu")
        assert (y.shape, y.dtype, y.device) == ((2, 1), "int32", "cpu")


X = tn.zeros((2, 3))


@pytest.mark.parametrize(
    ("error", "op", "work"),
    [
        (tn.InvalidArgument, "concat", lambda: tn.concat([])),
        (tn.InvalidArgument, "concat", lambda: tn.concat([X, None])),
        (tn.InvalidArgument, "concat", lambda: tn.concat([X], 2)),
        (tn.ShapeMismatch, "concat", lambda: tn.concat([X, X.T])),
        (tn.ShapeMismatch, "concat", lambda: tn.concat([X, X[0]])),
        (TypeError, "concat", lambda: tn.concat(X)),
        (tn.ShapeMismatch, "stack", lambda: tn.stack([X, X[:1]])),
        (tn.ShapeMismatch, "split", lambda: tn.split(X, [1, 2**63 - 1, 2**63 - 1, 3])),
        (tn.InvalidArgument, "split", lambda: tn.split(X, [3, -1])),
        (tn.InvalidArgument, "split", lambda: tn.split(X, 0)),
        (tn.InvalidArgument, "unstack", lambda: tn.unstack(tn.broadcast_to(X[0, 0], 2**50))),
        (tn.ShapeMismatch, "squeeze", lambda: tn.squeeze(X[None], (0, 1))),
        (tn.InvalidArgument, "flatten", lambda: tn.flatten(X, 1, 0)),
        (tn.InvalidArgument, "flip", lambda: tn.flip(X, (0, -2))),
        (tn.InvalidArgument, "moveaxis", lambda: tn.moveaxis(X, (0, 1), 0)),
        (tn.InvalidArgument, "diagonal", lambda: tn.diagonal(X, 0, 1, -1)),
        (tn.InvalidArgument, "roll", lambda: tn.roll(X, (1, 2))),
        (tn.InvalidArgument, "repeat", lambda: tn.repeat(X, 1.5)),
        (tn.InvalidArgument, "repeat", lambda: tn.repeat(X, tn.asarray([1, -1]), 0)),
        (tn.InvalidArgument, "repeat", lambda: tn.repeat(X, tn.full(1, 2**62))),
        (tn.BroadcastIncompatible, "repeat", lambda: tn.repeat(X, tn.arange(3), 0)),
        (tn.InvalidArgument, "tile", lambda: tn.tile(X, -1)),
        (tn.BroadcastIncompatible, "broadcast_arrays", lambda: tn.broadcast_arrays(X, X.T)),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X, [1])),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X, [-2, -2])),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X, [2**63 - 1, 1])),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X, [1, 1], "mirror")),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X, [1, 1], "edge", 2)),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X[:, :0], [1, 1], "wrap")),
        (tn.InvalidArgument, "pad", lambda: tn.pad(X.astype("int8"), [1, 1], value=300)),
        (tn.InvalidArgument, "tril", lambda: tn.tril(X[0])),
        (tn.InvalidArgument, "eye", lambda: tn.eye(-1)),
        (tn.InvalidArgument, "linspace", lambda: tn.linspace(0, 1, -1)),
        (tn.ShapeMismatch, "meshgrid", lambda: tn.meshgrid(X)),
        (tn.InvalidArgument, "meshgrid", lambda: tn.meshgrid(X[0], indexing="yx")),
    ],
)
def test_an_error_names_its_op(error, op, work):
    raises(error, op, work)
