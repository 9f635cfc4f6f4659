"""Norms, embeddings, dropout and attention, against PyTorch."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tenfuse as tn
from reference import (
    as_torch,
    assert_close,
    broadcastable,
    check,
    check_twice,
    floats_on,
    launches,
    randn,
    random_shape,
    trials,
)


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture(autouse=True)
def plain_attention():
    """PyTorch's only kind that can be differentiated twice."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def with_shape(norm, shape):
    return lambda x, *parameters: norm(x, shape, *parameters, eps=1e-3)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms(name, device, rng):
    for _ in range(trials(device, 30)):
        dtype = rng.choice(floats_on(device))
        shape = [*random_shape(rng, (0, 1)), rng.choice([5, 32, 67])]
        count = rng.randint(0, 2 if name == "layer_norm" else 1)
        x = randn([*random_shape(rng, (0, 2), smallest=0), *shape], dtype, 3)
        values = [x, *(randn(shape, dtype) for _ in range(count))]
        check(*(with_shape(getattr(m, name), shape) for m in (tn, F)), values, device, rng)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "count"),
    [
        ("rms_norm", "bfloat16", (3, 7, 576), 1),
        ("rms_norm", "float32", (1, 128), 0),
        ("layer_norm", "float32", (19, 260), 2),
        ("layer_norm", "float16", (2, 4, 2048), 2),
    ],
)
def test_norms_of_wide_rows_on_a_residual_stream(name, dtype, shape, count, device):
    values = [randn(shape, dtype) + 1, *(randn(shape[-1:], dtype) for _ in range(count))]
    ours = [tn.from_dlpack(x, device=device).requires_grad_() for x in values]
    theirs = [x.double().requires_grad_() for x in values]
    seed = randn(shape, dtype)
    y = getattr(tn, name)(ours[0], shape[-1:], *ours[1:], eps=1e-5) + ours[0]
    expected = getattr(F, name)(theirs[0], shape[-1:], *theirs[1:], eps=1e-5) + theirs[0]
    found = tn.grad(y, ours, tn.from_dlpack(seed, device=device))
    for each, wanted in zip(
        found, torch.autograd.grad(expected, theirs, seed.double()), strict=True
    ):
        assert_close(each, wanted)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms_have_second_derivatives(name, device):
    values = [randn([3, 7]), randn([7]), randn([7])][: 3 if name == "layer_norm" else 2]
    check_twice(*(with_shape(getattr(m, name), [7]) for m in (tn, F)), values, device)


def test_a_half_is_normalised_with_float32_parameters(device, rng):
    values = [randn([4, 40], "bfloat16"), randn([40]), randn([40])]
    y = check(*(with_shape(m.layer_norm, [40]) for m in (tn, F)), values, device, rng)
    assert y.dtype == tn.bfloat16


def test_the_default_eps_is_pytorchs(device):
    x = randn([2, 9], scale=1e-3)
    for name in ("layer_norm", "rms_norm"):
        assert_close(
            getattr(tn, name)(tn.from_dlpack(x, device=device), 9), getattr(F, name)(x, [9])
        )


def test_layer_norm_loses_nothing_to_a_large_mean():
    x = randn([4, 768]) + 1e6
    assert_close(
        tn.layer_norm(tn.from_dlpack(x, device="cpu"), 768), F.layer_norm(x.double(), [768])
    )


def test_embedding(device, rng):
    for _ in range(trials(device, 30)):
        rows, dtype = rng.choice([1, 3, 50]), rng.choice(floats_on(device))
        indices = torch.randint(rows, random_shape(rng, (0, 3), smallest=0))
        padding = rng.choice([None, 0, -1])
        values = [indices.to(rng.choice([torch.int64, torch.int32])), randn([rows, 19], dtype)]
        ours, theirs = (lambda i, w, m=m, p=padding: m.embedding(i, w, p) for m in (tn, F))
        check(ours, theirs, values, device, rng)


