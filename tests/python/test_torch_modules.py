"""`tenfuse.torch.Linear`, and `fuse_modules` on an `nn.Sequential`."""

import copy
import gc
import inspect
import io
import pickle
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tenfuse.torch as tt
from fused_models import assert_same, pair_of, uses_tenfuse
from processes import ROOT, run
from reference import assert_close


def network():
    inner = nn.Sequential(
        nn.Linear(32, 32, bias=False), nn.GELU("tanh"), nn.LayerNorm(32), nn.Tanh()
    )
    return nn.Sequential(
        *(nn.Linear(16, 32), nn.GELU(), inner, nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 4))
    )


def test_linear_starts_and_computes_as_pytorchs():
    plain = nn.Linear(16, 8)
    torch.manual_seed(0)
    fused = tt.Linear(16, 8, activation="relu")
    x, residual = torch.randn(3, 16), torch.randn(3, 8)
    assert torch.equal(fused.weight, plain.weight) and "activation=relu" in repr(fused)
    assert_close(fused(x, residual), F.relu(plain(x)) + residual)


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def test_fusing_keeps_children_parameters_keys_and_the_random_state():
    model = network().eval()
    modules, parameters = list(model.modules()), list(model.parameters())
    keys, text, state = list(model.state_dict()), repr(model), torch.get_rng_state()
    assert tt.fuse_modules(model) == 2
    assert list(model.modules()) == modules and repr(model) == text
    assert [id(p) for p in model.parameters()] == [id(p) for p in parameters]
    assert list(model.state_dict()) == keys and torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    assert tt.fuse_modules(model) == 0


def test_unfusing_restores_the_model_and_no_other_is_ever_affected():
    model, other, x = small(), small(), torch.randn(5, 4)
    attributes = set(vars(model))
    tt.fuse_modules(model)
    assert uses_tenfuse(model, x) and not uses_tenfuse(other, x)
    assert tt.unfuse_modules(model) == 1 and tt.unfuse_modules(model) == 0
    assert type(model) is nn.Sequential and set(vars(model)) == attributes
    assert not uses_tenfuse(model, x)


def test_explain_says_what_is_fused_and_what_is_left():
    model = network()
    assert "has not taken it over" in tt.explain(model)
    tt.fuse_modules(model)
    model[2][0].register_forward_hook(lambda *_: None)
    assert tt.explain(model).splitlines() == [
        "the model (Sequential): fused 0, 1: linear with gelu",
        "the model (Sequential): fused 3, 4, 5: mlp with silu",
        "2 (Sequential): left 0, 1: a hook, a replaced forward, or parameters that are not "
        "ordinary tensors",
    ]


@pytest.mark.parametrize("function", [tt.fuse_modules, tt.unfuse_modules, tt.explain])
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match=f"{function.__name__}: expected a torch.nn.Module"):
        function([small()])


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(True), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh()],
    ids=repr,
)
def test_shared_modules_are_fused_wherever_they_are_a_pair(activation):
    shared = nn.Linear(8, 8)
    layers = (
        shared,
        activation,
        nn.Dropout(0),
        shared,
        nn.Identity(),
        activation,
        shared,
        activation,
    )
    plain, fused = pair_of(nn.Sequential(*layers))
    assert tt.explain(fused).count("fused") == 2
    assert assert_same(plain, fused, torch.randn(2, 5, 8))


def test_dropout_between_the_layers_draws_the_same_mask():
    plain, fused = pair_of(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 3)))
    assert assert_same(plain, fused, torch.randn(5, 4)) and "linear with" in tt.explain(fused)
    assert assert_same(plain.eval(), fused.eval(), torch.randn(5, 4)) and "mlp" in tt.explain(fused)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reversed(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


class Backwards(nn.Sequential):
    def __iter__(self):
        return reversed(self._modules.values())


class Shifted(nn.Sequential):
    def __call__(self, x):
        return self[1](self[0](x) + 1)


def lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )


