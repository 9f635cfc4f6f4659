"""What every backend's attention must compute, against PyTorch's float64.

On CUDA each dtype, width and function compiles kernels, so a test has one of each, and many sizes.
"""

import math
import random
from functools import partial

import pytest
import torch

import tenfuse as tn
from attention_reference import (
    assert_near,
    attention,
    causal,
    compare,
    compare_fused,
    operands,
)
from conftest import FULL, SEED
from reference import as_torch, assert_close, floats_on, randn

EDGES = [1, 2, 17, 63, 64, 65, 127, 128, 129, 200, 257]
LONG = [255, 256, 384, 513, 777, 1024, 1300]
HEADS = [(1, 1), (2, 2), (3, 1), (4, 2)]


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.fixture
def device(device, request):
    """A software driver compiles a case's kernels for seconds, so the seed picks two cases."""
    if device == "webgpu" and not FULL and "(software)" in tn.describe(device):
        cases = [
            item
            for item in request.session.items
            if item.path == request.path and device in item.name
        ]
        if request.node not in random.Random(SEED or 0).sample(cases, min(2, len(cases))):
            pytest.skip("slow on a software driver: set TENFUSE_TEST_FULL=1")
    return device


def sizes(device, rng, on_cpu=3):
    """Random (batch, heads, groups, queries, keys). The first has several blocks each way."""
    yield 2, 2, 1, rng.randint(130, 200), rng.randint(257, 300)
    count = {"cpu": on_cpu, "cuda": 8, "webgpu": 1}[device] * (4 if FULL else 1)
    lengths = EDGES + LONG if device == "cuda" else EDGES
    for _ in range(count - 1):
        queries = rng.choice(lengths)
        keys = queries if rng.random() < 0.3 else rng.choice(lengths)
        yield rng.choice([1, 2]), *rng.choice(HEADS), queries, keys


def need(device, dtype):
    if dtype not in floats_on(device):
        pytest.skip(f"{device} has no {dtype}")


def usual(device):
    """The dtype and width at which the device is most used."""
    return ("bfloat16", 64) if device == "cuda" else ("float32", 16)


def on(device, *values):
    return [tn.from_dlpack(x, device=device) for x in values]


def with_gradients(call, values, seed, device):
    leaves = [x.requires_grad_() for x in on(device, *values)]
    y = call(*leaves)
    return [as_torch(x) for x in (y, *tn.grad(y, leaves, *on(device, seed)))]


def expected_gradients(values, seed, *functions, **options):
    wide = [x.detach().double().requires_grad_() for x in values]
    y = attention(*wide, *functions, **options)[0]
    return [y.detach(), *torch.autograd.grad(y, wide, seed.double())]


WIDTHS = [
    *(("bfloat16", width, width) for width in (16, 20, 64, 80, 96, 128, 256)),
    *(("bfloat16", 192, 128), ("float16", 64, 64), ("float16", 128, 128), ("float16", 32, 72)),
    *(("float32", 20, 7), ("float32", 64, 64), ("float32", 128, 128), ("float32", 256, 80)),
    *(("float32", 300, 16), ("float64", 16, 5)),
]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype, width, value_width", WIDTHS)
def test_plain_attention(dtype, width, value_width, is_causal, device, rng):
    need(device, dtype)
    for size in sizes(device, rng, on_cpu=2):
        scale = rng.choice([None, 0.07])
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}

        def ours(*tensors, options=options):
            return (tn.scaled_dot_product_attention(*tensors, **options),)

        def theirs(*tensors, scale=scale):
            return attention(*tensors, None, causal if is_causal else None, scale=scale)[:1]

        values = operands(dtype, *size, width, value_width)
        compare(ours, theirs, values, device, rng)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("dtype, width", [("bfloat16", 64), ("bfloat16", 128), ("float32", 32)])
def test_a_tensor_as_the_mask(dtype, width, additive, device, rng):
    for batch, heads, groups, queries, keys in sizes(device, rng, on_cpu=4):
        shape = [*(rng.choice([1, size]) for size in (batch, heads, queries)), keys]
        # Whole blocks that are empty, full and cut.
        coarse = torch.rand([*shape[:2], 11, 11]).repeat_interleave(128, 2)[:, :, : shape[2]]
        coarse = coarse.repeat_interleave(128, 3)[..., :keys]
        mask = (coarse > 0.65) | ((coarse > 0.3) & (torch.rand(shape) < 0.5))
        if additive:
            mask = randn(shape, dtype).masked_fill(~mask, -math.inf)
        is_causal = rng.random() < 0.5

        def ours(*tensors, is_causal=is_causal):
            return (tn.scaled_dot_product_attention(*tensors, 0, is_causal, enable_gqa=True),)

        def theirs(query, key, value, mask, is_causal=is_causal):
            bias = mask if additive else torch.where(mask, 0, -math.inf)
            add = lambda score, *indices: score + bias  # noqa: E731
            return attention(query, key, value, add, causal if is_causal else None)[:1]

        values = operands(dtype, batch, heads, groups, queries, keys, width)
        compare(ours, theirs, [*values, mask], device, rng)


