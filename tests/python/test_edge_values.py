"""Infinities, large and close values, peaks, and numbers that a dtype cannot hold."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from reference import as_torch, assert_close, randn


def leaf(values, device):
    return tn.from_dlpack(values, device=device, copy=True).requires_grad_()


def assert_alike(ours, theirs, values, device, create_graph=False):
    """Holds a function and its gradients to float64's, relative to the largest element of each."""
    leaves, wide = [leaf(x, device) for x in values], [x.double().requires_grad_() for x in values]
    actual, expected = ours(*leaves), theirs(*wide)
    seed = randn(expected.shape)
    found = tn.grad(actual, leaves, tn.from_dlpack(seed, device=device), create_graph=create_graph)
    wanted = torch.autograd.grad(expected, wide, seed.double())
    for result, reference in zip([actual, *found], [expected.detach(), *wanted], strict=True):
        error = (as_torch(result.detach()).double() - reference).abs().max()
        assert error <= 1e-5 * reference.abs().max()


def close_values(shape):
    """Neighbouring float32 numbers, whose mean is not one."""
    return 1e6 + torch.randint(2, shape) / 16


def test_cross_entropy_of_an_ignored_row_of_minus_infinity(device):
    logits = leaf(torch.tensor([[0, 0], [-math.inf, -math.inf]]), device)
    loss = tn.cross_entropy(logits, tn.asarray([0, -100], device=device))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert_close(logits.grad, torch.tensor([[-0.5, 0.5], [0, 0]]))


@pytest.mark.parametrize("junk", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_an_ignored_row_has_no_effect_on_any_derivative(junk, smoothing, reduction):
    def derivatives(m, grad, logits, target):
        loss = m.cross_entropy(logits, target, reduction=reduction, label_smoothing=smoothing)
        (first,) = grad(loss.sum(), [logits], create_graph=True)
        return loss, first, grad((first**2).sum(), [logits])[0]

    clean, target = randn([3, 5]), torch.tensor([1, -100, 4])
    spoilt = clean.clone()
    spoilt[1] = junk
    found = derivatives(tn, tn.grad, leaf(spoilt, "cpu"), tn.from_dlpack(target))
    wanted = derivatives(F, torch.autograd.grad, clean.double().requires_grad_(), target)
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual.detach(), expected)


def test_a_convolution_of_one_infinity_has_no_nan():
    x = tn.ones((1, 128, 24, 24))
    x[0, 3, 10, 10] = math.inf
    y = tn.conv2d(x, tn.ones((128, 128, 3, 3)), padding=1).numpy()
    assert (np.isposinf(y).sum(), np.isnan(y).sum()) == (128 * 9, 0)


@pytest.mark.parametrize("where", ["input", "weight", "overflow"])
def test_a_convolution_at_the_ends_of_the_range_is_the_plain_sum(where):
    x, weight = torch.rand(1, 128, 24, 24) + 1, (torch.rand(128, 128, 3, 3) + 1) / 2048
    if where == "overflow":
        x[0, 5] = -3e38
    else:
        (x if where == "input" else weight)[0, 5, 1, 1] = -math.inf
    actual = tn.conv2d(tn.from_dlpack(x), tn.from_dlpack(weight))
    assert_close(actual, F.conv2d(x.double(), weight.double()))


def test_layer_norm_of_two_neighbouring_numbers(device):
    y = tn.layer_norm(tn.asarray([[1e6, 1e6 + 1 / 16]], device=device), 2)
    size = 1 / math.sqrt(1 + 1e-5 * 32**2)
    assert_close(y, torch.tensor([[-size, size]]))


@pytest.mark.parametrize("size", [256, 5001])
@pytest.mark.parametrize("create_graph", [False, True])
def test_layer_norm_of_large_close_values(size, create_graph, device):
    assert_alike(
        lambda x, weight, bias: tn.layer_norm(x, size, weight, bias),
        lambda x, weight, bias: F.layer_norm(x - 1e6, [size], weight, bias),
        [close_values((3, size)), randn([size]), randn([size])],
        device,
        create_graph,
    )


def test_an_outlier_costs_the_rest_of_its_row_no_accuracy(device):
    x = randn([2, 4096])
    x[:, 0] = 1e4
    y = tn.layer_norm(tn.from_dlpack(x, device=device), 4096)
    expected = F.layer_norm(x.double(), [4096])
    torch.testing.assert_close(as_torch(y).double()[:, 1:], expected[:, 1:], rtol=0, atol=5e-8)


@pytest.mark.parametrize("shape", [(256, 3), (4, 3, 50)])
def test_batch_norm_of_large_close_values(shape, device):
    assert_alike(
        lambda x, w, b: tn.batch_norm(x, None, None, w, b, training=True, activation="tanh"),
        lambda x, w, b: F.batch_norm(x - 1e6, None, None, w, b, training=True).tanh(),
        [close_values(shape), randn([3]), randn([3])],
        device,
    )


