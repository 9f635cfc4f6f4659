"""`tenfuse.torch`'s functions, under everything of PyTorch's that they promise to follow."""

import gc
import os
import weakref
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tenfuse as tn
import tenfuse.torch as tt
from reference import ACTIVATIONS, assert_close, launches, widened
from tenfuse.torch import _layers, _operators


class Op(NamedTuple):
    fused: Any
    plain: Any
    shapes: list


def layer_scale(acc, bias, gamma, skip):
    return skip + 0.5 * gamma * torch.tanh(acc + bias)


def gate(a, b):
    return F.silu(a) * b


def plain_mlp(x, w1, b1, w2, b2):
    return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)


def plain_gated_mlp(x, w_gate, w_up, w_down):
    return F.linear(gate(F.linear(x, w_gate), F.linear(x, w_up)), w_down) + x


def quick_gelu(z):
    return z * torch.sigmoid(1.702 * z)


def plain_rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


X, W1, B1, W2, B2, Y = (2, 4, 16), (24, 16), (24,), (16, 24), (16,), (2, 4, 24)
OPS = {
    "linear": Op(
        lambda x, w, b, r: tt.linear(x, w, b, "gelu", r),
        lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r,
        [X, W1, B1, Y],
    ),
    "linear_tanh": Op(
        lambda x, w: tt.linear(x, w, activation="tanh"), lambda x, w: F.linear(x, w).tanh(), [X, W1]
    ),
    "mlp": Op(lambda *a: tt.mlp(*a, "gelu"), plain_mlp, [X, W1, B1, W2, B2]),
    "mlp_recompute": Op(
        lambda *a: tt.mlp(*a, "gelu", recompute=True), plain_mlp, [X, W1, B1, W2, B2]
    ),
    "gated_mlp": Op(
        lambda x, *w: tt.gated_mlp(x, *w, residual=x), plain_gated_mlp, [X, W1, W1, W2]
    ),
    "mlp_function": Op(
        lambda x, w1, w2: tt.mlp(x, w1, None, w2, None, quick_gelu),
        lambda x, w1, w2: F.linear(quick_gelu(F.linear(x, w1)), w2),
        [X, W1, W2],
    ),
    "rotary_embedding": Op(tt.rotary_embedding, plain_rotary, [X, (4, 8), (4, 8)]),
    "softmax": Op(lambda x: tt.softmax(x, dim=1), lambda x: x.softmax(1), [X]),
    "fused_matmul": Op(
        lambda a, b, *rest: tt.fused_matmul(a, b, layer_scale, *rest),
        lambda a, b, *rest: layer_scale(a @ b, *rest),
        [X, W2, B1, B1, Y],
    ),
    "fused_map": Op(lambda a, b: tt.fused_map(gate, a, b), gate, [X, B2]),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def leaves(shapes, device="cpu", dtype=torch.float32):
    scales = [shape[-1] ** -0.5 if len(shape) == 2 else 1 for shape in shapes]
    values = [torch.randn(shape) * scale for shape, scale in zip(shapes, scales, strict=True)]
    return [x.to(device, dtype).requires_grad_() for x in values]


def both_ways(function, inputs):
    y = function(*inputs)
    seed = torch.arange(y.numel(), device=y.device).reshape(y.shape) % 5 - 2
    return [y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], seed.to(y.dtype))]


def assert_matches(function, plain, inputs, dtype=None):
    wide = [widened(x).requires_grad_(x.requires_grad) for x in inputs]
    for found, expected in zip(both_ways(function, inputs), both_ways(plain, wide), strict=True):
        assert_close(found, expected, dtype)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients(op, dtype, torch_device):
    assert_matches(op.fused, op.plain, leaves(op.shapes, torch_device, dtype))


