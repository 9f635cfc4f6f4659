"""A tensor as a Python object."""

import copy
import operator
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tenfuse as tn

VALUES = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4) / 8
OPERATORS = ["add", "sub", "mul", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize("other", [2, 0.5, True, np.float32(2), np.int64(2), VALUES[0]], ids=repr)
def test_operators_take_numbers_and_arrays_on_either_side(op, other):
    apply, x = getattr(operator, op), tn.asarray(VALUES)
    for ours, theirs in (
        (apply(x, other), apply(VALUES, other)),
        (apply(other, x), apply(other, VALUES)),
    ):
        assert isinstance(ours, tn.Tensor) and ours.dtype in ("float32", "bool")
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-6)


def test_an_array_joins_the_tensor_on_its_device(device):
    x = tn.asarray(VALUES, device=device)
    np.testing.assert_allclose(VALUES[0].T @ x, VALUES[0].T @ VALUES, rtol=1e-6)
    np.testing.assert_allclose(x @ VALUES[0].T, VALUES @ VALUES[0].T, rtol=1e-6)
    np.testing.assert_array_equal(abs(-x) + VALUES, 2 * VALUES)


def test_in_place_operators_write_through_views(device):
    x = tn.asarray(VALUES, device=device)
    view = same = x[1]
    view += 1
    view *= view
    x[0, 0] -= 2
    expected = VALUES.copy()
    expected[1] = (expected[1] + 1) ** 2
    expected[0, 0] -= 2
    assert view is same
    np.testing.assert_array_equal(x, expected)


def test_in_place_operators_keep_gradients_right():
    w = tn.asarray([1.0, 2.0], requires_grad=True)
    total = tn.zeros(2)
    total += w * w
    total *= w
    total.sum().backward()
    assert w.grad.tolist() == [3, 12]
    with pytest.raises(tn.InvalidArgument):
        w += 1
    with tn.no_grad():
        w -= w.grad
    assert w.tolist() == [-2, -10] and w.requires_grad


def random_key(rng, shape):
    def entry(size):
        bound = lambda: rng.choice([None, rng.randint(-size - 2, size + 2), 10**30])  # noqa: E731
        step = rng.choice([None, 1, 2, -1, -2, 10**30])
        return rng.randrange(-size, size) if rng.random() < 0.3 else slice(bound(), bound(), step)

    cut = rng.randint(0, len(shape))
    key = [entry(size) for size in shape[:cut]]
    if rng.random() < 0.5:
        key += [..., *(entry(size) for size in shape[rng.randint(cut, len(shape)) :])]
    if rng.random() < 0.4:
        key.insert(rng.randint(0, len(key)), None)
    return key[0] if len(key) == 1 else tuple(key)


def test_basic_indexing_and_assignment_are_numpys():
    rng = random.Random(0)
    for _ in range(500):
        key, x, expected = random_key(rng, VALUES.shape), tn.asarray(VALUES), VALUES.copy()
        assert x[key].shape == expected[key].shape
        np.testing.assert_array_equal(x[key], expected[key])
        x[key] = expected[key] = rng.choice([7, -VALUES[key]])
        np.testing.assert_array_equal(x, expected)


def test_a_list_can_be_assigned():
    x = tn.zeros((2, 2), dtype="float64")
    x[:, 0] = [0.1, 2]
    x[1] = [[2, 3]]
    assert x.tolist() == [[0.1, 0], [2, 3]] and 3 in x and 4 not in x


@pytest.mark.parametrize(
    ("key", "error"),
    [
        *[(key, IndexError) for key in (2, -3, 10**30, (0, 0, 0, 0), (..., ...))],
        *[(key, TypeError) for key in (1.0, "a", [0.0], ["a"], np.ones(1), tn.ones(()))],
        (slice(None, None, 0), ValueError),
        ((None,) * 10, ValueError),
    ],
    ids=repr,
)
def test_a_bad_index_raises(key, error):
    with pytest.raises(error):
        tn.asarray(VALUES)[key]