@pytest.mark.parametrize("axis", [None, 1, 2, (0, 1)])
def test_the_deviation_of_large_close_values(axis, device):
    assert_alike(
        lambda x: tn.std(x, axis=axis),
        lambda x: torch.std(x - 1e6, axis, correction=0),
        [close_values((2, 31, 33))],
        device,
    )


def test_the_variance_of_equal_values_is_zero_and_of_huge_ones_infinite():
    assert tn.var(tn.full(1001, 0.1)).item() == 0
    assert tn.var(tn.asarray([1e30, 3e30, 7e30])).item() == math.inf


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sine_and_cosine_reach_one_and_never_pass_it(dtype, device):
    if (dtype, device) == ("float64", "webgpu"):
        pytest.skip("WebGPU has no float64")
    peaks = tn.asarray([0, math.pi / 2, math.pi], dtype, device)
    assert (tn.cos(peaks).tolist()[::2], tn.sin(peaks).tolist()[1]) == ([1, -1], 1)
    near = np.arange(-4, 5)[:, None] * math.pi / 2 + np.linspace(-1e-3, 1e-3, 2001)
    x = tn.asarray(np.append(near, [-0.000119, 1.5707123]), dtype, device)
    assert tn.max(tn.abs(tn.sin(x))).item() == tn.max(tn.abs(tn.cos(x))).item() == 1


@pytest.mark.parametrize(
    "select",
    [
        lambda x, n: tn.where(x > 1, x, n),
        lambda x, n: tn.where(x > 1, n, x),
        lambda x, n: tn.maximum(x, n) if n > 0 else tn.minimum(n, x),
        lambda x, n: tn.clip(x, n, n),
        lambda x, n: tn.clip(x, min=n) if n > 0 else tn.clip(x, max=n),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "number"), [("uint8", 300), ("uint8", -1), ("int8", 128), ("int32", 2**31)]
)
def test_a_selected_number_must_fit_the_result(select, dtype, number):
    x = tn.asarray([1, 2], dtype)
    with pytest.raises(tn.InvalidArgument, match=f"{number} does not fit in {dtype}"):
        select(x, number)
    with pytest.raises(tn.InvalidArgument, match=f"{number} does not fit in {dtype}"):
        tn.fused_map(lambda value: select(value, number), x)


def test_a_selected_number_must_fit_in_an_epilogue():
    a = tn.ones((2, 2), dtype="uint8")
    with pytest.raises(tn.InvalidArgument, match="300 does not fit in uint8"):
        tn.fused_matmul(a, a, lambda acc, x: tn.where(acc > 0, 300, x), a)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tn.clip(x, -5, 300),
        lambda x: tn.clip(x, min=-5),
        lambda x: tn.clip(x, max=300),
        lambda x: tn.maximum(tn.minimum(x, 300), -5),
        lambda x: tn.where(x < 300, x, 255),
    ],
)
def test_a_bound_that_nothing_crosses_may_be_out_of_range(function):
    x = tn.asarray([0, 7, 255], "uint8")
    for y in (function(x), tn.fused_map(function, x)):
        assert (y.dtype, y.tolist()) == ("uint8", [0, 7, 255])


def test_a_large_uint64_never_becomes_negative():
    large = np.array([1, 2**63 + 5], np.uint64)
    with pytest.raises(tn.InvalidArgument, match=f"{2**63 + 5} does not fit in int64"):
        tn.asarray(large, "int64")
    assert tn.asarray(large[:1], "int64").tolist() == [1]
    assert tn.asarray(large, "float64").tolist() == [1, 2.0**63]
    x = tn.asarray([1, 2])
    for number in (large[1], 2**63 + 5):
        for use in (lambda n: x + n, lambda n: tn.where(x > 1, x, n), lambda n: tn.full_like(x, n)):
            with pytest.raises(tn.InvalidArgument):
                use(number)


def test_a_difference_of_order_zero_adds_no_ends():
    x, end = tn.asarray([1, 2]), tn.asarray([9])
    expected = list(np.diff([1, 2], n=0, prepend=[9], append=[9]))
    assert tn.diff(x, n=0, prepend=end, append=end).tolist() == expected == [1, 2]


def test_arange_does_not_wrap():
    assert tn.arange(254, 256, dtype="uint8").tolist() == [254, 255]
    assert tn.arange(1, -1, -1, dtype="uint8").tolist() == [1, 0]
    for bounds in [(254, 258), (-1, 2), (1, -2, -1), (254.0, 258.0)]:
        with pytest.raises(tn.InvalidArgument, match="does not fit in uint8"):
            tn.arange(*bounds, dtype="uint8")
