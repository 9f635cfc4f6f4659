"""`tenfuse.torch.Linear` and `fuse_modules`."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import tenfuse.torch as tt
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


def test_fusing_keeps_parameters_keys_and_the_random_state():
    model = network().eval()
    parameters, keys, state = (
        list(model.parameters()),
        list(model.state_dict()),
        torch.get_rng_state(),
    )
    assert tt.fuse_modules(model) == 3
    assert [id(p) for p in model.parameters()] == [id(p) for p in parameters]
    assert list(model.state_dict()) == keys and torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())
    assert tt.fuse_modules(model) == 0


def test_fusing_keeps_a_layers_own_attributes():
    model = network()
    model[0].init_scale = 0.5
    model[3].activation = "a name that the fused layer needs"
    assert tt.fuse_modules(model) == 2
    assert model[0].init_scale == 0.5 and type(model[3]) is nn.Linear


@pytest.mark.parametrize(
    "activation", [nn.ReLU(True), nn.GELU(), nn.SiLU(), nn.Sigmoid(), nn.Tanh()], ids=repr
)
def test_shared_modules_are_fused_only_where_they_are_a_pair(activation):
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, activation, shared, nn.Identity(), activation, shared, activation)
    x = torch.randn(5, 8)
    expected = model(x)
    assert tt.fuse_modules(model) == 2 and len(list(model.parameters())) == 2
    assert_close(model(x), expected)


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


HAZARDS = {
    "forward hook": lambda m: m[0].register_forward_hook(lambda *_: None),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(lambda *_: None),
    "backward hook": lambda m: m[1].register_full_backward_hook(lambda *_: None),
    "state-dict hook": lambda m: m[0].register_state_dict_post_hook(lambda *_: None),
    "parametrization": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
    "subclass": lambda m: setattr(m[0], "__class__", Doubled),
    "own order": lambda m: setattr(m, "__class__", Reversed),
    "own iteration": lambda m: setattr(m, "__class__", Backwards),
    "own call": lambda m: setattr(m, "__class__", Shifted),
    "patched forward": lambda m: setattr(m[1], "forward", torch.sin),
    "buffer": lambda m: m[0].register_buffer("scale", torch.ones(1)),
    "other activation": lambda m: setattr(m, "1", nn.ELU()),
    "complex": lambda m: setattr(m, "0", nn.Linear(4, 4, dtype=torch.complex64)),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_what_cannot_be_proved_safe_is_left_alone(hazard):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    HAZARDS[hazard](model)
    before = list(model)
    assert tt.fuse_modules(model) == 0 and list(model) == before


def test_nothing_is_fused_under_a_hook_on_every_module():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert tt.fuse_modules(model) == 0
    assert tt.fuse_modules(model) == 1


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


def test_a_fused_model_can_be_saved_compiled_exported_and_traced():
    model, x, file = network(), torch.randn(3, 16), io.BytesIO()
    tt.fuse_modules(model)
    torch.save(model, file)
    file.seek(0)
    torch.compiler.reset()
    for other in (
        torch.load(file, weights_only=False),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (x,)).module(),
        make_fx(model)(x),
    ):
        assert torch.equal(other(2 * x), model(2 * x))
