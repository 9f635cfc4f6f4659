"""Seeded random epilogues against the same function in PyTorch's float64."""

import random
import types

import pytest
import torch

import tenfuse as tn
import tenfuse.torch as tt
from reference import ACTIVATIONS, assert_close, broadcastable, launches, randn, strided, widened

TORCH = types.SimpleNamespace(
    **{op: function for op, function in ACTIVATIONS.items()},
    **{op: getattr(torch, op) for op in ("exp", "log", "sqrt", "sin", "cos", "erf", "sign")},
    **{op: getattr(torch, op) for op in ("maximum", "minimum", "where", "clip")},
)

# Each step's count of nodes, and its function of a library and three earlier values. The guards
# keep values in their domains, and of a size at which rounding errors stay comparable.
STEPS = [
    *[
        (1, lambda m, a, b, c, op=op: getattr(m, op)(a))
        for op in ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "sin", "cos", "erf")
    ],
    (1, lambda m, a, b, c: -a),
    (1, lambda m, a, b, c: abs(a)),
    (1, lambda m, a, b, c: a + b),
    (1, lambda m, a, b, c: a - b),
    (1, lambda m, a, b, c: 0.75 * a),
    (1, lambda m, a, b, c: 1 - a),
    (1, lambda m, a, b, c: m.maximum(a, b)),
    (1, lambda m, a, b, c: m.minimum(a, b)),
    (2, lambda m, a, b, c: a * m.tanh(b)),
    (2, lambda m, a, b, c: m.sign(a) * b),
    (2, lambda m, a, b, c: m.sin(a) ** 3),
    (2, lambda m, a, b, c: (b > 0.1) * a),
    (2, lambda m, a, b, c: m.where(c < 0.3, a, b)),
    (3, lambda m, a, b, c: m.clip(a, -0.7, 1.3)),
    (3, lambda m, a, b, c: m.exp(-abs(a))),
    (3, lambda m, a, b, c: m.log(abs(a) + 0.5)),
    (3, lambda m, a, b, c: m.sqrt(a * a + 0.5)),
    (3, lambda m, a, b, c: a / (abs(b) + 1)),
    (4, lambda m, a, b, c: (abs(a) + 0.5) ** m.sin(b)),
]


def random_function(rng, arity):
    """A function of a library and `arity` values, with up to 30 nodes, that uses every value."""
    program, nodes = [], arity - 1
    while True:
        cost, step = rng.choice(STEPS)
        if nodes + cost > 30 or (program and rng.random() < 0.03):
            break
        count = arity + len(program)
        # The chain starts at the accumulator and goes through every step, so that none is dead.
        latest = count - 1 if program else 0
        program.append((step, [latest, rng.randrange(count), rng.randrange(count)]))
        nodes += cost

    def function(library, *values):
        values = list(values)
        for step, arguments in program:
            values.append(step(library, *[values[index] for index in arguments]))
        return sum(values[1:arity], values[-1])

    return function


def random_problem(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [*rng.choice([[], [], [3], [2, 2]]), rng.choice([1, 5, 37]), rng.choice([1, 8, 29])]
    k = rng.choice([1, 12, 40])
    a, b = randn([*shape[:-1], k], dtype), randn([k, shape[-1]], dtype, scale=k**-0.5)
    operands = [randn(broadcastable(shape, rng), dtype) for _ in range(rng.choice([0, 1, 2, 3, 8]))]
    function = random_function(rng, 1 + len(operands))
    values, seed_gradient = [a, b, *operands], randn(shape, dtype)

    wide = [widened(x) for x in values]
    result = function(TORCH, wide[0] @ wide[1], *wide[2:])
    gradients = torch.autograd.grad(result, wide, seed_gradient.double())
    return rng, function, values, seed_gradient, [result, *gradients]


def assert_all_close(found, expected):
    for actual, reference in zip(found, expected, strict=True):
        assert_close(actual, reference, factor=4)


@pytest.mark.parametrize("first_seed", range(0, 240, 20))
def test_values_and_gradients_are_pytorchs(first_seed, device):
    # WebGPU has no float64.
    dtype = "float32" if device == "webgpu" else "float64"
    for seed in range(first_seed, first_seed + (20 if device == "cpu" else 1)):
        rng, function, values, gradient, expected = random_problem(seed, dtype)
        leaves = [strided(x, device, rng).requires_grad_() for x in values]
        epilogue = tn.Epilogue(lambda *x, f=function: f(tn, *x), arity=len(values) - 1)
        results = []
        assert launches(lambda: results.append(epilogue.matmul(*leaves))) == 1  # noqa: B023
        results += tn.grad(results[0], leaves, tn.asarray(gradient, device=device))
        assert_all_close(results, expected)


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_they_are_under_pytorchs_autograd_too(first_seed, torch_device):
    for seed in range(first_seed, first_seed + (20 if torch_device == "cpu" else 1)):
        _, function, values, gradient, expected = random_problem(seed, "float64")
        a, b, *operands = leaves = [x.to(torch_device).requires_grad_() for x in values]
        result = tt.fused_matmul(a, b, lambda *x, f=function: f(TORCH, *x), *operands)
        gradients = torch.autograd.grad(result, leaves, gradient.to(torch_device))
        assert_all_close([result, *gradients], expected)


@pytest.mark.parametrize("seed", range(20))
def test_second_derivatives_are_pytorchs(seed):
    _, function, values, _, _ = random_problem(seed, "float64")

    def curvature(y, leaves, grad):
        first = grad((y * y).sum(), leaves, create_graph=True)
        return grad(sum((g * x).sum() for g, x in zip(first, leaves, strict=True)), leaves)

    a, b, *operands = wide = [widened(x) for x in values]
    expected = curvature(function(TORCH, a @ b, *operands), wide, torch.autograd.grad)
    fused = tt.fused_matmul(a, b, lambda *x: function(tn, *x), *operands)
    assert_all_close(curvature(fused, wide, torch.autograd.grad), expected)
    a, b, *operands = leaves = [tn.asarray(x, requires_grad=True) for x in values]
    fused = tn.fused_matmul(a, b, lambda *x: function(tn, *x), *operands)
    assert_all_close(curvature(fused, leaves, tn.grad), expected)
