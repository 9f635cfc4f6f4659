"""Autograd, layers, optimizers and graphs."""

import copy
import os
import pickle
import sys

import numpy as np
import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, launches


def small_model(device="cpu"):
    first, second = tn.nn.Linear(6, 9, device=device), tn.nn.Linear(9, 3, device=device)
    return tn.nn.Sequential(first, tn.nn.GELU(), second)


def batch(device="cpu"):
    return tn.randn((8, 6), device=device), tn.asarray([0, 1, 2, 0, 1, 2, 0, 1], device=device)


def train_step(model, optimizer, x, labels):
    optimizer.zero_grad()
    loss = tn.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss


def test_backward_accumulates_and_grad_leaves_it_alone():
    x = tn.asarray([1.0, 2.0], requires_grad=True)
    assert x.grad is None and x.is_leaf and not (x * x).is_leaf
    (x * x).backward(np.ones(2, np.float32))
    (x * x).sum().backward()
    (slope,) = tn.grad((x**3).sum(), x, create_graph=True)
    assert tn.grad(slope.sum(), [x])[0].tolist() == [6, 12]
    assert x.grad.tolist() == [4, 8]
    x.grad = None
    assert x.grad is None


def test_no_grad_is_a_context_and_a_decorator():
    x = tn.ones(1, requires_grad=True)
    with pytest.raises(KeyError), tn.no_grad():
        with tn.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        raise KeyError
    double = tn.no_grad()(lambda: x * 2)
    assert not double().requires_grad and not double().requires_grad and tn.is_grad_enabled()


def test_a_saved_tensor_that_changed_makes_backward_raise():
    x, scale = tn.ones(2, requires_grad=True), tn.ones(2)
    y = (x * scale).sum()
    scale[0] = 5
    with pytest.raises(tn.Error, match="in place"):
        y.backward()


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}), ("AdamW", {})],
)
def test_training_follows_pytorch(name, options, device):
    model, (x, labels) = small_model(device), batch(device)
    twin = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.GELU(), torch.nn.Linear(9, 3))
    twin.load_state_dict({key: as_torch(value) for key, value in model.state_dict().items()})
    ours = getattr(tn.optim, name)(model.parameters(), **options)
    theirs = getattr(torch.optim, name)(twin.double().parameters(), **options)
    for step in range(10):
        if step == 5:
            ours.lr = theirs.param_groups[0]["lr"] = ours.lr / 2
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(as_torch(x).double()), as_torch(labels))
        loss.backward()
        theirs.step()
        assert_close(train_step(model, ours, x, labels), loss)
    for parameter, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(parameter, expected)


def test_sequential_fuses_a_linear_with_its_activation():
    model, (x, _) = small_model(), batch()
    assert launches(lambda: model(x)) == 2
    assert_close(model(x), model[2](tn.gelu(model[0](x))))


def test_a_narrower_input_keeps_the_master_weights():
    layer = tn.nn.Linear(4, 2, activation="relu")
    y = layer(tn.ones((3, 4), dtype="bfloat16"))
    y.sum().backward()
    assert (y.dtype, layer.weight.dtype, layer.weight.grad.dtype) == ("bfloat16", *["float32"] * 2)


class Tied(tn.nn.Module):
    def __init__(self):
        self.blocks = [tn.nn.Linear(2, 2, bias=False) for _ in range(2)]
        self.blocks[1].weight = self.blocks[0].weight
        self.offset = tn.randn(2)

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)) + self.offset


def test_a_subclass_has_the_state_of_its_attributes():
    model, other, x = Tied(), Tied(), tn.ones(2)
    assert list(model.state_dict()) == ["blocks.0.weight", "blocks.1.weight", "offset"]
    assert len(model.named_parameters()) == 2 and len(model.parameters()) == 1
    other.load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(x).tolist() == model(x).tolist() and len(twin.parameters()) == 1
    model(x).sum().backward()
    model.zero_grad()
    assert model.parameters()[0].grad is None


def test_layers_in_a_dict_are_part_of_the_state():
    model = tn.nn.Module()
    model.heads = {"left": tn.nn.Linear(2, 2)}
    assert list(model.state_dict()) == ["heads.left.weight", "heads.left.bias"]
    assert len(model.parameters()) == 2


def test_a_bad_state_dict_is_named_and_changes_nothing():
    model = small_model()
    before = {key: value.tolist() for key, value in model.state_dict().items()}
    zeros = {key: tn.zeros_like(value) for key, value in model.state_dict().items()}
    with pytest.raises(tn.ShapeMismatch, match=r"2\.bias"):
        model.load_state_dict(zeros | {"2.bias": np.zeros(4, np.float32)})
    with pytest.raises(tn.InvalidArgument, match="extra"):
        model.load_state_dict(zeros | {"extra": tn.ones(1)})
    assert {key: value.tolist() for key, value in model.state_dict().items()} == before


def test_a_replayed_step_gives_the_bits_of_calling_it(device):
    model, (x, labels) = small_model(device), batch(device)
    twin = copy.deepcopy(model)
    captured, called = (tn.optim.AdamW(each.parameters()) for each in (model, twin))
    graph = tn.capture(lambda: train_step(model, captured, x, labels), device)
    train_step(twin, called, x, labels)
    for lr in (1e-3, 1e-2, 1e-2):
        captured.lr = called.lr = lr
        x[...] = tn.randn(x.shape)
        graph.replay()
        train_step(twin, called, x, labels)
    assert [p.tobytes() for p in model.parameters()] == [p.tobytes() for p in twin.parameters()]


def test_an_error_in_a_captured_step_reaches_the_caller(device):
    with pytest.raises(ZeroDivisionError):
        tn.capture(lambda: 1 / 0, device)
    assert tn.ones(2, device=device).sum().item() == 2


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def own_steps():
    model, (x, labels) = small_model(), batch()
    optimizer = tn.optim.AdamW(model.parameters())

    def step(number):
        def network(x):
            return tn.fused_map(lambda y: y * (1 + 1 / number), model(x))

        train_step(network, optimizer, tn.asarray(x.numpy()), labels).item()

    return step


def pytorch_steps():
    import tenfuse.torch

    layer, x = tenfuse.torch.Linear(6, 3, activation="gelu"), torch.randn(8, 6)
    return lambda number: layer(x).sum().backward()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.unsanitized("the sanitizer holds freed memory back")
@pytest.mark.parametrize("make_step", [own_steps, pytorch_steps])
@pytest.mark.parametrize("steps", [10_000, pytest.param(100_000, marks=pytest.mark.full)])
def test_memory_stays_flat(make_step, steps):
    step = make_step()
    for number in range(1, 1000):
        step(number)
    live, resident = tn.stats().live_bytes, resident_bytes()
    for number in range(1, steps):
        step(number)
    assert tn.stats().live_bytes <= live
    # The smallest leak, one 32-byte block a step, would be over this.
    assert resident_bytes() - resident < 256 * 1024
