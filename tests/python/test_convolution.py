"""Convolutions, also transposed ones, against PyTorch's float64."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from reference import (
    ACTIVATIONS,
    as_torch,
    assert_close,
    broadcastable,
    check,
    check_twice,
    floats_on,
    launches,
    randn,
    trials,
)

# Groups, and the input and output channels of each.
GROUPINGS = {
    "dense": [(1, 1, 1), (1, 3, 5), (1, 17, 18)],
    "grouped": [(2, 3, 4), (3, 1, 6), (2, 5, 1), (5, 8, 8), (2, 17, 16)],
    "depthwise": [(5, 1, 1), (19, 1, 1), (3, 1, 2), (4, 2, 2)],
}


class Problem:
    """A random convolution with a random epilogue, for both libraries."""

    name = "conv"

    def __init__(self, rng, kind, dtype):
        self.axes = rng.choice([1, 2, 2])
        self.groups, inputs, outputs = rng.choice(GROUPINGS[kind])
        self.activation = rng.choice(list(ACTIVATIONS))

        def each(*choices):
            return [rng.choice(choices) for _ in range(self.axes)]

        sizes, filters = self.draw_windows(each, inputs, outputs)
        x = randn([*rng.choice([[], [1], [3]]), self.groups * inputs, *sizes], dtype)
        weight = randn(filters, dtype, 0.3)
        shape = list(self.plain(x.double(), weight.double()).shape)
        bias = [self.groups * outputs]
        terms = {"bias": bias, "skip": shape, "residual": broadcastable(shape, rng)}
        self.terms = [name for name in terms if rng.random() < 0.5]
        self.values = [x, weight, *(randn(terms[name], dtype) for name in self.terms)]

    def draw_windows(self, each, inputs, outputs):
        """Sets `windows`, and gives the sizes of an image and the shape of the weight."""
        kernel, stride, dilation = each(1, 2, 3, 5), each(1, 1, 2, 3), each(1, 1, 2, 6)
        padding = list(zip(each(0, 0, 1, 2, 7), each(0, 0, 1, 3), strict=True))
        self.windows = {"stride": stride, "padding": padding, "dilation": dilation}
        sizes = [
            max((k - 1) * d + 1 - sum(sides), 1) + more
            for k, d, sides, more in zip(kernel, dilation, padding, each(0, 1, 4, 9), strict=True)
        ]
        return sizes, [self.groups * outputs, inputs, *kernel]

    def plain(self, x, weight, bias=None):
        x = F.pad(x, [side for sides in reversed(self.windows["padding"]) for side in sides])
        convolve = getattr(F, f"conv{self.axes}d")
        return convolve(x, weight, bias, groups=self.groups, **self.windows | {"padding": 0})

    def theirs(self, x, weight, *rest):
        terms = dict(zip(self.terms, rest, strict=True))
        z = self.plain(x, weight, terms.get("bias")) + terms.get("skip", 0)
        return ACTIVATIONS[self.activation](z) + terms.get("residual", 0)

    def ours(self, x, weight, *rest):
        options = self.windows | dict(zip(self.terms, rest, strict=True))
        convolve = getattr(tn, f"{self.name}{self.axes}d")
        return convolve(x, weight, groups=self.groups, activation=self.activation, **options)


class TransposedProblem(Problem):
    """A stride may divide the kernel, or pass it, so that no tap reaches some of the result."""

    name = "conv_transpose"

    def draw_windows(self, each, inputs, outputs):
        kernel, stride, dilation = each(1, 2, 3, 4), each(1, 2, 2, 3), each(1, 1, 1, 2)
        padding = [min(p, (k - 1) // 2) for p, k in zip(each(0, 1), kernel, strict=True)]
        extra = [min(e, s - 1) for e, s in zip(each(0, 1), stride, strict=True)]
        self.windows = {"stride": stride, "padding": padding, "dilation": dilation}
        self.windows["output_padding"] = extra
        return each(1, 4, 15), [self.groups * inputs, outputs, *kernel]

    def plain(self, x, weight, bias=None):
        convolve = getattr(F, f"conv_transpose{self.axes}d")
        return convolve(x, weight, bias, groups=self.groups, **self.windows)


@pytest.mark.parametrize("draw", [Problem, TransposedProblem])
@pytest.mark.parametrize("kind", GROUPINGS)
def test_random_convolutions_and_their_gradients(device, kind, draw):
    rng = random.Random(kind)
    for trial in range(trials(device, 80)):
        problem = draw(rng, kind, rng.choice(floats_on(device)) if trial else "float32")
        check(problem.ours, problem.theirs, problem.values, device, rng)


@pytest.mark.parametrize("draw", [Problem, TransposedProblem])
@pytest.mark.parametrize("kind", GROUPINGS)
def test_second_derivatives(device, kind, draw):
    rng = random.Random(f"twice {kind}")
    for _ in range(trials(device, 30)):
        problem = draw(rng, kind, floats_on(device)[0])
        check_twice(problem.ours, problem.theirs, problem.values, device)


@pytest.mark.parametrize("terms", [["bias"], ["bias", "skip", "residual"]], ids=" ".join)
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (1, 2)])
def test_the_epilogue_of_a_transposed_convolution_of_many_channels(device, kernel, stride, terms):
    """Its phases are one GEMM, or a GEMM each, or some have no taps."""
    x, weight = randn([2, 24, 6, 5]), randn([24, 20, kernel, kernel], scale=0.2)
    shape = F.conv_transpose2d(x, weight, stride=stride).shape

    def ours(x, weight, *rest):
        options = dict(zip(terms, rest, strict=True))
        return tn.conv_transpose2d(x, weight, stride=stride, activation="gelu", **options)

    def theirs(x, weight, bias, skip=0, residual=0):
        return F.gelu(F.conv_transpose2d(x, weight, bias, stride) + skip) + residual

    values = [x, weight, *(randn([20] if name == "bias" else shape) for name in terms)]
    check(ours, theirs, values, device, random.Random(0))


def test_a_sequential_runs_an_activation_in_the_transposed_convolution_before_it():
    layer, x = tn.nn.ConvTranspose2d(24, 20, 3), tn.randn((2, 24, 6, 5))
    model = tn.nn.Sequential(layer, tn.nn.SiLU())
    weight, bias = (as_torch(each.detach()).double() for each in (layer.weight, layer.bias))
    assert_close(model(x), F.silu(F.conv_transpose2d(as_torch(x).double(), weight, bias)))
    with tn.no_grad():
        assert launches(lambda: model(x)) == launches(lambda: layer(x))


def skip_webgpu(device):
    if device == "webgpu":
        pytest.skip("WebGPU has no implicit GEMM and no direct kernel")


def channels_last(x, device):
    moved = tn.from_dlpack(x.permute(0, 2, 3, 1).contiguous(), device=device)
    return tn.permute_dims(moved, (0, 3, 1, 2))


@pytest.mark.parametrize(
    ("channels", "outputs", "kernel", "stride", "padding", "groups"),
    [
        (64, 128, 3, 2, 1, 1),
        (3, 64, 7, 2, 3, 1),
        (64, 64, 4, 2, 1, 1),
        (128, 128, (6, 4), (3, 4), (2, 5), 2),
        (64, 72, 1, 2, 0, 1),
        (72, 72, 3, 1, 1, 72),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_channels_last_layers_in_half_precision(
    device, transposed, channels, outputs, kernel, stride, padding, groups
):
    """These are read in place, with a GPU's widest loads."""
    skip_webgpu(device)
    kernel = kernel if isinstance(kernel, tuple) else (kernel, kernel)
    values = [
        randn([2, outputs, 5, 6] if transposed else [2, channels, 11, 12], "bfloat16"),
        randn([outputs, channels // groups, *kernel], "bfloat16", 0.1),
    ]
    leaves = [channels_last(x, device) for x in values]
    values.append(randn([channels if transposed else outputs], "bfloat16"))
    leaves = [x.requires_grad_() for x in (*leaves, tn.from_dlpack(values[2], device=device))]
    wide = [x.double().requires_grad_() for x in values]
    name = "conv_transpose2d" if transposed else "conv2d"
    found, expected = (
        getattr(f, name)(*inputs, stride, padding, groups=groups)
        for f, inputs in ((tn, leaves), (F, wide))
    )
    assert_close(found, expected)
    seed = randn(expected.shape, "bfloat16")
    gradients = tn.grad(found, leaves, channels_last(seed, device))
    for pair in zip(gradients, torch.autograd.grad(expected, wide, seed.double()), strict=True):
        assert_close(*pair)


def test_gradients_of_a_2x3_kernel_with_unequal_strides_equal_finite_differences(device):
    values = [randn([2, 2, 5, 7]), randn([3, 2, 2, 3]), randn([3])]
    seed = tn.from_dlpack(randn([2, 3, 3, 3]), device=device)

    def loss(*inputs):
        return tn.sum(tn.conv2d(*inputs, stride=(2, 3), padding=1) * seed)

    leaves = [tn.from_dlpack(x, device=device).requires_grad_() for x in values]
    for index, found in enumerate(tn.grad(loss(*leaves), leaves)):
        # The loss is linear in each input, so a step of 1 is exact.
        differences = []
        for step in torch.eye(found.size):
            moved = [x + step.view(x.shape) if i == index else x for i, x in enumerate(values)]
            moved = [tn.from_dlpack(x, device=device) for x in moved]
            differences.append(loss(*moved).item() - loss(*leaves).item())
        assert_close(found, torch.tensor(differences).view(found.shape), factor=10)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2, (1, 0)], ids=str)
