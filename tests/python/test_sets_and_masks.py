"""Sets, masks, random integers and logsumexp; and tensors with no axes or no elements."""

import math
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
    some_axes,
    some_shape,
    values_of,
)
from reference import assert_close, broadcastable, check, randn, strided, trials


def logsumexp(rng, draw):
    shape = some_shape(rng)
    options = some_axes(rng, shape), rng.random() < 0.5
    return *[lambda x, f=f: f.logsumexp(x, *options) for f in (tn, torch)], [draw(shape) * 3]


def masked_fill(rng, draw):
    shape = some_shape(rng, (0, 4))
    inputs = [draw(shape), values_of(broadcastable(shape, rng), "bool")]
    if rng.random() < 0.5:
        return tn.masked_fill, torch.masked_fill, [*inputs, draw([])]
    return *[lambda x, mask: x.masked_fill(mask, 1.5)] * 2, inputs


def one_hot(rng, draw):
    x = torch.randint(5, some_shape(rng, (0, 3)))
    classes = rng.choice([5, 70, *[-1] * (x.numel() > 0)])
    return *[lambda x, f=f: f.one_hot(x, classes) for f in (tn, F)], [x]


def isclose(rng, draw):
    shape, options = some_shape(rng, (0, 3)), (rng.choice([0, 0.53]), 0.71, rng.random() < 0.5)
    inputs = [draw(shape), draw(broadcastable(shape, rng))]
    for x in inputs:
        if x.is_floating_point():
            for special in (math.nan, math.inf, -math.inf):
                x.masked_fill_(torch.rand(x.shape) < 0.2, special)

    def theirs(a, b):
        return torch.isclose(a.double(), b.double(), *options)

    return lambda a, b: tn.isclose(a, b, *options), theirs, inputs


def isin(rng, draw):
    values, invert = draw([rng.choice([0, 1, 5, 30, 300])]), rng.random() < 0.5
    x = draw(some_shape(rng, (0, 3)))
    if x.is_floating_point():
        x, values = (x * 9).round(), (values * 4).round()
        x.view(-1)[1:2], values[2:3] = math.nan, math.nan

    def theirs(a, b):
        return (a[..., None] == b).any(-1) ^ invert

    return lambda a, b: tn.isin(a, b, invert=invert), theirs, [x, values]


def linear_of_a_vector(rng, draw):
    shape = some_shape(rng, smallest=1)
    inputs = [draw(shape), draw(shape[-1:]), *[draw([])] * rng.randint(0, 1)]
    return tn.linear, lambda x, w, b=0: F.linear(x, w) + b, inputs


def concat_with_an_empty_vector(rng, draw):
    shape = some_shape(rng)
    axis = rng.randrange(-len(shape), len(shape))
    inputs = rng.sample([draw([0]), draw(shape), draw(shape)], 3)
    return lambda *x: tn.concat(x, axis), lambda *x: torch.cat(x, axis), inputs


@every(logsumexp, masked_fill, one_hot, isclose, isin, concat_with_an_empty_vector)
def test_values_and_gradients_are_pytorchs(case, device):
    check_case(case, device)


def test_linear_takes_a_vector_as_its_weight(device):
    check_case(linear_of_a_vector, device, exact=[])


@every(logsumexp, masked_fill)
def test_second_derivatives_are_pytorchs(case):
    check_second_derivative(case)


def test_logsumexp_at_the_edges(device):
    inf = math.inf
    x = tn.asarray([[-inf, -inf], [1000, 1000], [-inf, 3], [inf, 0]], "float32", device, True)
    y = tn.logsumexp(x, 1)
    assert_close(y, torch.tensor([-inf, 1000 + math.log(2), 3, inf]))
    expected = torch.tensor([[0, 0], [0.5, 0.5], [0, 1]])
    assert_close(tn.grad(y[:3].sum(), [x])[0][:3], expected, factor=10)
    # Beside an infinite term, a finite one has no share.
    assert tn.grad(tn.logsumexp(x, 1)[3], [x])[0][3, 1].item() == 0


def test_numbers_never_wrap_or_round(device):
    large = tn.asarray([2**60 + 1, 44], device=device)
    assert large.masked_fill(large < 50, 2.0).tolist() == [2**60 + 1, 2]
    small = tn.asarray([44, 0], "uint8", device)
    assert tn.isin(small, 300).tolist() == [False, False]
    assert tn.isclose(small, small[::-1], atol=50).tolist() == [True, True]
    assert tn.allclose(large, large) is True and tn.allclose(small, 44) is False


