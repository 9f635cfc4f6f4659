"""Group norms, resizing, transposed convolution, similarities and more losses, against PyTorch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from arrays import (
    check_case,
    check_second_derivative,
    every,
    raises,
    resized,
    some_axes,
    some_axis,
    some_shape,
)
from reference import as_torch, assert_close, broadcastable, check_twice, randn, strided

REDUCTIONS = ["none", "mean", "sum"]


def both(name, *arguments, **options):
    """The function of that name in each library, with these arguments after its tensors."""
    return [lambda *x, f=f: getattr(f, name)(*x, *arguments, **options) for f in (tn, F)]


def images(rng, channels):
    return [rng.randint(1, 3), channels, rng.randint(4, 9), *some_shape(rng, (0, 2), smallest=1)]


def group_norm(rng, draw):
    groups = rng.choice([1, 2, 3])
    channels, eps = groups * rng.choice([1, 2, 5]), rng.choice([1e-5, 0.1])
    inputs = [
        draw(images(rng, channels)),
        *(draw([channels]) for _ in range(rng.choice([0, 2, 2]))),
    ]
    sides = [lambda x, *p, f=f: f.group_norm(x, groups, *p, eps=eps) for f in (tn, F)]
    return *sides, inputs


def instance_norm(rng, draw):
    channels = rng.choice([1, 2, 5])
    inputs = [draw(images(rng, channels)), *(draw([channels]) for _ in range(rng.randint(0, 2)))]
    return *[lambda x, *p, f=f: f.instance_norm(x, None, None, *p) for f in (tn, F)], inputs


def resizing(mode, axes):
    def case(rng, draw):
        sizes = [rng.choice([1, 2, 5, 8, 13]) for _ in range(axes or rng.randint(1, 3))]
        options = {"mode": mode}
        if rng.random() < 0.5:
            options["size"] = [rng.choice([1, 3, 8, 16, 29]) for _ in sizes]
        else:
            factors = [[2, 3, 2.7, *[0.5, 0.7] * (size > 1)] for size in sizes]
            options["scale_factor"] = [float(rng.choice(each)) for each in factors]
            options["recompute_scale_factor"] = rng.random() < 0.3
        if axes:
            options["align_corners"] = rng.random() < 0.4
        if axes == 2:
            options["antialias"] = rng.random() < 0.5
        return *both("interpolate", **options), [
            draw([rng.randint(1, 2), rng.randint(1, 5), *sizes])
        ]

    case.__name__ = mode
    return case


def conv_transpose(rng, draw):
    axes, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 2, 3])
    inputs, outputs = groups * rng.choice([1, 2, 9]), rng.choice([1, 3, 8])
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
    sizes = [rng.randint(1, 6) for _ in range(axes)]
    reach = [
        (n - 1) * s + (k - 1) * d
        for n, s, k, d in zip(sizes, stride, kernel, dilation, strict=True)
    ]
    options = {
        "stride": stride,
        "padding": [rng.randint(0, min(each // 2, 4)) for each in reach],
        "output_padding": [rng.randrange(max(each)) for each in zip(stride, dilation, strict=True)],
        "groups": groups,
        "dilation": dilation,
    }
    tensors = [
        draw([*rng.choice([[], [1], [3]]), inputs, *sizes]),
        draw([inputs, outputs, *kernel]),
    ]
    tensors += [draw([groups * outputs])] * rng.randint(0, 1)
    return *both(f"conv_transpose{axes}d", **options), tensors


def glu(rng, draw):
    shape = some_shape(rng, smallest=1)
    axis = some_axis(rng, shape)
    return *both("glu", axis), [draw(resized(shape, axis, 2 * shape[axis]))]


def normalize(rng, draw):
    shape = [size + 1 for size in some_shape(rng)]
    options = rng.choice([2, 2, 1, 3, 1.5, math.inf]), some_axes(rng, shape), rng.choice([0.1, 1.7])
    return *both("normalize", *options), [draw(shape)]


def cosine_similarity(rng, draw):
    shape = [size + 3 for size in some_shape(rng)]
    inputs = [draw(shape), draw(broadcastable(shape, rng)) * 0.2 + 1]
    return *both("cosine_similarity", some_axis(rng, shape)), inputs


def regression_loss(rng, draw):
    name, options = rng.choice(
        [
            ("l1_loss", {}),
            ("huber_loss", {"delta": rng.choice([1.0, 0.3])}),
            ("smooth_l1_loss", {"beta": rng.choice([1.0, 0.0, 2.5])}),
        ]
    )
    shape = some_shape(rng, (0, 3))
    options["reduction"] = rng.choice(REDUCTIONS)
    if name == "smooth_l1_loss" or rng.random() < 0.5:
        return *both(name, **options), [draw(shape), draw(shape)]
    sides = [lambda x, y, w, f=f: getattr(f, name)(x, y, weight=w, **options) for f in (tn, F)]
    return *sides, [draw(shape), draw(shape), draw(shape).abs() + 0.5]


def kl_div(rng, draw):
    shape, logs = some_shape(rng, (0, 3), smallest=1), rng.random() < 0.5
    target = draw(broadcastable(shape, rng))
    sides = both("kl_div", reduction=rng.choice([*REDUCTIONS, "batchmean"]), log_target=logs)
    return *sides, [draw(shape), target if logs else target.abs() + 0.01]


def with_class_weights(name, weight, **options):
    def ours(x, target):
        on_device = None if weight is None else tn.from_dlpack(weight, device=x.device)
        return getattr(tn, name)(x, target, weight=on_device, **options)

    def theirs(x, target):
        return getattr(F, name)(x, target, None if weight is None else weight.to(x), **options)

    return ours, theirs


def scores_and_weight(rng, draw):
    shape = some_shape(rng, smallest=1)
    axis = min(len(shape) - 1, 1)
    return draw(shape), axis, rng.choice([None, draw([shape[axis]]).abs() + 0.5])


def nll_loss(rng, draw):
    x, axis, weight = scores_and_weight(rng, draw)
    target = torch.randint(x.shape[axis], x.sum(axis).shape)
    ignored = rng.choice([-100, x.shape[axis]])
    target.view(-1)[1::3] = ignored
    options = {"reduction": rng.choice(REDUCTIONS), "ignore_index": ignored}
    return *with_class_weights("nll_loss", weight, **options), [x, target]


def cross_entropy_of_probabilities(rng, draw):
    x, axis, weight = scores_and_weight(rng, draw)
    options = {"reduction": rng.choice(REDUCTIONS), "label_smoothing": rng.choice([0, 0.2])}
    target = draw(x.shape).softmax(axis) * (torch.rand(x.shape) < 0.8)
    return *with_class_weights("cross_entropy", weight, **options), [x, target]


RESIZINGS = [
    resizing(*each)
    for each in [
        ("nearest", 0),
        ("nearest-exact", 0),
        ("linear", 1),
        ("bilinear", 2),
        ("trilinear", 3),
        ("bicubic", 2),
    ]
]
SMOOTH = [group_norm, instance_norm, conv_transpose, glu, cosine_similarity, kl_div, nll_loss]
SMOOTH += [cross_entropy_of_probabilities, normalize, regression_loss, RESIZINGS[-1]]
pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


@every(*SMOOTH, *RESIZINGS[:-1])
def test_values_and_gradients_are_pytorchs(case, device):
    check_case(case, device, exact=[])


@every(*SMOOTH)
def test_second_derivatives_are_pytorchs(case):
    check_second_derivative(case)


@pytest.mark.parametrize("name", ["group_norm", "nearest", "bilinear"])
def test_large_channels_last_images(name, device):
    def call(f, x, weight):
        if name == "group_norm":
            return f.group_norm(x, 4, weight, weight * 2)
        return f.interpolate(x * weight.reshape(-1, 1, 1), scale_factor=2, mode=name)

    values = [randn([2, 24, 27, 26]).contiguous(memory_format=torch.channels_last), randn([24])]
    ours, theirs = (lambda *x, f=f: call(f, *x) for f in (tn, F))
    y = ours(*(tn.from_dlpack(x, device=device) for x in values))
    assert_close(y, theirs(*(x.double() for x in values)))
    if device == "cpu":
        assert y.strides[1] == 1
        check_twice(ours, theirs, [x.double() for x in values], device)


def test_group_norm_keeps_the_spread_of_large_close_values(device):
    x = (randn([2, 6, 300], "float64") + 1e5).float()
    assert_close(tn.group_norm(tn.from_dlpack(x, device=device), 2), F.group_norm(x.double(), 2))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_group_norm_of_large_images_whose_first_rows_stand_out(layout):
    x = randn([2, 64, 48, 48]) + 1e4
    x[:, :, :3] += 300

    def call(f, x, weight):
        return f.group_norm(x, 8, weight, weight * 2)

    values = [x.contiguous(memory_format=layout), randn([64])]
    leaves = [tn.from_dlpack(each).requires_grad_() for each in values]
    wide = [each.double().requires_grad_() for each in values]
    y, expected, grad = call(tn, *leaves), call(F, *wide), randn(x.shape)
    assert_close(y, expected)
    found = tn.grad(y, leaves, tn.from_dlpack(grad))
    for ours, theirs in zip(found, torch.autograd.grad(expected, wide, grad.double()), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_group_norm_of_nothing_gives_its_parameters_no_gradient(shape):
    leaves = [tn.ones(each, requires_grad=True) for each in (shape, 4, 4)]
    y = tn.group_norm(leaves[0], 2, *leaves[1:])
    assert [each.tolist() for each in tn.grad(y.sum(), leaves)[1:]] == [[0] * 4] * 2


def test_interpolation_spreads_nan_only_where_it_has_weight(device):
    x = tn.asarray([[[1, 2, 3, math.nan, 5, 6, 7]]], device=device)
    for size in (13, 26):
        y = tn.interpolate(x, size, mode="linear", align_corners=True)
        near = [abs(i * 6 / (size - 1) - 3) < 1 for i in range(size)]
        assert tn.isnan(y)[0, 0].tolist() == near


def test_nearest_resizes_integers_exactly(device):
    x = torch.randint(2**60, (1, 2, 5, 6))
    y = tn.interpolate(tn.from_dlpack(x, device=device), (10, 17))
    assert_close(y, x[:, :, torch.arange(10) // 2][..., torch.arange(17) * 6 // 17])


def test_any_resizing_can_be_captured(device):
    x = tn.randn((1, 2, 7, 9), device=device)
    results = []
    graph = tn.capture(lambda: results.append(tn.interpolate(x, (17, 20), mode="bilinear")), device)
    x += 1
    graph.replay()
    assert_close(results[-1], F.interpolate(as_torch(x), (17, 20), mode="bilinear"))


def test_what_has_no_chance_gives_no_nan(device):
    rng = random.Random(0)
    x = strided(torch.tensor([[-1.0, -math.inf, -2.0]]), device, rng).requires_grad_()
    target = tn.asarray([[0.25, 0, 0.75]], device=device)
    kept = torch.tensor([[-1.0, -2.0]], requires_grad=True)
    for name in ("kl_div", "cross_entropy"):
        loss = getattr(tn, name)(x, target, reduction="sum")
        expected = getattr(F, name)(kept, torch.tensor([[0.25, 0.75]]), reduction="sum")
        assert_close(loss, expected)
        ((first, last),) = torch.autograd.grad(expected, kept)[0].tolist()
        assert_close(tn.grad(loss, [x])[0], torch.tensor([[first, 0, last]]))


def test_a_zero_vector_has_a_finite_gradient(device):
    for call in (
        lambda f, x: f.normalize(x, eps=0.5),
        lambda f, x: f.cosine_similarity(x, x + 1, eps=0.5),
    ):
        ours, theirs = (
            tn.zeros((2, 3), device=device, requires_grad=True),
            torch.zeros(2, 3, requires_grad=True),
        )
        assert_close(
            tn.grad(call(tn, ours).sum(), [ours])[0],
            torch.autograd.grad(call(F, theirs).sum(), theirs)[0],
        )


def test_bad_arguments_name_their_op():
    x, row, classes = tn.ones((2, 6, 4, 4)), tn.ones((2, 3)), tn.asarray([0, 3])
    weight = tn.ones((6, 2, 3, 3))
    for error, op, *arguments in [
        (tn.InvalidArgument, "group_norm", x, 4),
        (tn.ShapeMismatch, "group_norm", x, 2, tn.ones(3)),
        (tn.InvalidArgument, "instance_norm", x[:, :, :1, :1]),
        (tn.InvalidArgument, "instance_norm", x, tn.ones(6)),
        (tn.InvalidArgument, "interpolate", x),
        (tn.InvalidArgument, "interpolate", x, 2, 2.0),
        (tn.InvalidArgument, "interpolate", x, (2, 2, 2)),
        (tn.InvalidArgument, "interpolate", x, None, math.nan),
        (tn.InvalidArgument, "interpolate", x, 2**40),
        (tn.InvalidArgument, "interpolate", x, 2, None, "area"),
        (tn.InvalidArgument, "interpolate", x, 2, None, "nearest", True),
        (tn.ShapeMismatch, "interpolate", x, 2, None, "linear"),
        (tn.DTypeMismatch, "interpolate", x > 0, 2, None, "bilinear"),
        (tn.ShapeMismatch, "conv_transpose2d", x, weight[:4]),
        (tn.ShapeMismatch, "conv_transpose2d", x, weight, tn.ones(6)),
        (tn.ShapeMismatch, "conv_transpose2d", x, weight, None, 1, 3),
        (tn.InvalidArgument, "conv_transpose2d", x, weight, None, 2, 0, 2),
        (tn.ShapeMismatch, "glu", row),
        (tn.InvalidArgument, "normalize", row, 0),
        (tn.BroadcastIncompatible, "cosine_similarity", row, row.T),
        (tn.InvalidArgument, "huber_loss", row, row, "mean", 0),
        (tn.InvalidArgument, "smooth_l1_loss", row, row, "mean", -1),
        (tn.ShapeMismatch, "l1_loss", row, row[0]),
        (tn.InvalidArgument, "kl_div", row, row, "batch"),
        (tn.IndexOutOfRange, "nll_loss", row, classes),
        (tn.DTypeMismatch, "cross_entropy", row, row[:, 0]),
    ]:
        raises(error, op, lambda op=op, arguments=arguments: getattr(tn, op)(*arguments))
