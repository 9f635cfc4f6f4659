"""Every op's values and gradients against PyTorch's, over random shapes, strides and dtypes."""

import functools
import operator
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
    floats_on,
    name_of,
    randn,
    random_shape,
    strided,
    trials,
    widened,
)

UNARY = {
    **{op: getattr(torch, op) for op in ("negative", "abs", "sign", "exp", "sin", "cos", "erf")},
    **{op: getattr(torch, op) for op in ("log", "sqrt")},
    **{op: function for op, function in ACTIVATIONS.items() if op != "none"},
}
BINARY = {
    **{op: getattr(torch, op) for op in ("add", "subtract", "multiply", "divide", "pow")},
    **{op: getattr(torch, op) for op in ("maximum", "minimum", "not_equal", "less", "less_equal")},
    **{op: getattr(torch, op) for op in ("greater", "greater_equal")},
    "equal": torch.eq,
}
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
ALL_BUT_FLOAT8 = [dtype.value for dtype in tn.DType if not dtype.startswith("float8")]


@pytest.fixture
def cases(request, device):
    """A seeded generator of its own and a floating dtype, for each trial."""

    def each(count=12):
        for trial in range(trials(device, count)):
            rng = random.Random(f"{request.node.name} {trial}")
            yield rng, rng.choice(floats_on(device))

    return each


@pytest.mark.parametrize("op", UNARY)
def test_unary(op, device, cases):
    for rng, dtype in cases():
        x = randn(random_shape(rng, smallest=0), dtype)
        x = x.abs() + 0.25 if op in ("log", "sqrt") else x
        assert check(getattr(tn, op), UNARY[op], [x], device, rng).dtype == dtype


@pytest.mark.parametrize("op", BINARY)
def test_binary(op, device, cases):
    for rng, dtype in cases():
        shape = random_shape(rng, smallest=0)
        a, b = (randn(broadcastable(shape, rng), dtype) for _ in range(2))
        if op in ("pow", "divide"):
            a, b = a.abs() + 0.5, b.abs() + 0.5
        check(getattr(tn, op), BINARY[op], [a, b], device, rng)


@pytest.mark.parametrize("op", ["add", "mul", "truediv", "lt"])
def test_dtypes_promote_as_in_pytorch(op):
    rng, apply = random.Random(0), getattr(operator, op)
    tensors = [
        torch.randint(1, 4, shape).to(getattr(torch, dtype))
        for dtype in ALL_BUT_FLOAT8
        for shape in ((), (3,))
    ]
    for a in tensors:
        for b in (*tensors, 2, 2.5, True):
            theirs = apply(a, b)
            ours = apply(strided(a, "cpu", rng), tn.asarray(b) if torch.is_tensor(b) else b)
            # int8 with uint8 gives int16 there, which tenfuse lacks.
            theirs = theirs.int() if theirs.dtype == torch.int16 else theirs
            assert ours.dtype == name_of(theirs.dtype), (a, b)
            torch.testing.assert_close(as_torch(ours), theirs)


def test_where_and_clip(device, cases):
    for rng, dtype in cases():
        shape = random_shape(rng)
        mask = randn(shape) > 0
        a, b = (randn(broadcastable(shape, rng), dtype) for _ in range(2))
        check(tn.where, torch.where, [mask, a, b], device, rng)
        # PyTorch's versions differ on the gradient at a bound, so no value lies on one.
        x, low, high = randn(shape, dtype), -a.abs() - 0.1, b.abs() + 0.1
        x[(x == low) | (x == high)] = 0
        check(tn.clip, torch.clip, [x, low, high], device, rng)


@pytest.mark.parametrize("bounds", [(0, None), (None, 0), (0, 1), (None, None)])
def test_clip_gives_the_gradient_at_a_bound_to_x(bounds):
    x = tn.asarray([-1.0, 0, 1, 2], requires_grad=True)
    low, high = (default if b is None else b for b, default in zip(bounds, (-9, 9), strict=True))
    (gradient,) = tn.grad(tn.sum(tn.clip(x, *bounds)), x)
    assert gradient.tolist() == [float(low <= value <= high) for value in x.tolist()]


def test_astype(device, cases):
    for rng, dtype in cases(24):
        x = randn(random_shape(rng), dtype, scale=20).abs().clamp(max=100)
        target = rng.choice([d for d in tn.DType if (d, device) != ("float64", "webgpu")])
        converted = as_torch(tn.astype(strided(x, device, rng), target))
        assert torch.equal(converted.double(), x.to(getattr(torch, target)).double())


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reduction(op, device, cases):
    for rng, dtype in cases():
        shape = random_shape(rng, ranks=(1, 4))
        axes = rng.sample(range(-len(shape), 0), rng.randint(1, len(shape)))
        keepdims = rng.random() < 0.5
        ours = functools.partial(getattr(tn, op), axis=axes, keepdims=keepdims)
        theirs = functools.partial(REDUCTIONS[op], dim=axes, keepdim=keepdims)
        check(ours, theirs, [randn(shape, dtype)], device, rng)


