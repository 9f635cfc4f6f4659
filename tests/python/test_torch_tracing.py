"""`fuse_modules` on blocks with a `forward` of their own, and the compiler backend."""

import contextlib
import copy
import functools
import gc
import importlib.metadata
import math
import pickle
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends import registry
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tenfuse.torch as tt
from fused_models import assert_same, pair_of, results_and_gradients, uses_tenfuse
from processes import ROOT
from reference import assert_close, launches


class Block(nn.Module):
    """Computes `function(self, x)`, with layers for any of the patterns."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.last = nn.Linear(8, 12), nn.Linear(12, 8)
        self.square = nn.Linear(8, 8)
        self.gate, self.up = nn.Linear(8, 12, bias=False), nn.Linear(8, 12, bias=False)
        self.both, self.down = nn.Linear(8, 24, bias=False), nn.Linear(12, 8, bias=False)
        self.scale = nn.Parameter(torch.randn(8))
        self.config = types.SimpleNamespace(factor=2.0)

    def forward(self, x):
        return self.function(self, x)


def rows(*shape):
    return torch.randn(*(shape or (2, 5)), 8)


def finding(model):
    return tt.explain(model).partition(": ")[2]


def mlp(m, x):
    return m.last(F.gelu(m.first(x)))


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def conv1d(layer, x):
    flat = torch.addmm(layer.bias, x.view(-1, x.size(-1)), layer.weight.T)
    return flat.view(*x.size()[:-1], layer.out_features)


def merged(m, x, gate):
    halves = m.both(x).chunk(2, dim=-1)
    return m.down(halves[1 - gate] * F.silu(halves[gate]))


def normalized(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


def halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def rope(x, cut=halves, scale=1):
    """The tables' halves differ, as a model's do not."""
    angles = torch.arange(1.0 * math.prod(x.shape[-2:]), device=x.device).view(x.shape[-2:]) * scale
    first, second = cut(x)
    return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()


def hidden_too(m, x):
    hidden = F.gelu(m.first(x))
    return m.last(hidden), hidden


def input_too(m, x):
    before = m.first(x)
    return m.last(F.gelu(before)), before


def changes_input_between(m, x):
    with torch.no_grad():
        y = m.square(x)
        x.mul_(2)
        return y.tanh()


def changes_alias(m, x):
    y = m.square(x)
    F.dropout(y, 0.0).relu_()
    return y * 2


def changes_operand_later(m, x):
    skip = x * 2
    y = m.square(x) * 3 + skip
    return y, skip.add_(1)


def adds_in_place(m, x):
    y = m.last(F.relu(m.first(x), inplace=True))
    y += x
    return y


def adds_into_operand(m, x):
    skip = x * 2
    alias = skip[0]
    skip += m.square(x)
    return skip, alias


def changes_input_by_position(m, x):
    with torch.no_grad():
        y = m.square(x)
        F.relu(x, True)
        return y.tanh()


def checkpoints_dropout(m, x):
    return checkpoint(lambda x: F.dropout(mlp(m, x)), x, use_reentrant=False)


def switches_gradients_off(m, x):
    y = m.square(x)
    with torch.no_grad():
        y = y.tanh()
    return y * x


FUSED = {
    "mlp": (mlp, "mlp with gelu"),
    "residual": (lambda m, x: x + m.last(m.first(x).relu()), "mlp with relu and a residual"),
    "in place": (adds_in_place, "mlp with relu and a residual"),
    "written out": (lambda m, x: m.last(tanh_gelu(m.first(x))), "mlp with gelu_tanh"),
    "another constant": (
        lambda m, x: m.last(tanh_gelu(m.first(x), 0.0447)),
        "mlp with its own activation",
    ),
    "gate of its own": (
        lambda m, x: m.down(m.up(x) * m.gate(x).relu().square()),
        "gated_mlp with its own activation",
    ),
    "gate that reads the other": (
        lambda m, x: m.down((m.gate(x) + (up := m.up(x))).relu() * up),
        "fused_matmul with add, relu, mul",
    ),
    "Conv1D": (lambda m, x: conv1d(m.last, conv1d(m.first, x).tanh()), "mlp with tanh"),
    "gated": (lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), "gated_mlp with silu"),
    "up first": (
        lambda m, x: m.down(m.up(x) * F.gelu(m.gate(x))) + x,
        "gated_mlp with gelu and a residual",
    ),
    "gate with a bias": (
        lambda m, x: m.down(F.silu(m.first(x)) * m.up(x)),
        "fused_matmul with silu, mul",
    ),
    "gate of another input": (
        lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x.flip(0))),
        "linear with silu; fused_matmul with mul",
    ),
    "merged": (lambda m, x: merged(m, x, 0), "gated_mlp with silu"),
    "merged, gate last": (lambda m, x: merged(m, x, 1), "gated_mlp with silu"),
    "hidden returned": (hidden_too, "linear with gelu"),
    "layer scale": (lambda m, x: x + m.scale * m.square(x), "fused_matmul with mul, add"),
    "matmul": (
        lambda m, x: 3 * (x @ m.square.weight / 3).tanh(),
        "fused_matmul with truediv, tanh, mul",
    ),
    "dropout": (lambda m, x: m.last(F.dropout(m.first(x).relu())), "linear with relu; dropout"),
    "scaled addition": (lambda m, x: torch.add(m.square(x).tanh(), x, alpha=2), "linear with tanh"),
    "operand changed later": (changes_operand_later, "fused_matmul with mul"),
    "wider operand": (lambda m, x: m.square(x[:1]).tanh() + x, "linear with tanh"),
}
FUSED |= {
    name: (function, "rms_norm")
    for name, function in {
        "norm": lambda m, x: m.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        "norm by division": lambda m, x: x / (0.5 + (x * x).mean(2, True)).sqrt() * (1 + m.scale),
        "norm with no weight": lambda m, x: (x.square().mean(-1, keepdim=True) + 1) ** -0.5 * x,
        "norm with a wide weight": lambda m, x: normalized(x) * m.square.weight[:5],
    }.items()
}
FUSED |= {
    "RoPE": (lambda m, x: rope(x.view(2, 5, 2, 4).transpose(1, 2)), "rope"),
    "RoPE on a part": (lambda m, x: rope(x[..., 2:], lambda x: x.chunk(2, -1)), "rope"),
    "RoPE, then a view": (lambda m, x: rope(x.transpose(0, 1)).transpose(0, 1).view(-1), "rope"),
}
LEFT = {
    "norm over another axis": lambda m, x: x * (x.pow(2).mean(1, keepdim=True) + 1).rsqrt(),
    "norm by another tensor": lambda m, x: x * (x.exp().pow(2).mean(-1, True) + 1).rsqrt(),
    "norm by fourth powers": lambda m, x: x * (x.pow(4).mean(-1, True) + 1).rsqrt(),
    "RoPE the other way": lambda m, x: rope(x, lambda x: (x[..., 4:], x[..., :4])),
    "RoPE of odd and even": lambda m, x: rope(x, lambda x: (x[..., ::2], x[..., 1::2])),
    "RoPE of unequal parts": lambda m, x: rope(x, lambda x: x.split([3, 5], -1)),
    "RoPE with a learned table": lambda m, x: rope(x, scale=m.scale),
    "pre-activation returned": input_too,
    "input changed between": changes_input_between,
    "inplace by position": changes_input_by_position,
    "checkpoint inside": lambda m, x: m.square(checkpoints_dropout(m, x)).relu(),
    "added into an operand": adds_into_operand,
    "gradients switched off": switches_gradients_off,
    "detached": lambda m, x: m.square(x).detach().tanh() * x,
    "rounded": lambda m, x: m.square(x).floor(),
    "reduced": lambda m, x: m.square(x).softmax(-1),
    "widened": lambda m, x: m.square(x) + x.double(),
    "branch on a value": lambda m, x: m.square(x).relu() if x.sum() > 0 else m.square(x).tanh(),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_pattern_is_fused_however_it_is_spelled(name, torch_device):
    function, description = FUSED[name]
    plain, fused = pair_of(Block(function).to(torch_device))
    assert assert_same(plain, fused, rows().to(torch_device))
    assert finding(fused) == f"fused: {description}"


@pytest.mark.parametrize("name", LEFT)
def test_what_cannot_be_proved_equal_is_left(name):
    plain, fused = pair_of(Block(LEFT[name]))
    assert not assert_same(plain, fused, rows()) and finding(fused).startswith("left: ")


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_norm_and_rope_in_half_precision_keep_their_dtypes(weight_dtype, torch_device):
    block = Block(lambda m, x: rope(m.scale * normalized(x))).to(torch_device, weight_dtype)
    plain, fused = pair_of(block)
    assert assert_same(plain, fused, rows().to(torch_device, torch.bfloat16), precision="bfloat16")
    assert finding(fused) == "fused: rms_norm; rope"


@pytest.mark.parametrize("eps", [None, 0.1])
def test_pytorchs_own_rms_norm_is_taken_on_the_cpu(eps):
    plain, fused = pair_of(Block(lambda m, x: F.rms_norm(x, [8], m.scale, eps=eps)))
    assert assert_same(plain, fused, rows() * 1e-3)
    assert finding(fused) == "fused: rms_norm"


@pytest.mark.parametrize("parameters", ["", "w", "b", "wb"])
def test_layer_norm_is_taken_on_a_gpu(parameters, torch_device, monkeypatch):
    def norm(m, x):
        weight, bias = m.scale if "w" in parameters else None, m.square.bias
        return F.layer_norm(x, [8], weight, bias=bias if "b" in parameters else None, eps=0.1)

    monkeypatch.setattr("tenfuse.torch._guards.GPU_TYPES", (torch_device,))
    plain, fused = pair_of(Block(norm).to(torch_device, torch.float64))
    x = rows().to(torch_device, torch.float64)
    assert assert_same(plain, fused, x + 3) and finding(fused) == "fused: layer_norm"
    assert torch.autograd.gradgradcheck(fused, x.requires_grad_(), fast_mode=True)


def test_compiling_ahead_leaves_no_trace(torch_device, monkeypatch):
    def several(m, x):
        heads = rope(m.square(normalized(x)).relu()).view(2, 1, 5, 8)
        return mlp(m, F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5))

    monkeypatch.setattr("tenfuse.torch._guards.GPU_TYPES", (torch_device,))
    fused, x = pair_of(Block(several).to(torch_device))[1], rows().to(torch_device)
    runs = [], []
    torch.use_deterministic_algorithms(True)
    try:
        counts = [
            launches(lambda r=r: r.extend(results_and_gradients(fused, [x], {}))) for r in runs
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts[0] > counts[1]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_norm_and_rope_have_second_derivatives():
    fused = pair_of(Block(lambda m, x: rope(FUSED["norm"][0](m, x))).double())[1]
    assert torch.autograd.gradgradcheck(fused, rows(1, 2).double().requires_grad_(), fast_mode=True)
    assert finding(fused).startswith("fused: rms_norm")


def test_a_mode_may_begin_between_forward_and_backward():
    x, gradients = rows().requires_grad_(), []
    for model in pair_of(Block(lambda m, x: rope(FUSED["norm"][0](m, x)))):
        total = model(x).square().sum()
        with FlopCounterMode(display=False):
            gradients.append(torch.autograd.grad(total, [x, model.scale]))
    torch.testing.assert_close(*gradients)


def test_on_a_gpu_a_small_block_is_left_to_pytorch(cuda, monkeypatch):
    monkeypatch.setattr("tenfuse.torch._guards.LEAST_CUDA_ELEMENTS", 100)
    for model in (Block(mlp), nn.Sequential(nn.Linear(8, 8), nn.GELU())):
        fused = pair_of(model.cuda())[1]
        assert not uses_tenfuse(fused, rows(12).cuda()) and uses_tenfuse(fused, rows(13).cuda())


def test_a_change_through_an_alias_is_kept():
    assert_same(*pair_of(Block(changes_alias)), rows())


ELEMENTWISE = [
    *(torch.abs, torch.square, torch.exp, torch.expm1, torch.sin, torch.cos, torch.erf, torch.neg),
    *(F.relu6, F.hardtanh, F.mish, F.elu, F.leaky_relu, F.softplus, torch.sigmoid),
    lambda y: F.softplus(y, 2, 1) + F.elu(y, 0.5) + F.leaky_relu(y, 0.3) + F.hardtanh(y, -2, 6),
    lambda y: torch.maximum(y, -y) + torch.minimum(y, y * y),
    lambda y: torch.where(y > 0, y, 0.1 * y) + (y <= 1) * y,
    lambda y: (z := y * y + 1).sqrt() + z.rsqrt() + z.reciprocal() + z.log() + z.log1p(),
    lambda y: 1 - y.relu() ** 2 / 3,
]


def test_each_op_has_pytorchs_value_and_gradient_at_its_kinks_too():
    model = Block(lambda m, x: [function(m.square(x)) for function in ELEMENTWISE]).double()
    nn.init.eye_(model.square.weight), nn.init.zeros_(model.square.bias)
    plain, fused = pair_of(model)
    assert assert_same(plain, fused, torch.tensor([[-2, -1, -0.3, 0, 0.5, 1, 6, 7]]).double())
    assert finding(fused).count(" with ") == len(ELEMENTWISE)


@pytest.mark.parametrize("name", ["Conv1D", "merged"])
def test_any_number_of_rows_stays_fused(name):
    plain, fused = pair_of(Block(FUSED[name][0]))
    for shape in [(2, 5), (3, 7), (4, 9), (1, 1), (6,)]:
        assert assert_same(plain, fused, rows(*shape))
    assert finding(fused) == f"fused: {FUSED[name][1]}"


@pytest.mark.parametrize("name", ["residual", "written out", "gated", "layer scale"])
def test_autocast_gives_the_dtypes_that_it_gave(name, torch_device):
    plain, fused = (
        torch.autocast(torch_device, torch.bfloat16)(model.forward)
        for model in pair_of(Block(FUSED[name][0]).to(torch_device))
    )
    for function in (plain, fused):
        model = function.__wrapped__.__self__
        function.zero_grad, function.parameters = model.zero_grad, model.parameters
    assert assert_same(plain, fused, rows().to(torch_device), precision="bfloat16")


SETTINGS = {"offset": 0.0}


def stateful(m, x):
    m.calls += 1
    m.log.append(x.shape[0])
    y = m.square(x) * m.config.factor + SETTINGS["offset"]
    return y.tanh() * random.random() if m.training else y.relu()


def test_python_state_is_read_and_written_at_each_call(monkeypatch):
    model, x = Block(stateful), rows()
    model.calls, model.log = 0, []
    models = pair_of(model)
    changes = [
        lambda m: None,
        lambda m: setattr(m.config, "factor", 3.0),
        lambda m: monkeypatch.setitem(SETTINGS, "offset", 1.0),
        lambda m: m.eval(),
        lambda m: setattr(m, "square", copy.deepcopy(m.square).requires_grad_(False)),
    ]
    for change in changes:
        results = []
        for each in models:
            change(each)
            random.seed(0)
            results.append(each(x))
        assert_close(*results)
    assert models[1].calls == 5 and models[1].log == [2] * 5 and "fused: " in finding(models[1])


@functools.cache
def fixed_projection(width):
    return torch.randn(width, width)


class Projections:
    @staticmethod
    @functools.lru_cache(maxsize=2)
    def factor():
        return random.random()


def failing():
    return torch.linalg.cholesky(-torch.eye(8)).sum()


def catches(y):
    try:
        return y + failing()
    except RuntimeError:
        return y


def catches_all(y):
    try:
        return y + failing()
    except:  # noqa: E722
        return y


def suppresses(y):
    with contextlib.suppress(RuntimeError):
        y = y + failing()
    return y


DEPARTURES = {
    "cached tensor": lambda y: y @ fixed_projection(8),
    "cached number": lambda y: y * Projections.factor(),
    "NumPy's seed": lambda y: y + torch.from_numpy(np.random.randn(8)).float(),
    "is_compiling": lambda y: y * 2 if torch.compiler.is_compiling() else y,
    **{each.__name__: each for each in (catches, catches_all, suppresses)},
}


@pytest.mark.filterwarnings("ignore:Dynamo detected")
@pytest.mark.parametrize("name", DEPARTURES)
def test_python_that_dynamo_would_change_is_left(name):
    function, x = DEPARTURES[name], rows()
    plain, fused = pair_of(Block(lambda m, x: function(mlp(m, x))))
    results = []
    for model in (plain, fused, fused):
        np.random.seed(0)
        results.append(model(x))
        assert_close(results[-1], results[0])
    assert finding(fused).startswith("left: ")


def test_an_assertion_on_a_tensor_raises_its_own_error():
    def checked(m, x):
        assert (x < 100).all(), "too large"
        return mlp(m, x)

    fused = pair_of(Block(checked))[1]
    fused(rows())
    with pytest.raises(AssertionError, match="too large"):
        fused(rows() + 200)


def test_a_call_that_cannot_be_traced_does_not_keep_others_from_it():
    class Talkative(Block):
        def forward(self, x, verbose=False):
            if verbose:
                print(x.shape)
            return mlp(self, x)

    fused = pair_of(Talkative(None))[1]
    with torch.compiler.set_stance("force_eager"):
        assert not uses_tenfuse(fused, rows())
    assert not uses_tenfuse(fused, rows(), True)
    assert uses_tenfuse(fused, rows()) and uses_tenfuse(fused, rows(3), False)


def test_a_fault_of_the_matcher_is_reported(monkeypatch):
    monkeypatch.setattr("tenfuse.torch._matcher.fuse_graph", lambda *_: 1 / 0)
    plain, fused = pair_of(Block(mlp))
    with pytest.warns(RuntimeWarning, match="the matcher failed on it .ZeroDivisionError"):
        assert not assert_same(plain, fused, rows())


class Tagged(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result + 1 if function is F.linear else result


CHANGES = {
    "hook": lambda m: m.first.register_forward_hook(lambda _, x, y: y - 1),
    "backward hook": lambda m: m.last.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "patched forward": lambda m: setattr(m.last, "forward", torch.sin),
    "child replaced": lambda m: setattr(m, "first", nn.Sequential(m.first, nn.LayerNorm(12))),
    "function replaced": lambda m: setattr(m, "function", FUSED["gated"][0]),
    "no bias": lambda m: setattr(m.first, "bias", None),
    "parametrization": lambda m: nn.utils.parametrizations.weight_norm(m.first),
    "tensor subclass": lambda m: setattr(m.first, "weight", Tagged(m.first.weight.detach())),
    "quantized": lambda m: torch.ao.quantization.quantize_dynamic(m, inplace=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_trace_applies(change):
    plain, fused = pair_of(Block(mlp))
    assert assert_same(plain, fused, rows())
    for model in (plain, fused):
        CHANGES[change](model)
    assert_same(plain, fused, rows())


def test_a_call_that_is_patched_after_the_trace_applies(monkeypatch):
    plain, fused = pair_of(Block(mlp))
    assert assert_same(plain, fused, rows())
    monkeypatch.setattr(nn.Linear, "__call__", lambda layer, x: layer.forward(x) + 1)
    assert_same(plain, fused, rows())


def test_a_hook_on_a_module_that_is_no_child_applies():
    plain, fused = pair_of(Block(lambda m, x: m.last(m.hidden[0](m.first(x)))))
    for model in (plain, fused):
        model.hidden = [nn.ReLU()]
    assert assert_same(plain, fused, rows())
    for model in (plain, fused):
        model.hidden[0].register_forward_hook(lambda _, x, y: y - 1)
    assert_same(plain, fused, rows())


@pytest.mark.parametrize("name", ["gated", "matmul", "another constant"])
def test_the_input_of_a_frozen_block_may_change_before_backward(name):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x.add_(self[0](x))

    assert assert_same(*pair_of(Residual(Block(FUSED[name][0]).requires_grad_(False))), rows())


def test_blocks_that_are_alike_are_traced_once(monkeypatch):
    from tenfuse.torch import _matcher

    graphs, fuse_graph = [], _matcher.fuse_graph
    monkeypatch.setattr(_matcher, "fuse_graph", lambda *a: graphs.append(a) or fuse_graph(*a))
    plain = nn.Sequential(*[Block(mlp) for _ in range(4)], *[Block(LEFT["reduced"]) for _ in "ab"])
    fused = copy.deepcopy(plain)
    assert tt.fuse_modules(fused) == 6 and tt.explain(fused).count("not traced") == 6
    assert assert_same(plain, fused, rows()) and assert_same(plain, fused, rows())
    assert len(graphs) == 2 and tt.explain(fused).count("mlp with gelu") == 4


def test_bad_input_gets_pytorchs_error_and_the_next_call_is_fused():
    fused = pair_of(Block(mlp))[1]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused(torch.ones(2, 3))
    assert uses_tenfuse(fused, rows())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_works_from_the_first_call(use_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=use_reentrant)

    assert assert_same(*pair_of(Checkpointed(Block(mlp))), rows())


def test_a_traced_model_can_be_copied_pickled_unfused_and_freed():
    plain, fused = pair_of(Block(mlp))
    assert uses_tenfuse(fused, rows())
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert assert_same(plain, other, rows())
    assert tt.unfuse_modules(other) == 1 and type(other) is Block
    weight = weakref.ref(fused.first.weight)
    del fused
    gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: torch.vmap(model),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit._trace.trace(model, x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
    ],
    ids=["vmap", "symbolic_trace", "jit.trace", "export", "compile"],
)
def test_other_tracers_see_the_plain_block(tool):
    (plain, fused), x = pair_of(Block(mlp)), rows()
    torch.compiler.reset()
    assert uses_tenfuse(fused, x)
    assert_close(tool(fused, x)(2 * x), plain(2 * x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_encoder_layers_are_fused(norm_first, torch_device):
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=norm_first
    )
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    (plain, fused), x = pair_of(encoder.to(torch_device)), rows().to(torch_device)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=torch_device)
    assert assert_same(plain, fused, x, src_key_padding_mask=padding)
    assert tt.explain(fused).count("mlp with gelu and a residual") == 2
    with torch.no_grad():
        assert_close(*[model.eval()(x, src_key_padding_mask=padding) for model in (fused, plain)])


@pytest.fixture
def installed_entry_point(tmp_path, monkeypatch):
    """The entry point of pyproject.toml, as an installation would record it."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tenfuse"):
        target = project["entry-points"]["torch_dynamo_backends"]["tenfuse"]
        (folder := tmp_path / "tenfuse-0.dist-info").mkdir()
        (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntenfuse = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._discover_entrypoint_backends.__wrapped__()
    torch.compiler.reset()


@pytest.mark.usefixtures("installed_entry_point")
@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (FUSED["Conv1D"][0], True),
        (checkpoints_dropout, True),
        (lambda m, x: torch.vmap(lambda row: mlp(m, row))(x), False),
    ],
    ids=["plain", "checkpoint", "vmap"],
)
def test_the_compiler_finds_the_backend_by_name(function, is_fused):
    plain = Block(function)
    compiled = torch.compile(copy.deepcopy(plain), backend="tenfuse", fullgraph=True)
    for shape in [(2, 5), (3, 7)]:
        assert assert_same(plain, compiled, rows(*shape)) == is_fused


def test_a_size_that_varies_is_traced_twice_and_a_constant_that_varies_not_for_ever(monkeypatch):
    from tenfuse.torch import _matcher

    graphs, fuse_graph = [], _matcher.fuse_graph
    monkeypatch.setattr(_matcher, "fuse_graph", lambda *a: graphs.append(a) or fuse_graph(*a))
    monkeypatch.setattr("tenfuse.torch._tracing._MOST_TRACES", 3)
    plain, fused = pair_of(Block(lambda m, x: mlp(m, x) * m.config.factor))
    assert all(assert_same(plain, fused, rows(2, length)) for length in range(3, 9))
    assert len(graphs) == 2
    for factor in (3.0, 4.0, 5.0):
        plain.config.factor = fused.config.factor = factor
        assert assert_same(plain, fused, rows()) == (factor == 3.0)
    assert len(graphs) == 3 and "left in calls unlike those of its 3 traces" in tt.explain(fused)