def test_padding_is_spelled_as_in_pytorch(device, padding):
    x, weight = randn([2, 3, 8, 9]), randn([4, 3, 2, 4])
    ours = [tn.from_dlpack(each, device=device) for each in (x, weight)]
    options = {"padding": padding, "dilation": (3, 1)}
    assert_close(tn.conv2d(*ours, **options), F.conv2d(x, weight, **options))


def test_same_padding_with_a_stride_rounds_the_size_up():
    x, weight = randn([1, 2, 7, 8]), randn([3, 2, 3, 3])
    found = tn.conv2d(tn.from_dlpack(x), tn.from_dlpack(weight), stride=2, padding="same")
    assert_close(found, F.conv2d(F.pad(x, (0, 1, 1, 1)), weight, stride=2))


@pytest.mark.parametrize(
    ("x", "weight", "groups"),
    [
        ([7, 8, 70, 70], [4, 8, 3, 3], 1),
        ([1, 8, 200, 190], [4, 4, 3, 3], 2),
        ([1, 8, 1, 40_000], [4, 8, 3, 3], 1),
        ([1, 16, 260, 260], [16, 1, 3, 3], 16),
    ],
    ids=["images", "rows", "columns", "depthwise"],
)
def test_a_convolution_of_several_tiles(x, weight, groups):
    values = [randn(x), randn(weight, scale=0.2), randn([x[0], weight[0], *x[2:]])]
    check(
        lambda x, w, skip: tn.conv2d(x, w, None, 1, 1, 1, groups, activation="silu", skip=skip),
        lambda x, w, skip: F.silu(F.conv2d(x, w, None, 1, 1, 1, groups) + skip),
        values,
        "cpu",
        random.Random(0),
    )