def doubling(module, grads, *_):
    return (2 * grads[0],)


CHANGES = {
    "LoRA": lora,
    "first replaced": lambda m: m.__setitem__(0, nn.Linear(4, 8)),
    "activation replaced": lambda m: m.__setitem__(1, nn.ELU()),
    "activation deleted": lambda m: m.__delitem__(1),
    "layer inserted": lambda m: m.insert(1, nn.LayerNorm(8)),
    "slice": lambda m: m[:1],
    "child alone": lambda m: m[0],
    "hook on the first": lambda m: m[0].register_forward_hook(lambda _, x, y: y - 1),
    "hook on the activation": lambda m: m[1].register_forward_hook(lambda _, x, y: y + x[0]),
    "hook on the last": lambda m: m[2].register_forward_hook(lambda _, x, y: y * x[0].sum()),
    "hook on the parent": lambda m: m.register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(lambda _, x: -x[0]),
    "backward hook": lambda m: m[1].register_full_backward_hook(doubling),
    "backward pre-hook": lambda m: m[0].register_full_backward_pre_hook(doubling),
    "parametrization": lambda m: nn.utils.parametrizations.orthogonal(m[0]) and None,
    "subclass": lambda m: setattr(m[0], "__class__", Doubled),
    "own call": lambda m: setattr(m, "__class__", Shifted),
    "patched forward": lambda m: setattr(m[1], "forward", torch.sin),
    "patched parent": lambda m: setattr(m, "forward", m[0].forward),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "bias of one element": lambda m: setattr(m[0], "bias", nn.Parameter(torch.ones(1))),
    "frozen": lambda m: m[0].requires_grad_(False) and None,
}


@pytest.mark.parametrize("is_fused_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_means_what_it_does_to_the_unfused_model(change, is_fused_first):
    def changed(model):
        torch.manual_seed(1)
        result = CHANGES[change](model)
        return result if isinstance(result, nn.Module) and result is not model else model

    plain, x = small(), torch.randn(5, 4)
    fused = copy.deepcopy(plain)
    if is_fused_first:
        tt.fuse_modules(fused)
        assert uses_tenfuse(fused, x)
    plain, fused = changed(plain), changed(fused)
    if not is_fused_first:
        tt.fuse_modules(fused)
    assert_same(plain, fused, x)


@pytest.mark.parametrize("kind", [Reversed, Backwards])
def test_a_sequential_with_its_own_order_keeps_it(kind):
    assert_same(*pair_of(kind(nn.Linear(4, 4), nn.ReLU())), torch.randn(5, 4))


def test_the_fused_route_returns_when_a_hook_is_removed():
    (_, fused), x, seen = pair_of(small()), torch.randn(5, 4), []
    for register in (
        fused[1].register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda module, *_: seen.append(module)):
            assert not uses_tenfuse(fused, x)
        assert uses_tenfuse(fused, x)
    assert seen == [fused[1], *fused, fused]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (nn.ReLU, "forward", lambda _, x: x.sin()),
        (F, "linear", lambda x, w, b: x @ w.T - b),
        (F, "relu", lambda x, inplace: x.sin()),
        (nn.Module, "__call__", lambda module, x: module.forward(x) + 1),
        (nn.ReLU, "__call__", lambda _, x: x.sin()),
        (nn.Linear, "__call__", lambda layer, x: layer.forward(x) + 1),
    ],
)
def test_a_patch_to_pytorch_itself_applies(owner, name, value, monkeypatch):
    plain, fused = pair_of(small())
    monkeypatch.setattr(owner, name, value)
    assert_same(plain, fused, torch.randn(5, 4))


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantization_quantizes_every_layer():
    plain, fused = map(torch.ao.quantization.quantize_dynamic, pair_of(small()))
    x = torch.randn(5, 4)
    assert type(fused[0]) is type(plain[0]) is not nn.Linear and torch.equal(fused(x), plain(x))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4),
        lambda: torch.randn(0, 4),
        lambda: torch.randn(4, 5).T,
        lambda: torch.randn(*[1] * 12, 4),
        lambda: torch.randn(5, 4).as_subclass(Tagged),
        lambda: torch.randn(5, 4).to_sparse(),
        lambda: torch.nested.nested_tensor([torch.randn(2, 4)], layout=torch.jagged),
    ],
    ids=["vector", "empty", "transposed", "13 axes", "subclass", "sparse", "nested"],
)
def test_any_input_that_pytorch_takes_is_taken(make):
    (plain, fused), x = pair_of(small()), make()
    found, expected = fused(x), plain(x)
    assert type(found) is type(expected)
    torch.testing.assert_close(found.unbind(), expected.unbind())


