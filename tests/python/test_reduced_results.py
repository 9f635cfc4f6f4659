"""Results of fused functions that are reduced along an axis, against PyTorch in float64."""

import math

import pytest
import torch

import tenfuse as tn
import tenfuse.torch as tt
from reference import assert_close

THEIRS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "logsumexp": torch.logsumexp}
OPS = pytest.mark.parametrize("op", ["sum", "max", "logsumexp"])
AXES = pytest.mark.parametrize("axis", [-1, -2])


def put(x, device):
    return tn.from_dlpack(x.detach(), device=device)


def get(x):
    return torch.from_dlpack(x.detach().to("cpu"))


def assert_near(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    scale = max(float(expected.detach().abs().max()), 1e-3) if expected.numel() else 1
    torch.testing.assert_close(
        get(actual).double(), expected.detach().double(), rtol=0, atol=tolerance * scale
    )


def compare(ours, theirs, inputs, device, tolerance=2e-5):
    """The results, and the gradients of a random mixture of them."""
    mine = [put(x, device).requires_grad_() for x in inputs]
    wide = [x.double().requires_grad_() for x in inputs]
    found, expected = ours(*mine), theirs(*wide)
    weights = [torch.randn(y.shape) for y in expected]
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual, wanted, tolerance)
    total = sum(tn.sum(y * put(w, device)) for y, w in zip(found, weights, strict=True))
    reference = sum((y * w).sum() for y, w in zip(expected, weights, strict=True))
    for actual, wanted in zip(
        tn.grad(total, mine), torch.autograd.grad(reference, wide), strict=True
    ):
        assert_near(actual, wanted, tolerance)
    return found


@OPS
@AXES
def test_a_matmul_reduces_alone_and_beside_a_matrix(op, axis, device):
    reduce = getattr(tn, op)
    for (m, n, k), count in [((3, 5, 2), 1), ((131, 267, 40), 2), ((70, 1100, 24), 1)]:
        inputs = [torch.randn(m, k), torch.randn(k, n) / k**0.5, torch.randn(n)]
        compare(
            lambda a, b, c, count=count: tn.fused_matmul(
                a, b, lambda acc, c: (reduce(acc * c, axis), acc + c)[:count], c
            ),
            lambda a, b, c, count=count: (THEIRS[op](a @ b * c, axis), a @ b + c)[:count],
            inputs,
            device,
        )


@OPS
@AXES
def test_a_map_reduces(op, axis, device):
    for shape in [(4, 3), (300, 520)]:
        compare(
            lambda x, y: tn.fused_map(lambda x, y: (getattr(tn, op)(x * y, axis, True),), x, y),
            lambda x, y: (THEIRS[op](x * y, axis, True),),
            [torch.randn(shape), torch.randn(shape[1])],
            device,
        )


