"""A traced block as one node on PyTorch's tape."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tenfuse as tn
import tenfuse.torch as tt
from fused_models import assert_same, pair_of, results_and_gradients
from reference import assert_close
from tenfuse.torch._backend import compile_graph

WIDTH, HEADS = 16, 2


@pytest.fixture(autouse=True)
def with_our_attention_and_norms(monkeypatch):
    monkeypatch.setattr("tenfuse.torch._sdpa._is_faster", lambda *_: True)
    monkeypatch.setattr("tenfuse.torch._row_patterns.is_on_gpu", lambda _: True)
    monkeypatch.setattr("tenfuse.torch._glue.is_hopper", lambda _: True)


class Adapted(nn.Module):
    def __init__(self, base, dtype, rank=4):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, dtype=dtype)
        self.up = nn.Linear(rank, base.out_features, bias=False, dtype=dtype)

    def forward(self, x):
        y = self.base(x)
        return (y + self.up(self.down(x.to(self.down.weight.dtype))) * 1.5).to(y.dtype)


class Layer(nn.Module):
    """A transformer's, with one head of keys. `between` sees the result of attention."""

    def __init__(self, between=lambda x: x, mask=lambda length, device: None):
        super().__init__()
        self.between, self.mask = between, mask
        self.norm, self.last_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.kv, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gate, self.up = (nn.Linear(WIDTH, 24, bias=False) for _ in range(2))
        self.down = nn.Linear(24, WIDTH, bias=False)

    def forward(self, x):
        (batch, length, _), normed = x.shape, self.norm(x)
        q = (0.5 * self.q(normed)).view(batch, length, HEADS, -1).transpose(1, 2)
        k, v = (
            each.unsqueeze(1)[:, :, None].expand(-1, -1, HEADS, -1, -1).flatten(1, 2)
            for each in self.kv(normed).chunk(2, -1)
        )
        heads = F.scaled_dot_product_attention(q, k, v, self.mask(length, x.device))
        rows = heads.permute(0, 2, 1, 3).reshape(batch * length, WIDTH)
        x = x + self.between(self.out(rows).view(batch, length, WIDTH))
        normed = self.last_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def adapted(self, dtype):
        for name in ("q", "kv", "out", "gate", "up", "down"):
            setattr(self, name, Adapted(getattr(self, name), dtype))
        return self


def tokens(batch=2, length=5):
    return torch.randn(batch, length, WIDTH)


def nodes_of(y):
    """The names of the nodes on the tape, other than the leaves'."""
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += {each for each, _ in node.next_functions if each and each not in nodes}
    return [node.name() for node in nodes if not hasattr(node, "variable")]


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_layer_is_one_node_at_any_size(is_adapted, torch_device):
    layer = Layer().adapted(torch.float32) if is_adapted else Layer()
    plain, fused = pair_of(layer.to(torch_device))
    for shape in [(2, 5), (3, 7), (4, 6)]:
        x = tokens(*shape).to(torch_device)
        assert assert_same(plain, fused, x)
        assert nodes_of(fused(x.requires_grad_())) == ["SegmentBackward"]
    with torch.no_grad():
        assert_close(fused(x), plain(x))


def test_under_autocast_a_layer_is_one_node_too(torch_device):
    (plain, fused), x = pair_of(Layer().to(torch_device)), tokens().to(torch_device)
    with torch.autocast(torch_device, torch.bfloat16):
        assert assert_same(plain, fused, x, precision="bfloat16")
        assert nodes_of(fused(x)) == ["SegmentBackward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_stays_in_the_segment_and_draws_pytorchs_masks(dtype, torch_device):
    plain, fused = pair_of(Layer(lambda x: F.dropout(x, 0.3)).to(torch_device, dtype))
    for shape in [(2, 5), (3, 7)]:
        x = tokens(*shape).to(torch_device, dtype)
        assert assert_same(plain, fused, x)
        assert nodes_of(fused(x)) == ["SegmentBackward"]


def test_an_op_that_only_pytorch_has_lies_between_two_segments():
    plain, fused = pair_of(Layer(lambda x: x.softmax(-1)))
    assert assert_same(plain, fused, tokens())
    assert nodes_of(fused(tokens())).count("SegmentBackward") == 2


def test_the_backend_gives_each_layer_its_own_node():
    plain = nn.Sequential(Layer(), Layer(), Layer())
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(plain), backend=compile_graph, fullgraph=True)
    assert assert_same(plain, compiled, tokens())
    assert nodes_of(compiled(tokens())) == ["SegmentBackward"] * 3