def test_3x3_kernels_over_many_channels():
    """With few cores these take Winograd's method, forward and for the gradient of the images."""
    rng = random.Random(5)
    for trial in range(trials("cpu", 4)):
        x = (
            [2, 256, 30, 31]
            if trial == 0
            else [3, rng.choice([256, 262]), *rng.sample(range(16, 20), 2)]
        )
        weight = randn([rng.choice([256, 259]), x[1], 3, 3], scale=0.025)
        sides = [rng.choice([0, 1, 1, 3]) for _ in range(4)]
        shape = [x[0], len(weight), x[2] + sum(sides[2:]) - 2, x[3] + sum(sides[:2]) - 2]
        options = {"padding": [sides[2:], sides[:2]], "activation": "gelu"}
        check(
            lambda x, w, b, s, r, options=options: tn.conv2d(
                x, w, b, skip=s, residual=r, **options
            ),
            lambda x, w, b, s, r, sides=sides: F.gelu(F.conv2d(F.pad(x, sides), w, b) + s) + r,
            [
                randn(x),
                weight,
                randn([len(weight)]),
                randn(shape),
                randn(broadcastable(shape, rng)),
            ],
            "cpu",
            rng,
        )


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, weight = randn([1, 256, 24, 24]), randn([256, 256, 3, 3], scale=0.025)
    x[0, 5, 7, 8] = x[0, 0, 23, 0] = float("nan")
    found = tn.conv2d(tn.from_dlpack(x), tn.from_dlpack(weight), padding=1)
    assert_close(found, F.conv2d(x.double(), weight.double(), padding=1))


def scratch_bytes(work):
    """On two threads, as each has its own."""
    threads = tn.get_num_threads()
    tn.set_num_threads(2)
    tn.reset_stats()
    try:
        result = work()
    finally:
        tn.set_num_threads(threads)
    assert result is not None
    return tn.stats().peak_bytes - tn.stats().live_bytes


