"""The array API's elementwise functions against NumPy's float64, and PyTorch's gradients."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from conftest import FULL
from reference import as_torch, assert_close, check, floats_on, launches, name_of, randn, trials

INF, NAN = math.inf, math.nan
# Each function, and the interval on which it is smooth.
SMOOTH = {
    **dict.fromkeys(("expm1", "atan", "sinh", "cosh", "asinh", "square", "positive"), (-3, 3)),
    **dict.fromkeys(("log1p", "log2", "log10", "rsqrt", "reciprocal"), (0.2, 5)),
    **dict.fromkeys(("asin", "acos", "atanh", "tan"), (-0.9, 0.9)),
    **dict.fromkeys(("softplus", "leaky_relu", "elu"), (-4, 4)),
    "acosh": (1.2, 5),
    "exp2": (-3, 3),
}
EXACT = ["floor", "ceil", "round", "trunc", "isnan", "isinf", "isfinite", "signbit", "logical_not"]
BINARY = ["atan2", "hypot", "logaddexp", "copysign", "remainder"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
INTEGERS = ["int64", "int32", "int8", "uint8"]
NUMPY = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "softplus": lambda x: np.where(x > 20, x, np.logaddexp(x, 0)),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    # NumPy follows Python at the infinities, where the standard prefers the quotient itself.
    "floor_divide": lambda a, b: np.where(np.isinf(a) | np.isinf(b), a / b, a // b),
}
SIZES = [
    0,
    1e-30,
    1e-5,
    0.1,
    0.5,
    0.999,
    1,
    1.001,
    1.5,
    2.5,
    3,
    89,
    100,
    8388607.5,
    1e30,
    3e38,
    INF,
]
SPECIAL = np.array([NAN, *SIZES, *(-float(size) for size in SIZES)])


def torch_function(op):
    return getattr(torch, op, None) or getattr(F, op)


def expected_of(op, *arrays):
    with np.errstate(all="ignore"):
        exact = (NUMPY.get(op) or getattr(np, op))(*(x.astype("float64") for x in arrays))
        return exact if exact.dtype == bool else exact.astype(arrays[0].dtype)


def assert_within(actual, expected, ulps, *arguments):
    """Zeros keep their signs. A GPU may flush subnormal results to 0."""
    assert actual.dtype == expected.dtype
    if expected.dtype == bool:
        right = actual == expected
    else:
        with np.errstate(all="ignore"):
            bound = ulps * np.spacing(np.abs(expected)) + np.finfo(expected.dtype).tiny
            right = (actual == expected) | (np.abs(actual - expected) <= bound)
        right &= np.signbit(actual) == np.signbit(expected)
        right |= np.isnan(actual) & np.isnan(expected)
    shown = [x[~right][:6] for x in (*arguments, actual, expected)]
    assert right.all(), f"arguments, results and right answers: {shown}"


def wide_floats(device):
    return ["float32"] if device == "webgpu" else ["float32", "float64"]


def scattered(count, seed):
    """Numbers of both signs, most of them of moderate size."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=count) * 2 ** (rng.normal(size=count) * rng.choice([1, 8], count))


@pytest.mark.parametrize("op", [*SMOOTH, *EXACT])
def test_unary_values_everywhere(op, device):
    for dtype in wide_floats(device):
        x = np.concatenate([SPECIAL, scattered(4000, 1)]).astype(dtype)
        actual = getattr(tn, op)(tn.asarray(x, device=device)).numpy()
        assert_within(actual, expected_of(op, x), 0 if op in EXACT else 8, x)


@pytest.mark.parametrize("op", [*BINARY, *LOGICAL, "floor_divide"])
def test_binary_values_everywhere(op, device):
    for dtype in wide_floats(device):
        pairs = np.array(list(itertools.product(SPECIAL, repeat=2))).T
        a, b = np.concatenate([pairs, [scattered(4000, 1), scattered(4000, 2)]], 1).astype(dtype)
        actual = getattr(tn, op)(tn.asarray(a, device=device), tn.asarray(b, device=device)).numpy()
        expected = expected_of(op, a, b)
        if op == "logaddexp":  # Its error is absolute where the sum of the two is near 1.
            actual, expected = (
                np.where(np.abs(expected) < 1, y + 2, y) for y in (actual, expected)
            )
        elif op == "floor_divide":
            is_small = np.abs(expected) < 2**23
            assert_within(actual[is_small], expected[is_small], 0, a[is_small], b[is_small])
        assert_within(actual, expected, 0 if op in ("copysign", "remainder") else 4, a, b)


