"""The losses, against PyTorch."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from reference import (
    as_torch,
    assert_close,
    broadcastable,
    check,
    check_twice,
    floats_on,
    randn,
    random_shape,
    trials,
)

REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@pytest.fixture
def rng():
    return random.Random(0)


def pair(name, device, weights, **options):
    """tenfuse's loss and PyTorch's, with the same options and constant weights."""
    return (
        partial(
            getattr(tn, name),
            **options,
            **{k: tn.from_dlpack(w, device=device) for k, w in weights.items()},
        ),
        partial(getattr(F, name), **options, **{k: w.double() for k, w in weights.items()}),
    )


@REDUCTIONS
def test_cross_entropy_with_every_option(reduction, device, rng):
    for _ in range(trials(device, 40)):
        classes, dtype = rng.choice([1, 3, 70, 1100]), rng.choice(floats_on(device))
        target = torch.randint(classes, random_shape(rng, (0, 2)))
        logits = randn([*target.shape[:1], classes, *target.shape[1:]], dtype, 3)
        ignored = rng.choice([-100, 0, 2])
        target = target.where(torch.rand(target.shape) > 0.2, ignored)
        weights = {"weight": torch.rand(classes) + 0.5} if rng.random() < 0.5 else {}
        options = {"ignore_index": ignored, "label_smoothing": rng.choice([0, 0.1, 1])}
        losses = pair("cross_entropy", device, weights, reduction=reduction, **options)
        assert check(*losses, [logits, target], device, rng).dtype == dtype


def test_cross_entropy_has_second_derivatives(device):
    ours, theirs = pair("cross_entropy", device, {"weight": torch.rand(5)}, label_smoothing=0.2)
    target = torch.tensor([1, -100, 4, 1])
    ids = tn.from_dlpack(target, device=device)
    check_twice(lambda x: ours(x, ids), lambda x: theirs(x, target), [randn([4, 5])], device)


@pytest.mark.parametrize("rows", [0, 2])
def test_the_mean_over_no_targets_is_nan_with_no_gradient(rows, device):
    logits = tn.ones((rows, 3), device=device, requires_grad=True)
    loss = tn.cross_entropy(logits, tn.full((rows,), -100, device=device))
    assert math.isnan(loss.item())
    assert_close(tn.grad(loss, [logits])[0], torch.zeros(rows, 3))


def test_a_masked_class_counts_for_nothing(device, rng):
    values = [torch.tensor([[1e4, -math.inf, 1e4 + 1]]), torch.tensor([0])]
    check(tn.cross_entropy, F.cross_entropy, values, device, rng)


def test_a_vocabulary_takes_no_memory_but_its_gradient(device):
    values, target = randn([8, 50257], "bfloat16", 3), torch.randint(50257, (8,))
    logits, ids = (
        tn.from_dlpack(values, device=device).requires_grad_(),
        tn.from_dlpack(target, device=device),
    )
    tn.reset_stats()
    before = tn.stats().live_bytes
    loss = tn.cross_entropy(logits, ids, label_smoothing=0.1)
    # WebGPU writes a sum's terms to float32 scratch before it adds them.
    scratch = values.numel() * 4 if device == "webgpu" else 0
    assert tn.stats().peak_bytes - before < scratch + 0.2 * values.nbytes
    tn.reset_stats()
    loss.backward()
    assert tn.stats().peak_bytes - before < 1.2 * values.nbytes
    wide = values.double().requires_grad_()
    F.cross_entropy(wide, target, label_smoothing=0.1).backward()
    # Each element is rounded once, however small, but where its two terms cancel.
    torch.testing.assert_close(as_torch(logits.grad).double(), wide.grad, rtol=2**-8, atol=1e-11)


@REDUCTIONS
def test_mse_loss(reduction, device, rng):
    for _ in range(trials(device, 15)):
        shape, dtype = random_shape(rng, (0, 3), smallest=0), rng.choice(floats_on(device))
        values = [randn(shape, dtype), randn(shape, dtype)]
        check(*pair("mse_loss", device, {}, reduction=reduction), values, device, rng)


def test_a_half_precision_mean_is_summed_wider(device):
    x = tn.full((4096,), 100, dtype="float16", device=device)
    assert tn.mse_loss(x, tn.zeros_like(x)).item() == 10000


@REDUCTIONS
def test_binary_cross_entropy(reduction, device, rng):
    for _ in range(trials(device, 25)):
        shape, dtype = random_shape(rng, (0, 3)), rng.choice(floats_on(device))
        names = [name for name in ("weight", "pos_weight") if rng.random() < 0.5]
        weights = {name: torch.rand(broadcastable(shape, rng)) + 0.5 for name in names}
        losses = pair("binary_cross_entropy_with_logits", device, weights, reduction=reduction)
        check(*losses, [randn(shape, dtype, 3), randn(shape, dtype).sigmoid()], device, rng)


def test_binary_cross_entropy_far_from_zero_and_at_it(device):
    logits = tn.asarray([100.0, -100.0, 100.0, 0.0, 0.0], device=device, requires_grad=True)
    target = tn.asarray([False, True, True, False, True], device=device)
    terms = tn.binary_cross_entropy_with_logits(logits, target, "none")
    assert_close(terms, torch.tensor([100, 100, 0, math.log(2), math.log(2)]))
    (slope,) = tn.grad(tn.sum(terms), [logits], create_graph=True)
    assert_close(slope, torch.tensor([1, -1, 0, 0.5, -0.5]))
    assert_close(tn.grad(tn.sum(slope), [logits])[0], torch.tensor([0, 0, 0, 0.25, 0.25]))


def test_bad_arguments_are_named(device):
    x, ids = tn.ones((2, 3), device=device), tn.asarray([0, 3], device=device)
    entropy, binary = tn.cross_entropy, tn.binary_cross_entropy_with_logits
    for error, words, call in [
        (tn.IndexOutOfRange, "cross_entropy: .*3", lambda: entropy(x, ids).item()),
        (tn.ShapeMismatch, "cross_entropy: weight", lambda: entropy(x, ids, weight=x)),
        (tn.InvalidArgument, "label_smoothing", lambda: entropy(x, ids, label_smoothing=2)),
        (tn.InvalidArgument, "detach", lambda: entropy(x, ids, weight=(x[0] * 2).requires_grad_())),
        (tn.ShapeMismatch, "mse_loss: target", lambda: tn.mse_loss(x, x[0])),
        (tn.DTypeMismatch, "mse_loss: .*int64", lambda: tn.mse_loss(ids, ids)),
        (tn.ShapeMismatch, "with_logits: target", lambda: binary(x, x[0])),
        (tn.BroadcastIncompatible, "pos_weight", lambda: binary(x, x, pos_weight=x.mT)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_the_modules_keep_their_options_and_weights(device):
    x, weight = randn([4, 3]), torch.rand(3)
    for name, target, weights, options in [
        ("MSELoss", randn([4, 3]), [], {}),
        ("BCEWithLogitsLoss", torch.rand(4, 3), ["weight", "pos_weight"], {}),
        (
            "CrossEntropyLoss",
            torch.tensor([0, 2, 1, 2]),
            ["weight"],
            {"ignore_index": 1, "label_smoothing": 0.1},
        ),
    ]:
        ours, theirs = (
            getattr(nn, name)(reduction="sum", **dict.fromkeys(weights, each), **options)
            for nn, each in ((tn.nn, tn.from_dlpack(weight, device="cpu")), (torch.nn, weight))
        )
        assert_close(
            ours.to(device)(
                tn.from_dlpack(x, device=device), tn.from_dlpack(target, device=device)
            ),
            theirs(x, target),
        )
        assert list(ours.state_dict()) == list(theirs.state_dict()) and not ours.parameters()
