"""`grouped_linear` and `moe`, against loops over the experts in PyTorch's float64."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from reference import as_torch, assert_close, floats_on, randn, strided


def squared_relu(z):
    return z.relu() ** 2 if isinstance(z, torch.Tensor) else tn.relu(z) * tn.relu(z)


ACTIVATIONS = {"none": lambda z: z, "silu": F.silu, "gelu": F.gelu, squared_relu: squared_relu}


def looped_linear(x, weight, offsets, bias=None, activation="none"):
    ends = [0, *offsets.tolist()]
    parts = [
        ACTIVATIONS[activation](
            F.linear(x[begin:end], weight[e], None if bias is None else bias[e])
        )
        for e, (begin, end) in enumerate(itertools.pairwise(ends))
    ]
    return torch.cat([*parts, x.new_zeros(len(x) - ends[-1], weight.shape[1])])


def looped_moe(x, w_gate, w_up, w_down, ids, weights, activation="silu"):
    total = 0
    for e, (gate, up, down) in enumerate(zip(w_gate, w_up, w_down, strict=True)):
        share = (weights * (ids == e)).sum(-1, keepdim=True)
        total = total + share * F.linear(ACTIVATIONS[activation](x @ gate.T) * (x @ up.T), down)
    return total


def widened(values):
    return [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in values]


def with_gradients(grad, function, inputs, seed, **options):
    y = function(*inputs, **options)
    return [y, *grad(y, [x for x in inputs if x.requires_grad], seed)]


def compare(ours, theirs, values, device, rng=None, **options):
    dtype = str(values[0].dtype).removeprefix("torch.")
    wide = widened(values)
    seed = randn(theirs(*wide, **options).shape, dtype)
    expected = with_gradients(torch.autograd.grad, theirs, wide, seed.double(), **options)
    inputs = [strided(x, device, rng) if rng else tn.from_dlpack(x, device=device) for x in values]
    inputs = [x.requires_grad_(tn.is_floating(x.dtype)) for x in inputs]
    seed = tn.from_dlpack(seed, device=device)
    found, again = (with_gradients(tn.grad, ours, inputs, seed, **options) for _ in range(2))
    for actual, repeated, reference in zip(found, again, expected, strict=True):
        assert_close(actual, reference, dtype, 2)
        assert torch.equal(as_torch(actual), as_torch(repeated))


def layer(dtype, sizes, spare, n, k):
    offsets = torch.tensor(sizes).cumsum(0)
    weight = randn([len(sizes), n, k], dtype) / math.sqrt(max(k, 1))
    return [randn([sum(sizes) + spare, k], dtype), weight, offsets]


def mixture(dtype, tokens, experts, top_k, hidden, width):
    shapes = (hidden, width), (hidden, width), (width, hidden)
    scores, ids = torch.randn(*tokens, experts).topk(top_k)
    weights = [randn([experts, *shape], dtype) / math.sqrt(shape[1]) for shape in shapes]
    return [randn([*tokens, width], dtype), *weights, ids, scores.softmax(-1)]


@pytest.mark.parametrize(
    "dtype, n, k, activation",
    [
        ("float32", 40, 24, "none"),
        ("bfloat16", 264, 136, "gelu"),
        ("bfloat16", 512, 256, "none"),
        ("float16", 33, 17, squared_relu),
        ("float64", 5, 7, "silu"),
    ],
)
def test_uneven_groups(dtype, n, k, activation, device):
    if dtype not in floats_on(device) or (device == "webgpu" and n > 500):
        pytest.skip(f"{device} has no {dtype}, or is slow at this size")
    rng = random.Random(n)
    lengths = [0, 0, 1, 7, 16, 65, 130, *([256, 700, 1500] if device == "cuda" else [])]
    for turn in range({"cpu": 4, "cuda": 6, "webgpu": 1}[device]):
        sizes = [rng.choice(lengths) for _ in range(rng.choice([1, 3, 40]) if turn else 5)]
        values = layer(dtype, sizes, rng.choice([0, 24]), n, k)
        values[2] = values[2].int() if turn % 2 else values[2]
        values += [] if activation == "none" else [randn([len(sizes), n], dtype)]
        layouts = rng if turn == 3 else None
        compare(tn.grouped_linear, looped_linear, values, device, layouts, activation=activation)


def test_no_row_sees_another_group_and_rows_of_none_are_zero(device):
    dtype = "bfloat16" if device == "cuda" else "float32"
    x, weight, offsets = layer(dtype, [16, 16, 8], 24, 40, 24)
    seed = randn([64, 40], dtype)
    expected = with_gradients(
        torch.autograd.grad, looped_linear, widened([x, weight, offsets]), seed.double()
    )
    for poisoned in (x, seed):
        poisoned[16:32] = poisoned[40:] = math.nan
    x, weight, offsets, seed = (
        tn.from_dlpack(t, device=device) for t in (x, weight, offsets, seed)
    )
    inputs = [x.requires_grad_(), weight.requires_grad_(), offsets]
    found = [as_torch(t) for t in with_gradients(tn.grad, tn.grouped_linear, inputs, seed)]
    rows = [*range(16), *range(32, 64)]
    for actual, reference, kept in zip(found, expected, (rows, rows, [0, 2]), strict=True):
        assert_close(actual[kept], reference[kept])
    assert not found[0][40:].any() and not found[1][40:].any()


@pytest.mark.parametrize("rows, n, k", [(0, 40, 24), (1, 40, 24), (6, 0, 3), (6, 4, 0)])
def test_empty_and_single_sizes(rows, n, k, device):
    values = [*layer("float32", [0, rows], 0, n, k), randn([2, n])]
    compare(tn.grouped_linear, looped_linear, values, device)


def test_half_of_each_experts_rows_as_a_view(device):
    dtype = "bfloat16" if device == "cuda" else "float32"
    x, both, offsets = layer(dtype, [70, 3, 20], 0, 80, 24)
    compare(
        lambda x, both, offsets: tn.grouped_linear(x, both[:, 40:], offsets),
        lambda x, both, offsets: looped_linear(x, both[:, 40:], offsets),
        [x, both, offsets],
        device,
    )


@pytest.mark.parametrize("ends", [[5, 3, 8], [-1, 3, 8], [2, 3, 9], [2, 2**32 + 3, 8], [2**31 - 1]])
def test_bad_offsets_are_an_error(ends, device):
    x, weight = tn.ones((8, 24), device=device), tn.ones((len(ends), 40, 24), device=device)
    with pytest.raises(tn.IndexOutOfRange, match="grouped_linear: offsets must"):
        as_torch(tn.grouped_linear(x, weight, tn.asarray(ends, device=device)))


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_a_bad_expert_id_is_an_error(bad, device):
    values = mixture("float32", [9], 4, 2, 40, 24)
    values[4][5, 1] = bad
    with pytest.raises(tn.IndexOutOfRange, match="moe: an expert id"):
        as_torch(tn.moe(*[tn.from_dlpack(x, device=device) for x in values]))


def test_shapes_and_dtypes_are_checked():
    x, weight, offsets = map(tn.from_dlpack, layer("float32", [2, 3], 0, 4, 6))
    with pytest.raises(tn.ShapeMismatch, match=r"grouped_linear: x is \[5, 6\]"):
        tn.grouped_linear(x, weight.mT, offsets)
    with pytest.raises(tn.DTypeMismatch, match="offsets"):
        tn.grouped_linear(x, weight, offsets.astype("float32"))
    with pytest.raises(tn.ShapeMismatch, match="bias"):
        tn.grouped_linear(x, weight, offsets, tn.ones(4))
    x, *weights, ids, shares = map(tn.from_dlpack, mixture("float32", [9], 4, 2, 5, 6))
    with pytest.raises(tn.ShapeMismatch, match="expert_ids"):
        tn.moe(x, *weights, ids[1:], shares[1:])
    with pytest.raises(tn.ShapeMismatch, match="w_down"):
        tn.moe(x, *weights[::-1], ids, shares)


@pytest.mark.parametrize(
    "dtype, tokens, experts, top_k, activation",
    [
        ("float32", [2, 19], 5, 2, "silu"),
        ("bfloat16", [300], 16, 4, squared_relu),
        ("float32", [0], 3, 2, "silu"),
        ("float32", [], 3, 1, "silu"),
    ],
)
def test_a_mixture(dtype, tokens, experts, top_k, activation, device):
    if device == "webgpu" and dtype != "float32":
        pytest.skip("a software adapter is slow to compile a second dtype")
    values = mixture(dtype, tokens, experts, top_k, 40, 24)
    compare(tn.moe, looped_moe, values, device, activation=activation)


CALLS = {
    "grouped_linear": (
        looped_linear,
        lambda: [*layer("float64", [2, 0, 3], 1, 3, 2), randn([3, 3], "float64")],
    ),
    "moe": (looped_moe, lambda: mixture("float64", [4], 3, 2, 3, 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(name):
    def penalty(function, grad):
        def run(*inputs):
            leaves = [x for x in inputs if x.requires_grad]
            y = function(*inputs, activation="silu")
            return sum((g * g).sum() for g in grad((y * y).sum(), leaves, create_graph=True))

        return run

    looped, make = CALLS[name]
    values = [x.detach() for x in widened(make())]
    ours, theirs = penalty(getattr(tn, name), tn.grad), penalty(looped, torch.autograd.grad)
    compare(ours, theirs, values, "cpu")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_under_pytorchs_autograd(name, compiled, torch_device):
    looped, make = CALLS[name]
    inputs = widened([x.to(torch_device) for x in make()])
    ours = getattr(tt, name)
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    seed = torch.randn_like(looped(*inputs))
    found, expected = (
        with_gradients(torch.autograd.grad, f, inputs, seed, activation="silu")
        for f in (ours, looped)
    )
    torch.testing.assert_close(found, expected)


def test_a_captured_mixture_follows_new_ids(cuda):
    values = [x.cuda() for x in mixture("bfloat16", [300], 16, 4, 40, 24)]
    tt.moe(*values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tt.moe(*values)
    values[4].copy_(torch.randint(3, values[4].shape))
    graph.replay()
    assert_close(y, looped_moe(*widened(values)), factor=2)


def test_the_launches_do_not_grow_with_the_experts(device):
    def launches(experts):
        values = [
            tn.from_dlpack(x, device=device) for x in mixture("float32", [9], experts, 2, 40, 24)
        ]
        before = tn.stats().launches
        tn.moe(*values)
        return tn.stats().launches - before

    assert launches(2) == launches(50)
