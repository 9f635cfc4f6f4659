"""Statistics, running sums and products, sorting and searching."""

import numpy as np
import pytest
import torch

import tenfuse as tn
from arrays import (
    EXACT,
    check_case,
    check_second_derivative,
    every,
    raises,
    resized,
    some_axes,
    some_axis,
    some_shape,
)
from reference import assert_close


def spread(rng, draw):
    shape = some_shape(rng, smallest=2)
    axes, keep = rng.choice([None, some_axes(rng, shape)]), rng.random() < 0.5
    shape[(axes or [0])[0]] += 4
    name, correction = rng.choice(["var", "std"]), rng.choice([0, 1, 0.5])
    return (
        lambda x: getattr(tn, name)(x, axis=axes, keepdims=keep, correction=correction),
        lambda x: getattr(torch, name)(x, axes, keepdim=keep, correction=correction),
        [draw(shape)],
    )


def with_zeros(rng, x):
    return x * (torch.rand(x.shape) > rng.choice([0, 0.1, 0.5]))


def cumulative_sum(rng, draw):
    shape = some_shape(rng)
    axis = some_axis(rng, shape)
    return lambda x: tn.cumulative_sum(x, axis=axis), lambda x: x.cumsum(axis), [draw(shape)]


def cumulative_prod(rng, draw):
    shape = some_shape(rng, (1, 3))
    axis = some_axis(rng, shape)
    inputs = [with_zeros(rng, draw(shape))]
    return lambda x: tn.cumulative_prod(x, axis=axis), lambda x: x.cumprod(axis), inputs


def prod(rng, draw):
    shape = some_shape(rng, (1, 3))
    axis, keep = some_axis(rng, shape), rng.random() < 0.5
    inputs = [with_zeros(rng, draw(shape))]
    return lambda x: tn.prod(x, axis=axis, keepdims=keep), lambda x: x.prod(axis, keep), inputs


def diff(rng, draw):
    shape = some_shape(rng)
    axis, n = some_axis(rng, shape), rng.randint(1, 3)
    ends = [draw(resized(shape, axis, rng.randint(1, 2))) for _ in range(rng.randrange(3))]
    return (
        lambda x, *ends: tn.diff(x, axis, n, *ends),
        lambda x, *ends: torch.diff(x, n, axis, *ends),
        [draw(shape), *ends],
    )


def sort(rng, draw):
    shape = some_shape(rng)
    axis, descending = some_axis(rng, shape), rng.random() < 0.5
    return (
        lambda x: tn.sort(x, axis=axis, descending=descending),
        lambda x: torch.sort(x, dim=axis, descending=descending, stable=True).values,
        [draw(shape)],
    )


def topk(rng, draw):
    shape = some_shape(rng, (1, 3))
    axis, largest, k = some_axis(rng, shape), rng.random() < 0.5, rng.randrange(6)
    return (
        lambda x: tn.topk(x, k, axis, largest).values,
        lambda x: torch.sort(x, dim=axis, descending=largest, stable=True)[0].narrow(axis, 0, k),
        [draw(resized(shape, axis, rng.choice([5, 90])))],
    )


def argsort(rng, draw):
    shape = some_shape(rng)
    axis, descending = some_axis(rng, shape), rng.random() < 0.5
    return (
        lambda x: tn.argsort(x, axis=axis, descending=descending),
        lambda x: torch.argsort(x, dim=axis, descending=descending, stable=True),
        [draw(shape)],
    )


def truth(rng, draw):
    shape = some_shape(rng, (0, 3))
    name = rng.choice(["all", "any", "count_nonzero"])
    options = {"axis": rng.choice([None, some_axes(rng, shape, 0)]), "keepdims": rng.random() < 0.5}
    return (
        lambda x: getattr(tn, name)(x, **options),
        lambda x: torch.tensor(getattr(np, name)((x != 0).numpy(), **options)),
        [with_zeros(rng, draw(shape))],
    )


def argmin(rng, draw):
    shape = some_shape(rng, smallest=1)
    axis, keep = rng.choice([None, some_axis(rng, shape)]), rng.random() < 0.5
    return (
        lambda x: tn.argmin(x, axis=axis, keepdims=keep),
        lambda x: torch.argmin(x.double(), axis, keep),
        [draw(shape)],
    )


