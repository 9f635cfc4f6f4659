"""Libraries that are written to the array API standard, on tenfuse's tensors."""

import numpy as np
import pytest

import tenfuse as tn
from arrays import raises
from reference import floats_on

A, B = np.random.default_rng(0).random((2, 6, 8), np.float32) + 0.1


def assert_same_as_on_numpy(function, device):
    found = function(tn.asarray(A, device=device), tn.asarray(B, device=device))
    assert isinstance(found, tn.Tensor) and found.device == tn.Device(device)
    np.testing.assert_allclose(found.numpy(), function(A, B), rtol=1e-4, atol=1e-5)


def test_einops(device):
    einops = pytest.importorskip("einops.array_api")
    for function in [
        lambda a, b: einops.rearrange([a, b], "n (h p) w -> h (n w) p", p=2),
        lambda a, _: einops.reduce(a, "(h p) w -> h", "max", p=2),
        lambda a, _: einops.repeat(a, "h w -> h (w c)", c=2),
        lambda a, b: einops.unpack(*einops.pack([a, b[:, 0]], "h *"), "h *")[1],
    ]:
        assert_same_as_on_numpy(function, device)
    x = tn.asarray(A, device=device, requires_grad=True)
    einops.reduce(x, "h w -> h", "mean").sum().backward()
    assert (x.grad == 1 / 8).all()


def test_scipy(device):
    pytest.importorskip("scipy", "1.16")
    from scipy import integrate, special, stats
    from scipy.optimize import elementwise

    for function in [
        lambda a, _: special.softmax(a, axis=1),
        lambda a, b: special.logsumexp(a, axis=1, b=b),
        lambda a, _: integrate.cumulative_trapezoid(a),
        lambda a, _: stats.zscore(a),
        lambda a, _: stats.gmean(a),
        # These make arrays without naming a device, or go through NumPy.
        lambda a, _: stats.rankdata(a).astype("float32"),
        lambda a, _: stats.differential_entropy(a),
        lambda a, b: stats.pearsonr(a, b).statistic,
        lambda a, _: special.erf(a),
        lambda a, _: elementwise.find_root(lambda x, c: x * x - c, (a * 0, a * 0 + 2), args=(a,)).x,
    ]:
        assert_same_as_on_numpy(function, device)


def test_the_namespace_tells_what_a_device_has(device):
    x = tn.ones(2).to_device(device)
    xp = x.__array_namespace__()
    assert xp is (x + 1).__array_namespace__(api_version="2023.12")
    assert tn.ones(2).__array_namespace__() is tn
    assert xp.__array_namespace_info__().default_device() == x.device
    for made in [xp.zeros(2), xp.eye(2), xp.arange(2), xp.asarray([1, 2]), xp.full(2, x[0])]:
        assert made.device == x.device
    assert xp.zeros(2, device="cpu").device == xp.asarray(tn.ones(2)).device == "cpu"
    raises(
        tn.InvalidArgument, "__array_namespace__", lambda: x.__array_namespace__(api_version="1")
    )
    info = tn.__array_namespace_info__()
    assert x.device in info.devices() and info.default_device() == tn.ones(2).device
    floats = info.dtypes(device=device, kind="real floating")
    assert set(floats) == {"float32", "float64"} & set(floats_on(device))
    assert info.default_dtypes()["indexing"] == tn.argsort(x).dtype
    assert tn.ones([1] * info.capabilities()["max dimensions"]).size == 1


def test_copies_are_made_when_the_standard_says():
    x = tn.ones((2, 3))
    for y, is_copy in [
        (tn.astype(x, tn.float32), True),
        (tn.astype(x, tn.float32, device="cpu"), True),
        (tn.astype(x, tn.float32, copy=False), False),
        (tn.reshape(x, 6), False),
        (tn.reshape(x, 6, copy=False), False),
        (tn.reshape(x, 6, copy=True), True),
    ]:
        assert (y.data_ptr() != x.data_ptr()) == is_copy
    raises(tn.InvalidArgument, "reshape", lambda: tn.reshape(x.T, 6, copy=False))


def test_a_tensor_with_no_axes_is_a_number_unless_it_has_a_gradient():
    assert tn.full(2, tn.asarray(2**53 + 1)).tolist() == [2**53 + 1] * 2
    assert tn.arange(tn.asarray(3)).tolist() == [0, 1, 2]
    for value in (tn.ones(1), tn.ones((), requires_grad=True)):
        with pytest.raises(TypeError, match="full: expected a number"):
            tn.full(2, value)
