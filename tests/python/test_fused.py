"""Tracing: what a fused function may do, and what it is told when it may not."""

import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
import torch

import tenfuse as tn
import tenfuse.torch as tt
from reference import launches

A = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
B = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
CAPTURED = tn.ones(4)


def branches(acc):
    return acc if acc > 0 else 0.1 * acc


def forgets_to_return(acc):
    tn.relu(acc)


def grows_without_end(acc):
    while True:
        acc = acc + 1


MISUSES = {
    "if": (branches, "branch.*tenfuse.where"),
    "and": (lambda acc: (acc > 0) and acc, "branch.*tenfuse.where"),
    "builtin max": (lambda acc: max(acc, 0), "branch.*tenfuse.maximum"),
    "tn.sum": (lambda acc: acc / tn.sum(acc), "reduce with sum.*afterwards"),
    "tn.max": (lambda acc: tn.max(acc, 0), "reduce with max.*tenfuse.maximum"),
    "tn.softmax": (lambda acc: tn.softmax(acc), "reduce with softmax"),
    "method": (lambda acc: acc - acc.mean(), "reduce with mean"),
    "torch.sum": (lambda acc: torch.sum(acc), "reduce with sum"),
    "builtin sum": (lambda acc: sum(acc), "reduce"),
    "index": (lambda acc: acc[0], "index.*before the call"),
    "matmul": (lambda acc: acc @ acc, "call matmul"),
    "reshape": (lambda acc: tn.reshape(acc, -1), "call reshape.*operands or its result"),
    "tensor right": (lambda acc: acc + CAPTURED, "capture.*as an operand"),
    "tensor left": (lambda acc: CAPTURED * acc, "capture.*as an operand"),
    "tensor argument": (lambda acc: tn.where(acc > 0, CAPTURED, 0), "capture.*as an operand"),
    "tensor result": (lambda acc: CAPTURED, "capture.*as an operand"),
    "array left": (lambda acc: B[0] + acc, "capture.*as an operand"),
    "array right": (lambda acc: acc + B[0], "capture.*as an operand"),
    "torch left": (lambda acc: torch.ones(4) + acc, "capture.*as an operand"),
    "np.tanh": (lambda acc: np.tanh(acc), "NumPy's tanh.*tenfuse.tanh"),
    "np.maximum": (lambda acc: np.maximum(acc, 0), "NumPy's maximum"),
    "np.where": (lambda acc: np.where(acc > 0, acc, 0), "NumPy's where.*tenfuse.where"),
    "np.asarray": (lambda acc: np.asarray(acc), "NumPy"),
    "math": (lambda acc: math.exp(acc), "math module.*tenfuse.exp"),
    "nothing": (forgets_to_return, "returned nothing.*must return"),
    "empty tuple": (lambda acc: (), "returned nothing"),
    "text": (lambda acc: "relu", "compute with a str"),
    "many results": (lambda acc: (acc,) * 5, "5 results; the most is 4"),
    "parameters": (lambda acc, bias: acc + bias, r"takes \(acc, bias\), and was given 1"),
    "size": (grows_without_end, "more than 256 operations"),
}


@pytest.mark.parametrize("misuse", MISUSES)
@pytest.mark.parametrize(("library", "array"), [(tn, tn.asarray), (tt, torch.asarray)])
def test_a_misuse_is_told_what_to_write_instead(misuse, library, array):
    function, advice = MISUSES[misuse]
    with pytest.raises(tn.TraceError, match=advice):
        library.fused_matmul(array(A), array(B), function)


def test_a_value_cannot_leave_its_trace():
    leaked = []
    tn.fused_map(lambda x: leaked.append(x) or x, A)
    with pytest.raises(tn.TraceError, match="another function's trace"):
        tn.fused_map(lambda x: x + leaked[0], A)


def test_the_functions_own_errors_pass_through():
    with pytest.raises(TypeError, match="has no len"):
        tn.fused_map(lambda x: len(3), A)


def test_operand_counts_are_checked():
    with pytest.raises(tn.InvalidArgument, match="takes 1 operands, and 0 were given"):
        tn.fused_matmul(A, B, tn.Epilogue(lambda acc, bias: acc + bias))
    with pytest.raises(tn.InvalidArgument, match="at most 8 operands"):
        tn.fused_matmul(A, B, lambda *values: sum(values), *range(9))
    with pytest.raises(tn.TraceError, match="arity="):
        tn.Epilogue(lambda *values: values[0])


def test_a_plain_function_keeps_captured_numbers_fresh_and_an_epilogue_fixes_them(device):
    scale = 2.0
    a, b = tn.asarray(A, device=device), tn.asarray(B, device=device)

    def function(acc):
        return acc * scale

    fixed = tn.Epilogue(function)
    tn.fused_matmul(a, b, function)
    compiles = tn.stats().compiles
    for scale in (3.0, 0.0, 1.0, -1.5):
        np.testing.assert_allclose(tn.fused_matmul(a, b, function), A @ B * scale)
        np.testing.assert_allclose(tn.fused_matmul(a, b, fixed), A @ B * 2)
    assert tn.stats().compiles == compiles


def test_numbers_of_numpy_may_be_captured():
    y = tn.fused_map(lambda x: np.sqrt(4) * x + np.float32(1) + (np.int64(0) < x), A)
    assert y.dtype == "float32"
    np.testing.assert_array_equal(y, 2 * A + 1 + (A > 0))