def test_results_that_a_float_can_hold_are_exact(device):
    for dtype in wide_floats(device):
        twos, tens = np.arange(-120, 120), np.arange(23 if dtype == "float64" else 11)
        on = {"dtype": dtype, "device": device}
        assert tn.log2(tn.asarray(2.0**twos, **on)).tolist() == twos.tolist()
        assert tn.log10(tn.asarray(10.0**tens, **on)).tolist() == tens.tolist()
        assert tn.hypot(tn.asarray([3, 3 * 2.0**100], **on), 4).tolist() == [5, 3 * 2.0**100]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_narrow_floats_step_through_every_value(dtype, device):
    narrow = getattr(torch, dtype)
    bits = torch.arange(256**narrow.itemsize).to(
        torch.int16 if narrow.itemsize == 2 else torch.int8
    )
    values = bits.view(narrow).float()
    x = tn.from_dlpack(values).astype(dtype).to(device)
    assert as_torch(tn.isinf(x)).equal(values.isinf())
    assert as_torch(tn.isnan(x)).equal(values.isnan())
    ordered = values[~values.isnan()].unique()
    x = tn.from_dlpack(ordered).astype(dtype).to(device)
    up, down = (as_torch(tn.nextafter(x, end).to("cpu").astype("float32")) for end in (INF, -INF))
    assert up.equal(torch.cat([ordered[1:], ordered[-1:]]))
    assert down.equal(torch.cat([ordered[:1], ordered[:-1]]))


def test_nextafter_has_numpys_bits(device):
    for dtype in wide_floats(device):
        a, b = np.array(list(itertools.product([*SPECIAL[1:], 1e-45], repeat=2)), dtype).T
        actual = tn.nextafter(tn.asarray(a, device=device), tn.asarray(b, device=device))
        with np.errstate(all="ignore"):
            assert actual.numpy().tobytes() == np.nextafter(a, b).tobytes()


def second_derivative(library, grad, function, inputs):
    (slope, *_) = grad(library.sum(function(*inputs) ** 2), inputs, create_graph=True)
    return grad(library.sum(slope), inputs)