@pytest.mark.parametrize("x", [torch.ones(5, 3), torch.ones(5, 4).double(), torch.ones(()), [1.0]])
def test_bad_input_gets_pytorchs_error(x):
    plain, fused = pair_of(small())
    with pytest.raises((RuntimeError, TypeError)) as expected:
        plain(x)
    with pytest.raises(expected.type) as found:
        fused(x)
    assert str(found.value) == str(expected.value)


class Residual(nn.Sequential):
    def forward(self, x):
        x += self[0](x)
        return x


@pytest.mark.parametrize("count", [2, 3], ids=["linear", "mlp"])
def test_the_input_of_a_frozen_layer_may_change_before_backward(count):
    inner = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.GELU(), nn.Linear(4, 4))
    plain, fused = pair_of(Residual(inner[:count]))
    assert assert_same(plain, fused, torch.randn(5, 4))


def test_a_change_to_what_backward_reads_raises():
    fused, x = pair_of(small())[1], torch.randn(5, 4, requires_grad=True)
    total = fused(hidden := x * 1).sum()
    hidden += 1
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
    total = fused.requires_grad_(False)(hidden).sum()
    hidden += 1
    for _ in range(2):
        total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):  # A second derivative starts from the input.
        torch.autograd.grad(total, x, create_graph=True)


def test_symbolic_trace_does_not_freeze_a_block_whose_input_is_a_buffer():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.positions = small(), nn.Buffer(torch.randn(5, 4))

        def forward(self, x):
            return x + self.block(self.positions)

    assert_same(*map(torch.fx.symbolic_trace, pair_of(Table())), torch.randn(5, 3))


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return torch.tensor(counter.get_total_flops())


def parameter_gradients(model, x):
    loss = lambda values: torch.func.functional_call(model, values, x).square().sum()  # noqa: E731
    return torch.func.grad(loss)(dict(model.named_parameters()))


def tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        return torch.autograd.forward_ad.unpack_dual(y).tangent


def exported_gradient(model, x, strict):
    with torch.no_grad():
        exported = torch.export.export(model, (x,), strict=strict).module()
    assert "tenfuse" not in exported.code
    x = x.clone().requires_grad_()
    return torch.autograd.grad(exported(x).square().sum(), [x, *exported.parameters()])


def onnx_result(model, x, dynamo):
    pytest.importorskip("onnxscript")
    from onnx import load_from_string
    from onnx.reference import ReferenceEvaluator

    if dynamo:
        proto = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        proto = load_from_string(file.getvalue())
    return ReferenceEvaluator(proto).run(None, {proto.graph.input[0].name: 2 * x.numpy()})


