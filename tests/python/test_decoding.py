"""The steps of a decoded token, which have kernels of their own on CUDA."""

import random

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
from reference import as_torch, assert_close, launches, trials
from test_rotary import plain


def wide(x):
    return as_torch(x.dequantize() if isinstance(x, tn.QuantizedTensor) else x).double()


def heads(device, dtype="float32", batch=2, rows=3, capacity=9, width=8, value_width=8):
    """The arguments of `rotate_and_cache` before `start`, with heads that are views."""

    def new(*shape, dtype=dtype):
        return tn.randn(shape, dtype=dtype, device=device)

    query, key = tn.split(tn.transpose(new(batch, rows, 6, width), 1, 2), [4, 2], axis=1)
    tables = new(2, batch, 1, rows, width // 2, dtype="float32")
    caches = new(batch, 2, capacity, width), new(batch, 2, capacity, value_width)
    return [query, key, new(batch, 2, rows, value_width), *tables, *caches]


def test_rotate_and_cache(device):
    rng = random.Random(0)
    for _ in range(trials(device, 40)):
        dtype, rows = rng.choice(["float32", "bfloat16"]), rng.choice([1, 4])
        width, value_width = rng.choice([2, 7, 64]), rng.choice([1, 5, 96])
        operands = heads(device, dtype, 2, rows, 9, width, value_width)
        pairs = rng.randint(1, width // 2)
        options = {"rotary_dim": 2 * pairs, "interleaved": rng.random() < 0.5}
        operands[3:5] = (table[..., :pairs] for table in operands[3:5])
        query, key, value, cos, sin, keys, values = map(wide, operands)
        starts = rng.choice([[5], [0], [4, 1]])
        is_number = starts in ([5], [0]) and rng.random() < 0.5
        start = starts[0] if is_number else tn.asarray(starts, device=device)
        found = tn.rotate_and_cache(*operands, start, **options)
        for sequence in range(2):
            slots = torch.arange(rows) + starts[sequence % len(starts)]
            keys[sequence, :, slots] = plain(key, cos, sin, **options)[sequence]
            values[sequence, :, slots] = value[sequence]
        assert_close(found, plain(query, cos, sin, **options), found.dtype)
        assert_close(operands[5], keys, found.dtype)
        assert torch.equal(wide(operands[6]), values)
        alone = tn.rotary_embedding(operands[0], *operands[3:5], **options)
        assert found.tobytes() == alone.tobytes()


def test_rotate_and_cache_refuses(device):
    good = heads(device)

    def call(start=0, **changes):
        operands = [changes.get(f"at{index}", each) for index, each in enumerate(good)]
        tn.rotate_and_cache(*operands, start).tolist()

    for start in 7, -1:
        with pytest.raises(tn.IndexOutOfRange, match="rotate_and_cache"):
            call(start)
        last = good[6][:, :, -1].tobytes() if start < 0 else None
        with pytest.raises(
            tn.IndexOutOfRange, match="rotate_and_cache" if device != "webgpu" else None
        ):
            call(tn.asarray([0, start], device=device))
        assert last in (None, good[6][:, :, -1].tobytes())
    with pytest.raises(tn.DTypeMismatch, match="start"):
        call(0.5)
    with pytest.raises(tn.DTypeMismatch, match="values"):
        call(at6=good[6].astype("float16"))
    with pytest.raises(tn.ShapeMismatch, match="keys"):
        call(at5=good[5][:1])
    with pytest.raises(tn.BroadcastIncompatible, match="start"):
        call(tn.asarray([0, 1, 2], device=device))
    with pytest.raises(tn.InvalidArgument, match="gradient"):
        call(at2=good[2].detach().requires_grad_())


@pytest.mark.parametrize("format", [None, "q4_0", "q6_k"])
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_a_gated_mlp_of_few_rows(rows, format, device):
    def new(*shape):
        return tn.randn(shape, dtype="bfloat16", device=device)

    weights = [new(n, k) * k**-0.5 for n, k in [(256, 512), (256, 512), (512, 256)]]
    weights = [tn.quantize(each, format) if format else each for each in weights]
    x, (gate, up, down) = new(rows, 512), map(wide, weights)
    expected = (F.silu(wide(x) @ gate.T) * (wide(x) @ up.T)) @ down.T
    assert (wide(tn.gated_mlp(x, *weights)) - expected).norm() < 8e-3 * expected.norm()
    if device == "cuda" and rows == 1:
        assert launches(lambda: tn.gated_mlp(x, *weights)) == 2


@pytest.mark.parametrize(("queries", "group", "width"), [(1, 4, 64), (3, 1, 40), (9, 8, 32)])
def test_captured_attention_has_the_bits_of_a_plain_call(queries, group, width, device):
    query = tn.randn((2, 2 * group, queries, width), dtype="float16", device=device)
    key, value = tn.randn((2, 2, 2, 600, width), dtype="float16", device=device)
    lengths, result = tn.asarray([600, 3], device=device), tn.empty_like(query)

    def attend():
        return tn.fused_attention(query, key, value, enable_gqa=True, kv_length=lengths)

    graph = tn.capture(lambda: tn.assign(result, attend()), device)
    for first in 600, 257, 0:
        lengths[0] = first
        graph.replay()
        assert result.tobytes() == attend().tobytes()
