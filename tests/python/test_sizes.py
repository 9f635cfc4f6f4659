"""Sizes whose arithmetic could overflow: the answer is that of Python's integers, or an error."""

import contextlib
import itertools
import math

import numpy as np
import pytest

import tenfuse as tn

MOST_ELEMENTS = 2**59
# Each is far more than any machine can hold, and some sums and products of them wrap to near 0.
HUGE = [2**44, 2**58, 2**59, 2**61 + 1, 2**62, 2**63 - 1]
EXTREMES = [*HUGE, *(-n for n in HUGE), -(2**63)]


def like(x, *shape, dtype=None):
    """Zeros of any shape, in no memory."""
    return tn.broadcast_to(tn.zeros((), dtype=dtype or x.dtype, device=x.device), shape)


# For x of shape [rows, 4] and a number n: a call, and the shape that it has if it is valid.
GROWING = {
    "empty": (lambda x, n: tn.empty((len(x), 4, n), device=x.device), lambda r, n: (r, 4, n)),
    "broadcast_to": (lambda x, n: tn.broadcast_to(x, (n, len(x), 4)), lambda r, n: (n, r, 4)),
    "add": (lambda x, n: x + like(x, n, 1, 1), lambda r, n: (n, r, 4)),
    "matmul": (lambda x, n: x @ like(x, 4, n), lambda r, n: (r, n)),
    "batches": (lambda x, n: x @ like(x, n, 4, 1), lambda r, n: (n, r, 1)),
    "eye": (lambda x, n: tn.eye(len(x), n, device=x.device), lambda r, n: (r, n)),
    "tile": (lambda x, n: tn.tile(x, (1, n)), lambda r, n: (r, 4 * n)),
    "repeat": (lambda x, n: tn.repeat(x, n, axis=1), lambda r, n: (r, 4 * n)),
    "concat": (lambda x, n: tn.concat([like(x, len(x), n)] * 32, 1), lambda r, n: (r, 32 * n)),
    "stack": (lambda x, n: tn.stack([like(x, len(x), n)] * 32), lambda r, n: (32, r, n)),
    "pad": (lambda x, n: tn.pad(x, (n, n)), lambda r, n: (r, 4 + 2 * n)),
    "reflect": (lambda x, n: tn.pad(x, (n, n), "reflect"), lambda r, n: (r, 4 + 2 * n)),
    "take": (lambda x, n: tn.take(x.T, like(x, n, dtype="int64"), 0), lambda r, n: (n, r)),
    "einsum": (lambda x, n: tn.einsum("ij,k->ijk", x, like(x, n)), lambda r, n: (r, 4, n)),
    "conv1d": (
        lambda x, n: tn.conv1d(x[:, None], like(x, n, 1, 3), padding=2**31 - 1),
        lambda r, n: (r, n, 2**32),
    ),
    "padding": (
        lambda x, n: tn.conv1d(x[:, None], like(x, 1, 1, 3), padding=n),
        lambda r, n: (r, 1, 2 + 2 * n),
    ),
    "adaptive": (lambda x, n: tn.adaptive_avg_pool2d(x[:, None, :], n), lambda r, n: (r, n, n)),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_result_has_its_true_shape_or_is_refused(name, device):
    call, shape_of = GROWING[name]
    for rows, n in itertools.product((0, 2), EXTREMES):
        x, expected = tn.ones((rows, 4), device=device), shape_of(rows, n)
        with contextlib.suppress(tn.InvalidArgument, tn.OutOfMemory):
            assert call(x, n).shape == expected
            assert min(expected) >= 0 and math.prod(filter(None, expected)) <= MOST_ELEMENTS
    assert tn.sum(x).item() == 8


def test_extreme_bounds_steps_and_offsets_select_what_python_would():
    rows = np.arange(12).reshape(3, 4)
    x = tn.asarray(rows)
    for start, stop, step in itertools.product([None, 1, -1, *EXTREMES[4:]], repeat=3):
        assert x[start:stop:step].tolist() == rows.tolist()[start:stop:step]
    for n in EXTREMES:
        assert tn.roll(x, n, 0).tolist() == np.roll(rows, n % 3, 0).tolist()
        assert tn.tril(x, n).tolist() == (rows * (n > 0)).tolist()
        assert tn.diagonal(x, n).size == tn.sum(tn.eye(3, 4, n)).item() == 0
        for index in (n, tn.asarray([n])):
            with pytest.raises(tn.IndexOutOfRange):
                x[index]


def test_any_row_of_a_huge_broadcast_table_can_be_selected(device):
    table = tn.broadcast_to(tn.asarray([1.0, 2.0], device=device), (2**57, 2))
    assert table[tn.asarray([0, 2**40, -1], device=device)].tolist() == [[1, 2]] * 3
    with pytest.raises(tn.IndexOutOfRange):
        table[tn.asarray([2**57], device=device)].tolist()


def test_arange_counts_as_range_does():
    for start, stop, step in itertools.product([1, -1, *EXTREMES], repeat=3):
        count = max(0, -((start - stop) // step))
        if count <= 1000:
            assert tn.arange(start, stop, step).tolist() == list(range(start, stop, step))
        elif count >= 2**44:
            with pytest.raises((tn.InvalidArgument, tn.OutOfMemory)):
                tn.arange(start, stop, step)


def test_a_reshape_whose_product_wraps_around_is_refused():
    for shape in ((2**62 + 1, 4), (2**32, 2**32, -1), (-2, -2), (2**63 - 1, 2**63 - 1, 4)):
        with pytest.raises((tn.InvalidArgument, tn.ShapeMismatch)):
            tn.reshape(tn.ones(4), shape)


def test_the_largest_strides_dilations_and_windows_give_pythons_values():
    x, largest = tn.reshape(tn.arange(1.0, 7), (1, 1, 2, 3)), 2**31 - 1
    one = tn.ones((1, 1, 1, 1))
    assert tn.conv2d(x, one, stride=largest, dilation=largest).item() == 1
    spread = tn.conv2d(x, one, stride=largest, padding=largest)
    assert spread[0, 0].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert tn.max_pool2d(x, largest, padding=largest // 2).item() == 6
    assert tn.avg_pool2d(x, largest, padding=largest // 2, count_include_pad=False).item() == 3.5
    with pytest.raises(tn.ShapeMismatch):
        tn.max_pool2d(x, largest, dilation=largest)


def test_strides_from_elsewhere_that_overflow_are_refused_unless_no_element_uses_them():
    def strided(shape, *strides):
        array = np.lib.stride_tricks.as_strided(np.arange(2, dtype="int8"), shape, strides)
        return tn.from_dlpack(array)

    with pytest.raises(tn.InvalidArgument, match="overflow"):
        strided((3, 3), 2**62, -(2**62))
    assert (strided((1, 2), -(2**63), 1)[::-1].T + 1).tolist() == [[1], [2]]
    assert strided((0, 9), 1, 2**62)[:, 8::-3].shape == (0, 3)


ALONG_AN_AXIS = [tn.sum, tn.mean, tn.max, tn.argmax, tn.var, tn.softmax, tn.cumulative_sum]
ALONG_AN_AXIS += [
    tn.cumulative_prod,
    tn.sort,
    tn.flip,
    tn.diff,
    lambda x, axis: tn.roll(x, 1, axis),
]
ON_ALL = [tn.exp, tn.tril, tn.clone, tn.flatten, tn.dropout, lambda x: x[[0]], lambda x: x @ x.mT]
ON_ALL += [lambda x: tn.layer_norm(x, x.shape[-1]), lambda x: tn.max_pool2d(x, 1)]
ON_ALL += [lambda x: tn.scaled_dot_product_attention(x, x, x), lambda x: tn.avg_pool2d(x, 1)]
ON_ALL += [lambda x: tn.conv1d(x, like(x, 1, x.shape[1], 1)), lambda x: tn.pad(x, (1, 1))]
ON_ALL += [lambda x: tn.batch_norm(x, None, None, training=True)]


@pytest.mark.parametrize("shape", list(itertools.permutations((0, 2, 2**57))))
def test_an_empty_tensor_of_huge_sizes_costs_nothing(shape, device):
    x = tn.empty(shape, device=device, requires_grad=True)
    calls = [(op, (x, axis)) for op in ALONG_AN_AXIS for axis in range(3)]
    for op, arguments in calls + [(op, (x,)) for op in ON_ALL]:
        with contextlib.suppress(tn.Error):
            y = op(*arguments)
            assert y.size <= 8
            if y.requires_grad:
                assert tn.grad(tn.sum(y), [x])[0].shape == shape
    assert "shape=" in repr(x)