@each_op
def test_any_one_gradient_alone(op):
    for wanted in range(len(op.shapes)):
        inputs = [x.requires_grad_(i == wanted) for i, x in enumerate(leaves(op.shapes))]
        assert_matches(op.fused, op.plain, inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    act = ACTIVATIONS[activation]
    assert_matches(
        lambda x, w1, w2, r: tt.mlp(x, w1, None, w2, None, activation, r),
        lambda x, w1, w2, r: act(x @ w1.T) @ w2.T + r,
        leaves([X, W1, W2, B2]),
    )
    assert_matches(
        lambda x, w, b: tt.linear(x, w, b, activation),
        lambda x, w, b: act(F.linear(x, w, b)),
        leaves([B2, W1, B1]),
    )


@each_op
def test_strided_and_empty_inputs(op):
    inputs = [x.detach().repeat_interleave(2, 0)[::2].requires_grad_() for x in leaves(op.shapes)]
    assert_matches(op.fused, op.plain, inputs)
    assert_matches(
        op.fused, op.plain, leaves([(0, *s[1:]) if len(s) == 3 else s for s in op.shapes])
    )


@each_op
def test_second_derivatives(op):
    inputs = leaves(op.shapes, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(op.fused, inputs, fast_mode=True)


def test_several_results_and_numbers():
    def function(acc, scale, threshold):
        return acc * scale, acc > threshold, torch.sin(acc).to(torch.float64)

    a, b = leaves([X, W2])
    assert_matches(
        lambda a, b: tt.fused_matmul(a, b, function, 3, 0.25)[0], lambda a, b: a @ b * 3, [a, b]
    )
    _, mask, sine = tt.fused_matmul(a, b, function, 3, 0.25)
    assert torch.equal(mask, a @ b > 0.25) and sine.dtype == torch.float64 and sine.requires_grad


def test_launches_are_those_of_the_library():
    x, w, b = leaves([X, W1, B1])
    assert launches(lambda: tt.linear(x, w, b, "gelu")) == 1
    assert launches(lambda: both_ways(lambda *a: tt.linear(*a, "gelu"), [x, w, b])) == 4
    assert launches(lambda: both_ways(OPS["mlp"].fused, leaves(OPS["mlp"].shapes))) == 7


def saved_bytes(function, inputs):
    sizes = {}

    def note(x):
        sizes[x.data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = function(*inputs)  # Keeps the saved tensors, and so their addresses, apart.
    assert result.requires_grad
    return sum(size for at, size in sizes.items() if at not in [x.data_ptr() for x in inputs])


@each_op
def test_backward_keeps_no_more_than_eager(op):
    inputs = leaves(op.shapes)
    assert saved_bytes(op.fused, inputs) <= saved_bytes(op.plain, inputs)


def test_recompute_keeps_nothing_but_the_inputs():
    assert saved_bytes(OPS["mlp_recompute"].fused, leaves(OPS["mlp"].shapes)) == 0
    recomputed = lambda *a: tt.gated_mlp(*a, recompute=True)  # noqa: E731
    assert saved_bytes(recomputed, leaves(OPS["gated_mlp"].shapes)) == 0


@each_op
def test_no_grad_inference_mode_and_checkpoint(op):
    inputs = leaves(op.shapes)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = op.fused(*inputs)
        assert not y.requires_grad
        assert_close(y, op.plain(*map(widened, inputs)))
    assert_matches(lambda *a: checkpoint(op.fused, *a, use_reentrant=False), op.plain, inputs)


@pytest.mark.parametrize("name", ["linear", "linear_tanh", "mlp", "gated_mlp", "softmax"])
def test_autocast_gives_pytorchs_dtypes(name, torch_device):
    op, inputs = OPS[name], leaves(OPS[name].shapes, torch_device)
    autocast = torch.autocast(torch_device, torch.bfloat16)
    assert autocast(op.fused)(*inputs).dtype == autocast(op.plain)(*inputs).dtype
    assert_matches(autocast(op.fused), op.plain, inputs, "bfloat16")


def test_a_result_is_an_ordinary_tensor_of_pytorchs_allocator(torch_device):
    x, w = leaves([X, W1], torch_device)
    live = tn.stats().live_bytes
    y = tt.linear(x, w, activation="gelu")
    assert y._base is None and y.untyped_storage().resizable() and tn.stats().live_bytes == live
    assert_matches(lambda x, w: tt.linear(x, w).mul_(2), lambda x, w: 2 * x @ w.T, [x, w])


@each_op
def test_a_graph_that_is_dropped_is_freed_at_once(op):
    gc.disable()
    try:
        inputs = leaves(op.shapes)
        y = op.fused(*inputs)
        alive = [weakref.ref(x) for x in (y, *inputs)]
        del y, inputs
        assert [each() for each in alive] == [None] * len(alive)
    finally:
        gc.enable()


@pytest.mark.skipif(
    "tsan" in os.environ.get("LD_PRELOAD", ""), reason="TSan cannot see OpenMP's barriers"
)
def test_pytorchs_threads_give_the_single_threaded_bits():
    inputs = leaves([(300, 200), (500, 200), (500,), (200, 500), (200,)])
    expected = both_ways(OPS["mlp"].fused, inputs)
    try:
        for threads in (2, 5):
            torch.set_num_threads(threads)
            assert all(map(torch.equal, both_ways(OPS["mlp"].fused, inputs), expected))
    finally:
        torch.set_num_threads(1)


def test_a_saved_tensor_that_changed_makes_backward_raise():
    x, w = leaves([X, W1])
    y = tt.linear(x, w, activation="relu")
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_what_cannot_be_served_raises():
    x, w = torch.ones(X), torch.ones(W1)
    freed = torch.ones(W1)
    freed_view = freed[1:]
    freed.untyped_storage().resize_(0)
    for call, error in (
        (lambda: tt.linear(x, w.T), tn.ShapeMismatch),
        (lambda: tt.linear(x, w.half()), tn.DTypeMismatch),
        (lambda: tt.linear(x.cfloat(), w.cfloat()), tn.DTypeMismatch),
        (lambda: tt.linear(x, w, activation="elu"), tn.InvalidArgument),
        (lambda: tt.linear(x, freed), tn.InvalidArgument),
        (lambda: tt.linear(x, freed_view), tn.InvalidArgument),
        (lambda: tt.linear(x, w.numpy()), TypeError),
        (lambda: tt.linear(x, w.to_sparse()), RuntimeError),
        (lambda: tt.fused_map(gate, x, "a"), TypeError),
        (lambda: tt.fused_map(gate, 1, 2), TypeError),
    ):
        with pytest.raises(error):
            call()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        tt.linear(forward_ad.make_dual(x, x), w)


def test_forward_mode_never_drops_tangents_in_silence():
    x = torch.randn(4)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(tt.softmax, (x,), (x,))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jacfwd(tt.softmax)(x)


def test_a_lazily_negated_view_has_its_values():
    x = torch.randn(4, 16, dtype=torch.complex64).conj().imag
    assert_close(tt.softmax(x), x.double().softmax(-1))


def test_run_calls_any_function_and_never_aliases():
    x = torch.randn(3, 4)
    total, (same, flipped) = tt.run(lambda x: (tn.sum(x, 0), [x, x[::-1]]), x)
    assert_close(total, x.double().sum(0))
    assert torch.equal(same, x) and same.data_ptr() != x.data_ptr()
    assert torch.equal(flipped, x.flip(0))


def test_run_never_drops_a_gradient_in_silence():
    x = torch.zeros(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="run: its results have no gradient"):
        (tt.run(tn.exp, x) + x).sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        tt.run(tn.exp, forward_ad.make_dual(torch.zeros(2), torch.ones(2)))
    assert tt.run(tn.sum, x).item() == 0 and not tt.run(tn.argmax, x).requires_grad
    assert torch.autograd.grad((tt.run(tn.exp, x.detach()) + x).sum(), x)[0].tolist() == [1, 1]
    with torch.no_grad():
        assert not tt.run(tn.exp, x).requires_grad


def test_backward_sees_a_write_by_run():
    x, scale = torch.ones(2, requires_grad=True), torch.ones(2)
    y = (x * scale).sum()
    tt.run(tn.assign, scale, 3)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


@each_op
def test_a_gradient_that_pytorch_knows_to_be_zero(op):
    inputs = leaves(op.shapes)
    torch.sgn(op.fused(*inputs)).sum().backward()
    assert all(torch.equal(x.grad, torch.zeros_like(x)) for x in inputs)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize(
    ("weight", "bias"), [(W1, (1, 24)), (W1, (4, 1)), (W1, ()), (W1, Y), ((3, 1, *W1), B1)], ids=str
)
def test_linear_differentiates_whatever_it_broadcasts(weight, bias, activation):
    def fused(x, w, b):
        return tt.linear(x, w, b, activation)

    def plain(x, w, b):
        return ACTIVATIONS[activation](x @ w.mT + b)

    assert_matches(fused, plain, leaves([X, weight, bias]))
    inputs = leaves([X, weight, bias], "meta")
    assert fused(*inputs).shape == plain(*inputs).shape


@each_op
def test_torch_func_is_refused_by_name(op):
    x, *rest = [each.detach() for each in leaves(op.shapes)]

    def total(x):
        return op.fused(x, *rest).sum()

    for call in (lambda: torch.func.grad(total)(x), lambda: torch.vmap(total)(x[None])):
        with pytest.raises(NotImplementedError, match=r"under torch\.func"):
            call()
    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.grad(lambda x: tt.run(tn.sum, x))(x)


@each_op
def test_an_exported_graph_has_gradients_that_its_example_did_not_need(op):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return op.fused(*inputs)

    example = tuple(x.detach() for x in leaves(op.shapes))
    assert_matches(torch.export.export(Model(), example).module(), op.plain, leaves(op.shapes))


@each_op
def test_meta_tensors_give_shapes(op):
    inputs = leaves(op.shapes, "meta")
    assert [y.shape for y in both_ways(op.fused, inputs)] == [op.plain(*inputs).shape, *op.shapes]


LAYERS = {
    "linear": (_layers.Linear("gelu"), [X, W1, B1, Y]),
    "linear_bare": (_layers.Linear("relu"), [X, W1, None, None]),
    "mlp": (_layers.Mlp("silu"), [X, W1, B1, W2, B2, None]),
    "gated_mlp": (_layers.GatedMlp("gelu", recompute=True), [X, W1, W1, W2, X]),
    "softmax": (_layers.Softmax(-1), [X]),
    "fused": (_layers.Fused(tt.Epilogue(layer_scale)), [X, W2, B1, B1, Y]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_opcheck(name, torch_device):
    layer, shapes = LAYERS[name]
    inputs = [shape and leaves([shape], torch_device)[0] for shape in shapes]
    wanted = [x is not None for x in inputs]
    wanted[-1] &= not layer.has_residual
    forward = getattr(torch.ops.tenfuse, layer.name).default
    torch.library.opcheck(forward, _operators.arguments(layer, inputs, wanted))

    inputs = [None if x is None else x.detach() for x in inputs]
    outputs = forward(*_operators.arguments(layer, inputs, wanted))
    saved, grads = layer.saved(inputs, outputs, wanted), [torch.randn_like(outputs[0])]
    arguments = _operators.arguments(
        layer, saved[: len(inputs)], wanted, grads, saved[len(inputs) :]
    )
    torch.library.opcheck(getattr(torch.ops.tenfuse, f"{layer.name}_backward").default, arguments)


@each_op
def test_compile_sees_one_graph(op, torch_device):
    torch.compiler.reset()
    compiled = torch.compile(op.fused, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, op.plain, leaves(op.shapes, torch_device))


def test_compile_follows_changing_sizes_and_captured_numbers():
    torch.compiler.reset()
    fixed = tt.Epilogue(lambda x, s: tn.clip(x * s, -1, float("inf")))

    def block(x, w, scale):
        h = tt.fused_matmul(x, w, lambda acc: tn.tanh(acc) * scale)
        return tt.fused_map(fixed, h, 2)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for rows, scale in ((4, 0.5), (6, 1.5), (9, 2.5)):
        x, w = leaves([(rows, 16), W2])
        assert_close(compiled(x, w, scale), (2 * scale * (x.double() @ w.double()).tanh()).clip(-1))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compile_does_not_recompile_for_a_changing_operand(backend):
    def block(x, w, scale):
        return tt.fused_matmul(x, w, lambda acc, s: torch.tanh(acc * s), scale)

    torch.compiler.reset()
    compiled, inputs = torch.compile(block, fullgraph=True, backend=backend), leaves([X, W2])
    for step in range(1, 6):
        with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
            assert_matches(
                lambda x, w, s=step / 4: compiled(x, w, s),
                lambda x, w, s=step / 4: torch.tanh(x @ w * s),
                inputs,
            )


@pytest.mark.full
def test_inductor_compiles_a_model(torch_device):
    def model(library, x, w1, b1, w2, b2):
        h = OPS["mlp"][library](x.sin(), w1, b1, w2, b2)
        h = OPS["fused_matmul"][library](h, w2, b1, b1, OPS["linear_tanh"][library](x, w1))
        return OPS["softmax"][library](h * 2)

    torch.compiler.reset()
    compiled = torch.compile(lambda *a: model(0, *a), fullgraph=True)
    assert_matches(compiled, lambda *a: model(1, *a), leaves(OPS["mlp"].shapes, torch_device))


@each_op
def test_a_cuda_graph_captures_forward_and_backward(op, cuda):
    inputs, side = leaves(op.shapes, cuda), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        both_ways(op.fused, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = both_ways(op.fused, inputs)
    for x, new in zip(inputs, leaves(op.shapes, cuda), strict=True):
        x.detach().copy_(new)
    graph.replay()
    for found, expected in zip(
        results, both_ways(op.plain, list(map(widened, inputs))), strict=True
    ):
        assert_close(found, expected)


def test_ops_run_on_the_current_stream(cuda):
    x, w = torch.zeros(8, 16, device=cuda), torch.ones(24, 16, device=cuda)
    tt.linear(x, w).sum().item()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        assert tt.linear(x, w).sum().item() == 8 * 24 * 16


def test_running_out_of_memory_is_pytorchs_error(cuda):
    column = torch.ones(1, 1, device=cuda).expand(2**20, 1)
    with pytest.raises(torch.OutOfMemoryError):
        tt.linear(column, column)
    with pytest.raises(tn.DeviceMismatch):
        tt.linear(column[:2], torch.ones(2, 1))
    assert tt.linear(column[:1], column[:1]).item() == 1


def test_a_functions_own_backward_is_never_ignored():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.round(x))
        backward = staticmethod(lambda ctx, grad: grad)

    x = torch.tensor([0.4, 1.7], requires_grad=True)
    with pytest.raises(tn.TraceError, match=r"torch\.autograd\.Function"):
        tt.fused_map(Rounded.apply, x)
    with pytest.raises(tn.TraceError, match="detach"):
        tt.linear(x, torch.eye(2), activation=lambda z: Rounded.apply(z))
    y = tt.fused_map(lambda z: z + (torch.round(z) - z).detach(), x)
    assert y.tolist() == [0, 2]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1]
