"""Attention under PyTorch's autograd, against PyTorch's float64."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from torch.utils.checkpoint import checkpoint

import tenfuse as tn
import tenfuse.torch as tt
from attention_reference import assert_near, attention, causal, operands
from reference import launches, name_of, randn


def usual(device, *sizes):
    dtype, width = ("bfloat16", 64) if device == "cuda" else ("float32", 16)
    return [x.to(device) for x in operands(dtype, *sizes, width)]


def results(function, values):
    """The results, and the floating inputs' gradients under seeds that suit every dtype."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in values]
    ys = function(*leaves)
    ys = ys if isinstance(ys, tuple) else (ys,)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in ys]
    wanted = [x for x in leaves if x.requires_grad]
    gradients = torch.autograd.grad(ys, wanted, seeds, materialize_grads=True)
    return [x.detach() for x in (*ys, *gradients)]


def check(ours, theirs, values, factor=1):
    expected = results(theirs, [x.double() if x.is_floating_point() else x for x in values])
    for actual, reference in zip(results(ours, values), expected, strict=True):
        assert actual.shape == reference.shape
        assert_near(actual, reference, name_of(values[0].dtype), factor)


def assert_same_bits(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "additive"])
def test_it_is_pytorchs_function(mask, torch_device):
    values = usual(torch_device, 2, 4, 2, 70, 150)
    masks = {"bool": torch.rand(70, 150) < 0.7, "additive": randn([2, 1, 70, 150])}
    if mask in masks:
        values.append(masks[mask].to(torch_device, values[0].dtype if mask == "additive" else None))
    options = {"is_causal": mask == "causal", "scale": 0.1, "enable_gqa": True}
    check(
        lambda *x: tt.scaled_dot_product_attention(*x, **options),
        lambda *x: F.scaled_dot_product_attention(*x, **options),
        values,
    )


@pytest.mark.parametrize(
    "query, key, value, mask",
    [
        ((), (), (), ()),
        ((3,), (1,), (), (3,)),
        ((2, 1), (1, 3), (2, 1), (2, 1)),
        ((2, 3), (2, 1), (2, 1), (3,)),
        ((2, 3, 2), (3, 2), (2, 1, 1), (3, 1)),
        ((0, 2), (0, 2), (0, 2), (1, 1)),
    ],
)
def test_leading_axes_broadcast(query, key, value, mask):
    shapes = (*query, 5, 8), (*key, 7, 8), (*value, 7, 4), (*mask, 5, 7)

    def written_out(q, k, v, bias):
        return (q @ k.mT / math.sqrt(8) + bias).softmax(-1) @ v

    check(tt.scaled_dot_product_attention, written_out, [randn(shape) for shape in shapes])


def test_bad_arguments_get_typed_errors():
    q = torch.ones(2, 3, 4, 8)
    plain, fused = tt.scaled_dot_product_attention, tt.fused_attention
    blocks = tt.create_block_mask(causal, None, None, 4, 5)
    table, foreign = torch.ones(3), tn.ones(4)
    for error, call in [
        (TypeError, lambda: plain(q, q, 1)),
        (tn.ShapeMismatch, lambda: plain(q[0, 0, 0], q, q)),
        (tn.ShapeMismatch, lambda: plain(q, q[..., :4], q)),
        (tn.ShapeMismatch, lambda: plain(q, q[:, :2], q[:, :2], enable_gqa=True)),
        (tn.BroadcastIncompatible, lambda: plain(q, q[:, :2], q[:, :2])),
        (tn.BroadcastIncompatible, lambda: plain(q, q, q, torch.ones(2, 4, 4))),
        (tn.BroadcastIncompatible, lambda: plain(q, q, q, torch.ones(4, 5))),
        (tn.DTypeMismatch, lambda: plain(q, q.double(), q)),
        (tn.InvalidArgument, lambda: plain(q, q, q, dropout_p=-0.5)),
        (tn.ShapeMismatch, lambda: fused(q[0], q[0], q[0])),
        (tn.ShapeMismatch, lambda: fused(q, q, q, None, blocks)),
        (tn.IndexOutOfRange, lambda: fused(q, q, q, lambda s, b, h, i, j: s + table[j])),
        (TypeError, lambda: fused(q, q, q, lambda s, b, h, i, j: s + foreign[j])),
    ]:
        with pytest.raises(error, match="attention"):
            call()


def functions(table, gain, ids):
    def score_mod(score, b, h, q, k):
        return torch.tanh(score) * gain[h] + table[h, (q - k).clamp(-8, 8)]

    same = or_masks(lambda b, h, q, k: ids[q] == ids[k], lambda b, h, q, k: k < 3)
    return score_mod, and_masks(causal, same, noop_mask)