@pytest.mark.parametrize("step", [1, 2**55])
def test_isin_of_many_integers_near_or_far_apart(step, device):
    x, values = torch.randint(-200, 200, (7, 50)) * step, torch.randint(-90, 150, (99,)) * step
    x[0, :2] = torch.tensor([-(2**63), 2**63 - 1])
    found = tn.isin(*(tn.from_dlpack(each, device=device) for each in (x, values)))
    assert_close(found, torch.isin(x, values))


def test_unique_is_numpys(device):
    rng = random.Random(0)
    for trial in range(trials(device, 30)):
        dtype = rng.choice(["float32", "float16", "int64", "uint8", "bool"]) if trial else "float32"
        x = values_of(some_shape(rng, (0, 3)) if trial else [9, 31], dtype)
        x = x.round() if x.is_floating_point() else x
        tensor, expected = strided(x, device, rng), np.unique_all(x.numpy())
        found = tn.unique_all(tensor)
        assert found._fields == expected._fields and found.values.dtype == dtype
        assert [each.tolist() for each in found] == [each.tolist() for each in expected]
        assert tn.unique_values(tensor).tolist() == expected.values.tolist()
        assert tn.unique_counts(tensor).counts.tolist() == expected.counts.tolist()
        assert tn.unique_inverse(tensor)[1].tolist() == expected.inverse_indices.tolist()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_unique_integers_at_the_ends_of_their_range(dtype):
    limits, steps = np.iinfo(dtype), np.random.default_rng(0).integers(0, 40, 300, dtype) * 3
    low, high = limits.min + steps, limits.max - steps
    for x in (low, high, np.stack([low, high]).T):
        found, expected = tn.unique_counts(tn.asarray(x)), np.unique_counts(x)
        assert found.values.dtype == dtype
        assert [each.tolist() for each in found] == [each.tolist() for each in expected]
        assert tn.unique_values(tn.asarray(x)).tolist() == expected.values.tolist()


def test_each_nan_is_unique_and_the_zeros_are_one(device):
    found = tn.unique_all(tn.asarray([math.nan, -0.0, 2, 0.0, math.nan], device=device))
    assert [each.tolist() for each in found[1:]] == [[1, 2, 0, 4], [2, 0, 1, 0, 3], [2, 1, 1, 1]]


@pytest.mark.parametrize(("count", "minlength"), [(0, 3), (50, 0), (9000, 12)])
def test_bincount(count, minlength, device):
    x, rng = torch.randint(9, (count,)), random.Random(0)
    counts = torch.bincount(x, minlength=minlength)
    assert_close(tn.bincount(strided(x.to(torch.uint8), device, rng), None, minlength), counts)

    def theirs(x, weights):
        return weights.new_zeros(len(counts)).index_add(0, x, weights)

    check(lambda *x: tn.bincount(*x, minlength), theirs, [x, randn([count])], device, rng)


def assert_frequencies(samples, chances):
    """Each count is within five standard deviations, so one with no chance is 0."""
    samples, chances = samples.numpy().ravel(), np.asarray(chances) / np.sum(chances)
    counts, expected = np.bincount(samples, minlength=len(chances)), samples.size * chances
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected * (1 - chances)))


@pytest.mark.parametrize("span", [10, 10 * 2**20, 10 * 2**40, 10 * 5 * 2**57])
def test_randint_is_uniform_and_the_same_on_every_device(span, device):
    x = tn.randint(-7, span - 7, (20000,), generator=tn.Generator(3), device=device)
    assert_close(x, tn.randint(span, (20000,), generator=tn.Generator(3)) - 7)
    assert_frequencies((x.to("cpu") + 7) // (span // 10), [1] * 10)
    assert_frequencies((x.to("cpu") + 7) % 10, [1] * 10)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e37])
def test_multinomial_follows_its_weights(scale, device):
    weights = np.array([0, 1, 6, 0, 3, 0], np.float32)
    rows = tn.asarray(np.stack([weights, weights[::-1]]) * np.float32(scale), device=device)
    many = tn.multinomial(rows, 8000, replacement=True)
    assert_frequencies(many[0], weights)
    assert_frequencies(many[1], weights[::-1])
    repeated = tn.broadcast_to(rows[0], (8000, 6))
    assert_frequencies(tn.multinomial(repeated, 1), weights)
    pairs = tn.multinomial(repeated, 2)
    ordered = np.outer(weights / (10 - weights), weights) * (1 - np.eye(6))
    assert_frequencies(pairs[:, 0] * 6 + pairs[:, 1], ordered.ravel())


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("bad", [[1, 1, -1], [1, 1, math.nan], [math.inf, 1, 1], [0, 0, 0]])
def test_multinomial_refuses_what_is_no_distribution(bad, replacement, device):
    rows = tn.asarray([[1.0, 2, 3], bad], device=device)
    raises(tn.InvalidArgument, "multinomial", lambda: tn.multinomial(rows, 2, replacement))


