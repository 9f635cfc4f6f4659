"""LoRALinear against its formula in float64."""

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close, launches


def adapted(device="cpu", **options):
    layer = tn.nn.LoRALinear(tn.nn.Linear(6, 5, device=device, **options), rank=2, alpha=3)
    layer.load_state_dict({"lora_B": tn.randn((5, 2))}, strict=False)
    return layer


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("shape", [(3, 4, 6), (6,)])
def test_values_gradients_and_the_merged_layer(device, activation, shape):
    layer = adapted(device, activation=activation)
    x = tn.randn(shape, device=device, requires_grad=True)
    tensors = {key: as_torch(value) for key, value in layer.state_dict().items()}
    twin = {key: value.double().requires_grad_() for key, value in tensors.items()}
    twin_x = as_torch(x.detach()).double().requires_grad_()
    expected = twin_x @ (twin["weight"] + 1.5 * twin["lora_B"] @ twin["lora_A"]).T + twin["bias"]
    expected = torch.nn.functional.gelu(expected) if activation == "gelu" else expected
    (expected**2).sum().backward()
    (layer(x) ** 2).sum().backward()
    assert_close(layer(x), expected)
    assert_close(layer.merge()(x), expected)
    assert_close(x.grad, twin_x.grad)
    assert_close(layer.lora_A.grad, twin["lora_A"].grad)
    assert_close(layer.lora_B.grad, twin["lora_B"].grad)
    assert layer.base_weight.grad is None and layer.bias.grad is None


def test_it_starts_as_its_base_and_adds_only_the_two_small_gemms():
    base, x = tn.nn.Linear(6, 5, bias=False), tn.randn((4, 6))
    layer = tn.nn.LoRALinear(base, rank=2)
    assert layer(x).tolist() == base(x).tolist()
    assert [key for key, _ in layer.named_parameters()] == ["weight", "lora_A", "lora_B"]
    assert launches(lambda: tn.nn.Sequential(layer, tn.nn.ReLU())(x)) == 3
    with pytest.raises(tn.InvalidArgument, match="rank"):
        tn.nn.LoRALinear(base, rank=0)


def test_a_half_base_gets_float32_factors():
    layer, x = adapted(dtype="bfloat16"), tn.randn((4, 6), dtype="bfloat16")
    layer(x).sum().backward()
    assert (layer(x).dtype, layer.merge().weight.dtype) == ("bfloat16", "bfloat16")
    assert layer.lora_A.grad.dtype == "float32"


def test_a_function_that_is_given_its_weight_applies_and_trains_the_adapter(device):
    layer, x = adapted(device), tn.randn((4, 6), device=device)
    factors = layer.lora_A, layer.lora_B
    direct, called = tn.linear(x, layer.weight, layer.bias), layer(x)
    assert_close(direct, as_torch(called.detach()))
    gradients = (tn.grad((y**2).sum(), factors) for y in (direct, called))
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, as_torch(expected))
    with tn.no_grad(), pytest.raises(tn.InvalidArgument, match="read-only"):
        layer.weight[...] = 0