def with_tables(device):
    tables = randn([2, 17]), randn([2]), torch.arange(200) // 90
    return [*usual(device, 2, 2, 1, 200, 200), *(x.to(device) for x in tables)]


def attend(query, key, value, *tables, blocks=None, **options):
    score_mod, mask_mod = functions(*tables)
    return tt.fused_attention(
        query, key, value, score_mod, blocks or mask_mod, enable_gqa=True, **options
    )


def blocks_of(values):
    return tt.create_block_mask(functions(*values[3:])[1], None, None, 200, 200, values[0].device)


@pytest.mark.parametrize("has_blocks", [False, True])
def test_captured_tensors_and_the_log_sum_exp_have_gradients(has_blocks, torch_device):
    values = with_tables(torch_device)
    blocks = blocks_of(values) if has_blocks else None
    check(
        lambda *x: attend(*x, blocks=blocks, return_lse=True),
        lambda *x: attention(*x[:3], *functions(*x[3:])),
        values,
        factor=4,
    )


@pytest.mark.parametrize(
    "bias",
    [
        lambda gain, distance: gain * torch.log(distance + 1.0),
        lambda gain, distance: torch.sqrt(gain * (distance + 1)),
    ],
)
def test_a_slope_behind_the_mask_does_not_reach_a_captured_tensor(bias, torch_device):
    def score_mod(gain, distance):
        return lambda s, b, h, q, k: s - bias(gain[h], distance(q - k))

    check(
        lambda *x: tt.fused_attention(*x[:3], score_mod(x[3], lambda d: d), causal),
        lambda *x: attention(*x[:3], score_mod(x[3], abs), causal)[0],
        [*usual(torch_device, 1, 2, 2, 40, 40), torch.tensor([0.5, 1.5], device=torch_device)],
        factor=4,
    )


def test_the_log_sum_exp_alone_has_a_gradient(torch_device):
    check(
        lambda *x: tt.fused_attention(*x, None, causal, return_lse=True)[1],
        lambda *x: attention(*x, None, causal)[1],
        usual(torch_device, 1, 2, 2, 70, 70),
    )


def test_ranges_of_keys_and_shared_keys(torch_device):
    query, key, value = usual(torch_device, 2, 2, 2, 3, 200)
    ranges = {"kv_start": [0, 9], "kv_length": [140, 50], "q_offset": [137, 56]}
    ranges = {name: torch.tensor(x, device=torch_device) for name, x in ranges.items()}
    check(
        lambda *x: tt.fused_attention(*x, None, causal, **ranges),
        lambda *x: attention(*x, None, causal, **ranges)[0],
        [query, key[:1], value[:1]],
    )


def test_a_read_for_each_score_goes_in_chunks():
    hops = torch.randint(0, 5, (4200, 4200), dtype=torch.int32)

    def by_hops(table):
        return lambda s, b, h, q, k: s + table[hops[q, k]]

    def written_out(q, k, v, table):
        return F.scaled_dot_product_attention(q, k, v, table[hops])

    values = [*operands("float32", 1, 1, 1, 4200, 4200, 4), randn([5])]
    check(lambda *x: tt.fused_attention(*x[:3], by_hops(x[3])), written_out, values, factor=30)


def test_backward_runs_no_more_kernels_than_on_tenfuses_tape():
    values = usual("cpu", 1, 2, 2, 70, 70)
    ours = [tn.from_dlpack(x).requires_grad_() for x in values]
    y = tn.fused_attention(*ours, None, causal)
    expected = launches(lambda: tn.grad(y, ours, tn.from_dlpack(values[0])))
    leaves = [x.requires_grad_() for x in values]
    y = tt.fused_attention(*leaves, None, causal)
    assert launches(lambda: torch.autograd.grad(y, leaves, values[0].detach())) <= expected


def test_a_block_mask_is_found_once_and_knows_when_it_is_stale():
    values = with_tables("cpu")
    blocks = blocks_of(values)
    assert launches(lambda: attend(*values, blocks=blocks)) < launches(lambda: attend(*values))
    assert torch.equal(attend(*values, blocks=copy.deepcopy(blocks)), attend(*values))
    values[-1][50:] += 1
    with pytest.raises(tn.InvalidArgument, match="changed in place"):
        attend(*values, blocks=blocks)


def test_a_block_mask_follows_an_inference_tensor():
    with torch.inference_mode():
        values = with_tables("cpu")
        blocks = blocks_of(values)
        values[-1].zero_()
        assert torch.equal(attend(*values, blocks=blocks), attend(*values))


