"""The Module base and its containers."""

import copy
import pickle

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, launches


def model_in(nn, library):
    """The same model, for tenfuse and for PyTorch."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Identity())
            self.register_buffer("shift", library.ones(3))
            self.register_buffer("count", library.zeros((), dtype=library.int64))
            self.register_buffer("mask", library.ones(3), persistent=False)

        def forward(self, x, skip, *, gain):
            return self.inner(x) * self.mask * gain + skip + self.shift

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])
            self.head = nn.Linear(3, 2, bias=False)

        def forward(self, x):
            for block in self.blocks:
                x = block(x, x, gain=2)
            return self.head(x)

    return Model()


def keys(named):
    return [key for key, _ in named]


def test_names_and_values_are_pytorchs():
    ours, theirs = model_in(tn.nn, tn), model_in(torch.nn, torch)
    for method in ("named_parameters", "named_buffers", "named_children", "named_modules"):
        assert keys(getattr(ours, method)()) == keys(getattr(theirs, method)())
    assert set(ours.state_dict()) == set(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    x = tn.randn((4, 3))
    assert_close(ours(x), theirs(as_torch(x)))


def test_the_mode_reaches_every_module():
    model = model_in(tn.nn, tn)
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())


def test_a_lenient_load_reports_what_it_passed_over():
    model = tn.nn.Linear(2, 2)
    state = {"bias": tn.asarray([1.0, 2.0]), "other": tn.ones(1)}
    with pytest.raises(tn.InvalidArgument, match=r'"weight" is missing.*no key "other"'):
        model.load_state_dict(state)
    assert model.load_state_dict(state, strict=False) == (["weight"], ["other"])
    assert model.bias.tolist() == [1, 2]
    with pytest.raises(tn.ShapeMismatch, match="bias"):
        model.load_state_dict({"bias": tn.ones(3)}, strict=False)
    with pytest.raises(TypeError, match=r'"epoch".*got int'):
        model.load_state_dict({"epoch": 3}, strict=False)


def test_to_moves_and_converts_in_place(device):
    model, x = model_in(tn.nn, tn), tn.randn((4, 3))
    weight, expected = model.head.weight, model(x)
    expected.sum().backward()
    assert model.to(device) is model and model.head.weight is weight
    assert_close(model(x.to(device)), as_torch(expected.detach()))
    model.to("float16")
    for tensor in (weight, weight.grad, model.blocks[0].mask):
        assert (tensor.device, tensor.dtype) == (tn.Device(device), "float16")
    assert weight.requires_grad and model.blocks[0].count.dtype == "int64"
    assert model.to("cpu", tn.float32).head.weight.dtype == "float32"
    with pytest.raises(tn.DTypeMismatch, match="int32"):
        model.to(tn.int32)
    with pytest.raises(tn.InvalidArgument, match="tpu"):
        model.to("tpu", "float16")
    assert weight.dtype == "float32"


def test_float64_is_converted_on_its_way_to_or_from_a_device(device):
    theirs = torch.nn.Linear(3, 2, dtype=torch.float64)
    ours = tn.nn.Linear(3, 2, device=device)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    assert ours.weight.tolist() == theirs.weight.float().tolist()

    optimizers = [
        library.optim.Adam(model.parameters(), lr=0.1)
        for library, model in ((tn, ours), (torch, theirs))
    ]
    for place, dtype in ((device, "float32"), ("cpu", "float64"), (device, "float32")):
        ours.to(place, dtype)
        assert (ours.weight.device, ours.weight.dtype) == (tn.Device(place), dtype)
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            (model.weight**2).sum().backward()
            optimizer.step()
    assert_close(ours.weight, theirs.weight.float())


def test_a_registered_buffer_stays_one_when_it_is_computed_from_a_parameter():
    ours, theirs = (model_in(library.nn, library).blocks[0] for library in (tn, torch))
    for model in (ours, theirs):
        model.shift = model.shift + 0 * model.inner[0].bias
        model.cached = model.inner[0].bias * 2
    for _ in range(2):
        assert set(ours.state_dict()) == set(theirs.state_dict())
        assert keys(ours.named_parameters()) == keys(theirs.named_parameters())
        assert ours.to("float16").shift.dtype == "float16" and ours.shift.tolist() == [1, 1, 1]


def test_a_frozen_parameter_stays_one():
    model = tn.nn.Sequential(tn.nn.Linear(2, 2), tn.nn.Linear(2, 2))
    model[0].requires_grad_(False)
    model[1].bias.requires_grad = False
    model(tn.ones(2)).sum().backward()
    assert [p.grad is not None for p in model.parameters()] == [False, False, True, False]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert [p.requires_grad for p in twin.requires_grad_().parameters()] == [True] * 4


def test_a_copy_of_a_seeded_layer_draws_what_the_layer_would():
    layer, x = tn.nn.Dropout(generator=tn.Generator(-3)), tn.ones(64)
    layer(x)
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = layer(x).tolist()
    assert [twin(x).tolist() for twin in twins] == [expected, expected]


def test_any_layer_may_fuse_the_activation_but_not_through_an_override():
    class Doubler(tn.nn.Module):
        def forward(self, x):
            return x * 2

        def forward_fused(self, x, activation):
            return tn.fused_map(lambda x: tn.activate(activation, x * 2), x)

    class Negator(Doubler):
        def forward(self, x):
            return -x

    x = tn.asarray([-1.0, 2.0])
    fused = tn.nn.Sequential(Doubler(), tn.nn.ReLU())
    assert fused(x).tolist() == [0, 4] and launches(lambda: fused(x)) == 1
    assert tn.nn.Sequential(Negator(), tn.nn.ReLU())(x).tolist() == [1, 0]