@pytest.mark.parametrize("axis", [0, -1])
def test_a_tensor_with_no_axes_takes_0_and_minus_1(axis):
    index, rng = torch.tensor(0), random.Random(0)
    for ours, theirs in [
        (lambda x, _: tn.cumulative_sum(x, axis), lambda x, _: x.cumsum(axis)),
        (lambda x, _: tn.cumulative_prod(x, axis), lambda x, _: x.cumprod(axis)),
        (lambda x, _: tn.sort(x, axis), lambda x, _: x.sort(axis).values),
        (lambda x, _: tn.argsort(x, axis), lambda x, _: x.argsort(axis)),
        (lambda x, _: tn.topk(x, 1, axis).values, lambda x, _: x.topk(1, axis).values),
        (lambda x, _: tn.squeeze(x, axis), lambda x, _: x.squeeze(axis)),
        (lambda x, _: tn.transpose(x, 0, axis), lambda x, _: x.transpose(0, axis)),
        (lambda x, _: tn.flip(x, axis), lambda x, _: x.flip(axis)),
        (lambda x, _: tn.moveaxis(x, 0, axis), lambda x, _: x.movedim(0, axis)),
        (lambda x, _: tn.logsumexp(x, axis), lambda x, _: x.logsumexp(axis)),
        (lambda x, _: tn.vecdot(x, x, axis), lambda x, _: torch.linalg.vecdot(x, x, dim=axis)),
        (lambda x, _: tn.normalize(x, 2, axis), lambda x, _: F.normalize(x, 2, axis)),
        (lambda x, i: tn.gather(x, axis, i), lambda x, i: x.gather(axis, i)),
        (lambda x, i: tn.take_along_axis(x, i, axis), lambda x, i: x.gather(axis, i)),
        (lambda x, i: tn.index_select(x, axis, i), lambda x, i: x.index_select(axis, i)),
        (lambda x, i: tn.index_add(x, axis, i, x), lambda x, i: x.index_add(axis, i, x)),
        (lambda x, i: tn.scatter(x, axis, i, -x), lambda x, i: x.scatter(axis, i, -x)),
        (lambda x, i: tn.scatter_add(x, axis, i, x), lambda x, i: x.scatter_add(axis, i, x)),
    ]:
        check(ours, theirs, [randn([]), index], "cpu", rng)
    raises(tn.InvalidArgument, "sort", lambda: tn.sort(tn.ones(()), 1))


def test_bad_arguments_name_their_op():
    x, integers = tn.ones(3), tn.asarray([1, -2, 5])
    for error, op, work in [
        (tn.DTypeMismatch, "masked_fill", lambda: x.masked_fill(x, 0)),
        (tn.InvalidArgument, "masked_fill", lambda: integers.masked_fill(x > 0, math.inf)),
        (tn.IndexOutOfRange, "one_hot", lambda: tn.one_hot(integers)),
        (tn.IndexOutOfRange, "one_hot", lambda: tn.one_hot(abs(integers), 5)),
        (tn.InvalidArgument, "one_hot", lambda: tn.one_hot(integers[:0])),
        (tn.InvalidArgument, "isclose", lambda: tn.isclose(x, x, -1)),
        (tn.InvalidArgument, "bincount", lambda: tn.bincount(integers)),
        (tn.DTypeMismatch, "bincount", lambda: tn.bincount(x)),
        (tn.InvalidArgument, "randint", lambda: tn.randint(3, 3, (1,))),
        (tn.InvalidArgument, "randint", lambda: tn.randint(300, (1,), dtype="uint8")),
        (tn.InvalidArgument, "randint", lambda: tn.randint(300, (1,), dtype="bfloat16")),
        (TypeError, "randint", lambda: tn.randint(0, 10)),
        (tn.InvalidArgument, "multinomial", lambda: tn.multinomial(x, 4)),
        (tn.InvalidArgument, "multinomial", lambda: tn.multinomial(tn.eye(2), 2)),
    ]:
        raises(error, op, work)