def dropping(fused):
    call = tt.fused_attention if fused else tt.scaled_dot_product_attention
    return lambda *x: call(*x, dropout_p=0.25)


@pytest.mark.parametrize("fused", [False, True])
def test_dropout_draws_from_pytorchs_generator(fused, torch_device):
    values = usual(torch_device, 1, 2, 2, 90, 16)
    identity = torch.eye(16, values[2].shape[-1]).to(values[2]).expand_as(values[2])

    def seeded(function, *inputs):
        torch.manual_seed(5)
        return function(*inputs)

    kept = seeded(dropping(fused), *values[:2], identity)[..., :16] != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert not torch.equal(dropping(fused)(*values[:2], identity)[..., :16] != 0, kept)
    check(
        lambda *x: seeded(lambda: checkpoint(dropping(fused), *x, use_reentrant=False)),
        lambda *x: attention(*x, keep=kept.double() / 0.75)[0],
        values,
    )


@pytest.mark.parametrize("fused", [False, True])
def test_second_derivatives(fused):
    values = [*operands("float64", 1, 2, 2, 3, 4, 2), randn([3, 4], "float64")]

    def call(q, k, v, bias):
        torch.manual_seed(2)
        if not fused:
            return tt.scaled_dot_product_attention(q, k, v, bias, 0.25)
        return tt.fused_attention(q, k, v, lambda s, b, h, i, j: s * bias[i, j], return_lse=True)

    assert torch.autograd.gradgradcheck(call, [x.requires_grad_() for x in values], fast_mode=True)


def test_autocast_converts_the_operands(torch_device):
    values = [x.float() for x in usual(torch_device, 1, 2, 2, 20, 20)]
    with torch.autocast(torch_device, torch.bfloat16):
        found = [call(*values) for call in (tt.scaled_dot_product_attention, tt.fused_attention)]
    assert_same_bits(found, [tt.fused_attention(*[x.bfloat16() for x in values])] * 2)


@pytest.mark.parametrize("kind", ["plain", "function", "blocks"])
def test_it_compiles_without_a_graph_break(kind):
    values = with_tables("cpu")
    blocks = blocks_of(values) if kind == "blocks" else None

    def call(*x):
        if kind == "plain":
            return tt.scaled_dot_product_attention(*x[:3], None, 0.25, True, enable_gqa=True)
        return attend(*x, blocks=blocks, return_lse=True)

    found = []
    for function in (call, torch.compile(call, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(3)
        found.append(results(function, values))
    assert_same_bits(*found)


def test_a_cuda_graph_replays_both_passes_and_draws_anew(cuda):
    values = with_tables(cuda)
    blocks, seed = blocks_of(values), torch.randn_like(values[0])

    def step():
        leaves = [x.detach().requires_grad_() for x in values[:5]]
        y = attend(*leaves, values[5], blocks=blocks)
        return y.detach(), *torch.autograd.grad(y, leaves, seed), dropping(False)(*values[:3])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    values[0].neg_()
    graph.replay()
    assert_same_bits(captured[:-1], step()[:-1])
    dropped = captured[-1].clone()
    graph.replay()
    assert not torch.equal(captured[-1], dropped)


@pytest.mark.parametrize(
    "term",
    [
        lambda s, q, k: torch.div(q - k, 3, rounding_mode="floor"),
        lambda s, q, k: torch.div(q - k, -3, rounding_mode="trunc"),
        lambda s, q, k: torch.max(q, k).clamp_max(5) - torch.min(q, k).clamp_min(2),
        lambda s, q, k: (q.float() / 3).long() + (k % 2).bool().int().to(dtype=torch.float32),
        lambda s, q, k: torch.where(q > k, torch.zeros_like(s), s.new_full((), 0.5)),
        lambda s, q, k: s.masked_fill(q == k, 2) + torch.full_like(k, 3) // 2 * k,
        lambda s, q, k: (q - k).to(s.dtype) / 4 + (s > 0).to(k.dtype),
        lambda s, q, k: torch.where(q >= k, s, torch.finfo(s.dtype).min),
        lambda s, q, k: torch.where(q >= k, s, torch.tensor(-2.0, device=s.device)),
    ],
)
def test_pytorchs_spellings(term):
    def score_mod(s, b, h, q, k):
        return s + term(s, q, k)

    check(
        lambda *x: tt.fused_attention(*x, score_mod),
        lambda *x: attention(*x, score_mod)[0],
        usual("cpu", 1, 1, 1, 9, 9),
    )
