"""With `set_batch_invariant`, a row has the bits that it has alone."""

import functools

import numpy as np
import pytest
import torch

import tenfuse as tn
from reference import as_torch

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.fixture(autouse=True)
def invariant():
    tn.set_batch_invariant(True)
    yield
    tn.set_batch_invariant(False)
    tn.set_allow_int8_activations(False)


@pytest.fixture
def randn(invariant_device):
    return functools.partial(tn.randn, device=invariant_device)


def assert_rows_alike(function, *inputs, counts=(1, 2, 4, 5, 17, 64)):
    """Each input has a row for each of the result's."""
    whole = function(*inputs)
    for count in counts:
        first = (7 * count) % (whole.shape[0] - count + 1)
        part = function(*[x[first : first + count] for x in inputs])
        assert part.tobytes() == whole[first : first + count].tobytes(), count


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize(("n", "k"), [(3, 5), (2, 5000), (70, 1111), (300, 64), (1100, 4100)])
def test_linear_in_both_layouts(n, k, dtype, randn):
    x, weight = randn((150, k)).astype(dtype), (randn((n, k)) * k**-0.5).astype(dtype)
    wide = tn.compute_type(dtype)
    for b in weight.T, weight.T.contiguous():
        assert_rows_alike(lambda x, b=b: tn.gemm(x, b, activation="gelu", out_dtype=wide), x)
    expected = as_torch(x[:1]).double() @ as_torch(weight).double().T
    found = as_torch(tn.gemm(x[:1], weight.T, out_dtype=wide)).double()
    # Tensor cores truncate the sum after each 16 terms.
    truncation = k / 16 * 2**-23 if x.device != "cpu" and dtype in DTYPES[1:] else 0
    torch.testing.assert_close(found, expected, rtol=truncation, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("format", [None, "q4_k", "q6_k"])
def test_a_gated_mlp_of_few_rows_or_many(format, dtype, randn):
    weights = [randn(shape, dtype=dtype) / 32 for shape in [(1280, 768), (1280, 768), (768, 1280)]]
    weights = [tn.quantize(each, format) if format else each for each in weights]
    x = randn((230 if weights[0].device == "cpu" else 3000, 768), dtype=dtype)
    counts = 1, 5, 16, 17, 64, 200
    assert_rows_alike(lambda x: tn.gated_mlp(x, *weights, residual=x), x, counts=counts)
    assert_rows_alike(lambda x: tn.gemm(x, weights[0].T, out_dtype="float32"), x, counts=counts)


def test_a_reduced_result_of_many_matrices(randn):
    x, weight, matrices = (
        randn((70, 64), dtype="bfloat16"),
        randn((64, 301), dtype="bfloat16"),
        randn((4, 70, 301)),
    )
    epilogue = tn.Epilogue(lambda acc, a, b, c, d: tn.sum(acc * a + b * c + d, axis=-1))
    assert_rows_alike(lambda x, *rest: tn.fused_matmul(x, weight, epilogue, *rest), x, *matrices)
    assert_rows_alike(
        lambda x, a: tn.fused_matmul(x, weight, lambda acc, a: tn.sum(acc * a, -1), a),
        x,
        matrices[0],
    )


def test_a_rows_sum_does_not_depend_on_the_layout_of_its_batch(randn):
    x = randn((333, 40)).T
    for function in (
        lambda x: tn.fused_map(lambda v: tn.sum(v * v + v, axis=-1), x),
        lambda x: tn.sum(x, axis=-1),
        lambda x: tn.var(x, axis=-1),
        lambda x: tn.rms_norm(x, 333),
        tn.softmax,
    ):
        assert function(x).tobytes() == function(x.contiguous()).tobytes()


def test_the_loss_in_half_precision(randn):
    x, weight = randn((600, 256), dtype="bfloat16"), randn((5003, 256), dtype="bfloat16") / 8
    targets = tn.randint(0, 5003, (600,), device=x.device)
    assert_rows_alike(
        lambda x, t: tn.linear_cross_entropy(x, weight, t, reduction="none"), x, targets
    )


def test_a_batch_of_tiny_matrices(randn):
    assert_rows_alike(tn.matmul, randn((70, 3, 4)), randn((70, 4, 3)))


@pytest.mark.parametrize("width", [10, 50, 1000, 70_000])
def test_whatever_sums_along_a_row(width, randn):
    x, weight = randn((70, width), dtype="float64"), randn((width, 40))
    single, targets = x.astype("float32"), tn.randint(0, width, (70,), device=x.device)
    hidden = randn((70, 40))
    for function, *inputs in [
        (lambda x: tn.sum(x, axis=-1), x),
        (lambda x: tn.logsumexp(x, axis=-1), x),
        (lambda x: tn.fused_map(lambda v: tn.sum(v * v, axis=-1), x), x),
        (lambda x: tn.vecdot(x, x), single),
        (lambda x: tn.var(tn.reshape(x, (-1, width // 2, 2)), axis=1), single),
        (tn.softmax, single),
        (tn.log_softmax, single),
        (lambda x: tn.rms_norm(x, width), single),
        (lambda x: tn.layer_norm(x, width), single),
        (lambda x, t: tn.cross_entropy(x, t, "none"), single, targets),
        (lambda x, t: tn.linear_cross_entropy(x, weight, t, reduction="none"), hidden, targets),
    ]:
        assert_rows_alike(function, *inputs)
        if width == 1000:
            assert_rows_alike(function, inputs[0].T.contiguous().T, *inputs[1:])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_token_through_quantized_experts(dtype, int8, randn):
    tn.set_allow_int8_activations(int8)
    shapes = {"q4_0": (4, 256, 608), "mxfp4": (4, 256, 608), "q4_k": (4, 40, 256)}
    weights = [tn.quantize(randn(shape) / 16, format) for format, shape in shapes.items()]
    shares, ids = tn.topk(tn.softmax(randn((257, 4))), 3)
    x = randn((257, 608)).astype(dtype)
    assert_rows_alike(lambda x, *routing: tn.moe(x, *weights, *routing), x, ids, shares)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decoded_query_has_the_bits_that_it_has_in_the_prompt(dtype, randn):
    length, padding = 700, 37
    query = randn((1, 4, length, 40)).astype(dtype)
    key, value = randn((2, 1, 2, length, 40)).astype(dtype)
    options = {"is_causal": True, "enable_gqa": True}
    whole = tn.scaled_dot_product_attention(query.requires_grad_(), key, value, **options).detach()
    padded = [tn.pad(x, (0, 0, padding, 5), value=np.nan) for x in (key, value)]
    for position in 0, 9, 40, 127, 128, 333, 699:
        start, count = tn.asarray([[padding], [position + 1]], device=key.device)
        ranges = {"kv_start": start, "kv_length": count}
        one = query.detach()[:, :, position : position + 1]
        alone = tn.fused_attention(one, *padded, enable_gqa=True, **ranges)
        assert alone.tobytes() == whole[:, :, position].tobytes(), position


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("in_forward", [False, True])
def test_a_switch_before_backward_keeps_the_gradient_of_huge_scores(in_forward, dtype, randn):
    query, (key, value) = (
        1e9 * randn((8, 1, 1, 64), dtype=dtype),
        randn((2, 8, 1, 50, 64), dtype=dtype),
    )
    tn.set_batch_invariant(in_forward)
    y = tn.scaled_dot_product_attention(query, key, value.requires_grad_())
    tn.set_batch_invariant(not in_forward)
    scores = as_torch(key).double() @ as_torch(query).double().mT
    expected = (scores == scores.amax(-2, keepdim=True)).expand(value.shape).float()
    found = as_torch(tn.grad(y.sum(), [value])[0]).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_a_query_over_many_keys_beside_a_short_prompt(randn):
    query, (key, value) = randn((2, 2, 1, 16)), randn((2, 2, 1, 19_802, 16))
    alone = tn.fused_attention(query[:1], key[:1], value[:1], enable_gqa=True)
    for other in 9, 10:
        lengths = tn.asarray([19_802, other], device=key.device)
        both = tn.fused_attention(query, key, value, enable_gqa=True, kv_length=lengths)
        assert both[:1].tobytes() == alone.tobytes()


def test_a_device_that_cannot_promise_it_says_so(device):
    x = tn.ones((2, 2), device=device)
    if device != "webgpu":
        assert (x @ x).tolist() == [[2, 2], [2, 2]]
        return
    with pytest.raises(tn.NotImplemented, match=r"gemm.*no batch-invariant"):
        x @ x
