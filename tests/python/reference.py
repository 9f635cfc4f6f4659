"""Holds tenfuse to PyTorch's float64 on the CPU."""

import functools
import os

import torch
import torch.nn.functional as F

import tenfuse as tn

FLOATS = ["float64", "float32", "float16", "bfloat16"]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
# Relative to the largest element. Half precision rounds once forward, and a few times backward.
TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def trials(device, on_cpu):
    """How many random cases to run. On a GPU nearly each one compiles kernels."""
    if os.environ.get("TENFUSE_TEST_FULL") == "1":
        return on_cpu * 4 if device == "cpu" else on_cpu
    return on_cpu if device == "cpu" else 1


def floats_on(device):
    return FLOATS[1:] if device == "webgpu" else FLOATS


def as_torch(x):
    return torch.from_dlpack(x.to("cpu")) if isinstance(x, tn.Tensor) else x.detach().cpu()


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def strided(values, device, rng):
    """A leaf with these values, and random strides: permuted, stepped, reversed and offset."""
    order = rng.sample(range(values.ndim), values.ndim)
    steps = [rng.choice([1, 1, 2, -1]) for _ in order]
    shape = [values.shape[axis] * abs(step) + 1 for axis, step in zip(order, steps, strict=True)]
    view = tn.zeros(shape, dtype=name_of(values.dtype), device=device)
    view = view[tuple(slice(1, None, s) if s > 0 else slice(None, 0, s) for s in steps)]
    view = tn.permute_dims(view, [order.index(axis) for axis in range(values.ndim)])
    view[...] = tn.from_dlpack(values)
    return view.detach()


def assert_close(actual, expected, dtype=None, factor=1):
    actual, expected = as_torch(actual), as_torch(expected)
    assert actual.shape == expected.shape
    if not actual.is_floating_point():
        assert torch.equal(actual, expected.to(actual.dtype))
        return
    finite = expected[expected.isfinite()].double().abs()
    scale = max(finite.max().item() if finite.numel() else 0, 1)
    bound = factor * scale * TOLERANCES[dtype or name_of(actual.dtype)]
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=bound, equal_nan=True
    )


def widened(x):
    return x.detach().cpu().double().requires_grad_() if x.is_floating_point() else x.cpu()


def check(ours, theirs, values, device, rng):
    """Compares `ours` on randomly strided copies of `values`, in value and in gradients."""
    inputs = [strided(x, device, rng) for x in values]
    leaves = [x.requires_grad_() for x in inputs if tn.is_floating(x.dtype)]
    wide = [widened(x) for x in values]
    actual, expected = ours(*inputs), theirs(*wide)
    assert_close(actual, expected)
    assert actual.requires_grad == expected.requires_grad
    if expected.requires_grad:
        seed = torch.randn(expected.shape).to(getattr(torch, actual.dtype))
        found = tn.grad(actual, leaves, strided(seed, device, rng))
        wanted = torch.autograd.grad(expected, [x for x in wide if x.requires_grad], seed.double())
        coarsest = max((actual.dtype, *(x.dtype for x in leaves)), key=TOLERANCES.get)
        for leaf, gradient, reference in zip(leaves, found, wanted, strict=True):
            assert gradient.dtype == leaf.dtype
            assert_close(gradient, reference, coarsest)
    return actual


def random_shape(rng, ranks=(0, 4), smallest=1):
    return [rng.choice([smallest, 1, 2, 3, 5, 17]) for _ in range(rng.randint(*ranks))]


def check_twice(ours, theirs, values, device):
    """Compares second derivatives: the gradients of the squared gradients of the squared result.

    The squares are weighted. Their plain sum hardly depends on the input of a normalisation, so
    its derivatives would be little but rounding error.
    """

    def second(grad, function, leaves, convert):
        result = function(*leaves)
        weights = torch.rand(tuple(result.shape), generator=torch.Generator().manual_seed(0)) + 0.5
        firsts = grad((result**2 * convert(weights)).sum(), leaves, create_graph=True)
        return grad(sum((first**2).sum() for first in firsts), leaves)

    on_device = functools.partial(tn.from_dlpack, device=device)
    found = second(tn.grad, ours, [on_device(x).requires_grad_() for x in values], on_device)
    expected = second(torch.autograd.grad, theirs, list(map(widened, values)), torch.Tensor.double)
    for gradient, reference in zip(found, expected, strict=True):
        assert_close(gradient, reference, factor=10)


def broadcastable(shape, rng):
    """A shape that broadcasts to `shape`."""
    return [size if rng.random() < 0.7 else 1 for size in shape[rng.randint(0, len(shape)) :]]


def randn(shape, dtype="float32", scale=1):
    return (torch.randn(tuple(shape), dtype=torch.float64) * scale).to(getattr(torch, dtype))


def launches(work):
    before = tn.stats().launches
    work()
    return tn.stats().launches - before
