"""`rotary_embedding`, against its definition in PyTorch."""

import functools
import random

import pytest
import torch

import tenfuse as tn
import tenfuse.torch as tt
from reference import assert_close, check, check_twice, floats_on, launches, randn, trials


def plain(x, cos, sin, rotary_dim=None, interleaved=False):
    turned = x.shape[-1] if rotary_dim is None else rotary_dim
    head, rest = x[..., :turned], x[..., turned:]

    def members(y):
        if y.shape[-1] < turned:
            return y, y
        return (y[..., 0::2], y[..., 1::2]) if interleaved else y.chunk(2, -1)

    (a, b), cos, sin = members(head), members(cos), members(sin)
    pairs = [a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]]
    pairs = torch.stack(pairs, -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


def both(**options):
    return functools.partial(tn.rotary_embedding, **options), functools.partial(plain, **options)


@pytest.mark.parametrize("interleaved", [False, True])
def test_values_and_gradients_for_any_strides(interleaved, device):
    rng = random.Random(interleaved)
    for _ in range(trials(device, 16)):
        dtype = rng.choice(floats_on(device))
        shape = [rng.choice([1, 2, 5]) for _ in range(rng.randint(1, 3))] + [rng.choice([4, 18])]
        rotary_dim = rng.choice([None, 2, 4])
        leading = [rng.choice([1, size]) for size in shape[:-2]] if rng.random() < 0.5 else []
        angles = [*leading, shape[-2], (rotary_dim or shape[-1]) // rng.choice([1, 2])]
        wide = rng.choice([dtype, "float32"])
        values = [randn(shape, dtype), randn(angles, wide), randn(angles, wide)]
        found = check(*both(rotary_dim=rotary_dim, interleaved=interleaved), values, device, rng)
        assert found.dtype == dtype


@pytest.mark.parametrize("entries", [2, 4])
def test_second_derivatives(entries):
    values = [randn(shape, "float64") for shape in [(2, 3, 7), (3, entries), (3, entries)]]
    check_twice(*both(rotary_dim=4), values, "cpu")


def test_heads_of_a_projection_take_one_kernel_each_way(device):
    projected = tn.randn((2, 5, 3 * 8), device=device).requires_grad_()
    cos, sin = tn.randn((2, 5, 4), device=device)
    heads = tn.transpose(tn.reshape(projected, (2, 5, 3, 8)), 1, 2)
    seed, found = tn.randn(heads.shape, device=device), []
    assert launches(lambda: found.append(tn.rotary_embedding(heads, cos, sin))) == 1
    assert found[0].strides == heads.strides
    assert launches(lambda: tn.grad(found[0], [projected], seed)) == 1


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty(shape):
    angles = tn.zeros((shape[1], shape[2] // 2))
    assert tn.rotary_embedding(tn.zeros(shape), angles, angles).shape == shape


@pytest.mark.parametrize(
    ("x", "cos", "options", "error"),
    [
        ((8,), (1, 4), {}, tn.ShapeMismatch),
        ((2, 2, 2, 8), (2, 2, 4), {}, tn.ShapeMismatch),  # Batches would be taken for heads.
        ((2, 3, 8), (3, 6), {}, tn.ShapeMismatch),
        ((2, 3, 8), (1, 4), {}, tn.ShapeMismatch),
        ((1, 3, 8), (2, 3, 4), {}, tn.ShapeMismatch),
        ((3, 7), (3, 3), {}, tn.InvalidArgument),
        ((3, 8), (3, 5), {"rotary_dim": 10}, tn.InvalidArgument),
        ((3, 8), (3, 1), {"rotary_dim": -2}, tn.InvalidArgument),
    ],
)
def test_bad_shapes(x, cos, options, error):
    with pytest.raises(error, match=r"^rotary_embedding: "):
        tn.rotary_embedding(tn.zeros(x), tn.zeros(cos), tn.zeros(cos), **options)


def test_bad_dtypes_and_unequal_tables():
    x, cos = tn.zeros((3, 8)), tn.zeros((3, 4))
    with pytest.raises(tn.DTypeMismatch, match=r"^rotary_embedding: "):
        tn.rotary_embedding(x.astype("int32"), cos, cos)
    with pytest.raises(tn.ShapeMismatch, match=r"^rotary_embedding: sin"):
        tn.rotary_embedding(x, cos, cos[:1])


def test_under_pytorch_the_input_is_not_kept_and_its_layout_is(torch_device):
    x = torch.randn(2, 5, 3, 8, device=torch_device, requires_grad=True)
    cos, sin = torch.randn(2, 5, 4, device=torch_device)
    heads = (x * 1).transpose(1, 2)
    y = tt.rotary_embedding(heads, cos, sin)
    assert y.stride() == heads.stride()
    assert all(each.data_ptr() != heads.data_ptr() for each in y.grad_fn.saved_tensors)
    seed = torch.randn(y.shape, device=torch_device)
    (found,) = torch.autograd.grad(y, heads, seed)
    assert found.stride() == heads.stride()
    assert_close(found, torch.autograd.grad(plain(heads, cos, sin), heads, seed)[0])
