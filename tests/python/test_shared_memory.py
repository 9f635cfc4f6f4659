"""Writes to memory that backward needs: by NumPy, and by operators in place."""

import numpy as np
import pytest
import torch

import tenfuse as tn
from reference import assert_close

USES = {
    "linear": lambda library, x, w: x @ w.T if library is torch else tn.linear(x, w),
    "operator": lambda library, x, w: x * w,
    "view": lambda library, x, w: library.broadcast_to(x[0], (3, 3)) * w,
    "checkpoint": lambda library, x, w: (
        (x * x * w) if library is torch else tn.checkpoint(lambda a: tn.square(a) * w, x)
    ),
    "captured": lambda library, x, w: (
        (x * x * w) if library is torch else tn.checkpoint(lambda a: tn.square(x) * a, w)
    ),
}


@pytest.mark.parametrize("use", USES)
def test_an_array_may_be_refilled_before_backward(use):
    batch = np.arange(9, dtype=np.float32).reshape(3, 3)
    w, twin = tn.ones((3, 3), requires_grad=True), torch.ones((3, 3), requires_grad=True)
    USES[use](torch, torch.tensor(batch), twin).sum().backward()
    y = USES[use](tn, batch, w)
    batch[...] = -1
    y.sum().backward()
    assert_close(w.grad, twin.grad)


def test_an_array_of_indices_may_be_refilled_before_backward():
    w, indices = tn.ones((3, 1), requires_grad=True), np.array([0, 0, 1])
    y = w[indices] + tn.embedding(indices, w)
    indices[...] = 2
    y.sum().backward()
    assert w.grad.tolist() == [[4], [2], [0]]


@pytest.mark.parametrize("taken_first", [False, True])
def test_a_tensors_own_array_may_be_refilled_before_backward(taken_first):
    x, w = tn.asarray([1.0, 2.0]), tn.ones(2, requires_grad=True)
    array = x.numpy() if taken_first else None
    y = x * w
    (array if taken_first else np.asarray(x))[...] = 5
    y.sum().backward()
    assert w.grad.tolist() == [1, 2] and x.tolist() == [5, 5]


def test_an_array_is_still_written_in_place():
    array = np.zeros((2, 2), np.float32)
    tn.gemm(tn.ones((2, 2)), tn.ones((2, 2)), out=array)
    assert array.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_recorded_update_of_an_input_has_the_gradient_of_the_plain_sum(checkpointed, device):
    def block(x):
        x += tn.tanh(x * w)
        x *= w
        return x

    w, twin = tn.asarray([0.5, -1.0], device=device, requires_grad=True), torch.tensor([0.5, -1.0])
    x, start = tn.asarray([1.0, 2.0], device=device), torch.tensor([1.0, 2.0])
    expected = (start + torch.tanh(start * twin.requires_grad_())) * twin
    y = tn.checkpoint(block, x) if checkpointed else block(x)
    for each in (y, expected):
        each.sum().backward()
    assert_close(y, expected)
    assert_close(w.grad, twin.grad)


def test_a_recorded_update_of_a_leaf_reaches_its_memory_or_raises():
    array, w = np.zeros(2, np.float32), tn.ones(2, requires_grad=True)
    total = tn.from_dlpack(array)
    view = total[:1]
    with pytest.raises(tn.InvalidArgument, match="share"):
        total += w
    del view
    total += w
    assert array.tolist() == [1, 1] and total.requires_grad
