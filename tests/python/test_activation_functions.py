"""A function wherever an activation is taken."""

import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from reference import as_torch, assert_close, check, check_twice, launches, randn, widened

# Each is valid for PyTorch's tensors too. Backward reads another kind of value of each.
FUNCTIONS = {
    "squared_relu": lambda z: F.relu(z) ** 2,
    "quick_gelu": lambda z: z * torch.sigmoid(1.702 * z),
    "its_output": lambda z: torch.exp(0.25 * z),
    "its_sign": lambda z: (0.5 * z).masked_fill(z < 0, 0.25),
    "straight_through": lambda z: z + (torch.sin(3 * z) - z).detach(),
    "widening": lambda z: F.silu(z.float()),
}
X, W1, B1, W2, B2, Y = (2, 3, 8), (12, 8), (12,), (8, 12), (8,), (2, 3, 12)
IMAGES, CHANNELS = (2, 4, 5, 6), (4,)


def calls(f, library=tn):
    """Ours, PyTorch's, and the shapes."""
    return {
        "linear": (
            lambda x, w, b, r: library.linear(x, w, b, f, r),
            lambda x, w, b, r: f(F.linear(x, w, b)) + r,
            [X, W1, B1, Y],
        ),
        "mlp": (
            lambda *a: library.mlp(*a, f),
            lambda x, w1, b1, w2, b2: F.linear(f(F.linear(x, w1, b1)), w2, b2),
            [X, W1, B1, W2, B2],
        ),
        "gated_mlp": (
            lambda x, *w: library.gated_mlp(x, *w, f, x),
            lambda x, gate, up, down: (f(x @ gate.T) * (x @ up.T)) @ down.T + x,
            [X, W1, W1, W2],
        ),
        "gemm": (
            lambda a, b, c: tn.gemm(a, b, alpha=0.5, beta=2, c=c, activation=f),
            lambda a, b, c: f(0.5 * a @ b + 2 * c),
            [X, W2, Y],
        ),
        "conv2d": (
            lambda x, w, b, r: tn.conv2d(x, w, b, padding=1, activation=f, residual=r),
            lambda x, w, b, r: f(F.conv2d(x, w, b, padding=1)) + r,
            [IMAGES, (4, 4, 3, 3), CHANNELS, IMAGES],
        ),
        "depthwise": (
            lambda x, w: tn.conv2d(x, w, padding=2, groups=4, activation=f),
            lambda x, w: f(F.conv2d(x, w, padding=2, groups=4)),
            [IMAGES, (4, 1, 5, 5)],
        ),
        "batch_norm": (
            lambda x, w, b, s: tn.batch_norm(x, None, None, w, b, True, activation=f, skip=s),
            lambda x, w, b, s: f(F.batch_norm(x, None, None, w, b, True) + s),
            [IMAGES, CHANNELS, CHANNELS, IMAGES],
        ),
    }


def values_of(shapes, dtype="float32"):
    return [randn(shape, dtype, 0.4) for shape in shapes]


@pytest.mark.parametrize("call", calls(None))
def test_values_and_gradients(call, device):
    for name in list(FUNCTIONS)[:-1] if device == "cpu" else ["straight_through"]:
        ours, theirs, shapes = calls(FUNCTIONS[name])[call]
        check(ours, theirs, values_of(shapes), device, random.Random(0))