@pytest.mark.parametrize("is_adapted", [False, True])
def test_any_one_parameter_may_be_all_that_is_trained(is_adapted, torch_device):
    """Backward is then given no memory for most of the activations."""
    layer = (Layer().adapted(torch.float32) if is_adapted else Layer()).to(torch_device)
    (plain, fused), x = pair_of(layer), tokens().to(torch_device)
    segment = (result := fused(x.requires_grad_())).grad_fn
    inputs = segment.saved_tensors[: len(segment.needs_input_grad) - 1]
    expected = torch.autograd.grad(plain(x).square().sum(), [x, *plain.parameters()])
    by_address = dict(zip([x.data_ptr() for x in (x, *fused.parameters())], expected, strict=True))
    for index, trained in enumerate(inputs):
        leaves = [each.detach().requires_grad_(each is trained) for each in inputs]
        (y,) = type(segment)._forward_cls.apply(segment.program, *leaves)
        y.square().sum().backward()
        assert_close(y, result)
        assert_close(leaves[index].grad, by_address[trained.data_ptr()])


def test_each_saved_tensor_is_freed_after_the_last_step_that_reads_it():
    fused, references, counts = pair_of(Layer())[1], [], []

    def pack(x):
        if x.grad_fn is None and not x.requires_grad:
            references.append(weakref.ref(x, lambda _: counts.append(tn.stats().launches)))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        y = fused(tokens().requires_grad_())
    assert len(references) >= 8 and not counts
    y.sum().backward()
    assert len(counts) == len(references) and len(set(counts)) >= 4


def test_a_frozen_layer_saves_less():
    def saved_elements(model):
        y = model(tokens().requires_grad_())
        return sum(x.numel() for x in y.grad_fn.saved_tensors)

    fused = pair_of(Layer())[1]
    trained = saved_elements(fused)
    # No weight's gradient needs the result of either norm.
    assert saved_elements(fused.requires_grad_(False)) == trained - 2 * tokens().numel()


def test_a_hook_may_give_saved_tensors_back_in_another_layout():
    (plain, fused), x = pair_of(Layer()), tokens()
    expected = results_and_gradients(plain, [x], {})
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach().transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
    ):
        found = results_and_gradients(fused, [x], {})
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


def test_a_graph_that_is_kept_can_be_used_again_and_another_cannot():
    x, fused = tokens().requires_grad_(), pair_of(Layer())[1]
    total = fused(x).square().sum()
    first = torch.autograd.grad(total, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, x), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(total, x)


def test_a_weight_that_changes_before_backward_raises():
    fused = pair_of(Layer())[1]
    y = fused(tokens())
    with torch.no_grad():
        fused.kv.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_second_derivatives(is_adapted, is_checkpointed):
    layer = Layer().adapted(torch.float32) if is_adapted else Layer(F.dropout)
    x, found = tokens().double().requires_grad_(), []
    for model in pair_of(layer.double()):
        torch.manual_seed(0)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*found)


class Several(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.function(self, x)


def test_a_result_that_the_block_reads_too_gets_its_whole_gradient():
    block, x = Several(lambda m, x: (h := m.a(x).tanh(), m.b(h).tanh())), tokens()
    results = [model(x) for model in pair_of(block)]
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), h) for h, y in results])


def test_unrelated_results_are_differentiated_one_after_the_other():
    models, x = pair_of(Several(lambda m, x: (m.a(x).tanh(), m.b(x).tanh()))), tokens()
    for model in models:
        for y in model(x):
            y.sum().backward()
    torch.testing.assert_close(*[[each.grad for each in x.parameters()] for x in models])