@pytest.mark.parametrize(
    ("name", "shape", "filters", "options"),
    [
        ("conv2d", [1, 24, 700, 600], [2, 24, 3, 3], {"dilation": (250, 220), "padding": 240}),
        ("conv2d", [1, 24, 700, 600], [2, 24, 3, 2], {"dilation": (300, 2), "stride": (2, 3)}),
        ("conv2d", [1, 1, 700, 600], [24, 1, 2, 3], {"padding": 1}),
        ("conv_transpose2d", [1, 2, 350, 301], [2, 24, 4, 2], {"stride": 2, "padding": (1, 0)}),
        ("conv_transpose2d", [1, 2, 351, 300], [2, 24, 3, 3], {"stride": (1, 2), "padding": 1}),
        ("conv_transpose1d", [1, 2, 140001], [2, 24, 6], {"stride": 3, "padding": 4}),
    ],
)
def test_scratch_stays_small_for_one_large_row_major_image(name, shape, filters, options):
    x, weight = randn(shape).requires_grad_(), randn(filters, scale=0.2).requires_grad_()
    expected = getattr(F, name)(x.double(), weight.double(), **options)
    grad = randn(expected.shape)
    ours = tn.from_dlpack(x.detach()), tn.from_dlpack(weight.detach()).requires_grad_()
    convolve = functools.partial(getattr(tn, name), *ours, **options)
    assert scratch_bytes(convolve) < 20 << 20
    y = convolve()
    assert_close(y, expected.detach())
    assert scratch_bytes(lambda: y.backward(tn.from_dlpack(grad)) or y) < 20 << 20
    wanted = torch.autograd.grad(expected, weight, grad.double())[0]
    assert (as_torch(ours[1].grad) - wanted).norm() < 1e-5 * wanted.norm()


def test_row_major_weights_that_outnumber_the_patches_are_not_copied(device):
    x, weight = randn([1, 200, 4, 3]), randn([2048, 100, 3, 2], scale=0.04)
    ours = channels_last(x, device), tn.from_dlpack(weight, device=device)
    convolve = functools.partial(tn.conv2d, *ours, padding=1, groups=2)
    assert_close(convolve(), F.conv2d(x.double(), weight.double(), padding=1, groups=2))
    if device == "cpu":
        assert launches(convolve) == 1
    if device != "cuda":  # There the weights are reordered, in place of writing the patches.
        assert scratch_bytes(convolve) < weight.nbytes // 2


@pytest.mark.parametrize("stride", [2**30, 2**31 - 1])
def test_windows_that_lie_further_apart_than_a_kernel_can_count(device, stride):
    """Only the middle one of the three meets the input."""
    skip_webgpu(device)
    x, weight = randn([2, 5, 4]), randn([3, 5, 2])
    leaves = [tn.from_dlpack(each, device=device).requires_grad_() for each in (x, weight)]
    y = tn.conv1d(*leaves, stride=stride, padding=stride)
    assert_close(y, F.pad(F.conv1d(x[..., :2], weight), (1, 1)))
    assert_close(tn.grad(tn.sum(y), leaves[1:])[0], x[..., :2].sum(0).expand(3, 5, 2))