@pytest.mark.parametrize("op", [*SMOOTH, *BINARY])
def test_gradients_are_pytorchs(op, device):
    if device != "cpu" and not FULL:
        pytest.skip("the conformance suite has these gradients too: set TENFUSE_TEST_FULL=1")
    rng = random.Random(op)
    low, high = SMOOTH.get(op, (-3, 3))
    ours, theirs = getattr(tn, op), torch_function(op)
    values = [low + (high - low) * torch.rand(3, 17) for _ in range(1 if op in SMOOTH else 2)]
    for dtype in rng.sample(floats_on(device), min(trials(device, 4), 3)):
        check(ours, theirs, [x.to(getattr(torch, dtype)) for x in values], device, rng)
    leaves = [x.double().requires_grad_() for x in values]
    mine = [tn.asarray(x.detach(), requires_grad=True) for x in leaves]
    if device == "cpu" and op != "copysign":
        wanted = second_derivative(torch, torch.autograd.grad, theirs, leaves)
        for found, expected in zip(second_derivative(tn, tn.grad, ours, mine), wanted, strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize(
    ("op", "point"),
    [
        *((op, [0.0]) for op in ("sinh", "asinh", "leaky_relu", "elu", "softplus", "rsqrt")),
        *((op, [1.0]) for op in ("asin", "acos", "acosh", "atanh", "floor", "round")),
        *((op, [1000.0]) for op in ("elu", "softplus")),
        *((op, [0.0, 0.0]) for op in ("atan2", "hypot", "logaddexp")),
        ("copysign", [0.0, -1.0]),
        ("logaddexp", [-INF, 3.0]),
        ("nextafter", [1.0, 2.0]),
    ],
)
def test_gradients_at_the_edges_are_pytorchs(op, point):
    leaves = [torch.tensor(x, requires_grad=True) for x in point]
    mine = [tn.asarray(x, requires_grad=True) for x in point]
    expected = torch.autograd.grad(torch_function(op)(*leaves), leaves)
    # Older versions have NaN at the origin, where no direction is better than another.
    wanted = [0 if x.isnan() else pytest.approx(x.item()) for x in expected]
    assert [x.item() for x in tn.grad(getattr(tn, op)(*mine), mine)] == wanted


def test_activations_take_their_parameters(device):
    rng, x = random.Random(0), [randn([40], scale=3)]
    check(lambda x: tn.softplus(x, 2, threshold=3), lambda x: F.softplus(x, 2, 3), x, device, rng)
    check(lambda x: tn.elu(x, alpha=0.3), lambda x: F.elu(x, 0.3), x, device, rng)
    slopes = [randn([5, 4]), randn([4])]
    check(tn.leaky_relu, F.prelu, slopes, device, rng)


def extreme_integers(dtype):
    info = np.iinfo(dtype)
    near = [*range(-9, 10), 31, 32, 33, 63, 64, 65, 100, 2**31, 2**32, 3**30, -(5**20)]
    values = [info.min, info.min + 1, info.max, *(x for x in near if info.min <= x <= info.max)]
    return np.array(list(itertools.product(values, repeat=2)), dtype).T


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_are_numpys(dtype, device):
    a, b = extreme_integers(dtype)
    x, y = tn.asarray(a, device=device), tn.asarray(b, device=device)
    for name in (*BITWISE, "floordiv", "mod"):
        apply = getattr(operator, name)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(apply(x, y).numpy(), apply(a, b), name, strict=True)
    np.testing.assert_array_equal((~x).numpy(), ~a, strict=True)
    np.testing.assert_array_equal(tn.floor(x).numpy(), a, strict=True)
    np.testing.assert_array_equal(tn.signbit(x).numpy(), a < 0, strict=True)


@pytest.mark.parametrize("name", [*BITWISE, "floordiv", "mod"])
def test_operators_reflect_work_in_place_and_trace(name):
    apply, in_place = getattr(operator, name), getattr(operator, "i" + name.rstrip("_"))
    a = np.array([1, 2, 3, 7], "int32")
    x = tn.asarray(a.tolist(), dtype="int32")
    assert apply(45, x).tolist() == apply(np.int32(45), x).tolist() == apply(45, a).tolist()
    traced = tn.fused_map(lambda v: (apply(45, v), apply(np.int32(45), v), apply(v, 2)), x)
    assert [y.tolist() for y in traced] == [apply(45, a).tolist()] * 2 + [apply(a, 2).tolist()]
    view = x[1:]
    assert in_place(x, 2) is x
    assert view.tolist() == apply(a, 2)[1:].tolist()


def test_bools_have_the_bitwise_operators(device):
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    x, y = tn.asarray(a.tolist(), device=device), tn.asarray(b, device=device)
    for ours, theirs in (
        (x & y, a & b),
        (x | y, a | b),
        (True ^ y, ~b),
        (~x, ~a),
        (x << 2, a << 2),
    ):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    x |= y
    assert x.tolist() == (a | b).tolist()


@pytest.mark.parametrize("op", [*SMOOTH, *EXACT, *BINARY, *LOGICAL, "floor_divide"])
def test_dtypes_promote_as_in_pytorch(op):
    arity = 1 if op in SMOOTH or op in EXACT else 2
    for dtype in (torch.bfloat16, torch.int32, torch.uint8):
        x = torch.tensor([1, 2], dtype=dtype)
        # PyTorch refuses integers for these, where tenfuse gives float32 as for its other ops.
        refuses = op in ("hypot", "logaddexp", "softplus", "leaky_relu", "elu")
        given = x.float() if refuses and not x.is_floating_point() else x
        expected = torch_function(op)(*[given] * arity)
        actual = getattr(tn, op)(*[tn.asarray(x)] * arity)
        assert actual.dtype == name_of(expected.dtype)
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x & 1, "bitwise_and: float32 has no such op"),
        (lambda x: ~x, "bitwise_invert: float32 has no such op"),
        (lambda x: x.astype("int32") << 0.5, "bitwise_left_shift: float32 has no such op"),
        (lambda x: (x > 0) >> (x > 0), "bitwise_right_shift: bool has no such op"),
        (lambda x: (x > 0) // True, "floor_divide: bool has no such op"),
        (lambda x: operator.imod(x.astype("int32"), 0.5), "remainder: a float32 result"),
    ],
)
def test_a_dtype_that_lacks_an_op_is_named(call, message):
    with pytest.raises(tn.DTypeMismatch, match=message):
        call(tn.ones(3))