def along(function, axis):
    return lambda x, *rest: function(x, axis, *rest)


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "argmax"])
def test_op_along_an_axis(op, device, cases):
    for rng, dtype in cases():
        shape = random_shape(rng, ranks=(1, 4))
        axis = rng.randrange(-len(shape), len(shape))
        ours, theirs = along(getattr(tn, op), axis), along(getattr(torch, op), axis)
        check(ours, theirs, [randn(shape, dtype)], device, rng)


def test_softmax_bwd(device, cases):
    for rng, dtype in cases():
        shape = random_shape(rng, ranks=(1, 3))
        values = [randn(shape, dtype), randn(shape, dtype).softmax(-1)]
        check(tn.softmax_bwd, lambda g, y: y * (g - (g * y).sum(-1, True)), values, device, rng)


def test_index_select_and_index_add(device, cases):
    for rng, dtype in cases():
        shape = random_shape(rng, ranks=(1, 3))
        axis = rng.randrange(len(shape))
        x, index = randn(shape, dtype), torch.randint(shape[axis], (rng.randint(1, 9),))
        source = randn(x.index_select(axis, index).shape, dtype)
        for op, values in (("index_select", [x, index]), ("index_add", [x, index, source])):
            check(
                along(getattr(tn, op), axis), along(getattr(torch, op), axis), values, device, rng
            )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction, device, cases):
    for rng, dtype in cases(6):
        shape = random_shape(rng, ranks=(2, 3))
        values = [randn(shape, dtype), torch.randint(shape[1], (shape[0], *shape[2:]))]
        ours, theirs = (functools.partial(m.cross_entropy, reduction=reduction) for m in (tn, F))
        check(ours, theirs, values, device, rng)


VIEWS = {
    "reshape": (lambda x: tn.reshape(x, (-1, x.shape[0])), lambda x: x.reshape(-1, x.shape[0])),
    "permute_dims": (lambda x: tn.permute_dims(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1)),
    "transpose": (lambda x: tn.transpose(x, 0, -1), lambda x: x.transpose(0, -1)),
    "matrix_transpose": (tn.matrix_transpose, lambda x: x.mT),
    "slice": (lambda x: tn.slice(x, 1, None, None, -2), lambda x: x.flip(1)[:, ::2]),
    "select": (lambda x: tn.select(x, 2, -1), lambda x: x[:, :, -1]),
    "broadcast_to": (lambda x: tn.broadcast_to(x, (2, *x.shape)), lambda x: x.expand(2, *x.shape)),
    "squeeze": (lambda x: tn.squeeze(tn.expand_dims(x, 1), 1), lambda x: x),
    "contiguous": (tn.contiguous, torch.clone),
    "clone": (tn.clone, torch.clone),
}


@pytest.mark.parametrize("op", VIEWS)
def test_view(op, device, cases):
    for rng, dtype in cases(4):
        check(*VIEWS[op], [randn(random_shape(rng, ranks=(3, 3)), dtype)], device, rng)


def gemm_operands(rng, dtype, batch=None):
    m, n, k = (rng.choice([1, 2, 7, 16, 33, 70]) for _ in range(3))
    batch = random_shape(rng, ranks=(0, 2)) if batch is None else batch
    a = randn([*broadcastable(batch, rng), m, k], dtype)
    b = randn([*broadcastable(batch, rng), k, n], dtype, scale=k**-0.5)
    return a, b, randn([n], dtype), randn((a.float() @ b.float()).shape, dtype)


def test_matmul_and_its_transposed_forms(device, cases):
    for rng, dtype in cases():
        a, b, _, _ = gemm_operands(rng, dtype)
        check(tn.matmul_bt, lambda a, b: a @ b.mT, [a, b.mT], device, rng)
        check(tn.matmul_at, lambda a, b: a.mT @ b, [a.mT, b], device, rng)
        a = a.reshape(-1, a.shape[-1])[0] if rng.random() < 0.3 else a
        b = b.mT.reshape(-1, b.shape[-2])[0] if rng.random() < 0.3 else b
        check(operator.matmul, operator.matmul, [a, b], device, rng)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_large_layer_of_odd_sizes(dtype, cuda):
    """Large enough that each of its three GEMMs copies its operands to aligned memory."""
    values = [randn([1001, 999], dtype), randn([1003, 999], dtype, 0.03), randn([1003], dtype)]
    ours = functools.partial(tn.linear, activation="gelu")
    check(ours, lambda *inputs: F.gelu(F.linear(*inputs)), values, cuda, random.Random(0))


