"""Pooling against PyTorch's float64."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from reference import as_torch, assert_close, check, check_twice, floats_on, randn, strided, trials


def random_pool(rng, dilations):
    """A shape, and arguments that PyTorch takes for it."""
    kernel = [rng.choice([1, 2, 3, 3, 4, 17]) for _ in range(2)]
    dilation = [rng.choice(dilations) for _ in range(2)]
    options = {
        "kernel_size": kernel,
        "stride": rng.choice([None, 1, 2, (3, 2)]),
        "padding": [rng.randint(0, k // 2) for k in kernel],
        "ceil_mode": rng.random() < 0.5,
    }
    # At least `d` elements, so that no window lies wholly in the padding.
    sizes = [
        max((k - 1) * d + 1 - 2 * p, d) + rng.choice([0, 1, 2, 7])
        for k, d, p in zip(kernel, dilation, options["padding"], strict=True)
    ]
    if len(dilations) > 1:
        options["dilation"] = dilation
    return [*rng.choice([[], [2]]), rng.choice([1, 3, 18]), *sizes], options


def test_random_max_pools_with_ties(device):
    rng = random.Random(1)
    for _ in range(trials(device, 100)):
        shape, options = random_pool(rng, [1, 1, 2])
        x = randn(shape, rng.choice(floats_on(device)), 2).round()
        ours, theirs = partial(tn.max_pool2d, **options), partial(F.max_pool2d, **options)
        check(ours, theirs, [x], device, rng)
        assert_close(ours(strided(x, device, rng)), theirs(x.double()))


def test_maxima_and_indices_with_nan_and_infinities(device):
    rng = random.Random(2)
    choices = torch.tensor([float("nan"), 1, 1, 2, float("inf"), *[float("-inf")] * 12])
    for _ in range(trials(device, 60)):
        shape, options = random_pool(rng, [1, 1, 2])
        x = choices[torch.randint(len(choices), shape)]
        values, indices = tn.max_pool2d(strided(x, device, rng), **options, return_indices=True)
        expected = F.max_pool2d(x, **options, return_indices=True)
        assert_close(values, expected[0])
        assert_close(indices, expected[1])
        assert_close(tn.max_pool2d(strided(x, device, rng), **options), expected[0])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64"])
def test_max_pool_of_integers_ignores_the_padding(device, dtype):
    x = torch.randint(-128, -100, (2, 5, 5)).to(getattr(torch, dtype))
    found = tn.max_pool2d(tn.from_dlpack(x, device=device), 3, 2, 1)
    assert found.dtype == dtype
    assert_close(found, F.max_pool2d(x.double(), 3, 2, 1))


def test_a_window_of_more_than_256_elements_finds_its_maximum():
    pools = [partial(library.max_pool2d, kernel_size=(1, 400), stride=90) for library in (tn, F)]
    check(*pools, [randn([4, 1, 600])], "cpu", random.Random(0))


def test_a_dilated_window_that_misses_every_element_gives_the_lowest_value():
    for dtype, lowest in (("float32", float("-inf")), ("int8", -128), ("uint8", 0)):
        assert tn.max_pool2d(tn.ones((1, 2, 2), dtype=dtype), 2, 1, 1, 3).item() == lowest


def test_random_average_pools(device):
    rng = random.Random(3)
    for _ in range(trials(device, 100)):
        shape, options = random_pool(rng, [1])
        options["count_include_pad"] = rng.random() < 0.5
        options["divisor_override"] = rng.choice([None, None, 5])
        pools = [partial(library.avg_pool2d, **options) for library in (tn, F)]
        check(*pools, [randn(shape, rng.choice(floats_on(device)))], device, rng)


def test_unequal_padding_and_a_dilated_average():
    x = randn([2, 3, 7, 8])
    ours = tn.from_dlpack(x)
    padded = F.pad(x, (0, 1, 2, 0), value=float("-inf"))
    assert_close(tn.max_pool2d(ours, 3, 2, ((2, 0), (0, 1))), F.max_pool2d(padded, 3, 2))
    expected = F.conv2d(F.pad(x, (1, 1, 1, 1)), torch.ones(3, 1, 2, 2) / 4, dilation=2, groups=3)
    assert_close(tn.avg_pool2d(ours, 2, 1, "same", dilation=2), expected)


def test_random_adaptive_pools(device):
    rng = random.Random(4)
    for _ in range(trials(device, 60)):
        shape = [*rng.choice([[], [2]]), 3, *rng.choices([1, 4, 7, 12, 40], k=2)]
        size = rng.choice([1, 3, tuple(rng.choices([None, 1, 2, 5, 8], k=2))])
        pools = [partial(library.adaptive_avg_pool2d, output_size=size) for library in (tn, F)]
        check(*pools, [randn(shape, rng.choice(floats_on(device)))], device, rng)


def test_half_precision_adds_up_in_float32(device):
    x = tn.full((1, 64, 96), 1000.0, dtype="float16", device=device)
    assert tn.adaptive_avg_pool2d(x, 1).item() == 1000
    assert (as_torch(tn.avg_pool2d(x, (2, 80), 1)) == 1000).all()


POOLS = {
    "max": lambda library, x: library.max_pool2d(x, 3, 2, 1),
    "average": lambda library, x: library.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive": lambda library, x: library.adaptive_avg_pool2d(x, (2, 3)),
}


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_second_derivatives(device, pool):
    check_twice(partial(pool, tn), partial(pool, F), [randn([2, 3, 5, 7])], device)


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_a_pool_keeps_the_layout_and_takes_an_empty_batch(pool):
    for layout in (torch.contiguous_format, torch.channels_last):
        x = randn([2, 3, 5, 7]).contiguous(memory_format=layout)
        assert as_torch(pool(tn, tn.from_dlpack(x))).is_contiguous(memory_format=layout)
    check(partial(pool, tn), partial(pool, F), [randn([0, 3, 5, 7])], "cpu", random.Random(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tn.max_pool2d(x[0, 0], 2), tn.ShapeMismatch, r"max_pool2d: the input is \[4, 4"),
        (lambda x: tn.max_pool2d(x, 5), tn.ShapeMismatch, "a window spans 5"),
        (lambda x: tn.max_pool2d(x, 2, 1, 2), tn.InvalidArgument, "padding is 2"),
        (lambda x: tn.max_pool2d(x > 0, 2), tn.DTypeMismatch, "bool"),
        (lambda x: tn.avg_pool2d(x, 0), tn.InvalidArgument, "avg_pool2d: the kernel's size is 0"),
        (lambda x: tn.avg_pool2d(x, 2, divisor_override=0), tn.InvalidArgument, "must not be 0"),
        (lambda x: tn.avg_pool2d(x.astype("int32"), 2), tn.DTypeMismatch, "int32"),
        (lambda x: tn.adaptive_avg_pool2d(x, -1), tn.InvalidArgument, "output_size is -1"),
        (lambda x: tn.adaptive_avg_pool2d(x[:, :, :0], 1), tn.ShapeMismatch, "at least 1"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(tn.ones((1, 2, 4, 4)))