@pytest.mark.parametrize("call", ["linear", "mlp", "gated_mlp"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_under_pytorch(call, dtype):
    for name, f in FUNCTIONS.items():
        ours = calls(f, tt)[call][0]
        _, theirs, shapes = calls(F.silu if name == "widening" else f)[call]
        inputs = [x.requires_grad_() for x in values_of(shapes, dtype)]
        wide = [widened(x) for x in inputs]
        found, expected = ours(*inputs), theirs(*wide)
        assert found.dtype == inputs[0].dtype
        assert_close(found, expected)
        gradients = torch.autograd.grad(found.sum(), inputs)
        for each, wanted in zip(gradients, torch.autograd.grad(expected.sum(), wide), strict=True):
            assert_close(each, wanted)


@pytest.mark.parametrize("call", ["linear", "mlp", "gated_mlp", "batch_norm"])
def test_second_derivatives_stop_at_detach(call):
    ours, theirs, shapes = calls(lambda z: torch.tanh(z) * (0.5 + z.detach()))[call]
    check_twice(ours, theirs, values_of(shapes, "float64"), "cpu")


def test_winograds_route_takes_numbers_too():
    x, w = randn((2, 128, 16, 16)), randn((128, 128, 3, 3), scale=0.03)
    f = FUNCTIONS["quick_gelu"]
    found = tn.conv2d(tn.from_dlpack(x), tn.from_dlpack(w), padding=1, activation=f)
    assert_close(found, f(F.conv2d(x.double(), w.double(), padding=1)))


def test_a_gate_with_no_slope_still_trains_the_other_weights():
    ours, theirs, shapes = calls(lambda z: z > 0)["gated_mlp"]
    values = values_of(shapes)
    mine, wide = [tn.from_dlpack(x).requires_grad_() for x in values], list(map(widened, values))
    ours(*mine).sum().backward()
    theirs(*wide).sum().backward()
    assert mine[1].grad is None
    for index in (0, 2, 3):
        assert_close(mine[index].grad, wide[index].grad)


def test_it_is_one_kernel_whose_numbers_stay_fresh():
    x, w = tn.randn(X), tn.randn(W1)
    z = as_torch(x) @ as_torch(w).T
    for slope in (0.1, 0.3):
        layer = tn.nn.Linear(8, 12, False, activation=lambda z, s=slope: tn.leaky_relu(z, s))
        layer.load_state_dict({"weight": w})
        assert launches(lambda layer=layer: layer(x)) == 1
        assert_close(layer(x), F.leaky_relu(z, slope))
    assert_close(tn.linear(x, w, None, tn.Epilogue(lambda z: -z)), -z)
    assert_close(tn.nn.Activate(lambda z: z * z)(x), as_torch(x) ** 2)


def test_a_detached_result_has_no_gradient():
    x = tn.randn(4).requires_grad_()
    assert not tn.fused_map(lambda z: z.detach(), x).requires_grad
    assert "detach(acc)" in repr(tn.Epilogue(lambda z: z * z.detach()))


@pytest.mark.parametrize("library", [tn, tt], ids=["tenfuse", "torch"])
def test_master_weights_take_a_half_precision_input(library):
    ours, theirs, shapes = calls(F.silu, library)["gated_mlp"]
    values = [randn(X, "bfloat16"), *values_of(shapes[1:])]
    wide = list(map(widened, values))
    mine = [(tn.from_dlpack(x) if library is tn else x).requires_grad_() for x in values]
    found, expected = ours(*mine), theirs(*wide)
    assert found.dtype == mine[0].dtype
    found.sum().backward()
    expected.sum().backward()
    for leaf, reference in zip(mine, wide, strict=True):
        assert leaf.grad.dtype == leaf.dtype
        assert_close(leaf.grad, reference.grad, "bfloat16")


def test_what_is_no_function_of_one_element():
    x, w = tn.randn(X), tn.randn(W1)
    with pytest.raises(TypeError, match=r"^linear: expected a name or a function"):
        tn.linear(x, w, None, 3)
    with pytest.raises(tn.InvalidArgument, match=r"^linear: an activation takes one value"):
        tn.linear(x, w, None, lambda z: (z, z))
    with pytest.raises(tn.InvalidArgument, match="cannot reduce"):
        tn.linear(x, w, None, lambda z: tn.sum(z, axis=-1))
    with pytest.raises(tn.TraceError, match="one parameter per operand"):
        tn.linear(x, w, None, lambda z, other: z)
    with pytest.raises(tn.DTypeMismatch, match=r"^linear: a function"):
        tn.linear(x.astype("int32"), w.astype("int32"), None, lambda z: z)