@pytest.mark.parametrize(("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 2), (1, 3, 1)])
def test_a_dense_convolution_is_one_kernel_with_no_patches(device, stride, dilation, groups):
    skip_webgpu(device)
    size = 60 if device == "cpu" else 16
    x, weight = (
        channels_last(randn(shape), device)
        for shape in ([2, 48, size, size], [40, 48 // groups, 5, 5])
    )
    options = (tn.ones(40, device=device), stride, 2, dilation, groups)
    convolve = functools.partial(tn.conv2d, x, weight, *options, activation="gelu")
    assert launches(convolve) == 1
    if device == "cpu":
        assert scratch_bytes(convolve) < 1 << 20


@pytest.mark.parametrize("groups", [1, 2])
def test_scratch_memory_is_bounded(groups):
    x, weight = tn.ones((2, 16, 200, 200)), tn.ones((2, 16 // groups, 7, 7))
    # All the patches would take 250 MB.
    for far in (1, 1 << 20):
        convolve = functools.partial(tn.conv2d, x, weight, None, 1, 3 * far, far, groups)
        assert scratch_bytes(convolve) < 24 << 20


def test_a_1x1_convolution_and_its_epilogue_are_one_kernel_in_either_layout(device):
    x, weight = tn.ones((2, 8, 5, 6), device=device), tn.ones((8, 8, 1, 1), device=device)
    bias = tn.ones(8, device=device)
    for images in (x, tn.conv2d(x, weight)):
        terms = {"activation": "relu", "skip": images, "residual": images}
        assert launches(lambda: tn.conv2d(images, weight, bias, **terms)) == 1  # noqa: B023


def test_a_depthwise_convolution_and_its_epilogue_are_one_kernel(device):
    skip_webgpu(device)
    x = channels_last(randn([2, 8, 9, 9]), device)
    weight, bias = tn.ones((8, 1, 7, 7), device=device), tn.ones(8, device=device)
    assert launches(lambda: tn.conv2d(x, weight, bias, 1, 3, 1, 8, activation="relu", skip=x)) == 1


def test_the_result_has_its_channels_last_in_memory():
    y = tn.conv2d(tn.randn((2, 3, 5, 6)), tn.randn((4, 3, 2, 2)))
    other = tn.randn(y.shape)
    for kept in (y, tn.relu(y), 2 * y + other):
        assert torch.from_dlpack(kept).is_contiguous(memory_format=torch.channels_last)
    assert_close(2 * y + other, 2 * torch.from_dlpack(y) + torch.from_dlpack(other))
    for copy in (tn.contiguous(y), tn.clone(y), y.astype("float64"), other + y):
        assert copy.is_contiguous()


@pytest.mark.parametrize(("outputs", "groups"), [(66, 1), (258, 1), (256, 256), (96, 32)])
def test_the_bits_do_not_depend_on_the_thread_count(outputs, groups):
    shapes = (2, 256, 22, 22), (outputs, 256 // groups, 3, 3), (outputs,)
    leaves = [tn.randn(shape).requires_grad_() for shape in shapes]
    threads, runs = tn.get_num_threads(), []
    try:
        for count in (1, 3):
            tn.set_num_threads(count)
            y = tn.conv2d(*leaves, padding=1, groups=groups, activation="gelu")
            runs.append([each.numpy().tobytes() for each in tn.grad(y, leaves, y.detach())])
    finally:
        tn.set_num_threads(threads)
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("x", "weight", "shape"),
    [
        ([0, 2, 4, 4], [3, 2, 3, 3], (0, 3, 2, 2)),
        ([1, 0, 4, 4], [3, 0, 3, 3], (1, 3, 2, 2)),
        ([1, 2, 4, 4], [0, 2, 3, 3], (1, 0, 2, 2)),
        ([1, 2, 0, 4], [3, 2, 2, 3], (1, 3, 1, 2)),
    ],
)
def test_empty_tensors_give_the_bias_and_zero_gradients(device, x, weight, shape):
    leaves = [tn.ones(each, device=device).requires_grad_() for each in (x, weight)]
    y = tn.conv2d(*leaves, tn.full(weight[0], 5.0, device=device), stride=2, padding=1)
    assert_close(y, torch.full(shape, 5.0))
    for leaf, gradient in zip(leaves, tn.grad(tn.sum(y), leaves), strict=True):
        assert_close(gradient, torch.zeros(leaf.shape))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": tn.ones((4, 5))}, tn.ShapeMismatch, r"must be \[N, C, H, W\]"),
        ({"x": tn.ones((1, 4, 5, 5), dtype="int32")}, tn.DTypeMismatch, "int32"),
        ({"x": tn.ones((1, 4, 5, 2))}, tn.ShapeMismatch, "a window spans 3, but axis 3"),
        ({"weight": tn.ones((6, 3, 3, 3))}, tn.ShapeMismatch, r"\[out_channels, 4, height"),
        ({"weight": tn.ones((6, 4, 0, 3))}, tn.InvalidArgument, "the kernel's size is 0"),
        ({"weight": tn.ones((6, 4, 3, 3), dtype="float16")}, tn.DTypeMismatch, "weight is float16"),
        ({"weight": tn.ones((6, 1, 3, 3)), "groups": 4}, tn.InvalidArgument, "6 output channels"),
        ({"groups": 0}, tn.InvalidArgument, "groups is 0"),
        ({"bias": tn.ones(4)}, tn.ShapeMismatch, r"bias is \[4\]"),
        ({"skip": tn.ones((1, 6, 5, 5))}, tn.BroadcastIncompatible, "skip is"),
        ({"stride": 0}, tn.InvalidArgument, "stride is 0"),
        ({"stride": (1, 1, 1)}, tn.InvalidArgument, "one for each of the two axes"),
        ({"dilation": 1 << 62}, tn.InvalidArgument, "dilation is"),
        ({"padding": -1}, tn.InvalidArgument, "padding is -1"),
        ({"padding": "full"}, tn.InvalidArgument, "padding is 'full'"),
        ({"padding": (1, 1, 1, 1)}, tn.InvalidArgument, "before, after"),
        ({"padding": 1.5}, TypeError, "an integer"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=f"conv2d: .*{message}"):
        tn.conv2d(**{"x": tn.ones((1, 4, 5, 5)), "weight": tn.ones((6, 4, 3, 3)), **options})
