"""With `set_batch_invariant`, a row has the bits that it has alone."""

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


def assert_rows_alike(function, *inputs, counts=(1, 2, 4, 5, 17, 64)):
    """Each input has a row for each of the result's."""
    whole = function(*inputs)
    for count in counts:
        first = (7 * count) % (whole.shape[0] - count + 1)
        part = function(*[x[first : first + count] for x in inputs])
        assert part.tobytes() == whole[first : first + count].tobytes(), count


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize(("n", "k"), [(3, 5), (2, 5000), (70, 1111), (300, 64), (1100, 4100)])
def test_linear_in_both_layouts(n, k, dtype):
    x, weight = tn.randn((150, k)).astype(dtype), (tn.randn((n, k)) * k**-0.5).astype(dtype)
    wide = tn.compute_type(dtype)
    for b in weight.T, weight.T.contiguous():
        assert_rows_alike(lambda x, b=b: tn.gemm(x, b, activation="gelu", out_dtype=wide), x)
    expected = as_torch(x[:1]).double() @ as_torch(weight).double().T
    found = as_torch(tn.gemm(x[:1], weight.T, out_dtype=wide)).double()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_batch_of_tiny_matrices():
    assert_rows_alike(tn.matmul, tn.randn((70, 3, 4)), tn.randn((70, 4, 3)))


@pytest.mark.parametrize("width", [10, 50, 1000, 70_000])
def test_whatever_sums_along_a_row(width):
    x, weight = tn.randn((70, width), dtype="float64"), tn.randn((width, 40))
    single, targets = x.astype("float32"), tn.randint(0, width, (70,))
    hidden = tn.randn((70, 40))
    for function, *inputs in [
        (lambda x: tn.sum(x, axis=-1), x),
        (lambda x: tn.logsumexp(x, axis=-1), x),
        (lambda x: tn.fused_map(lambda v: tn.sum(v * v, axis=-1), x), x),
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
def test_a_token_through_quantized_experts(dtype, int8):
    tn.set_allow_int8_activations(int8)
    shapes = {"q4_0": (4, 256, 608), "mxfp4": (4, 256, 608), "q4_k": (4, 40, 256)}
    weights = [tn.quantize(tn.randn(shape) / 16, format) for format, shape in shapes.items()]
    shares, ids = tn.topk(tn.softmax(tn.randn((257, 4))), 3)
    x = tn.randn((257, 608)).astype(dtype)
    assert_rows_alike(lambda x, *routing: tn.moe(x, *weights, *routing), x, ids, shares)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decoded_query_has_the_bits_that_it_has_in_the_prompt(dtype):
    length, padding = 700, 37
    query = tn.randn((1, 4, length, 40)).astype(dtype)
    key, value = tn.randn((2, 1, 2, length, 40)).astype(dtype)
    options = {"is_causal": True, "enable_gqa": True}
    whole = tn.scaled_dot_product_attention(query.requires_grad_(), key, value, **options).detach()
    padded = [tn.pad(x, (0, 0, padding, 5), value=np.nan) for x in (key, value)]
    for position in 0, 9, 40, 127, 128, 333, 699:
        ranges = {"kv_start": tn.asarray([padding]), "kv_length": tn.asarray([position + 1])}
        one = query.detach()[:, :, position : position + 1]
        alone = tn.fused_attention(one, *padded, enable_gqa=True, **ranges)
        assert alone.tobytes() == whole[:, :, position].tobytes(), position


@pytest.mark.parametrize("in_forward", [False, True])
def test_a_switch_before_backward_keeps_the_gradient_of_huge_scores(in_forward):
    query, (key, value) = 1e9 * tn.randn((8, 1, 1, 64)), tn.randn((2, 8, 1, 50, 64))
    tn.set_batch_invariant(in_forward)
    y = tn.scaled_dot_product_attention(query, key, value.requires_grad_())
    tn.set_batch_invariant(not in_forward)
    scores = key.numpy() @ query.numpy().swapaxes(-1, -2)
    expected = np.broadcast_to(scores == scores.max(-2, keepdims=True), value.shape)
    np.testing.assert_allclose(tn.grad(y.sum(), [value])[0].numpy(), expected, atol=1e-6)


def test_a_query_over_many_keys_beside_a_short_prompt():
    query, (key, value) = tn.randn((2, 2, 1, 16)), tn.randn((2, 2, 1, 19_802, 16))
    alone = tn.fused_attention(query[:1], key[:1], value[:1], enable_gqa=True)
    for other in 9, 10:
        lengths = tn.asarray([19_802, other])
        both = tn.fused_attention(query, key, value, enable_gqa=True, kv_length=lengths)
        assert both[:1].tobytes() == alone.tobytes()


def test_a_device_that_cannot_promise_it_says_so(device):
    x = tn.ones((2, 2), device=device)
    if device == "cpu":
        assert (x @ x).tolist() == [[2, 2], [2, 2]]
        return
    with pytest.raises(tn.NotImplemented, match=r"gemm.*no batch-invariant"):
        x @ x
