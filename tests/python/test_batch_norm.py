"""batch_norm against PyTorch's float64."""

import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from reference import (
    ACTIVATIONS,
    as_torch,
    assert_close,
    check,
    check_twice,
    floats_on,
    randn,
    strided,
    trials,
)


class Problem:
    """A random batch_norm, with running statistics for each library."""

    def __init__(self, rng, dtype, device, training):
        channels = rng.choice([1, 3, 18])
        shape = [rng.choice([5, 9]), channels, *rng.choices([1, 3, 6], k=rng.randint(0, 3))]
        self.options = {"training": training, "momentum": rng.choice([0.1, 1]), "eps": 1e-3}
        self.activation = rng.choice(list(ACTIVATIONS))
        wide = "float64" if dtype == "float64" else "float32"
        terms = {"weight": randn([channels], wide), "bias": randn([channels], dtype)}
        terms["skip"] = randn(shape, dtype)
        self.terms = [name for name in terms if rng.random() < 0.6]
        self.values = [randn(shape, dtype, 2) + 1, *(terms[name] for name in self.terms)]
        running = [randn([channels], wide), randn([channels], wide).abs() + 0.5]
        self.our_running = [strided(each, device, rng) for each in running]
        self.their_running = [each.double() for each in running]

    def ours(self, x, *rest):
        options = self.options | dict(zip(self.terms, rest, strict=True))
        return tn.batch_norm(x, *self.our_running, activation=self.activation, **options)

    def theirs(self, x, *rest):
        terms = dict(zip(self.terms, rest, strict=True))
        skip = terms.pop("skip", 0)
        terms.setdefault("weight", torch.ones(x.shape[1], dtype=x.dtype))
        z = F.batch_norm(x, *self.their_running, **terms, **self.options)
        return ACTIVATIONS[self.activation](z + skip)


MODES = pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])


@MODES
def test_values_gradients_and_running_statistics(device, training):
    rng = random.Random(training)
    for _ in range(trials(device, 80)):
        problem = Problem(rng, rng.choice(floats_on(device)), device, training)
        check(problem.ours, problem.theirs, problem.values, device, rng)
        for ours, theirs in zip(problem.our_running, problem.their_running, strict=True):
            assert_close(ours, theirs)


@MODES
def test_second_derivatives(device, training):
    rng = random.Random(2 + training)
    for _ in range(trials(device, 30)):
        problem = Problem(rng, floats_on(device)[0], device, training)
        check_twice(problem.ours, problem.theirs, problem.values, device)


def test_a_large_mean_does_not_swamp_the_variance(device):
    x = randn([64, 2, 8]) + 4096
    found = tn.batch_norm(tn.from_dlpack(x, device=device), None, None, training=True)
    assert_close(found, F.batch_norm(x.double(), None, None, training=True), factor=50)


def test_the_result_keeps_the_layout():
    for layout in (torch.contiguous_format, torch.channels_last):
        x = tn.from_dlpack(randn([2, 3, 5, 7]).contiguous(memory_format=layout))
        y = tn.batch_norm(x, None, None, training=True)
        assert as_torch(y).is_contiguous(memory_format=layout)


def test_an_empty_batch_leaves_the_running_statistics_alone(device):
    mean, var = tn.zeros(3, device=device), tn.ones(3, device=device)
    weight = tn.ones(3, device=device).requires_grad_()
    y = tn.batch_norm(tn.ones((0, 3, 2), device=device), mean, var, weight, training=True)
    assert y.shape == (0, 3, 2)
    assert_close(tn.grad(tn.sum(y), [weight])[0], torch.zeros(3))
    assert_close(mean, torch.zeros(3))
    assert_close(var, torch.ones(3))


def test_a_training_step_does_not_disturb_an_earlier_eval_graph():
    x, mean, var = tn.randn((4, 3)), tn.zeros(3), tn.ones(3)
    weight = tn.ones(3).requires_grad_()
    y = tn.batch_norm(x, mean, var, weight, eps=0)
    tn.batch_norm(x + 9, mean, var, training=True)
    assert_close(tn.grad(tn.sum(y), [weight])[0], as_torch(x).sum(0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": tn.ones(3)}, tn.ShapeMismatch, r"\[N, C, ...\]"),
        ({"x": tn.ones((1, 3, 1)), "training": True}, tn.InvalidArgument, "more than one value"),
        ({"weight": tn.ones(4)}, tn.ShapeMismatch, r"weight is \[4\]"),
        ({"skip": tn.ones(3)}, tn.ShapeMismatch, "skip is"),
        ({"running_var": None}, tn.InvalidArgument, "give both"),
        ({"running_mean": None, "running_var": None}, tn.InvalidArgument, "give both"),
        ({"running_var": tn.ones(3).requires_grad_()}, tn.InvalidArgument, "requires a gradient"),
        ({"running_var": tn.ones(3, dtype="int64")}, tn.DTypeMismatch, "int64"),
        ({"eps": -1}, tn.InvalidArgument, "eps is -1"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    valid = {"x": tn.ones((2, 3)), "running_mean": tn.zeros(3), "running_var": tn.ones(3)}
    with pytest.raises(error, match=f"batch_norm: .*{message}"):
        tn.batch_norm(**valid | options)