def nonzero(rng, draw):
    inputs = [with_zeros(rng, draw(some_shape(rng)))]
    return lambda x: tn.stack(tn.nonzero(x), 1), torch.nonzero, inputs


def searchsorted(rng, draw):
    side, entries = rng.choice(["left", "right"]), draw([rng.choice([0, 1, 2, 7, 16, 100])])
    return (
        lambda x1, x2, sorter: tn.searchsorted(x1, x2, side=side, sorter=sorter),
        lambda x1, x2, sorter: torch.searchsorted(x1[sorter].double(), x2.double(), side=side),
        [entries, torch.cat([draw([9]), entries]), torch.argsort(entries)],
    )


DIFFERENTIABLE = (spread, prod, cumulative_sum, cumulative_prod, diff, sort, topk)


@every(*DIFFERENTIABLE, argsort, truth, argmin, nonzero, searchsorted)
def test_values_and_gradients_are_pytorchs(case, device):
    check_case(case, device, [] if case is spread else EXACT)


@every(*DIFFERENTIABLE)
def test_second_derivatives_are_pytorchs(case):
    check_second_derivative(case, 8)


def test_the_variance_survives_a_large_mean(device):
    x = tn.asarray([1e6 + 1, 1e6 + 2, 1e6 + 3], device=device)
    assert tn.var(x, correction=1).item() == 1
    # The variance of these is beyond float16.
    assert tn.std(tn.asarray([-1e3, 1e3], "float16", device)).item() == 1e3


def test_a_variance_with_no_degrees_of_freedom_is_not_finite():
    assert np.isnan(tn.var(tn.ones((0, 2)), 0)).all() and np.isnan(tn.var(tn.ones((2, 0)), 1)).all()
    assert np.isnan(tn.std(tn.ones(()), correction=1).item())
    assert tn.var(tn.arange(2.0), correction=3).item() == np.inf


def test_the_gradient_of_a_deviation_of_zero_is_zero(device):
    x = tn.ones(4, device=device, requires_grad=True)
    assert tn.grad(tn.std(x), [x])[0].tolist() == [0] * 4


def test_a_half_precision_running_sum_is_rounded_once(device):
    assert tn.cumulative_sum(tn.ones(4096, dtype="float16", device=device))[-1].item() == 4096


def test_a_zero_hides_an_overflow_from_the_gradient_of_a_running_product(device):
    x = tn.asarray([0, 1e30, 1e30, 1e30], device=device, requires_grad=True)
    assert tn.grad(tn.sum(tn.cumulative_prod(x)), [x])[0].tolist() == [np.inf, 0, 0, 0]


def test_dtype_and_include_initial():
    x = tn.asarray([100.7, 100.7])
    for actual, dtype, expected in [
        (tn.sum(x, dtype="int8"), "int8", -56),
        (tn.sum(x.astype("int8"), dtype="float64"), "float64", 200),
        (x.prod(dtype="int32"), "int32", 10000),
        (tn.cumulative_sum(x, dtype="int32", include_initial=True), "int32", [0, 100, 200]),
        (tn.cumulative_prod(x[:0], include_initial=True), "float32", [1]),
    ]:
        assert (actual.dtype, actual.tolist()) == (dtype, expected)


def test_nan_is_true_and_the_largest(device):
    x = tn.asarray([1, np.nan, -np.inf, np.inf], device=device)
    assert tn.all(x).item() and tn.count_nonzero(x).item() == 4
    assert tn.argsort(x).tolist() == [2, 0, 3, 1] and tn.topk(x, 2).indices.tolist() == [1, 3]


def test_searches_take_nan_and_the_ends_of_a_dtype(device):
    x = tn.asarray([-np.inf, 1, 1, np.inf, np.nan, np.nan], device=device)
    for side in ("left", "right"):
        assert tn.searchsorted(x, x, side).tolist() == np.searchsorted(x, x, side).tolist()
    assert tn.argmin(x).item() == 4
    assert tn.argmin(tn.asarray([0, -(2**63), 2**63 - 1], device=device)).item() == 1
    small = tn.asarray([0, 5, 255], "uint8", device)
    assert [tn.searchsorted(small, number).item() for number in (-1, 4.5, 300)] == [0, 1, 3]


