"""Softmax over lines that are too long for the CPU's scratch memory."""

import numpy as np
import pytest
import torch

import tenfuse as tn

LINES = [((2, 300_001), 1), ((17_001, 37), 0)]


@pytest.mark.parametrize(("shape", "axis"), LINES)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-12), ("float32", 1e-5)])
def test_values_and_gradients_are_pytorchs(shape, axis, name, dtype, error):
    x = (torch.randn(shape) * 3).double().requires_grad_()
    grad = torch.rand(shape).double()
    ours = tn.asarray(x.detach(), dtype, requires_grad=True)
    y, expected = getattr(tn, name)(ours, axis), getattr(torch, name)(x, axis)
    y.backward(tn.asarray(grad, dtype))
    expected.backward(grad)
    np.testing.assert_allclose(y.detach(), expected.detach(), rtol=error)
    np.testing.assert_allclose(ours.grad, x.grad, atol=error * x.grad.abs().max().item())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_masks_and_nan_stay_in_their_own_line(dtype):
    x = np.full((4, 300_000), -np.inf, dtype)
    x[0, -1] = x[2, -1] = x[3, 0] = x[3, 200_000] = -500
    x[2, 5] = np.nan
    y = tn.softmax(tn.asarray(x)).numpy()
    assert y[0, -1] == 1 and not y[0, :-1].any()
    assert np.isnan(y[1:3]).all()
    assert y[3, 0] == y[3, 200_000] == 0.5 and np.count_nonzero(y[3]) == 2


@pytest.mark.parametrize("shape", [(4_000_000,), (500_000, 8)])
def test_scratch_memory_does_not_grow_with_the_line(shape):
    x = tn.ones(shape)
    tn.reset_stats()
    result = tn.softmax_bwd(x, tn.softmax(x, 0), 0)
    assert tn.stats().peak_bytes - tn.stats().live_bytes < x.size * 4 + 2**20
    assert abs(result).max().item() < 1e-9