SHAPES = [
    ((2, 3, 4), (4, 5)),
    ((2, 3, 4), (2, 4, 5)),
    ((1, 3, 4), (4, 5)),
    ((3, 1, 4), (4, 1)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((3, 3000), (3000, 40)),
    ((3, 0), (0, 5)),
]


@pytest.mark.parametrize("shape", [(1, 8191), (3, 40000), (2, 70001), (9000, 6)])
def test_a_map_reduces_rows_of_any_length(shape, device):
    def function(x):
        return -x, tn.sum(x * x, axis=-1), tn.max(x, axis=-1), tn.logsumexp(x, axis=-1)

    x = torch.randn(shape)
    wide = x.double()
    expected = -wide, wide.square().sum(-1), wide.amax(-1), wide.logsumexp(-1)
    found = tn.fused_map(function, tn.from_dlpack(x, device=device))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_batches_and_vectors_reduce_along_their_own_last_axes(shapes):
    def results(library, acc):
        return library.logsumexp(acc, -1), library.sum(acc * acc, -2), acc

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    compare(
        lambda a, b: tn.fused_matmul(a, b, lambda acc: results(tn, acc)),
        lambda a, b: results(torch, a @ b),
        inputs,
        "cpu",
        1e-12,
    )
    compare(
        lambda x: tn.fused_map(lambda x: (tn.min(x, -2), tn.max(x, -1)), x),
        lambda x: (x.amin(-2), x.amax(-1)),
        [inputs[0] @ inputs[1]],
        "cpu",
    )


def test_half_precision_reduces_unrounded_to_float32(device):
    a, b = torch.randn(40, 64).bfloat16(), torch.randn(64, 136).bfloat16()

    def ours(a, b):
        return tn.fused_matmul(a, b, lambda acc: (tn.logsumexp(acc, -1), tn.max(acc, -1)))

    def theirs(a, b):
        return (a @ b).logsumexp(-1), (a @ b).amax(-1)

    found = compare(ours, theirs, [a, b], device, 1e-2)
    for actual, expected in zip(found, theirs(a.double(), b.double()), strict=True):
        assert actual.dtype == "float32"
        assert_near(actual, expected, 1e-6)


def test_integers_reduce_exactly(device):
    a = torch.randint(-100, 0, (9, 40), dtype=torch.int8)
    b = torch.randint(1, 100, (40, 70), dtype=torch.int8)
    total, largest = tn.fused_matmul(
        put(a, device), put(b, device), lambda acc: (tn.sum(acc, -1), tn.max(acc, -2))
    )
    product = a.long() @ b.long()
    assert (total.dtype, total.tolist()) == ("int64", product.sum(-1).tolist())
    assert (largest.dtype, largest.tolist()) == ("int32", product.amax(-2).tolist())


@AXES
def test_infinities_and_nan_reduce_as_in_pytorch(axis, device):
    x = torch.randn(5, 300) * 1000
    x[0], x[1, 7], x[2, 290], x[3, :200] = -math.inf, math.inf, math.nan, -math.inf
    x = x if axis == -1 else x.T.contiguous()
    zeros = [tn.zeros(shape, device=device) for shape in ((x.shape[0], 8), (8, x.shape[1]))]

    def reductions(term):
        return tn.logsumexp(term, axis), tn.max(term, axis)

    for found in (
        tn.fused_matmul(*zeros, lambda acc, x: reductions(acc + x), put(x, device)),
        tn.fused_map(reductions, put(x, device)),
        reductions(put(x, device)),
    ):
        torch.testing.assert_close(get(found[0]), x.logsumexp(axis), equal_nan=True)
        torch.testing.assert_close(get(found[1]), x.amax(axis), equal_nan=True)


def test_ties_share_the_gradient_and_a_masked_row_has_none(device):
    x = tn.asarray([[1.0, 3.0, 3.0], [-math.inf] * 3], device=device).requires_grad_()
    largest, lse = tn.fused_map(lambda x: (tn.max(x, -1), tn.logsumexp(x, -1)), x)
    assert tn.grad(largest[0], [x], retain_graph=True)[0].tolist() == [[0, 0.5, 0.5], [0, 0, 0]]
    assert tn.grad(lse, [x], tn.ones_like(lse))[0].tolist()[1] == [0, 0, 0]


def test_an_empty_axis_gives_the_identity():
    a, b = tn.ones((2, 3)), tn.ones((3, 0))
    total, lse = tn.fused_matmul(a, b, lambda acc: (tn.sum(acc, -1), tn.logsumexp(acc, -1)))
    assert (total.tolist(), lse.tolist()) == ([0, 0], [-math.inf] * 2)
    with pytest.raises(tn.InvalidArgument, match=r"fused_matmul: axis -1 of .* is empty"):
        tn.fused_matmul(a, b, lambda acc: tn.max(acc, -1))


def test_a_reduction_alone_makes_no_matrix_even_for_backward():
    a, b = tn.randn((1024, 8), requires_grad=True), tn.randn((8, 1024))
    before = tn.stats().live_bytes
    lse = tn.fused_matmul(a, b, lambda acc: tn.logsumexp(acc, -1))
    assert lse.requires_grad and tn.stats().live_bytes - before < 1024 * 1024


def test_the_bits_do_not_depend_on_the_threads():
    a, b = tn.randn((300, 64), dtype="float64"), tn.randn((64, 3000), dtype="float64")
    before, found = tn.get_num_threads(), []
    try:
        for threads in (1, 3, 7):
            tn.set_num_threads(threads)
            results = tn.fused_matmul(a, b, lambda z: (tn.sum(z, -1), tn.logsumexp(z, -2)))
            found.append([y.tolist() for y in results])
    finally:
        tn.set_num_threads(before)
    assert found[0] == found[1] == found[2]


def test_misuse_is_named():
    x = tn.ones((2, 2))
    with pytest.raises(tn.TraceError, match="reduced value"):
        tn.fused_map(lambda x: x / tn.sum(x, -1, True), x)
    with pytest.raises(tn.TraceError, match="axis=-1"):
        tn.fused_map(lambda x: tn.sum(x, 0), x)
    with pytest.raises(tn.InvalidArgument, match="fused_map: the function reduces axis -2"):
        tn.fused_map(lambda x: tn.sum(x, -2), x[0])


def torch_results(a, b, c):
    def function(acc, c):
        return acc, torch.logsumexp(acc + c, dim=-1), acc.amax(-2, keepdim=True), acc.sum(-1)

    return tt.fused_matmul(a, b, function, c), function(a @ b, c)


def test_pytorch_differentiates_them_twice():
    shapes = (2, 3, 4), (4, 5), (5,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    torch.testing.assert_close(*torch_results(*inputs))
    assert torch.autograd.gradcheck(lambda *x: torch_results(*x)[0], inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: torch_results(*x)[0], inputs, fast_mode=True)


def test_pytorch_compiles_them():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4, 5), (5,))]
    both = torch.compile(torch_results, backend="aot_eager", fullgraph=True)(*inputs)
    torch.testing.assert_close(*both)
    totals = [sum(y.sin().sum() for y in results) for results in both]
    torch.testing.assert_close(*[torch.autograd.grad(y, inputs, retain_graph=True) for y in totals])