def test_several_results_of_several_dtypes_take_one_launch(device):
    a, b = tn.asarray(A, device=device), tn.asarray(B, device=device)

    def run():
        return tn.fused_matmul(a, b, lambda acc, t: (acc.astype(tn.float16), acc > t, -acc), 1)

    half, mask, negated = run()
    assert (half.dtype, mask.dtype, negated.dtype) == ("float16", "bool", "float32")
    np.testing.assert_array_equal(half, (A @ B).astype(np.float16))
    np.testing.assert_array_equal(mask, A @ B > 1)
    assert launches(run) == 1


def test_random_uniform_depends_on_its_key_and_counter_alone():
    draw = tn.Epilogue(tn.random_uniform)
    values = draw.map(7, tn.arange(2000)).numpy()
    assert values.min() >= 0 and values.max() < 1 and abs(values.mean() - 0.5) < 0.03
    np.testing.assert_array_equal(draw.map(7, tn.arange(1000, 2000)), values[1000:])
    assert (draw.map(8, tn.arange(2000)).numpy() != values).mean() > 0.99


def test_an_epilogue_shows_its_formulas_and_its_code(device):
    epilogue = tn.Epilogue(lambda acc, bias: tn.sin(acc + bias))
    assert "sin" in str(epilogue) and "cos" in str(epilogue)
    assert "sin" in epilogue.source(device).lower()


def test_an_epilogue_survives_pickling_and_copying():
    epilogue = tn.Epilogue(lambda x: (x * 3, x > 0))
    epilogue.map(A)
    for other in (pickle.loads(pickle.dumps(epilogue)), copy.deepcopy(epilogue)):
        assert (other.arity, other.result_count) == (1, 2)
        np.testing.assert_array_equal(other.map(A)[0], 3 * A)


def test_pytorchs_spellings_mean_what_they_mean_there():
    def function(x, y):
        a = torch.nn.functional.gelu(x, approximate="tanh") + torch.nn.functional.silu(y)
        b = torch.clamp(x, min=0).square() - y.clamp(-1, 1).neg() + torch.sigmoid(x).pow(2)
        return torch.where(x.gt(y), a, b).to(torch.float32)

    x, y = torch.randn(50, dtype=torch.float64), torch.randn(50, dtype=torch.float64)
    torch.testing.assert_close(tt.fused_map(function, x, y), function(x, y))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.where(y > 0, y),
        lambda x, y: torch.nn.functional.relu(x, inplace=True) + x * y,
        lambda x, y: torch.nn.SiLU(inplace=True)(x) + x * y,
    ],
    ids=["where", "relu", "silu"],
)
def test_pytorchs_irregular_spellings_keep_their_meaning(function):
    x, y = torch.randn(50, dtype=torch.float64), torch.randn(50, dtype=torch.float64)
    torch.testing.assert_close(tt.fused_map(function, x, y), function(x.clone(), y))


@pytest.mark.parametrize("base", [np.e, 3.0])
def test_a_float16_gradient_is_finite_where_only_a_value_on_the_way_is_too_large(base, device):
    def softplus(acc):
        return tn.log(1 + (tn.exp(acc) if base == np.e else base**acc))

    values = np.array([[-3.0], [0.5], [12.0], [30.0]])
    a = tn.asarray(values, "float16", device, requires_grad=True)
    tn.fused_matmul(a, tn.ones((1, 1), dtype="float16", device=device), softplus).sum().backward()
    np.testing.assert_allclose(a.grad, np.log(base) / (1 + base**-values), rtol=2e-3)


def test_the_zeroth_power_has_a_second_derivative_at_zero():
    x = tn.asarray([0.0, 2.0], requires_grad=True)
    for power in (0, tn.zeros(2)):
        (slope,) = tn.grad(tn.sum(x**power + x * x), [x], create_graph=True)
        assert tn.grad(tn.sum(slope), [x])[0].tolist() == [2, 2]


def test_soft_capping_in_half_precision_is_rounded_once(device):
    a, b = torch.randn(40, 24).half() * 4, torch.randn(24, 56).half()
    ours = [tn.asarray(x, device=device) for x in (a, b)]
    capped = tn.fused_matmul(*ours, lambda acc: 30 * tn.tanh(acc / 30))
    expected = 30 * torch.tanh(a.double() @ b.double() / 30)
    np.testing.assert_allclose(capped.numpy(), expected.numpy(), rtol=2**-10, atol=1e-4)


def test_a_long_iteration_compiles_and_converges(device):
    def reciprocal(x):
        estimate = x * 0.01
        for _ in range(40):
            estimate = estimate * (2 - x * estimate)
        return estimate

    x = np.linspace(0.5, 8, 12, dtype=np.float32).reshape(3, 4)
    found = tn.fused_map(reciprocal, tn.asarray(x, device=device))
    np.testing.assert_allclose(found.to("cpu").numpy(), 1 / x, rtol=1e-6)


def test_two_operations_in_one_cpu_loop_round_as_two_do():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(5, 37), (37,), (5, 1)]]
    arithmetic = (operator.add, operator.sub, operator.mul)
    for inner, outer in itertools.product(arithmetic, repeat=2):

        def formulas(a, b, c, inner=inner, outer=outer):
            shared = inner(a, c)
            return outer(inner(a, b), c), outer(c, inner(b, 3)), outer(shared, b), shared

        for given in itertools.permutations(arrays):
            found = tn.fused_map(formulas, *map(tn.from_dlpack, given))
            for ours, expected in zip(found, formulas(*given), strict=True):
                np.testing.assert_array_equal(ours.numpy(), np.broadcast_to(expected, (5, 37)))
