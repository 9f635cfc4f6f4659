"""Reading and writing at indices."""

import numpy as np
import pytest
import torch

import tenfuse as tn
from arrays import (
    check_case,
    check_second_derivative,
    every,
    raises,
    resized,
    some_axis,
    some_shape,
)
from reference import assert_close


def indices(rng, shape, low, high):
    return torch.randint(low, high, tuple(shape), dtype=rng.choice([torch.int64, torch.int32]))


def shape_and_axis(rng):
    shape = some_shape(rng)
    axis = some_axis(rng, shape)
    return resized(shape, axis, max(shape[axis], 1)), axis


def index_within(rng, shape, axis):
    """Of PyTorch's kind: on the other axes, it is sometimes the smaller."""
    sizes = [size - (size > 1 and rng.random() < 0.2) for size in shape]
    return indices(rng, resized(sizes, axis, rng.choice([0, 1, 3, 3, 12])), 0, shape[axis])


def take(rng, draw):
    shape, axis = shape_and_axis(rng)
    index = indices(rng, some_shape(rng, (0, 2)), -shape[axis], shape[axis])
    skipped = [slice(None)] * (axis % len(shape))
    return (
        lambda x, index: tn.take(x, index, axis=axis),
        lambda x, index: x[(*skipped, index.long())],
        [draw(shape), index],
    )


def take_along_axis(rng, draw):
    shape, axis = shape_and_axis(rng)
    sizes = [rng.choice([size, 1]) if size != 1 else rng.choice([1, 2]) for size in shape]
    index = indices(rng, resized(sizes, axis, rng.randint(1, 5)), -shape[axis], shape[axis])
    places = np.take_along_axis(np.arange(np.prod(shape)).reshape(shape), index.numpy(), axis)
    return (
        lambda x, index: tn.take_along_axis(x, index, axis=axis),
        lambda x, index: x.flatten()[torch.from_numpy(places)],
        [draw(shape), index],
    )


def gather(rng, draw):
    shape, axis = shape_and_axis(rng)
    return (
        lambda x, index: tn.gather(x, axis, index),
        lambda x, index: torch.gather(x, axis, index.long()),
        [draw(shape), index_within(rng, shape, axis)],
    )


def scatter_add(rng, draw):
    shape, axis = shape_and_axis(rng)
    index = index_within(rng, shape, axis)
    corner = tuple(slice(size) for size in index.shape)
    return (
        lambda x, index, source: tn.scatter_add(x, axis, index, source),
        lambda x, index, source: torch.scatter_add(x, axis, index.long(), source[corner]),
        [draw(shape), index, draw([size + rng.randrange(2) for size in index.shape])],
    )


def scatter(rng, draw):
    shape, axis = shape_and_axis(rng)
    index = index_within(rng, shape, axis)

    def one_by_one(x, index, source):
        x = x + source.sum().to(x.dtype) * False
        for j in range(index.shape[axis]):
            x = torch.scatter(x, axis, index.long().narrow(axis, j, 1), source.narrow(axis, j, 1))
        return x

    inputs = [draw(shape), index, draw(index.shape)]
    return lambda x, index, source: tn.scatter(x, axis, index, source), one_by_one, inputs


CASES = every(take, take_along_axis, gather, scatter_add, scatter)


@CASES
def test_values_and_gradients_are_pytorchs(case, device):
    check_case(case, device)


@CASES
def test_second_derivatives_are_pytorchs(case):
    check_second_derivative(case)


def test_take_with_no_axis_reads_in_row_major_order():
    assert tn.take(tn.arange(6).reshape(2, 3).T, tn.asarray([1, -2])).tolist() == [3, 2]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_add_exactly_to_rare_and_frequent_targets(dtype, device):
    for rows, targets, count, columns in [(1, 5, 5000, 1), (2, 9000, 3000, 1), (3, 700, 40, 5)]:
        most = torch.iinfo(dtype).max
        x = torch.randint(100, (rows, targets, columns), dtype=dtype)
        source = torch.randint(-most, most, (rows, count, columns), dtype=dtype)
        index = torch.randint(targets, source.shape) * torch.randint(2, source.shape)
        x_, index_, source_ = (tn.from_dlpack(each, device=device) for each in (x, index, source))
        assert_close(tn.scatter_add(x_, 1, index_, source_), x.scatter_add(1, index, source))


def test_scatter_replaces_nan_with_a_number(device):
    x = tn.asarray([np.nan, np.inf, 1], device=device)
    assert tn.scatter(x, 0, tn.asarray([0, 1, 0], device=device), 5).tolist() == [5, 5, 1]


@pytest.mark.parametrize("columns", [2, 0])
def test_an_index_is_checked_also_where_another_axis_is_empty(columns, device):
    x = tn.zeros((3, columns), device=device)
    high, low = (tn.asarray([0, bad], device=device) for bad in (3, -4))
    for op, work in [
        ("index_select", lambda: tn.index_select(x, 0, high)),
        ("index_add", lambda: tn.index_add(x, 0, high, x[:2])),
        ("take", lambda: tn.take(x, low, 0)),
        ("take_along_axis", lambda: tn.take_along_axis(x, high[:, None], 0)),
    ]:
        raises(tn.IndexOutOfRange, op, lambda work=work: (work(), tn.synchronize(device)))


X, INDEX = tn.zeros((2, 3)), tn.zeros((2, 3), dtype="int64")


@pytest.mark.parametrize(
    ("error", "op", "work"),
    [
        (tn.DTypeMismatch, "take", lambda: tn.take(X, X)),
        (tn.IndexOutOfRange, "take", lambda: tn.take(X[:0], INDEX, 0)),
        (tn.ShapeMismatch, "take_along_axis", lambda: tn.take_along_axis(X, INDEX[0])),
        (tn.BroadcastIncompatible, "take_along_axis", lambda: tn.take_along_axis(X, INDEX.T)),
        (tn.ShapeMismatch, "gather", lambda: tn.gather(X, 1, INDEX.T)),
        (tn.IndexOutOfRange, "gather", lambda: tn.gather(X, 1, INDEX - 1)),
        (tn.ShapeMismatch, "scatter_add", lambda: tn.scatter_add(X, 0, INDEX, X[:1])),
        (tn.ShapeMismatch, "scatter_add", lambda: tn.scatter_add(X, 0, INDEX, X[0])),
        (tn.DTypeMismatch, "scatter_add", lambda: tn.scatter_add(X, 0, INDEX, INDEX)),
        (tn.IndexOutOfRange, "scatter", lambda: tn.scatter(X, 0, INDEX + 2, 1)),
    ],
)
def test_an_error_names_its_op(error, op, work):
    raises(error, op, work)