def documents(length):
    return (torch.rand(length) < 0.01).cumsum(0).int()


def t5_bias(m, table):
    def score_mod(score, b, h, q, k):
        far = 8 + m.floor(m.log2(m.clip(abs(q - k), 8, None) + 0.5) * 1.7)
        bucket = m.where(abs(q - k) < 8, abs(q - k), m.clip(far, None, 23))
        return score + table[h, bucket.astype("int64") if m is tn else bucket.long()]

    return score_mod, None


# Each has the functions for a library and tables, and the tables for (batch, heads, L, S).
FUNCTIONS = {
    "window": (lambda m: (None, lambda b, h, q, k: (q >= k) & (q - k < 150)), lambda *_: []),
    "dilated": (
        lambda m: (None, lambda b, h, q, k: (abs(q - k) <= 140) & ((q - k) % (h + 2) == 0)),
        lambda *_: [],
    ),
    "alibi": (
        lambda m: (lambda s, b, h, q, k: s + (k - q) * m.exp2(-4.0 - h), causal),
        lambda *_: [],
    ),
    "soft cap": (
        lambda m: (lambda s, *_: 2 * m.tanh(s / 2), lambda b, h, q, k: q - k < 130),
        lambda *_: [],
    ),
    "documents": (
        lambda m, ids: (None, lambda b, h, q, k: (ids[q] == ids[k]) & (k <= q)),
        lambda b, h, q, k: [documents(max(q, k))],
    ),
    "prefix": (
        lambda m, prefix: (None, lambda b, h, q, k: (k < prefix[b]) | (q >= k)),
        lambda b, h, q, k: [torch.randint(0, k + 1, (b,))],
    ),
    "relative bias": (
        lambda m, table: (lambda s, b, h, q, k: s + table[h, q - k], causal),
        lambda b, h, q, k: [randn([h, q + k])],
    ),
    "buckets": (t5_bias, lambda b, h, q, k: [randn([h, 24])]),
    "gates": (
        lambda m, gain, rows, columns: (
            lambda s, b, h, q, k: s * m.sigmoid(gain[h] + rows[b, q]) + columns[k // 3],
            None,
        ),
        lambda b, h, q, k: [randn([h]), randn([b, q]), randn([k])],
    ),
    "graph": (
        lambda m, table, hops: (
            lambda s, b, h, q, k: s + table[h, hops[b, q, k]],
            lambda b, h, q, k: hops[b, q, k] != 3,
        ),
        lambda b, h, q, k: [randn([h, 5]), torch.randint(0, 5, (b, q, k), dtype=torch.int32)],
    ),
    "minus infinity": (
        lambda m: (lambda s, b, h, q, k: m.where(k + 5 < q, s, -math.inf), None),
        lambda *_: [],
    ),
    "no score": (lambda m: (lambda s, b, h, q, k: (k % 4) * 0.5, None), lambda *_: []),
}


@pytest.mark.parametrize(
    "name, dtype, width",
    [
        *((name, None, None) for name in FUNCTIONS),
        ("soft cap", "bfloat16", 128),
        ("documents", "bfloat16", 128),
        ("relative bias", "float16", 80),
        ("gates", "float32", 64),
        ("window", "float32", 64),
        ("gates", "float64", 8),
    ],
)
def test_score_and_mask_functions(name, dtype, width, device, rng):
    need(device, dtype or "float32")
    dtype, width = (dtype, width) if dtype else usual(device)
    make, tables = FUNCTIONS[name]
    for size in sizes(device, rng):
        extra = tables(*size[:2], *size[3:])
        extra = [x.double() if dtype == "float64" and x.is_floating_point() else x for x in extra]
        values = [*operands(dtype, *size, width), *extra]
        # A table's gradient sums terms that nearly cancel, so its error grows with their number.
        rows = size[0] * size[1] * size[3]
        factor = max(4, math.sqrt(rows) / 5) if any(x.is_floating_point() for x in extra) else 1
        compare_fused(make, values, device, rng, blocks=rng.random() < 0.5, factor=factor)


@pytest.mark.parametrize("mask_mod", [causal, lambda b, h, q, k: k + 70 < q])
def test_the_log_sum_exp_has_a_gradient(mask_mod, device, rng):
    dtype, width = usual(device)
    for size in sizes(device, rng):
        values = operands(dtype, *size, width)
        compare_fused(lambda m: (None, mask_mod), values, device, rng, lse=True)


@pytest.mark.parametrize("scale", [0, -0.2])
def test_a_scale_need_not_be_positive(scale, device, rng):
    dtype, width = usual(device)
    values = operands(dtype, 1, 2, 2, 70, 150, width)
    compare_fused(lambda m: (None, causal), values, device, rng, scale=scale)


def random_ranges(batch, keys, queries, rng):
    """Some of the three, of either dtype. A sequence's last query is near its last key."""
    start = torch.tensor([rng.choice([0, rng.randrange(keys)]) for _ in range(batch)])
    start *= (has_start := rng.random() < 0.5)
    length = torch.tensor(
        [rng.choice([0, *[rng.randint(1, keys - s)] * 5]) for s in start.tolist()]
    )
    ranges = {"kv_length": length} if rng.random() < 0.8 else {}
    ranges |= {"kv_start": start} if has_start else {}
    ranges["q_offset"] = start + length - queries + rng.choice([0, 0, -3])
    return {name: x.int() if rng.random() < 0.5 else x for name, x in ranges.items()}


@pytest.mark.parametrize("name", ["plain", "causal", "window", "alibi"])
def test_ranges_of_keys_and_offsets_of_queries(name, device, rng):
    dtype, width = usual(device)
    simple = {"plain": lambda m: (None, None), "causal": lambda m: (None, causal)}
    make = simple.get(name) or FUNCTIONS[name][0]
    for batch, heads, groups, queries, keys in sizes(device, rng, on_cpu=6):
        ranges = random_ranges(batch, keys, queries, rng)
        values = operands(dtype, batch, heads, groups, queries, keys, width)
        compare_fused(make, values, device, rng, blocks=rng.random() < 0.5, **ranges)


@pytest.mark.parametrize(
    "dtype, width, name",
    [
        ("bfloat16", 128, "causal"),
        ("bfloat16", 64, "soft cap"),
        ("float16", 80, "causal"),
        ("float32", 64, "causal"),
        ("float32", 20, "window"),
    ],
)
def test_decoding_reads_only_the_filled_keys(dtype, width, name, device, rng):
    make = FUNCTIONS[name][0] if name in FUNCTIONS else lambda m: (None, causal)
    for _ in range({"cpu": 4, "cuda": 12, "webgpu": 1}[device]):
        batch, (heads, groups) = rng.choice([1, 3]), rng.choice([*HEADS, (16, 2)])
        queries = rng.choice([1, 1, 2, 5])
        keys = rng.choice([70, 600, 1100, *([4096, 9000] if device == "cuda" else [])])
        query, key, value = operands(dtype, batch, heads, groups, queries, keys, width)
        ranges = random_ranges(batch, keys, queries, rng)
        wide = [x.double() for x in (query, key, value)]
        expected = attention(*wide, *make(torch), **ranges)
        place = torch.arange(keys) - ranges.get("kv_start", torch.zeros(batch))[:, None]
        unfilled = (place < 0) | (place >= ranges.get("kv_length", torch.tensor([keys]))[:, None])
        cache = [x.masked_fill(unfilled[:, None, :, None], math.nan) for x in (key, value)]
        found = tn.fused_attention(
            *on(device, query, *cache),
            *make(tn),
            enable_gqa=True,
            return_lse=True,
            **dict(zip(ranges, on(device, *ranges.values()), strict=True)),
        )
        for actual, reference in zip(found, expected, strict=True):
            assert_near(actual, reference, dtype)


@pytest.mark.parametrize("start, length", [(0, 41), (-1, 3), (38, 3), (3, -1), (41, None)])
def test_a_range_beyond_the_keys_is_an_error(start, length, device):
    dtype, width = usual(device)
    ranges = {"kv_start": start} | ({} if length is None else {"kv_length": length})
    ranges = {name: tn.asarray([1, x], device=device) for name, x in ranges.items()}
    with pytest.raises(tn.IndexOutOfRange, match="fused_attention"):
        as_torch(tn.fused_attention(*on(device, *operands(dtype, 2, 1, 1, 3, 40, width)), **ranges))


@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_drops_what_rand_says(is_causal, device, rng):
    dtype, width = usual(device)
    for batch, heads, groups, queries, keys in sizes(device, rng):
        draws = as_torch(tn.rand((batch, heads, queries, keys), generator=tn.Generator(3)))

        def ours(*tensors):
            options = {"enable_gqa": True, "generator": tn.Generator(3)}
            return (tn.scaled_dot_product_attention(*tensors, None, 0.25, is_causal, **options),)

        def theirs(*tensors, draws=draws):
            keep = (draws >= 0.25).to(tensors[0]) / 0.75
            return attention(*tensors, None, causal if is_causal else None, keep=keep)[:1]

        compare(
            ours, theirs, operands(dtype, batch, heads, groups, queries, keys, width), device, rng
        )


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone_is_the_same(wanted, device):
    dtype, width = usual(device)
    values = operands(dtype, 1, 2, 1, 140, 140, width)
    seed = randn(values[0].shape, dtype)
    tensors = on(device, *values)
    tensors[wanted].requires_grad_()
    y = tn.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    (found,) = tn.grad(y, [tensors[wanted]], *on(device, seed))
    assert_near(found, expected_gradients(values, seed, None, causal)[1 + wanted], dtype)


def test_sequences_may_share_their_keys(device, rng):
    dtype, width = usual(device)
    values = operands(dtype, 3, 2, 2, 40, 140, width)
    compare_fused(lambda m: (None, causal), [values[0], *(x[:1] for x in values[1:])], device, rng)


@pytest.mark.parametrize("kind", ["bool", "additive", "causal", "both", "function"])
def test_nan_that_no_query_sees_has_no_effect(kind, device):
    dtype, width = usual(device)
    queries, keys = 150, 300
    q, k = torch.arange(queries)[:, None], torch.arange(keys)
    allowed = (k % 7 != 3) & (k < 270) & (q >= 0)
    if kind == "both":
        # The mask shows key 100 only to queries that are too early for it.
        allowed = allowed & ((k != 100) | (q < 100))
    visible = {"causal": q >= k, "both": allowed & (q >= k)}.get(kind, allowed)
    mask = torch.where(allowed, 0, -math.inf).to(getattr(torch, dtype))
    mask = None if kind == "causal" else on(device, mask if kind == "additive" else allowed)[0]

    def call(*tensors):
        if kind == "function":
            return tn.fused_attention(
                *tensors, None, lambda b, h, q, k: mask[q, k], enable_gqa=True
            )
        is_causal = kind in ("causal", "both")
        return tn.scaled_dot_product_attention(*tensors, mask, 0, is_causal, enable_gqa=True)

    values = operands(dtype, 1, 2, 1, queries, keys, width)
    seed = randn(values[0].shape, dtype)
    expected = expected_gradients(values, seed, None, lambda *indices: visible)
    for x in values[1:]:
        x[:, :, ~visible.any(0)] = math.nan
    for actual, reference in zip(with_gradients(call, values, seed, device), expected, strict=True):
        assert_near(actual, reference, dtype)


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("kind", ["right padding", "left padding"])
def test_nan_in_a_query_with_no_key_has_no_effect(kind, is_wide, device):
    dtype, width = ("float64", 8) if is_wide else usual(device)
    need(device, dtype)
    padding = slice(150, None) if kind == "right padding" else slice(70)
    mask_mod = (lambda b, h, q, k: (q < 150) & (k < 150)) if kind == "right padding" else causal
    ranges = {"kv_start": torch.tensor([70])} if kind == "left padding" else {}
    values = operands(dtype, 1, 2, 1, 200, 200, width)
    seed = randn(values[0].shape, dtype)
    expected = expected_gradients(values, seed, None, mask_mod, **ranges)
    for x in (*values, seed):
        x[:, :, padding] = math.nan
    ranges = dict(zip(ranges, on(device, *ranges.values()), strict=True))
    call = partial(tn.fused_attention, mask_mod=mask_mod, enable_gqa=True, **ranges)
    for actual, reference in zip(with_gradients(call, values, seed, device), expected, strict=True):
        assert_near(actual, reference, dtype)


def test_a_score_behind_the_mask_has_no_effect(device, rng):
    def make(m):
        distance = (lambda q, k: q - k + 1) if m is tn else (lambda q, k: (q - k + 1).clamp(1))
        return lambda s, b, h, q, k: s / m.sqrt(distance(q, k)), causal

    dtype, width = usual(device)
    compare_fused(make, operands(dtype, 1, 1, 1, 140, 140, width), device, rng, factor=2)


def test_one_query_and_one_key_give_the_value(device):
    values = [randn([2, 3, 1, 16], "float16", 3) for _ in range(3)]
    seed = randn([2, 3, 1, 16], "float16")
    y, dq, dk, dv = with_gradients(tn.scaled_dot_product_attention, values, seed, device)
    assert torch.equal(y, values[2]) and torch.equal(dv, seed)
    assert dq.abs().max() < 1e-4 and dk.abs().max() < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_huge_scores_give_finite_gradients_and_an_exact_one_for_the_value(dtype, device):
    query, key, value = operands(dtype, 1, 2, 2, 140, 140, 64)
    values = [query * 1e6, key * 1e6, value]
    seed = torch.randint(-3, 4, query.shape).to(query.dtype)
    found = with_gradients(tn.scaled_dot_product_attention, values, seed, device)
    expected = expected_gradients(values, seed)
    assert all(x.isfinite().all() for x in found)
    assert torch.equal(found[0].double(), expected[0])
    assert torch.equal(found[3].double(), expected[3])


def test_small_float16_gradients_do_not_underflow(device):
    values = operands("float16", 1, 1, 1, 1024, 1024, 64)
    seed = randn(values[0].shape, "float16", 2e-5)
    found = with_gradients(tn.scaled_dot_product_attention, values, seed, device)[1]
    expected = expected_gradients(values, seed)[1]
    # PyTorch's fused kernel is 7% off.
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("window", [2**31 - 1, 2**40])
def test_a_huge_window_hides_nothing(window, device, rng):
    dtype, width = usual(device)

    def make(m):
        inside = lambda b, h, q, k: (q - k < window) & (k <= q + window)  # noqa: E731
        return None, inside if m is tn else None

    compare_fused(make, operands(dtype, 1, 1, 1, 200, 70, width), device, rng)


def test_a_window_of_four_averages_four_values(device):
    zeros = tn.zeros((1, 1, 12, 64), device=device)
    value = zeros + tn.arange(12, dtype="float32", device=device)[:, None]
    y = tn.fused_attention(zeros, zeros, value, None, lambda b, h, q, k: (q >= k) & (q - k < 4))
    assert as_torch(y)[0, 0, 9].tolist() == [7.5] * 64


def test_sequences_may_lie_far_apart(device):
    if device == "webgpu":
        pytest.skip("no buffer of WebGPU is that large")
    query, key, value = operands("bfloat16", 3, 1, 1, 2, 130, 64)
    try:
        # Its pages are never touched, but for those of the keys.
        pool = tn.empty((2 * 2**24 + 260, 64), dtype="bfloat16", device=device)
    except MemoryError:
        pytest.skip("needs 4 GB of address space")
    cache = [pool[first:] for first in (0, 130)]
    cache = [torch.from_dlpack(x).as_strided(key.shape, (2**30, 0, 64, 1)) for x in cache]
    cache = [tn.from_dlpack(x.copy_(y)) for x, y in zip(cache, (key, value), strict=True)]
    found = tn.scaled_dot_product_attention(*on(device, query), *cache)
    assert_near(found, attention(query.double(), key.double(), value.double())[0], "bfloat16")


def test_results_are_laid_out_like_their_operands(device):
    dtype, width = usual(device)
    leaves = [tn.ones((2, 9, 3, width), dtype=dtype, device=device) for _ in range(3)]
    leaves = [tn.transpose(x, 1, 2).requires_grad_() for x in leaves]
    y = tn.scaled_dot_product_attention(*leaves)
    for x in (y, *tn.grad(y.sum(), leaves)):
        assert x.strides == leaves[0].strides


def test_a_captured_step_follows_the_lengths_on_the_device(device):
    dtype, width = usual(device)
    values = operands(dtype, 2, 2, 2, 1, 300, width)
    tensors, length = on(device, *values), tn.asarray([1, 1], device=device)
    attend = partial(tn.fused_attention, *tensors, *FUNCTIONS["window"][0](tn))
    y = tn.empty_like(tensors[0])
    step = tn.capture(lambda: tn.assign(y, attend(kv_length=length, q_offset=length - 1)), device)
    for lengths in torch.tensor([[5, 290], [200, 129]]):
        length[...] = tn.from_dlpack(lengths)
        functions = FUNCTIONS["window"][0](torch)
        wide = [x.double() for x in values]
        expected = attention(*wide, *functions, kv_length=lengths, q_offset=lengths - 1)[0]
        step.replay()
        assert_close(y, expected)
