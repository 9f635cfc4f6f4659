"""The Module base and its containers."""

import collections
import copy
import pickle
import sys
import types

import pytest
import torch

import tenfuse as tn
from processes import run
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


@pytest.mark.parametrize("patch", ["instance", "subclass", "class", "layer's class"])
def test_sequential_runs_a_patched_layer(patch, monkeypatch):
    class Called(tn.nn.ReLU):
        def __call__(self, x):
            return x * 0 + 7

    model = tn.nn.Sequential(tn.nn.Linear(2, 2), Called() if patch == "subclass" else tn.nn.ReLU())
    if patch == "instance":
        model[1].forward = lambda x: x * 0 + 7
    elif patch != "subclass":
        kind = tn.nn.Activate if patch == "class" else tn.nn.Linear
        monkeypatch.setattr(kind, "forward", lambda self, x: x * 0 + 7)
    assert model(tn.ones(2)).tolist() == [7, 7]


class Holder(tn.nn.Module):
    def __init__(self, make):
        self.scale = tn.nn.Parameter(tn.ones(2))
        self.w = make(self)


def test_a_parameter_is_trained_whatever_computed_it():
    model = Holder(lambda _: tn.nn.Parameter(tn.ones(2, requires_grad=True) * 0.5))
    model.w.sum().backward()
    tn.optim.SGD(model.parameters(), lr=0.25).step()
    assert model.w.tolist() == [0.25, 0.25] and isinstance(model.w, tn.nn.Parameter)
    frozen = Holder(lambda _: [tn.nn.Parameter(tn.ones(2), requires_grad=False), tn.ones(2)])
    for twin in (frozen, copy.deepcopy(frozen), frozen.to("float64")):
        assert keys(twin.named_parameters()) == ["scale", "w.0"] and not twin.w[0].requires_grad
    assert not isinstance(frozen.w[1], tn.nn.Parameter)
    with pytest.raises(tn.DTypeMismatch, match="Parameter"):
        tn.nn.Parameter(tn.arange(2), requires_grad=False)


def test_what_would_go_untrained_is_refused():
    def drawn(_=None):
        return tn.randn(2, requires_grad=True) * 0.02

    model = Holder(lambda _: [])
    for attempt in [
        lambda: Holder(drawn),
        lambda: Holder(lambda _: {"a": [drawn()]}),
        lambda: Holder(lambda self: drawn() * self.scale),
        lambda: setattr(model, "late", drawn()),
        lambda: setattr(model, "scale", model.scale * 2),
        lambda: setattr(model, "scale", tn.zeros(2)),
        lambda: (model.w.append(drawn()), model.parameters()),
    ]:
        with pytest.raises(tn.InvalidArgument, match=r"nn\.Parameter"):
            attempt()
    assert list(Holder(lambda self: self.scale[:1]).state_dict()) == ["scale"]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_what_forward_keeps_is_not_state(requires_grad):
    class Caching(tn.nn.Module):
        def __init__(self):
            self.mean, self.cache, self.history = tn.zeros(2), None, []

        def forward(self, x):
            self.cache, self.input, self.pair = x * 2, x, (x + 1, x + 2)
            self.history.append(x * 3)
            self.mean = self.mean + x
            return x

    model = Caching()
    model(tn.ones(2, requires_grad=requires_grad))
    model.forward(tn.ones(2, requires_grad=requires_grad))
    model.cache, model.later = tn.zeros(2), tn.zeros(2)
    assert list(model.state_dict()) == ["mean", "later"] and model.parameters() == []
    assert model.state_dict()["mean"].tolist() == [2, 2]


def test_an_update_in_place_reaches_a_frozen_module_or_raises():
    model = tn.nn.Sequential(tn.nn.Linear(2, 2), tn.nn.BatchNorm1d(2))
    average = copy.deepcopy(copy.deepcopy(model).requires_grad_(False))
    t, start = tn.ones(2, requires_grad=True), average[0].bias.numpy().copy()
    with pytest.raises(tn.InvalidArgument, match="no_grad"):
        average[0].bias += t
    with pytest.raises(tn.InvalidArgument, match="no_grad"):
        average[1].running_mean += t
    state = average.state_dict()
    with tn.no_grad():
        average[0].bias += t
    for a, p in zip(average.parameters(), model.parameters(), strict=True):
        with pytest.raises(tn.InvalidArgument, match="no_grad"):
            a -= 0.5 * (a - p)
        with tn.no_grad():
            a -= 0.5 * (a - p)
    assert keys(average.named_parameters()) == keys(model.named_parameters())
    assert state["0.bias"].tolist() == pytest.approx(start + 0.5)


def test_a_module_can_be_converted_while_other_threads_run_it():
    code = """
import threading, tenfuse as tn
model = tn.nn.Sequential(tn.nn.Linear(64, 256), tn.nn.GELU(), tn.nn.Linear(256, 8))
x, done, sums = tn.randn((16, 64)), threading.Event(), []
expected = model(x).sum().item()
def work():
    while not done.is_set():
        try:
            sums.append(model(x).sum().item())
        except tn.DTypeMismatch:  # The conversion fell between two ops.
            pass
threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads: thread.start()
for _ in range(100): model.to("float64").to("float32")
while not sums: pass
done.set()
for thread in threads: thread.join()
print(max(abs(each - expected) for each in sums))
"""
    assert float(run(sys.executable, "-c", code, timeout=120)) < 1e-3


@pytest.mark.parametrize("make", [lambda: tn.nn.Linear(2, 2), lambda: tn.nn.Parameter(tn.ones(2))])
@pytest.mark.parametrize(
    "hide",
    [
        lambda x: {x},
        lambda x: [collections.deque([x])],
        lambda x: collections.UserDict(a=x),
        lambda x: collections.UserList([x]),
        lambda x: types.SimpleNamespace(a=[x]),
    ],
)
def test_a_weight_in_a_container_that_is_not_searched_is_refused(hide, make):
    model, weight = tn.nn.Sequential(tn.nn.Module()), make()
    model[0].hidden = hide(weight)
    for call in (model.parameters, model.state_dict):
        with pytest.raises(tn.InvalidArgument, match='"hidden" keeps a parameter'):
            call()
    model.shown = weight
    assert model.parameters()


def test_a_weight_computed_from_a_discarded_leaf_is_refused():
    class Lazy(tn.nn.Module):
        def forward(self, x):
            self.w = tn.randn(2, requires_grad=True) * 0.02

    class Borrowing(tn.nn.Module):
        def __init__(self):
            self.w = tn.nn.Linear(2, 2).weight * 0.02

    for call in (lambda: Lazy()(tn.ones(2, requires_grad=True)), Borrowing):
        with pytest.raises(tn.InvalidArgument, match=r"nn\.Parameter"):
            call()


def test_activations_may_be_kept_whatever_became_of_the_input():
    class Caching(tn.nn.Module):
        def __init__(self):
            self.history = collections.deque()

        def forward(self, x):
            self.history.append(x)
            self.last = x * 2

    for x in (tn.ones(2, requires_grad=True) * 3, tn.ones(2, requires_grad=True)):
        model = Caching()
        model(x)
        assert model.parameters() == [] and model.last.requires_grad


def test_two_tensors_cannot_share_a_key():
    model = tn.nn.Module()
    model.table = {1: tn.ones(1), "1": tn.zeros(1)}
    with pytest.raises(tn.InvalidArgument, match=r'key "table\.1"'):
        model.state_dict()
