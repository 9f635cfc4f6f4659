"""Subscripts with integer arrays and masks, held to NumPy's."""

import random

import numpy as np
import pytest
import torch

import tenfuse as tn
from arrays import EXACT, check_case, check_second_derivative, raises, some_shape, values_of
from reference import as_torch, floats_on, launches, strided, trials


def random_key(rng, shape):
    """It has at least one array, and NumPy accepts it."""
    generator = np.random.default_rng(rng.getrandbits(32))
    while True:
        key, axis, picked = [], 0, some_shape(rng, (1, 2))
        while axis < len(shape) and rng.random() < 0.9:
            size, kind = shape[axis], rng.choice("aaamis.nb")
            if kind == "a":
                own = [rng.choice([each, each, 1]) for each in picked[rng.randrange(2) - 2 :]]
                key.append(generator.integers(-size, max(size, 1), own))
            elif kind == "m":
                key.append(generator.random(shape[axis : axis + rng.randint(1, 2)]) < 0.5)
            elif kind == "i":
                key.append(rng.randint(-size, size))
            elif kind == "s":
                key.append(slice(rng.choice([None, 1]), None, rng.choice([1, 1, 2, -1])))
            else:
                key.append({".": ..., "n": None, "b": rng.random() < 0.8}[kind])
            axis += (
                key[-1].ndim if kind == "m" else rng.randrange(2) if kind == "." else kind in "ais"
            )
        try:
            if any(isinstance(entry, np.ndarray | bool) for entry in key) and 0 not in shape:
                np.empty(shape)[tuple(key)]
                return tuple(key)
        except IndexError:
            continue


def respelled(rng, key, device):
    """Each array as it is, as a list, or as a tensor on either device."""

    def spell(array):
        lists = [array.tolist()] if array.size else []
        return rng.choice([array, *lists, tn.asarray(array), tn.asarray(array, device=device)])

    return tuple(spell(entry) if isinstance(entry, np.ndarray) else entry for entry in key)


def subscript(rng, draw):
    shape = some_shape(rng, smallest=1)
    key = random_key(rng, shape)
    places = torch.tensor(np.arange(np.prod(shape)).reshape(shape)[key])
    return lambda x: x[respelled(rng, key, x.device)], lambda x: x.flatten()[places], [draw(shape)]


def test_reading_is_numpys_and_has_a_gradient(device):
    check_case(subscript, device, count=400)


def test_second_derivatives_are_pytorchs():
    check_second_derivative(subscript, 20)


def test_assignment_is_numpys(device):
    rng = random.Random(0)
    for _ in range(max(trials(device, 400), 5)):
        shape, dtype = some_shape(rng, smallest=1), rng.choice(floats_on(device) + EXACT)
        values, key = values_of(shape, dtype), random_key(rng, shape)
        x = rng.choice([strided(values, device, rng), tn.asarray(values, device=device)])
        expected = values.double().numpy().copy()
        picked = expected[key].shape
        source = values_of(picked[rng.choice([0, 0, 1, len(picked)]) :], dtype)
        x[respelled(rng, key, device)] = strided(source, rng.choice([device, "cpu"]), rng)
        expected[key] = source.double().numpy()
        np.testing.assert_array_equal(as_torch(x).double(), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("columns", [1, 2])
def test_assignment_replaces_any_value_and_the_last_index_wins(dtype, columns, device):
    def rows(values):
        return tn.tile(tn.asarray(values, dtype, device)[:, None], (1, columns))

    x = rows([np.nan, np.inf, 1e30, -0.0, 4])
    x[[2, 0, 1, 2, -5]] = rows([7, 8, -0.0, 1e-30, -np.inf])
    assert x.tobytes() == rows([-np.inf, -0.0, 1e-30, -0.0, 4]).tobytes()


@pytest.mark.parametrize("key", [slice(1, 3), [2, 0], np.array([True, False, True])])
def test_a_float64_array_is_assigned_on_every_device(key, device):
    ours, theirs = tn.zeros(3, device=device), np.zeros(3, np.float32)
    ours[key] = theirs[key] = np.array([0.1, -2.7])
    assert ours.tolist() == theirs.tolist()


def test_assignment_may_read_what_it_writes(device):
    x = tn.arange(5, device=device)
    x[x[::-1]] = x
    x[[0, 0, 1]] += 10
    x[x < 2] = x[2]
    assert x.tolist() == [14, 13, 2, 2, 2]


def test_assigning_a_few_rows_takes_no_copy_of_the_rest():
    table = tn.zeros((4096, 256))
    tn.reset_stats()
    before = tn.stats().peak_bytes
    table[[5, 9]] = 1
    assert tn.stats().peak_bytes - before < table.size and tn.sum(table).item() == 512


def test_a_number_is_assigned_through_a_mask_with_no_list_of_indices():
    x = tn.arange(4.0)
    mask = x > 1
    assert launches(lambda: x.__setitem__(mask, 0)) <= 3 and x.tolist() == [0, 1, 0, 0]


def test_backward_notices_an_assignment():
    weight, x = tn.ones(3, requires_grad=True), tn.ones(3)
    y = tn.sum(weight * x)
    x[[0]] = 2
    raises(tn.InvalidArgument, "backward", y.backward)


def test_an_array_gives_a_copy_and_an_integer_tensor_a_view():
    x = tn.zeros((2, 2))
    x[[0]][...] = 1
    x[tn.full((), 1)][...] = 2
    assert x.tolist() == [[0, 0], [2, 2]]
    assert x[[]].shape == (0, 2) and x[range(2), np.array([1], np.uint16)].tolist() == [0, 2]


@pytest.mark.parametrize("key", [([2],), ([-3],), ([0], [3]), ([1], [-4]), ([0, 2], slice(0))])
def test_an_index_out_of_range_is_reported_and_writes_nowhere_else(key, device):
    x = tn.zeros((2, 3), device=device)
    raises(tn.IndexOutOfRange, "index", lambda: x[key].tolist())
    raises(tn.IndexOutOfRange, "index", lambda: (x.__setitem__(key, 1), tn.synchronize(device)))
    assert not x.any()


X = tn.zeros((2, 3))


@pytest.mark.parametrize(
    ("error", "op", "work"),
    [
        (tn.IndexOutOfRange, "index", lambda: X[[True, False, True]]),
        (tn.IndexOutOfRange, "index", lambda: X[X > 0, 0]),
        (tn.IndexOutOfRange, "index", lambda: X[np.array([2**64 - 1], np.uint64)]),
        (tn.IndexOutOfRange, "index", lambda: X[:0][[0]]),
        (tn.BroadcastIncompatible, "index", lambda: X[[0, 1], [0, 1, 2]]),
        (tn.InvalidArgument, "index", lambda: X[[[0], [0, 1]]]),
        (tn.BroadcastIncompatible, "assign", lambda: X.__setitem__([0], X)),
        (tn.InvalidArgument, "assign", lambda: tn.ones(2, requires_grad=True).__setitem__([0], 1)),
        (tn.InvalidArgument, "assign", lambda: tn.broadcast_to(X, (2, 2, 3)).__setitem__([0], 1)),
        (tn.InvalidArgument, "assign", lambda: X.astype("int8").__setitem__([0], 300)),
    ],
)
def test_an_error_names_its_op(error, op, work):
    raises(error, op, work)