def test_a_real_number_is_its_own_real_part():
    for dtype in ("float16", "int8", "bool"):
        x = tn.asarray([INF, 0, -1]).astype(dtype)
        assert tn.real(x).tolist() == tn.conj(x).tolist() == x.tolist()
        assert (tn.imag(x).tolist(), tn.imag(x).dtype) == ([0, 0, 0], dtype)


def test_a_composite_is_one_kernel():
    x = tn.ones(3)
    for op in ("tan", "rsqrt", "isinf", "signbit", "softplus", "leaky_relu", "elu", "square"):
        assert launches(lambda op=op: getattr(tn, op)(x)) == 1


def test_an_epilogue_has_them_all(device):
    def epilogue(library, acc, bias):
        keep = ~library.isnan(acc) & library.logical_or(acc > 0, library.signbit(bias))
        smooth = library.atan2(library.asinh(acc), library.cosh(bias)) + acc % 0.75
        return library.where(keep, library.log1p(library.square(smooth)), library.expm1(bias))

    check(
        lambda a, b, bias: tn.fused_matmul(a, b, lambda *x: epilogue(tn, *x), bias),
        lambda a, b, bias: epilogue(torch, a @ b, bias),
        [randn([9, 5]), randn([5, 7]), randn([7])],
        device,
        random.Random(0),
    )


SPELLINGS = {
    **{op: torch_function(op) for op in (*SMOOTH, *EXACT, "arcsin", "arctanh", "fix", "real")},
    **{op: lambda x, op=op: getattr(torch, op)(x, x - 0.3) for op in (*BINARY, *LOGICAL)},
    "methods": lambda x: x.rsqrt().log1p().arctan2(x).round(decimals=2),
    "parameters": lambda x: F.elu(F.leaky_relu(-x, 0.2), alpha=2) + F.softplus(x, beta=3),
    "masks": lambda x: torch.bitwise_not(x > 0.5) ^ (x // 0.3 == 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_pytorchs_spellings_trace(name):
    a, b = torch.rand(6, 1, dtype=torch.float64), torch.rand(1, 5, dtype=torch.float64)
    torch.testing.assert_close(
        tt.fused_matmul(a, b, lambda acc: SPELLINGS[name](acc)),
        SPELLINGS[name](a @ b),
        equal_nan=True,
    )


def test_a_product_has_two_derivatives_at_its_zeros(device):
    values = torch.tensor([[2.0, 3, -1, 4], [2, 0, -1, 4], [0, 3, 0, 4], [0, 0, 0, 4]])
    x, leaf = tn.asarray(values, device=device, requires_grad=True), values.clone().requires_grad_()
    (ours,) = tn.grad(tn.sum(tn.reduce("prod", x, 1)), x, create_graph=True)
    by_hand = leaf[:, 0] * leaf[:, 1] * leaf[:, 2] * leaf[:, 3]
    (theirs,) = torch.autograd.grad(by_hand.sum(), leaf, create_graph=True)
    assert_close(ours.detach(), theirs)
    weights = torch.arange(16.0).reshape(4, 4)
    (curvature,) = tn.grad(ours, x, tn.asarray(weights, device=device))
    assert_close(curvature, torch.autograd.grad(theirs, leaf, weights)[0])
    assert tn.reduce("prod", tn.zeros((2, 0), device=device), 1).tolist() == [1, 1]