TOOLS = {
    "FlopCounterMode": flops,
    "func.grad": parameter_gradients,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "compiled vmap": lambda model, x: torch.compile(torch.vmap(model), backend="eager")(x),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "forward mode": tangent,
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "make_fx": lambda model, x: make_fx(model)(x)(2 * x),
    # PyTorch 2.16 has these two under their private names alone.
    "jit.trace": lambda model, x: torch.jit._trace.trace(model, x)(2 * x),
    "jit.script": lambda model, x: torch.jit._script.script(model)(x),
    "export": lambda model, x: exported_gradient(model, x, strict=False),
    "strict export": lambda model, x: exported_gradient(model, x, strict=True),
    "ONNX": lambda model, x: onnx_result(model, x, dynamo=True),
    "ONNX by TorchScript": lambda model, x: onnx_result(model, x, dynamo=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
def test_tracers_modes_and_transforms_see_the_plain_model(tool):
    (plain, fused), x = pair_of(small().eval()), torch.randn(5, 4)
    torch.testing.assert_close(TOOLS[tool](fused, x), TOOLS[tool](plain, x))


def test_an_export_loads_where_tenfuse_is_not_imported(tmp_path):
    (plain, fused), x = pair_of(small()), torch.ones(1, 4)
    torch.export.save(torch.export.export(fused, (x,)), tmp_path / "model.pt2")
    code = """
import sys, torch
print(torch.export.load(sys.argv[1]).module()(torch.ones(1, 4)).sum().item())
assert "tenfuse" not in sys.modules
"""
    found = float(run(sys.executable, "-c", code, tmp_path / "model.pt2"))
    assert found == pytest.approx(plain(x).sum().item(), abs=1e-6)


def test_a_default_device_does_not_switch_the_fused_route_off():
    with torch.device("cpu"):
        assert uses_tenfuse(pair_of(small())[1], torch.randn(5, 4))


def test_under_the_compiler_it_emits_the_operators_with_no_graph_break():
    from torch._dynamo.backends.common import aot_autograd

    def keep(graph, inputs):
        codes.append(graph.code)
        return graph

    (plain, fused), codes = pair_of(network()), []
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=aot_autograd(fw_compiler=keep))
    assert assert_same(plain, compiled, torch.randn(3, 16))
    assert "torch.ops.tenfuse." in codes[0] and "addmm" not in codes[0]
    plain[1], fused[1] = nn.ELU(), nn.ELU()
    assert assert_same(plain, compiled, torch.randn(3, 16))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    plain, fused = pair_of(network())
    other = duplicate(fused)
    for parameter in fused.parameters():
        parameter.detach().zero_()
    assert assert_same(plain, other, torch.randn(3, 16))
    assert tt.unfuse_modules(other) == 2 and type(other) is nn.Sequential


def test_a_replica_runs_its_own_children():
    (_, fused), other, x = pair_of(small()), small(), torch.randn(5, 4)
    replica = fused._replicate_for_data_parallel()
    replica._modules.update(other._modules)
    assert_close(replica(x), other(x))


def test_a_deleted_model_is_freed_at_once():
    fused = pair_of(small())[1]
    fused(torch.randn(5, 4))
    weight = weakref.ref(fused[0].weight)
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


def test_a_whole_model_saved_by_the_first_release_loads():
    """There, `fuse_modules` put a `tt.Linear` and an `nn.Identity` in the place of each pair."""
    model = torch.load(ROOT / "tests/fixtures/0.1.0/fused_sequential.pt", weights_only=False)
    plain = small()
    plain.load_state_dict(model.state_dict())
    assert type(model[0]) is tt.Linear and assert_same(plain, model, torch.randn(5, 4))
    tt.fuse_modules(model)
    assert assert_same(plain, model, torch.randn(5, 4))


def losses(model, x, labels, autocast):
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(x).float(), labels)
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.parametrize(("autocast", "rounding"), [(False, 1e-5), (True, 2e-2)])
def test_a_fused_model_follows_the_loss_curve(autocast, rounding, torch_device):
    plain = network().to(torch_device)
    fused = copy.deepcopy(plain)
    tt.fuse_modules(fused)
    x = torch.randn(128, 16, device=torch_device)
    expected, found = (losses(model, x, x[:, :4].argmax(1), autocast) for model in (plain, fused))
    assert expected[-1] < expected[0] / 4
    torch.testing.assert_close(found, expected, rtol=0, atol=rounding)
