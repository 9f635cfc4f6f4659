"""Runs seeded random cases of the array functions against PyTorch and NumPy.

A case is a function of `(rng, draw)` that returns our function, PyTorch's, and their inputs.
`draw(shape)` gives values of the dtype under test.
"""

import random

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, check, floats_on, randn, strided, trials, widened

EXACT = ["int64", "int32", "int8", "uint8", "bool"]


def values_of(shape, dtype):
    if dtype in EXACT:
        low, high = {"bool": (0, 2), "uint8": (0, 9)}.get(dtype, (-4, 5))
        return torch.randint(low, high, tuple(shape)).to(getattr(torch, dtype))
    return randn(shape, dtype)


def some_shape(rng, ranks=(1, 4), smallest=0):
    sizes = [smallest, *[1, 2, 3, 4, 9] * 3]
    return [rng.choice(sizes) for _ in range(rng.randint(*ranks))]


def some_axis(rng, shape):
    return rng.randrange(-len(shape), len(shape))


def some_axes(rng, shape, fewest=1):
    axes = rng.sample(range(len(shape)), rng.randint(fewest, len(shape)))
    return tuple(axis - rng.choice([0, len(shape)]) for axis in axes)


def resized(shape, axis, size):
    return [size if i == axis % len(shape) else each for i, each in enumerate(shape)]


def every(*cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.__name__)


def check_case(case, device, exact=EXACT, count=24):
    """Values and gradients, over random shapes, strides and dtypes."""
    rng = random.Random(case.__name__)
    for trial in range(trials(device, count)):
        dtype = rng.choice(floats_on(device) + exact) if trial > 0 else "float32"
        ours, theirs, inputs = case(rng, lambda shape, dtype=dtype: values_of(shape, dtype))
        actual = check(ours, theirs, inputs, device, rng)
        if dtype in ("float32", *EXACT):
            assert as_torch(actual).dtype == theirs(*inputs).dtype


def check_second_derivative(case, count=4):
    rng = random.Random(case.__name__)
    for _ in range(trials("cpu", count)):
        ours, theirs, inputs = case(rng, lambda shape: randn(shape, "float64"))
        if theirs(*inputs).numel() == 0:
            continue  # PyTorch's gradient of an empty result has no graph.
        mine = [strided(x, "cpu", rng) for x in inputs]
        wide = [widened(x) for x in inputs]
        leaves = [x.requires_grad_() for x in mine if tn.is_floating(x.dtype)]
        wide_leaves = [x for x in wide if x.requires_grad]
        found = second_derivative(tn, tn.grad, ours(*mine), leaves)
        wanted = second_derivative(torch, torch.autograd.grad, theirs(*wide), wide_leaves)
        for actual, expected in zip(found, wanted, strict=True):
            assert_close(actual, expected, factor=100)


def second_derivative(library, grad, y, leaves):
    first = grad(library.sum(library.sin(y)), leaves, create_graph=True)
    return grad(sum(library.sum(each * each) for each in first), leaves)


def raises(error, op, work):
    with pytest.raises(error, match=f"^{op}: "):
        work()