def test_the_padding_row_has_no_gradient_of_any_order(device):
    indices = torch.tensor([0, 2, 2, 1, 0])
    ours = partial(tn.embedding, tn.from_dlpack(indices, device=device), padding_idx=2)
    check_twice(ours, partial(F.embedding, indices, padding_idx=2), [randn([4, 3])], device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_embeddings_backward_makes_one_table(dtype, device):
    table = tn.zeros((50257, 64), dtype=dtype, device=device, requires_grad=True)
    total = tn.sum(tn.embedding(tn.asarray([5, 50256, 5], device=device), table))
    tn.reset_stats()
    before = tn.stats().live_bytes
    total.backward()
    assert tn.stats().peak_bytes - before < 1.25 * table.size * tn.itemsize(dtype)
    assert as_torch(table.grad).sum(1)[[5, 6, 50256]].tolist() == [128, 0, 64]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tied_table_has_one_gradient_in_memory(dtype, device, rng):
    def tied(m):
        return lambda indices, table: m.linear(m.embedding(indices, table), table)

    for width in (5, 6):
        check(tied(tn), tied(F), [torch.tensor([4, 1, 4]), randn([7, width], dtype)], device, rng)
    table = tn.ones((4000, 256), dtype=dtype, device=device, requires_grad=True)
    total = tn.sum(tied(tn)(tn.asarray([7], device=device), table))
    tn.reset_stats()
    before = tn.stats().live_bytes
    total.backward()
    assert tn.stats().peak_bytes - before < 1.9 * table.size * tn.itemsize(dtype)


def test_an_embedding_never_adds_into_a_gradient_that_is_shared(device):
    table, other = (tn.zeros((2, 2), device=device, requires_grad=True) for _ in range(2))
    rows, seed = tn.embedding(tn.asarray([0, 0], device=device), table), tn.ones_like(table)
    for shared in (lambda y: y, lambda y: y * 1.5 / 1.5):
        found = tn.grad(shared(rows + table + other), [table, other], seed, retain_graph=True)
        assert [each.tolist() for each in found] == [[[3, 3], [1, 1]], seed.tolist()]
        assert seed.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("p", [0, 0.1, 0.75, 1])
def test_dropout_follows_rand_both_ways(p, device, rng):
    for dtype in floats_on(device) if device == "cpu" else ["float32"]:
        keep = as_torch(tn.rand((37, 50), generator=tn.Generator(3))) >= p
        assert keep.double().mean() == pytest.approx(1 - p, abs=0.04)
        gain = 1 / (1 - p) if p < 1 else 0
        check(
            lambda x: tn.dropout(x, p, generator=tn.Generator(3)),
            lambda x, keep=keep, gain=gain: x * keep * gain,
            [randn([37, 50], dtype)],
            device,
            rng,
        )


def test_dropout_keeps_no_mask_and_is_off_outside_training(device):
    x = tn.ones((256, 256), device=device, requires_grad=True)
    before = tn.stats().live_bytes
    y = tn.dropout(x, 0.5)
    assert tn.stats().live_bytes - before < y.size * 4 + 1024
    assert launches(lambda: tn.dropout(x, 0.5, training=False)) == 0


def test_each_replay_of_a_captured_dropout_draws_anew(device):
    x, y = tn.ones(200, device=device), tn.zeros(200, device=device)
    eager, captured = tn.Generator(5), tn.Generator(5)
    expected = [as_torch(tn.dropout(x, generator=eager)) for _ in range(3)]
    assert not torch.equal(expected[0], expected[1])
    graph = tn.capture(lambda: tn.assign(y, tn.dropout(x, generator=captured)), device)
    for each in expected:
        assert torch.equal(as_torch(y), each)
        graph.replay()


def attention_pair(**options):
    causal = options.pop("is_causal", False)

    def ours(*tensors):
        return tn.scaled_dot_product_attention(*tensors, is_causal=causal, **options)

    def theirs(query, key, value, mask=None):
        if not causal:
            return F.scaled_dot_product_attention(query, key, value, mask, **options)
        # PyTorch takes no mask beside is_causal.
        future = ~torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        bias = torch.zeros(future.shape, dtype=query.dtype).masked_fill(future, -math.inf)
        if mask is not None:
            bias = bias + mask if mask.is_floating_point() else bias.where(mask, -math.inf)
        return F.scaled_dot_product_attention(query, key, value, bias, **options)

    return ours, theirs


@pytest.mark.parametrize("mask", [None, "bool", "additive"])
def test_attention(mask, device, rng):
    for _ in range(trials(device, 40)):
        dtype = rng.choice(floats_on(device))
        batch, heads, group = random_shape(rng, (0, 1)), rng.choice([1, 2]), rng.choice([1, 3])
        queries, keys, width = rng.choice([1, 4, 19]), rng.choice([1, 7, 70]), rng.choice([3, 16])
        shared = [*broadcastable(batch, rng), heads, keys]
        values = [
            randn([*batch, heads * group, queries, width], dtype),
            randn([*shared, width], dtype),
            randn([*shared, 5], dtype),
        ]
        shape = broadcastable([*batch, heads * group, queries, keys], rng)
        if mask:
            values.append(randn(shape) > -0.5 if mask == "bool" else randn(shape, dtype))
        pair = attention_pair(
            is_causal=rng.random() < 0.5, scale=rng.choice([None, 0.3]), enable_gqa=group > 1
        )
        check(*pair, values, device, rng)


@pytest.mark.parametrize("queries, keys", [(0, 3), (3, 0)])
def test_attention_of_nothing(queries, keys, device):
    leaves = [tn.ones((2, n, 4), device=device, requires_grad=True) for n in (queries, keys, keys)]
    y = tn.scaled_dot_product_attention(*leaves, is_causal=True)
    assert_close(y, torch.zeros(2, queries, 4))
    for leaf, gradient in zip(leaves, tn.grad(tn.sum(y), leaves), strict=True):
        assert_close(gradient, torch.zeros(leaf.shape))


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_query_gives_zeros_and_finite_gradients(additive, device, rng):
    mask = torch.tensor([[True, False, True], [False, False, False]])
    if additive:
        mask = torch.zeros(2, 3).where(mask, -math.inf)
    values = [randn([2, 4]), randn([3, 4]), randn([3, 4]), mask]
    y = as_torch(check(*attention_pair(), values, device, rng))
    assert y[1].tolist() == [0] * 4 and y[0].abs().min() > 0
    _, theirs = attention_pair()
    ours = partial(tn.scaled_dot_product_attention, attn_mask=tn.from_dlpack(mask, device=device))
    check_twice(ours, partial(theirs, mask=mask.double() if additive else mask), values[:3], device)


@pytest.mark.parametrize("shape", [(), (1,), (6, 19, 1)])
def test_a_mask_that_is_the_same_for_all_keys_has_no_gradient(shape, device):
    values = [randn([17, 6, rows, 16], "bfloat16") for rows in (19, 7, 7)]
    mask = tn.ones(shape, dtype="bfloat16", device=device, requires_grad=True)
    y = tn.scaled_dot_product_attention(*(tn.from_dlpack(x, device=device) for x in values), mask)
    assert torch.equal(as_torch(tn.grad(y.sum(), [mask])[0]), torch.zeros(shape).bfloat16())


def test_grouped_causal_attention_has_second_derivatives(device):
    values = [randn([4, 3, 5]), randn([2, 6, 5]), randn([2, 6, 2]), randn([3, 6])]
    check_twice(*attention_pair(is_causal=True, enable_gqa=True), values, device)


def test_attention_drops_weights_as_dropout_does(device, rng):
    keep = as_torch(tn.rand((2, 5, 9), generator=tn.Generator(1))) >= 0.25

    def ours(*tensors):
        return tn.scaled_dot_product_attention(*tensors, dropout_p=0.25, generator=tn.Generator(1))

    def theirs(query, key, value):
        return (torch.softmax(query @ key.mT / 2, -1) * keep / 0.75) @ value

    values = [randn([2, 5, 4]), randn([2, 9, 4]), randn([2, 9, 3])]
    check(ours, theirs, values, device, rng)
    check_twice(ours, theirs, values, device)


def test_scores_beyond_a_halfs_range_and_precision_are_right(device):
    query = torch.tensor([[300.0, 1.0]], dtype=torch.float16)
    key = torch.tensor([[300.0, 0.0], [300.0, 1.0]], dtype=torch.float16)
    value = torch.eye(2, dtype=torch.float16)
    y = tn.scaled_dot_product_attention(
        *(tn.from_dlpack(x, device=device) for x in (query, key, value)), scale=1
    )
    assert_close(y, torch.tensor([[0.0, 1.0]]).softmax(-1))


def test_a_huge_finite_mask_keeps_the_gradients_right(device):
    values = [randn([2, 4]), randn([3, 4]), randn([3, 4])]
    lowest = torch.finfo(torch.float32).min
    mask = torch.tensor([[0, lowest, 0], [lowest, lowest, lowest]])
    leaves = [tn.from_dlpack(x, device=device).requires_grad_() for x in values]
    y = tn.scaled_dot_product_attention(*leaves, tn.from_dlpack(mask, device=device))
    expected = F.scaled_dot_product_attention(*(x.requires_grad_() for x in values), mask)
    wanted = torch.autograd.grad(expected.sum(), values)
    for found, each in zip([y, *tn.grad(tn.sum(y), leaves)], [expected, *wanted], strict=True):
        assert_close(found, each)


def test_attention_keeps_no_weights_and_its_heads_join_without_a_copy(device):
    heads = tn.transpose(tn.ones((2, 256, 3, 8), device=device, requires_grad=True), 1, 2)
    before = tn.stats().live_bytes
    y = tn.scaled_dot_product_attention(heads, heads, heads, is_causal=True, dropout_p=0.1)
    assert tn.stats().live_bytes - before < 2 * y.size * 4
    assert launches(lambda: tn.reshape(tn.transpose(y, 1, 2), (2, 256, 24))) == 0


def test_grouped_heads_share_their_keys_without_a_copy():
    # Far larger than a GEMM's scratch memory, which goes by the size of the caches.
    query, key = tn.ones((8, 1, 256)), tn.ones((1, 2, 16384, 256))
    tn.reset_stats()
    before = tn.stats().live_bytes
    tn.scaled_dot_product_attention(query, key, key, enable_gqa=True)
    assert tn.stats().peak_bytes - before < key.size * 4


def test_bad_arguments_are_named(device):
    x, table = tn.ones((2, 3, 4), device=device), tn.ones((5, 4), device=device)
    ids = tn.asarray([0, 5], device=device)
    attend = tn.scaled_dot_product_attention
    for error, words, call in [
        (tn.ShapeMismatch, "layer_norm: .*normalized_shape", lambda: tn.layer_norm(x, 3)),
        (tn.ShapeMismatch, "layer_norm: .*normalized_shape", lambda: tn.layer_norm(x, ())),
        (tn.ShapeMismatch, "layer_norm: bias", lambda: tn.layer_norm(x, 4, None, table)),
        (tn.InvalidArgument, "rms_norm: eps", lambda: tn.rms_norm(x, 4, eps=-1)),
        (tn.DTypeMismatch, "rms_norm: .*int64", lambda: tn.rms_norm(ids, 2)),
        (tn.IndexOutOfRange, "embedding: .*5", lambda: tn.embedding(ids, table).numpy()),
        (tn.InvalidArgument, "embedding: padding_idx", lambda: tn.embedding(ids, table, 5)),
        (tn.DTypeMismatch, "embedding: indices", lambda: tn.embedding(table, table)),
        (tn.ShapeMismatch, "embedding: weight", lambda: tn.embedding(ids, x)),
        (tn.InvalidArgument, "dropout: p is 1.5", lambda: tn.dropout(x, 1.5)),
        (tn.InvalidArgument, "dropout: p is nan", lambda: tn.dropout(x, math.nan)),
        (tn.ShapeMismatch, "attention: .*S, V", lambda: attend(x, table, x)),
        (tn.ShapeMismatch, "attention: .*heads", lambda: attend(x[:1], x, x, enable_gqa=True)),
        (tn.DTypeMismatch, "attention: attn_mask", lambda: attend(x, x, x, ids)),
        (tn.BroadcastIncompatible, "attention: attn_mask", lambda: attend(x, x, x, table)),
        (tn.DTypeMismatch, "attention: key", lambda: attend(x, x.astype("float16"), x)),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("LayerNorm", [(3, 4)]),
        ("LayerNorm", [4, 0.1, True, False]),
        ("LayerNorm", [4, 0.1, False]),
        ("RMSNorm", [4]),
        ("RMSNorm", [4, 0.1, False]),
    ],
)
def test_norm_modules_start_and_load_as_pytorchs(name, arguments, device):
    ours, theirs = (
        getattr(tn.nn, name)(*arguments, device=device),
        getattr(torch.nn, name)(*arguments),
    )
    x = randn([2, 3, 4])
    assert_close(ours(tn.from_dlpack(x, device=device)), theirs(x))
    theirs.load_state_dict({key: randn(value.shape) for key, value in theirs.state_dict().items()})
    ours.load_state_dict({key: tn.from_dlpack(value) for key, value in theirs.state_dict().items()})
    assert_close(ours(tn.from_dlpack(x, device=device)), theirs(x))
    assert len(ours.parameters()) == len(list(theirs.parameters()))


def test_the_embedding_module(device):
    layer = tn.nn.Embedding(400, 8, padding_idx=-1, device=device)
    table, ids = as_torch(layer.weight), torch.tensor([[399, 2]])
    assert table.std() == pytest.approx(1, abs=0.05) and not table[-1].any()
    tn.sum(layer(tn.from_dlpack(ids, device=device))).backward()
    assert as_torch(layer.weight.grad).nonzero()[:, 0].tolist() == [2] * 8
    frozen = tn.nn.Embedding.from_pretrained(layer.weight)
    assert [each.requires_grad for each in frozen.parameters()] == [False]
    assert_close(frozen(tn.from_dlpack(ids, device=device)), table[ids])
    with pytest.raises(tn.InvalidArgument, match="Embedding: padding_idx"):
        tn.nn.Embedding(4, 2, padding_idx=4)


def test_the_dropout_module_follows_the_mode():
    model, x = tn.nn.Sequential(tn.nn.Dropout(0.5)), tn.ones(100)
    assert set(model(x).tolist()) == {0, 2}
    assert set(model.eval()(x).tolist()) == {1}
