"""Quantized weights. The `gguf` package is the independent reader of their blocks."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from reference import as_torch

gguf = pytest.importorskip("gguf")

FORMATS = ["q4_0", "q5_0", "q8_0", "q4_k", "q6_k", "mxfp4"]
# The error of llama.cpp's quantizers on standard normal weights; the package lacks these two.
K_QUANT_ERRORS = {"q4_k": 0.0713, "q6_k": 0.0177}


def kind_of(format):
    return gguf.GGMLQuantizationType[format.upper()]


def values_of(weight):
    """In float64, for a weight that is not transposed."""
    blocks = np.array(weight.blocks.to("cpu").numpy())
    return torch.from_numpy(gguf.quants.dequantize(blocks, kind_of(weight.format))).double()


def random_weight(shape, format, device="cpu"):
    return tn.quantize(tn.randn(shape) * shape[-1] ** -0.5, format).to(device)


def twins(shape, device="cpu", dtype="float32"):
    x = tn.randn(shape).astype(dtype)
    return x.to(device).detach().requires_grad_(), as_torch(x).double().requires_grad_()


def assert_near(found, expected, tolerance=2e-6):
    found = found if torch.is_tensor(found) else as_torch(found.detach())
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


def check_both_ways(ours, theirs, x, peer, tolerance=3e-6):
    y, expected = ours(x), theirs(peer)
    assert_near(y, expected, tolerance)
    grad = tn.randn(y.shape).astype(y.dtype)
    y.backward(grad.to(y.device))
    expected.backward(as_torch(grad).double())
    assert_near(x.grad, peer.grad, tolerance)


@pytest.fixture
def int8_activations():
    tn.set_allow_int8_activations(True)
    yield
    tn.set_allow_int8_activations(False)


@pytest.mark.parametrize("format", FORMATS)
def test_any_bytes_dequantize_exactly_as_in_the_gguf_package(format, device):
    size = gguf.GGML_QUANT_SIZES[kind_of(format)][1]
    blocks = np.random.default_rng(0).integers(0, 256, (2, 90, 3 * size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, kind_of(format))
    found = tn.QuantizedTensor(blocks, format).to(device).dequantize().numpy()
    # A GPU may flush a subnormal number, and WGSL has no infinities.
    counts = np.isfinite(expected) & ((np.abs(expected) > 2e-38) | (device == "cpu"))
    assert counts.mean() > 0.75
    np.testing.assert_array_equal(found[counts], expected[counts])


def test_an_mxfp4_block_of_ones_with_scale_byte_134_is_128(device):
    block = tn.asarray([[134] + [0x22] * 16], dtype="uint8", device=device)
    assert tn.QuantizedTensor(block, "mxfp4").dequantize().tolist() == [[128] * 32]


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_has_no_more_error_than_the_reference(format):
    weight = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    error = np.std(values_of(tn.quantize(weight, format)).numpy() - weight)
    if format in K_QUANT_ERRORS:
        assert error <= 1.02 * K_QUANT_ERRORS[format]
    else:
        theirs = gguf.quants.quantize(weight, kind_of(format))
        assert error <= np.std(gguf.quants.dequantize(theirs, kind_of(format)) - weight)


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_keeps_zeros_constants_and_outliers(format):
    weight = np.zeros((6, 256), np.float32)
    weight[1], weight[2], weight[3, 7], weight[4] = 3, -3, 2e4, 1e-42
    weight[5] = 5 + np.linspace(0, 1, 256)
    found = values_of(tn.quantize(weight, format)).numpy()
    slack = 0.25 if format == "mxfp4" else 0.04
    assert (np.abs(found - weight) <= slack * np.abs(weight).max(1, keepdims=True) + 1e-30).all()


@pytest.mark.parametrize(
    ("weight", "format", "error", "message"),
    [
        (np.ones((4, 48), "f"), "q4_0", tn.ShapeMismatch, r"quantize.*\[4, 48\].*multiple of 32"),
        (np.ones((4, 576), "f"), "q4_k", tn.ShapeMismatch, "q4_k.*multiple of 256"),
        (np.full((2, 32), np.nan, "f"), "q8_0", tn.InvalidArgument, r"quantize.*\[2, 32\].*NaN"),
        (np.full((2, 256), -np.inf, "f"), "q6_k", tn.InvalidArgument, "infinity"),
        (np.full((2, 32), 1e6, "f"), "q4_0", tn.InvalidArgument, "beyond the range of q4_0"),
        (np.full((2, 256), 3e38, "f"), "q4_k", tn.InvalidArgument, "beyond the range of q4_k"),
        (np.ones((2, 32), "i"), "q4_0", tn.DTypeMismatch, "int32"),
        (np.ones((2, 32), "f"), "q3_k", tn.InvalidArgument, "q3_k.*use one of q4_0"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused(weight, format, error, message):
    with pytest.raises(error, match=message):
        tn.quantize(weight, format)


def test_its_properties_and_copies():
    weight = random_weight((3, 5, 64), "q5_0")
    assert (weight.shape, weight.T.shape, weight.nbytes) == ((3, 5, 64), (3, 64, 5), 3 * 5 * 2 * 22)
    assert weight.to("cpu") is weight is copy.deepcopy(weight)
    for each in pickle.loads(pickle.dumps(weight.T)), weight.T.T.T:
        assert torch.equal(as_torch(each.dequantize("float64")), values_of(weight).mT)
    with pytest.raises(tn.InvalidArgument, match="read-only"):
        tn.assign(weight.blocks, 0)


def test_only_a_weight_can_be_quantized():
    weight, x = random_weight((32, 32), "q4_0"), tn.ones((32, 32))
    for call in (
        lambda: tn.exp(weight),
        lambda: tn.reshape(weight, -1),
        lambda: x + weight,
        lambda: tn.linear(weight, x),
        lambda: tn.linear(x, x, residual=weight),
        lambda: tn.linear(x.astype("int8"), weight),
        lambda: tn.fused_matmul(x, x, lambda acc, other: acc + other, weight),
        lambda: tn.linear_cross_entropy(weight, x, tn.zeros(32, dtype="int64")),
    ):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("format", FORMATS)
def test_linear_is_that_of_the_dequantized_weight(format, device):
    weight = random_weight((37, 512), format, device)
    (x, peer), (bias, peer_bias) = twins((2, 9, 512), device), twins((37,), device)
    check_both_ways(
        lambda x: tn.linear(x, weight, bias, "gelu"),
        lambda x: F.gelu(F.linear(x, values_of(weight), peer_bias)),
        *(x, peer),
    )
    assert_near(bias.grad, peer_bias.grad)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_every_route_on_the_cpu(dtype):
    rng = np.random.default_rng(1)
    tolerance = {"float32": 3e-6, "float64": 1e-14, "bfloat16": 8e-3, "float16": 1e-3}[dtype]
    for rows, outputs, spans in [
        *[(1, 1, 1), (1, 300, 9), (3, 17, 36), (5, 2, 2), (0, 4, 1), (2, 0, 1), (2, 3, 0)],
        *[(7, 1100, 1), (40, 70, 5), (300, 90, 3), (260, 530, 2)],
    ]:
        format = rng.choice(FORMATS)
        width = spans * 256 + (0 if format.endswith("k") or not spans else 96)
        weight = tn.quantize(tn.randn((outputs, width)) / 16, format)
        values = as_torch(weight.dequantize("float64"))
        ours, theirs = (lambda x, w=weight: x @ w.T), (lambda x, w=values: x @ w.T)
        check_both_ways(ours, theirs, *twins((rows, width), dtype=dtype), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("format", FORMATS)
def test_each_weight_is_multiplied_as_it_dequantizes(format, dtype, device):
    """Rows of the identity pick weights out, here from rows that start anywhere."""
    width = 768 if format.endswith("k") else 608
    whole = random_weight((71, width), format, device)
    weight = tn.QuantizedTensor(whole.blocks[1:], format)
    for first, rows in (width - 1, 1), (250, 13), (width - 300, 60):
        picks = tn.eye(rows, width, k=first, dtype=dtype, device=device)
        found = as_torch(tn.linear(picks, weight))
        expected = values_of(weight).to(found.dtype).T[first : first + rows]
        if device == "cuda" and dtype != "float32":
            # The scale has been rounded too.
            largest = expected.abs().max().item()
            torch.testing.assert_close(
                found, expected, rtol=0, atol=largest * torch.finfo(found.dtype).eps
            )
            assert_near(
                found, values_of(weight).T[first : first + rows], torch.finfo(found.dtype).eps / 2
            )
        else:
            assert torch.equal(found, expected)


def test_gemm_writes_into_out(device):
    weight, x = random_weight((40, 64), "q8_0", device), tn.randn((3, 64), device=device)
    out = tn.zeros((3, 50), device=device)
    tn.gemm(x, weight.T, out=out[:, 5:45])
    assert_near(out, F.pad(as_torch(x).double() @ values_of(weight).T, (5, 5)))


def test_a_captured_step_keeps_its_quantized_weight(device):
    weight, x = random_weight((40, 64), "q4_0", device), tn.randn((1, 64), device=device)
    y, values = tn.empty((1, 40), device=device), values_of(weight)
    graph = tn.capture(lambda weight=weight: tn.assign(y, tn.linear(x, weight)), device)
    del weight
    x += 1
    graph.replay()
    assert_near(y, as_torch(x).double() @ values.T)


@pytest.mark.parametrize("shape", [(64, 5), (3, 64, 5)])
@pytest.mark.parametrize("batch", [(), (3,), (2, 1)])
def test_a_transposed_input_broadcast_over_weights_has_a_gradient(shape, batch, device):
    weight = random_weight((*batch, 32, 64), "q4_0", device)
    check_both_ways(
        lambda x: tn.matmul(x.mT, weight.T),
        lambda x: x.mT @ values_of(weight).mT,
        *twins(shape, device),
    )


def test_a_batch_of_weights_and_reduced_results(device):
    weight = random_weight((2, 40, 64), "q8_0", device)
    check_both_ways(
        lambda x: tn.fused_matmul(x, weight.T, lambda acc: tn.logsumexp(acc, axis=-1)),
        lambda x: torch.logsumexp(x @ values_of(weight).mT, -1),
        *twins((2, 6, 64), device),
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_take_quantized_weights_beside_dense_ones(recompute, device):
    gate, down = random_weight((96, 64), "q4_0", device), random_weight((64, 96), "mxfp4", device)
    up, peer_up = twins((96, 64), device)
    w_gate, w_down = values_of(gate), values_of(down)
    check_both_ways(
        lambda x: tn.gated_mlp(x, gate, up, down, residual=x, recompute=recompute),
        lambda x: (F.silu(x @ w_gate.T) * (x @ peer_up.T)) @ w_down.T + x,
        *twins((5, 64), device),
    )
    assert_near(up.grad, peer_up.grad)
    check_both_ways(
        lambda x: tn.mlp(x, gate, None, down, None, "tanh", recompute=recompute),
        lambda x: torch.tanh(x @ w_gate.T) @ w_down.T,
        *twins((5, 64), device),
    )


def test_embedding_and_the_loss(device):
    table, ids = random_weight((50, 256), "q6_k", device), [[3, 49, 3], [0, 7, 8]]
    rows = tn.embedding(tn.asarray(ids, device=device), table)
    assert torch.equal(as_torch(rows).double(), values_of(table)[torch.tensor(ids)])
    target = [4, -100, 49, 0]
    for reduction in "mean", "none":
        check_both_ways(
            lambda x, how=reduction: tn.linear_cross_entropy(
                x, table, tn.asarray(target, device=device), reduction=how
            ),
            lambda x, how=reduction: F.cross_entropy(
                x @ values_of(table).T, torch.tensor(target), reduction=how
            ),
            *twins((4, 256), device),
        )
    with pytest.raises(tn.IndexOutOfRange, match="embedding"):
        tn.embedding(tn.asarray([50], device=device), table).tolist()


def test_experts(device):
    shapes = {"q4_0": (3, 64, 32), "q5_0": (3, 64, 32), "q8_0": (3, 32, 64)}
    weights = [random_weight(shape, format, device) for format, shape in shapes.items()]
    gate, up, down = map(values_of, weights)
    check_both_ways(
        lambda x: tn.grouped_linear(x, weights[0], tn.asarray([2, 2, 7], device=device)),
        lambda x: torch.cat([x[:2] @ gate[0].T, x[2:] @ gate[2].T]),
        *twins((7, 32), device),
    )
    ids, shares = torch.randint(3, (6, 2)), torch.rand(6, 2)

    def mixture(x):
        every = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
        return (every[ids, torch.arange(6)[:, None]] * shares[..., None]).sum(1)

    routing = [tn.asarray(each.numpy(), device=device) for each in (ids, shares)]
    check_both_ways(lambda x: tn.moe(x, *weights, *routing), mixture, *twins((6, 32), device))


@pytest.mark.parametrize("format", FORMATS)
def test_int8_activations_are_rounded_in_runs_of_32(format, int8_activations):
    if "scalar" in tn.describe("cpu"):
        pytest.skip("the scalar kernels never round activations")
    width = 768 if format.endswith("k") else 608
    weight, x = random_weight((301, width), format), torch.randn(11, width)
    runs = x.reshape(11, -1, 32)
    scales = runs.abs().amax(-1, keepdim=True) / 127
    rounded = ((runs * (1 / scales)).round() * scales).reshape(x.shape).double()
    y, totals = tn.fused_matmul(
        tn.from_dlpack(x), weight.T, lambda acc: (acc, tn.sum(acc * acc, axis=-1))
    )
    assert_near(y, rounded @ values_of(weight).T, 1e-5)
    assert_near(totals, as_torch(y).double().square().sum(-1))
    for row in range(3):
        assert tn.linear(tn.from_dlpack(x[row]), weight).tobytes() == y[row].tobytes()
    x[1, 5], x[2] = torch.nan, 0
    spoilt = as_torch(tn.linear(tn.from_dlpack(x), weight))
    assert spoilt[1].isnan().all() and not spoilt[2].any() and spoilt[0].isfinite().all()


def test_no_dense_copy_of_a_weight_is_made_on_the_cpu():
    weight, x = random_weight((4096, 2048), "q4_0"), tn.randn((64, 2048), requires_grad=True)
    tn.reset_stats()
    before = tn.stats().live_bytes
    tn.linear(x, weight).sum().backward()
    assert tn.stats().peak_bytes - before < 4096 * 2048 + tn.get_num_threads() * (4 << 20)


class Pair(tn.nn.Module):
    def __init__(self):
        self.table, self.head = tn.nn.Embedding(40, 32), tn.nn.Linear(32, 40)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def test_a_state_dict_holds_quantized_weights(device, tmp_path):
    model, ids = Pair(), tn.asarray([1, 2], device=device)
    model.table.weight = model.head.weight = tn.quantize(model.table.weight, "q4_0")
    assert [key for key, _ in model.named_parameters()] == ["head.bias"]
    tn.save(tmp_path / "a.gguf", model.state_dict())
    expected, state = as_torch(model.to(device)(ids)).double(), tn.load(tmp_path / "a.gguf")
    assert model.table.weight is model.head.weight

    frozen, trained = Pair().to(device).requires_grad_(False), Pair().to(device)
    for each in frozen, trained:
        assert each.load_state_dict(state) == ([], [])
        assert_near(each(ids), expected)
    assert frozen.head.weight is frozen.table.weight and frozen.head.weight.format == "q4_0"
    assert trained.head.weight.requires_grad
    with pytest.raises(tn.DTypeMismatch, match=r"table.weight.*quantized"):
        frozen.load_state_dict(trained.state_dict())
    with pytest.raises(tn.InvalidArgument, match=r"table.weight.*missing"):
        frozen.load_state_dict(
            {"head.bias": state["head.bias"], "head.weight": state["head.weight"]}
        )
    with pytest.raises(tn.DTypeMismatch, match=r"is quantized; use .gguf"):
        tn.save(tmp_path / "a.safetensors", state)


def test_a_module_keeps_its_rules_for_a_quantized_weight():
    model = tn.nn.Sequential(tn.nn.Embedding(9, 32), tn.nn.Linear(32, 32), tn.nn.Linear(32, 4))
    keys = list(model.state_dict())
    for layer in model[0], model[1]:
        layer.weight = tn.quantize(layer.weight, "q8_0")
    model[1].register_buffer("spare", model[1].weight, persistent=False)
    assert list(model.state_dict()) == keys
    assert model.to("bfloat16")(tn.asarray([1])).dtype == "bfloat16"
    model[1].weight = model[1].weight.dequantize()
    assert "1.weight" in dict(model.named_parameters())


def test_a_quantized_vector_is_dequantized_as_it_is_loaded():
    norm, weight = tn.nn.RMSNorm(32).requires_grad_(False), random_weight((32,), "q8_0")
    norm.load_state_dict({"weight": weight})
    assert_near(norm(tn.ones(32)), values_of(weight))


def test_cross_attention_takes_a_quantized_projection():
    layer, inputs = tn.nn.MultiheadAttention(32, 2), tn.randn((3, 5, 32))
    weight = tn.quantize(layer.in_proj_weight, "q8_0")
    layer.load_state_dict({"in_proj_weight": weight}, strict=False)
    expected = as_torch(layer(*inputs)[0].detach()).double()
    layer.in_proj_weight = weight
    assert_near(layer(*inputs)[0], expected)


def test_lora_trains_over_a_4_bit_base():
    base, x = tn.nn.Linear(64, 16, activation="tanh"), tn.randn((32, 64))
    target = base(x).detach()
    base.weight = tn.quantize(base.weight, "q4_0")
    layer, losses = tn.nn.LoRALinear(base, 16), []
    optimizer = tn.optim.Adam(layer.parameters(), lr=3e-3)
    for _ in range(60):
        loss = tn.mse_loss(layer(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    assert layer.state_dict()["weight"] is base.weight
    assert_near(layer.merge()(x), as_torch(layer(x).detach()).double())


def test_pytorchs_functions_take_quantized_weights(torch_device):
    def weight(*shape):
        return tt.quantize(torch.randn(shape, device=torch_device) / 8, "q4_0")

    w1, w2, experts = weight(64, 32), weight(32, 64), weight(2, 32, 32)
    ids, shares = torch.randint(2, (6, 1), device=torch_device), torch.rand(6, 1).to(torch_device)
    for call in (
        lambda x, w: tt.linear(x, w(w1), None, "gelu"),
        lambda x, w: F.linear(x, w(w1)) @ w(w2).t(),
        lambda x, w: tt.mlp(x, w(w1), None, w(w2), None, "relu", x),
        lambda x, w: tt.gated_mlp(x, w(w1), w(w1), w(w2)),
        lambda x, w: tt.fused_matmul(x, w(w1).T, lambda acc: acc * acc),
        lambda x, w: tt.linear_cross_entropy(x, w(w1), ids[:, 0]),
        lambda x, w: tt.grouped_linear(x, w(experts), ids.new_tensor([2, 6])),
        lambda x, w: tt.moe(x, w(experts), w(experts), w(experts), ids, shares),
    ):
        x = torch.randn(6, 32, device=torch_device, requires_grad=True)
        found, expected = call(x, lambda w: w), call(x, lambda w: w.dequantize())
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(y.square().sum(), x)[0] for y in (found, expected)]
        assert_near(grads[0], grads[1].double(), 1e-5)


def test_pytorchs_modules_hold_quantized_weights(torch_device, tmp_path):
    def build(quantizes):
        model = torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.Linear(32, 8))
        for layer in model if quantizes else ():
            layer.weight = torch.nn.Parameter(tt.quantize(layer.weight, "q8_0"), False)
        return model.to(torch_device)

    model, ids = build(True), torch.tensor([1, 8], device=torch_device)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    for twin in build(False), build(True), copy.deepcopy(model):
        twin.load_state_dict(torch.load(tmp_path / "a.pt"))
        torch.testing.assert_close(twin(ids), model(ids))
    x = torch.randn(3, 32, device=torch_device, requires_grad=True)
    for call in (
        lambda x: model(ids) + x[0, :8],
        lambda x: tt.linear(x, model[1].weight, None, "gelu"),
    ):
        found, expected = torch.compile(call, backend="aot_eager", fullgraph=True)(x), call(x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (found, expected)])
    with torch.autocast(torch_device, torch.bfloat16):
        assert model(ids).dtype == torch.bfloat16
    assert model.to(torch.float64)(ids).dtype == torch.float64
    with pytest.raises(NotImplementedError, match="dequantize"):
        model[1].weight.exp()
    with pytest.raises(tn.InvalidArgument, match="frozen"):
        model.requires_grad_()(ids)


def test_writing_to_pytorchs_quantized_weight_changes_nothing_else():
    old, new = (tt.quantize(torch.randn(8, 32), "q8_0") for _ in range(2))
    layer, x = torch.nn.Linear(32, 8), torch.randn(1, 32, requires_grad=True)
    layer.weight = torch.nn.Parameter(old.to(copy=True), requires_grad=False)
    y = layer.share_memory()(x)
    layer.weight.data.copy_(new)
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], old.dequantize().sum(0))
    with torch.inference_mode():
        torch.testing.assert_close(x @ layer.weight.to(torch.float16).T, x @ new.dequantize().T)
    with pytest.raises(tn.InvalidArgument, match=r"new nn\.Parameter"):
        layer.weight.data = old
    dense = torch.zeros(8, 32)
    dense.data = old
    assert dense.isnan().all()