def test_attributes():
    x = tn.asarray(VALUES)
    assert (x.shape, x.strides, x.ndim, x.size, len(x)) == ((2, 3, 4), (12, 4, 1), 3, 24, 2)
    assert x.dtype is tn.float32 and x.dtype == "float32" and str(x.dtype) == "float32"
    assert (x.device, x.device.type, x.device.index) == ("cpu", "cpu", 0)
    assert x.is_contiguous() and not x.T.is_contiguous()
    np.testing.assert_array_equal(x.T, VALUES.T)
    np.testing.assert_array_equal(x.mT, VALUES.mT)
    assert x.reshape(6, -1).shape == x.reshape((6, 4)).shape == (6, 4)
    assert [row.tolist() for row in x] == VALUES.tolist()
    assert x in {x} and x != None  # noqa: E711


def test_a_single_element_is_a_number():
    assert float(tn.asarray([[2.5]])) == 2.5 and int(tn.asarray(-2.5)) == -2
    assert tn.asarray(2**62 + 1).item() == 2**62 + 1 and tn.asarray(True).item() is True
    assert not tn.zeros(()) and tn.asarray(float("nan"))
    assert f"{tn.asarray(0.126):.2f}" == "0.13" and "abc"[tn.asarray(1)] == "b"
    for convert in (float, bool, int):
        with pytest.raises(tn.ShapeMismatch):
            convert(tn.ones(2))
    for convert in (len, iter):
        with pytest.raises(TypeError):
            convert(tn.ones(()))


def test_repr_shows_values_and_dtype_and_abridges():
    text = repr(tn.asarray([1.5, -2], dtype=tn.bfloat16))
    assert "1.5" in text and "-2" in text and "bfloat16" in text
    assert len(repr(tn.zeros((1000, 1000)))) < 1000


@pytest.mark.parametrize("dtype", [tn.float16, "float16", np.float16, np.dtype("f2"), torch.half])
def test_a_dtype_has_many_spellings(dtype):
    assert tn.zeros(1, dtype=dtype).dtype is tn.ones(1).astype(dtype).dtype is tn.float16


@pytest.mark.parametrize("dtype", tn.DType)
def test_pickles_and_copies_keep_everything(dtype):
    x = tn.asarray(VALUES * 8, dtype, requires_grad=dtype == "float32").mT
    for other in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), copy.copy(x)):
        assert (other.dtype, other.shape, other.requires_grad) == (dtype, x.shape, x.requires_grad)
        assert other.tobytes() == x.tobytes() and other.data_ptr() != x.data_ptr()
    assert pickle.loads(pickle.dumps(dtype)) is dtype


def test_pickles_and_copies_stay_on_their_device(device):
    x = tn.asarray(VALUES, device=device, requires_grad=True)
    x.sum().backward()
    first, second = copy.deepcopy([x, x])
    assert first is second and first.grad.tolist() == x.grad.tolist()
    assert first.device == pickle.loads(pickle.dumps(x)).device == x.device


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_dtypes_that_numpy_lacks_come_from_ml_dtypes_and_leave_as_float32(dtype):
    array = VALUES.astype(getattr(pytest.importorskip("ml_dtypes"), dtype))
    x = tn.asarray(array)
    assert x.dtype == dtype and x.numpy().dtype == np.float32
    np.testing.assert_array_equal(x, array.astype(np.float32))


def test_kernels_release_the_gil():
    # With no forced switches, this thread runs again only when the worker lets go of the GIL.
    x, state = tn.randn((256, 256)), {"stop": False, "finished": False}

    def work():
        for _ in range(1000):
            if not state["stop"]:
                x @ x
        state["finished"] = True

    worker, interval = threading.Thread(target=work), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        finished_first, state["stop"] = state["finished"], True
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert not finished_first


def test_threads_get_the_single_threaded_bits(device):
    x, w = tn.randn((33, 20), device=device), tn.randn((9, 20), device=device)

    def gradient():
        leaf = tn.asarray(w, requires_grad=True)
        return tn.grad(tn.sum(tn.linear(x, leaf, activation="gelu")), leaf)[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: gradient(), range(40))) == {gradient()}


def test_to_takes_a_dtype_a_device_or_both(device):
    x = tn.asarray([1.5, 2.0], requires_grad=True)
    for half in (x.to(tn.float16), x.to(np.float16), x.to(dtype="float16")):
        assert (half.dtype, half.device, half.tolist()) == ("float16", "cpu", [1.5, 2])
    moved = x.to(tn.float64).to(device, "float32")
    assert (moved.dtype, moved.device) == ("float32", tn.Device(device))
    x.to(device, tn.float16).sum().backward()
    assert x.grad.tolist() == [1, 1]
    with pytest.raises(tn.InvalidArgument, match="tpu"):
        x.to("tpu")