def test_matmul_with_bias_and_residual(device, cases):
    for rng, dtype in cases():
        values = gemm_operands(rng, dtype)
        check(tn.matmul_bias, lambda a, b, bias: a @ b + bias, values[:3], device, rng)
        check(tn.matmul_bias_residual, lambda a, b, bias, r: a @ b + bias + r, values, device, rng)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gemms_with_an_activation(activation, device, cases):
    act = ACTIVATIONS[activation]
    forms = [
        (
            lambda a, b, bias, r: tn.matmul_bias_activation(a, b, bias, activation) * r,
            lambda a, b, bias, r: act(a @ b + bias) * r,
        ),
        (
            lambda a, b, bias, r: tn.linear(a, b.mT, bias, activation, r),
            lambda a, b, bias, r: act(a @ b + bias) + r,
        ),
        (
            lambda a, b, bias, c: tn.gemm(
                a, b, alpha=2, beta=-0.5, c=c, bias=bias, activation=activation
            ),
            lambda a, b, bias, c: act(2 * a @ b - 0.5 * c + bias),
        ),
    ]
    for rng, dtype in cases():
        check(*rng.choice(forms), gemm_operands(rng, dtype, batch=[]), device, rng)


def test_matmul_bias_activation_bwd(device, cases):
    for rng, dtype in cases():
        *values, grad = gemm_operands(rng, dtype)
        wide = [widened(x) for x in values]
        expected = torch.autograd.grad(F.silu(wide[0] @ wide[1] + wide[2]), wide, grad.double())
        inputs = [strided(x, device, rng) for x in (grad, *values)]
        for found, wanted in zip(
            tn.matmul_bias_activation_bwd(*inputs, "silu"), expected, strict=True
        ):
            assert_close(found, wanted)


@pytest.mark.parametrize("recompute", [False, True])
def test_mlp_and_gated_mlp(recompute, device, cases):
    for rng, dtype in cases(6):
        x, w1, b1, _ = gemm_operands(rng, dtype, batch=[])
        x, w1, scale = x / 2, w1.mT, len(b1) ** -0.5
        w2, b2 = randn(w1.mT.shape, dtype, scale), randn(x.shape[-1:], dtype)
        check(
            lambda x, *rest: tn.mlp(x, *rest, "gelu", x, recompute),
            lambda x, w1, b1, w2, b2: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2) + x,
            [x, w1, b1, w2, b2],
            device,
            rng,
        )
        check(
            functools.partial(tn.gated_mlp, recompute=recompute),
            lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T,
            [x, w1, w1.flip(0), w2],
            device,
            rng,
        )


def test_gemm_writes_into_out_and_widens_integers(device):
    a = torch.randint(-128, 128, (5, 40), dtype=torch.int8)
    out = tn.zeros((5, 5), dtype="int32", device=device)
    tn.gemm(tn.asarray(a, device=device), tn.asarray(a.T, device=device), out=out)
    assert out.tolist() == (a.long() @ a.T.long()).tolist()


def test_the_scalar_table_is_pytorchs():
    x = torch.tensor(0.75, dtype=torch.float64)
    for op, function in UNARY.items():
        assert tn.scalar_op.eval(op, 0.75) == pytest.approx(function(x).item(), rel=1e-14)
    for op, function in BINARY.items():
        assert tn.scalar_op.eval(op, 0.75, 1.5) == pytest.approx(float(function(x, 2 * x)))
    assert tn.scalar_op.combine("max", tn.scalar_op.identity("max"), -3) == -3


def test_creation(device):
    made = {
        "zeros": (tn.zeros((2, 1), device=device), [[0], [0]], "float32"),
        "ones": (tn.ones(2, dtype=tn.int8, device=device), [1, 1], "int8"),
        "full": (tn.full((), True, device=device), True, "bool"),
        "arange": (tn.arange(3, device=device), [0, 1, 2], "int64"),
        "steps": (tn.arange(1, 0, -0.5, device=device), [1, 0.5], "float32"),
        "full_like": (tn.full_like(tn.empty(1, device=device), 7), [7], "float32"),
    }
    for x, values, dtype in made.values():
        assert (x.tolist(), x.dtype, x.device.type) == (values, dtype, device)


def test_random_tensors_follow_their_seed_and_distribution(device):
    first = tn.randn(4000, generator=tn.Generator(5), device=device).numpy()
    tn.manual_seed(5)
    assert (tn.randn(4000, device=device).numpy() == first).all()
    assert abs(first.mean()) < 0.06 and abs(first.std() - 1) < 0.06
    assert abs(tn.rand(4000, device=device).numpy().mean() - 0.5) < 0.02
    assert sorted(tn.randperm(50, device=device).tolist()) == list(range(50))
