"""Backward through many parts of one tensor, whose gradients meet in place."""

import pytest
import torch

import tenfuse as tn
from reference import assert_close, check_twice, randn

ROWS = 16
# Each takes a tensor of [ROWS, ROWS, 4], a number, and that number twice in a tensor.
PARTS = {
    "row": lambda x, i, _: x[i],
    "column": lambda x, i, _: x[:, i],
    "column of a range": lambda x, i, _: x[1:, None, i, ::2],
    "window": lambda x, i, _: x[i : i + 2],
    "diagonal": lambda x, i, _: (tn if isinstance(x, tn.Tensor) else torch).diagonal(x, i, 0, 1),
    "index with no axes": lambda x, _, index: x[index[0]],
    "repeated index": lambda x, _, index: x[index],
    "index of columns": lambda x, _, index: x[:, index],
}


def loop(part, x, count=ROWS):
    is_ours = isinstance(x, tn.Tensor)
    indices = [
        tn.asarray([i, i], device=x.device) if is_ours else torch.tensor([i, i])
        for i in range(count)
    ]
    return sum((part(x, i, index) ** 2).sum() * (i + 1) for i, index in enumerate(indices))


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_is_pytorchs(name, dtype, device):
    values = randn([ROWS, ROWS, 4], dtype)
    x, wide = (
        tn.from_dlpack(values, device=device).requires_grad_(),
        values.double().requires_grad_(),
    )
    for each in (x, wide):
        (loop(PARTS[name], each, 3) + each.sum()).backward()
    assert_close(x.grad, wide.grad)


@pytest.mark.parametrize("name", PARTS)
def test_second_derivatives_are_pytorchs(name):
    def function(x):
        return loop(PARTS[name], x, 3) / 100

    check_twice(function, function, [randn([ROWS, ROWS, 4], "float64")], "cpu")


# A tensor of zeros for each part, which is what takes quadratic time, shows in the peak of memory.
@pytest.mark.parametrize("name", [*PARTS, "iteration"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_backward_makes_one_tensor_of_the_whole_size(name, dtype):
    x = tn.ones((128, 128, 16), dtype=dtype, requires_grad=True)
    total = sum(row.sum() for row in x) if name == "iteration" else loop(PARTS[name], x)
    if dtype == "bfloat16" and "index" in name:
        # The first gradient to arrive through an index is added up in float32, at twice the size.
        total = total + (x * 2).sum()
    tn.reset_stats()
    before = tn.stats().live_bytes
    total.backward()
    assert tn.stats().peak_bytes - before < 1.5 * x.size * tn.itemsize(dtype)


def test_a_gradient_that_others_can_reach_is_not_written():
    x, other = tn.ones((2, 3), requires_grad=True), tn.ones((2, 3), requires_grad=True)
    seed = tn.ones((2, 3))
    row = x[0]
    (x + other + row).backward(seed)
    assert x.grad.tolist() == [[3] * 3, [1] * 3]
    assert seed.tolist() == other.grad.tolist() == [[1] * 3] * 2