@pytest.mark.parametrize("side", ["left", "right"])
def test_searches_of_few_or_many_values_in_vectors_of_any_length(side, device):
    for size, count in [(1, 1), (7, 3), (8, 3), (64, 100), (65, 100), (4095, 20), (70000, 300)]:
        entries = torch.randint(size, (size,)).sort().values
        values = torch.cat([torch.randint(size, (count,)), torch.tensor([-1, size, entries[-1]])])
        found = tn.searchsorted(
            *(tn.from_dlpack(x, device=device) for x in (entries, values)), side
        )
        assert_close(found, torch.searchsorted(entries, values, side=side))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_long_sorts_are_stable(dtype, device):
    if device == "webgpu":
        pytest.skip("it has one sort for every length, which is slow on a software driver")
    x = (torch.randn(2, 131111, 2) * 3000).round() * 2.0 ** torch.randint(40, (2, 1, 2))
    x[0, :5, 0] = torch.tensor([torch.nan, -0.0, 0.0, torch.inf, -torch.inf])
    x = x.nan_to_num(0, 2.0**62, -(2.0**63)).long() if dtype == "int64" else x
    ours = tn.from_dlpack(x, device=device)
    assert_close(tn.argsort(ours, 1), x.argsort(dim=1, stable=True))
    largest = x.argsort(dim=1, descending=True, stable=True)[:, :9000]
    assert_close(tn.topk(ours, 9000, 1).indices, largest)


def test_topk_of_a_vocabulary_is_pytorchs(device):
    logits = torch.randn(2, 50257)
    for actual, expected in zip(
        tn.topk(tn.asarray(logits, device=device), 50), torch.topk(logits, 50), strict=True
    ):
        assert_close(actual, expected, factor=0)


def test_the_thread_count_changes_no_bit():
    x, before, results = tn.randn((40, 3000)), tn.get_num_threads(), set()
    try:
        for threads in (1, 3):
            tn.set_num_threads(threads)
            ops = (tn.cumulative_sum, tn.argsort, tn.var)
            results.add(b"".join(op(x, axis).tobytes() for op in ops for axis in (0, 1)))
    finally:
        tn.set_num_threads(before)
    assert len(results) == 1


X = tn.zeros((2, 3))


@pytest.mark.parametrize(
    ("error", "op", "work"),
    [
        (tn.DTypeMismatch, "var", lambda: tn.var(tn.arange(3))),
        (tn.InvalidArgument, "std", lambda: tn.std(X, 2)),
        (tn.InvalidArgument, "all", lambda: tn.all(X, (0, 0))),
        (tn.InvalidArgument, "count_nonzero", lambda: tn.count_nonzero(X, 2)),
        (tn.InvalidArgument, "cumulative_sum", lambda: tn.cumulative_sum(X)),
        (tn.InvalidArgument, "diff", lambda: tn.diff(X, n=-1)),
        (tn.ShapeMismatch, "diff", lambda: tn.diff(X, prepend=X.T)),
        (tn.InvalidArgument, "argmin", lambda: tn.argmin(X[:0])),
        (tn.InvalidArgument, "nonzero", lambda: tn.nonzero(X[0, 0])),
        (tn.ShapeMismatch, "searchsorted", lambda: tn.searchsorted(X, X)),
        (tn.InvalidArgument, "searchsorted", lambda: tn.searchsorted(X[0], X, "up")),
        (
            tn.IndexOutOfRange,
            "searchsorted",
            lambda: tn.searchsorted(X[0], 1, sorter=tn.full(3, 3)),
        ),
        (tn.InvalidArgument, "sort", lambda: tn.sort(X[0, 0], 1)),
        (tn.InvalidArgument, "topk", lambda: tn.topk(X, 4)),
        (tn.InvalidArgument, "topk", lambda: tn.topk(X, -1)),
    ],
)
def test_an_error_names_its_op(error, op, work):
    raises(error, op, work)