def test_results_that_are_views_share_their_memory_and_constants_get_no_gradient():
    def pieces(m, x):
        hidden = m.a(x).tanh()
        whole = m.b(hidden + x)
        return whole[None].transpose(1, 2), *whole.split([6, 10], -1), hidden

    block = Several(pieces)
    block.a.requires_grad_(False)
    plain, fused = pair_of(block)
    assert assert_same(plain, fused, tokens())
    found, expected = fused(x := tokens()), plain(x)
    assert found[0]._base is found[1]._base and not found[3].requires_grad
    assert [y.stride()[1:] for y in found] == [y.stride()[1:] for y in expected]


def test_an_unused_piece_and_a_broadcast_term_get_their_gradients():
    def function(m, x):
        first, _, last = m.b(m.a(x).relu() + m.a.bias).split([6, 4, 6], -1)
        return first * last + m.b.weight[:5, :6]

    assert assert_same(*pair_of(Several(function)), tokens())


MASKS = {
    "causal": (lambda n, on: (i := torch.arange(n, device=on))[:, None] >= i[None], True),
    "full": (lambda n, on: torch.ones(1, 1, n, n, dtype=torch.bool, device=on), True),
    "banded": (lambda n, on: torch.ones(1, 1, n, n, device=on).tril().triu(-1).bool(), False),
    "random": (lambda n, on: torch.rand(1, 1, n, n, device=on) < 2, False),
    "written": (lambda n, on: ((x := torch.ones(n, n) > 0), x[0, 1:].zero_())[0], False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_always_causal_or_full_is_dropped(name):
    mask, is_dropped = MASKS[name]
    (plain, fused), saved = pair_of(Layer(mask=mask)), []
    assert assert_same(plain, fused, tokens())
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype), lambda x: x):
        fused(tokens())
    assert (torch.bool not in saved) == is_dropped


@pytest.mark.parametrize("rank", [4, 16])
def test_a_float32_adapter_of_a_bfloat16_layer_keeps_its_precision(rank, torch_device):
    layer = Adapted(nn.Linear(64, 40, dtype=torch.bfloat16), torch.float32, rank)
    block = Several(lambda m, x: m.a(x))
    block.a = layer
    plain, fused = pair_of(block.to(torch_device))
    x = torch.randn(3, 50, 64, device=torch_device).bfloat16()
    seed = torch.randn(3, 50, 40, device=torch_device).bfloat16()

    def results(model, x):
        y = model(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *model.a.parameters()], seed.to(y.dtype))

    exact = results(copy.deepcopy(plain).double(), x.double())
    for ours, theirs, right in zip(results(fused, x), results(plain, x), exact, strict=True):
        assert ours.dtype == theirs.dtype
        bound = (
            2e-5 * right.norm() if ours.dtype == torch.float32 else 1.5 * (theirs - right).norm()
        )
        assert (ours - right).norm() <= bound
    assert tt.explain(fused).startswith("the model (Several): fused: linear with a LoRA update")


def test_a_weight_may_change_that_this_backward_pass_does_not_read():
    block, found = Several(lambda m, x: (m.b(h := m.a(x).tanh()).tanh(), m.c(h).tanh())), []
    block.c = nn.Linear(WIDTH, WIDTH)
    x = tokens().requires_grad_()
    for model in pair_of(block):
        first, second = model(x)
        with torch.no_grad():
            model.b.weight.mul_(2)
        found.append(torch.autograd.grad(second.sum(), [x, model.c.weight], retain_graph=True))
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            torch.autograd.grad(first.sum(), x)

        first, second = model(x)
        with torch.no_grad():
            model.a.weight.mul_(2)
        second.sum().backward(inputs=[model.c.weight], retain_graph=True)
        found[-1] += (model.c.weight.grad,)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            torch.autograd.grad(second.sum(), x)
    torch.testing.assert_close(*found)


def test_a_vectorised_jacobian_raises_by_name():
    for model in (Layer(), nn.Sequential(nn.Linear(WIDTH, 4), nn.GELU())):
        with pytest.raises(NotImplementedError, match="vmap"):
            torch.autograd.functional.jacobian(pair_of(model)[1], tokens(1, 2), vectorize=True)
