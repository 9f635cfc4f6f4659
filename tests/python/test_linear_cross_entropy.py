"""The fused loss, against PyTorch in float64."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from conftest import FULL

REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def fast_device(device):
    if device == "webgpu" and not FULL:
        pytest.skip("slow on a software driver: set TENFUSE_TEST_FULL=1")
    return device


def put(x, device):
    return tn.from_dlpack(x.detach(), device=device)


def get(x):
    return torch.from_dlpack(x.detach().to("cpu"))


def problem(rows, width, classes, dtype=torch.float32, ignored=0.0):
    """x, the weight and the target."""
    x, weight = torch.randn(*rows, width), torch.randn(classes, width) / max(width, 1) ** 0.5
    target = torch.randint(classes, rows).where(torch.rand(rows) >= ignored, -100)
    return x.to(dtype), weight.to(dtype), target


def unfused(x, weight, target, bias=None, *, wide=None, logit_fn=None, z_loss=0, **options):
    """With `wide`, the logits are converted to it."""
    reduction, class_weight = options.pop("reduction", "mean"), options.pop("class_weight", None)
    options.pop("chunk_rows", None)
    logits = F.linear(x, weight, bias).to(wide or x.dtype).flatten(0, -2)
    logits, flat = logit_fn(logits) if logit_fn else logits, target.flatten().long()
    weights = None if class_weight is None else class_weight.to(logits)
    terms = F.cross_entropy(logits, flat, weights, reduction="none", **options)
    live = flat != options.get("ignore_index", -100)
    terms = terms + z_loss * live * logits.logsumexp(-1) ** 2 if z_loss else terms
    count = live.sum() if weights is None else weights[flat[live]].sum()
    return {"none": terms.view(target.shape), "sum": terms.sum(), "mean": terms.sum() / count}[
        reduction
    ]


def expected(x, weight, target, bias=None, grad=None, dtype=torch.float64, **options):
    leaves = [each.to(dtype).requires_grad_() for each in (x, weight, bias) if each is not None]
    loss = unfused(leaves[0], leaves[1], target, *leaves[2:], **options)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, grad)]


def found(device, x, weight, target, bias=None, grad=None, **options):
    leaves = [put(each, device).requires_grad_() for each in (x, weight, bias) if each is not None]
    if options.get("class_weight") is not None:
        options["class_weight"] = put(options["class_weight"], device)
    options["bias"] = leaves[2] if bias is not None else None
    loss = tn.linear_cross_entropy(leaves[0], leaves[1], put(target, device), **options)
    gradients = tn.grad(loss, leaves, None if grad is None else put(grad, device))
    assert [each.dtype for each in gradients] == [each.dtype for each in leaves]
    return [get(each) for each in (loss, *gradients)]


def errors(actual, wanted):
    pairs = zip(actual, wanted, strict=True)
    return [float((a.double() - w).norm() / w.norm().clamp(min=1e-30)) for a, w in pairs]


def check(device, *inputs, tolerance=2e-5, **options):
    actual, wanted = found(device, *inputs, **options), expected(*inputs, **options)
    assert [each.shape for each in actual] == [each.shape for each in wanted]
    assert all(error < tolerance for error in errors(actual, wanted)), errors(actual, wanted)


def soft_cap(z):
    return 3 * (torch.tanh if torch.is_tensor(z) else tn.tanh)(z / 3)


OPTIONS = {
    "plain": {},
    "capped": {"logit_fn": soft_cap, "z_loss": 0.1, "weighs": True, "chunk_rows": 16},
    "smoothed": {"label_smoothing": 0.2, "logit_fn": soft_cap, "z_loss": 0.1, "weighs": True},
}


@REDUCTIONS
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(name, reduction, device):
    options = dict(OPTIONS[name], reduction=reduction)
    x, weight, target = problem((3, 15), 24, 75, ignored=0.3)
    bias = None
    if options.pop("weighs", False):
        bias, options["class_weight"] = torch.randn(75), torch.rand(75) + 0.5
    grad = torch.randn(target.shape if reduction == "none" else ())
    check(device, x, weight, target, bias, grad, **options)


@pytest.mark.parametrize(
    ("rows", "width", "classes"), [((1,), 1, 2), ((5,), 0, 9), ((), 3, 7), ((700,), 8, 1031)]
)
def test_odd_sizes_in_float64(rows, width, classes):
    x, weight, target = problem(rows, width, classes, torch.float64)
    loss = tt.linear_cross_entropy(x, weight, target.int(), ignore_index=classes)
    wanted = F.cross_entropy(F.linear(x, weight), target)
    assert loss.dtype == torch.float64 and loss.item() == pytest.approx(wanted.item(), rel=1e-13)
    if rows:
        check("cpu", x, weight, target, torch.randn(classes).double(), tolerance=1e-12)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_are_skipped_whatever_they_hold(reduction, device):
    x, weight, target = problem((1100,), 32, 523, ignored=0.7)
    target[512:1024] = -100
    options = {"reduction": reduction, "chunk_rows": 512, "bias": torch.randn(523)}
    options["grad"] = torch.randn(1100 if reduction == "none" else ())
    poison = [tn.full((512, 544), math.nan, device=device) for _ in range(3)]
    del poison
    actual = found(device, x.where(target[:, None] >= 0, math.nan), weight, target, **options)
    assert all(error < 2e-5 for error in errors(actual, expected(x, weight, target, **options)))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_huge_losses_and_masked_classes(reduction, fast_device):
    x, weight, target = problem((300,), 16, 200)
    x[::7] *= 60
    x[1::7] = 30 * weight[target[1::7]]
    bias = torch.zeros(200).index_fill(0, torch.tensor([3, 150]), -math.inf)
    target = target.where(bias[target] == 0, 0)
    grad = torch.ones(300 if reduction == "none" else ())
    check(fast_device, x, weight, target, bias, grad, reduction=reduction)


def test_a_confident_row_keeps_its_digits(device):
    x, weight, target = torch.ones(1, 1), torch.tensor([[30.0], [0], [0]]), torch.tensor([0])
    loss, _, of_weight = found(device, x, weight, target)
    assert loss.item() == pytest.approx(2 * math.exp(-30), rel=1e-4, abs=0)
    assert of_weight[0].item() == pytest.approx(-2 * math.exp(-30), rel=1e-4, abs=0)


@HALVES
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_half_precision_is_as_near_as_pytorch_with_float32_logits(dtype, reduction, fast_device):
    x, weight, target = problem((600,), 64, 1003, dtype, ignored=0.1)
    inputs = (3 * x, weight, target, None, torch.rand(600 if reduction == "none" else ()) + 0.5)
    wanted = expected(*inputs, reduction=reduction)
    theirs = expected(*inputs, reduction=reduction, dtype=torch.float32)
    bounds = errors([theirs[0], *[each.to(dtype) for each in theirs[1:]]], wanted)
    actual = found(fast_device, *inputs, reduction=reduction, chunk_rows=256)
    assert actual[0].dtype == torch.float32
    for error, bound in zip(errors(actual, wanted), bounds, strict=True):
        assert error < 2 * max(bound, 2e-7)


def test_the_weight_gradient_is_rounded_once_however_many_chunks():
    x, weight, target = problem((8192,), 16, 40, torch.bfloat16)
    wanted = expected(x, weight, target)[2:]
    once = errors([wanted[0].bfloat16()], wanted)[0]
    for chunks in (16, 1024):
        actual = found("cpu", x, weight, target, chunk_rows=8192 // chunks)[2:]
        assert errors(actual, wanted)[0] < 1.3 * once


@HALVES
def test_a_scaled_loss_scales_small_gradients(dtype, fast_device):
    x, weight, target = problem((2048,), 16, 300, dtype)
    check(fast_device, x / 64, weight / 64, target, None, torch.tensor(65536.0), tolerance=4e-3)


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_nothing_to_count_gives_nan_and_zero_gradients(rows, smoothing, fast_device):
    x, weight, target = problem((rows,), 8, 11, ignored=1)
    inputs = (x, weight, target, torch.randn(11))
    loss, *gradients = found(fast_device, *inputs, label_smoothing=smoothing)
    assert loss.isnan()
    assert [each.shape for each in gradients] == [x.shape, weight.shape, (11,)]
    assert all((each == 0).all() for each in gradients)
    inputs = [put(each, fast_device) for each in inputs[:3]]
    assert tn.linear_cross_entropy(*inputs, reduction="none").tolist() == [0] * rows


def test_two_runs_give_the_same_bytes(fast_device):
    inputs = problem((600,), 64, 1003, torch.bfloat16, ignored=0.1)
    first, second = (found(fast_device, *inputs, chunk_rows=256) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_frozen_weight_saves_its_work():
    x, weight, target = (put(each, "cpu") for each in problem((16,), 256, 4096))
    before = tn.stats().live_bytes
    loss = tn.linear_cross_entropy(x.requires_grad_(), weight, target)
    assert loss.requires_grad and tn.stats().live_bytes - before < 4096 * 256


@pytest.mark.parametrize("bad", [11, -1, 2**32 + 1])
def test_a_bad_target_is_an_error(bad, device):
    x, weight, target = problem((5,), 8, 11)
    target[3] = bad
    with pytest.raises(tn.IndexOutOfRange, match="linear_cross_entropy"):
        found(device, x, weight, target)
    # A device that reports late may have met it again meanwhile.
    with contextlib.suppress(tn.IndexOutOfRange):
        tn.synchronize(device)


def test_bad_arguments_are_named():
    x, weight, target = problem((5,), 8, 11)
    for error, inputs, options in [
        (tn.ShapeMismatch, (x, weight.T, target), {}),
        (tn.ShapeMismatch, (x, weight[:0], target), {}),
        (tn.ShapeMismatch, (x, weight, target[:4]), {}),
        (tn.ShapeMismatch, (x, weight, target), {"bias": torch.ones(8)}),
        (tn.DTypeMismatch, (x, weight.half(), target), {}),
        (tn.DTypeMismatch, (x, weight, target.float()), {}),
        (tn.InvalidArgument, (x, weight, target), {"label_smoothing": 2}),
        (tn.InvalidArgument, (x, weight, target), {"chunk_rows": -1}),
        (tn.InvalidArgument, (x, weight, target), {"reduction": "all"}),
        (tn.InvalidArgument, (x, weight, target), {"logit_fn": lambda z: tn.sum(z, -1)}),
    ]:
        with pytest.raises(error, match=r"^linear_cross_entropy: "):
            tt.linear_cross_entropy(*inputs, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_pytorch_differentiates_it_twice(name):
    options = dict(OPTIONS[name], reduction="none" if name == "plain" else "mean")
    if options.pop("weighs", False):
        options["class_weight"] = torch.rand(5).double()
    x, weight, target = problem((2, 3), 4, 5, torch.float64, ignored=0.3)
    inputs = [each.requires_grad_() for each in (x, weight, torch.randn(5).double())]

    def loss(x, weight, bias):
        return tt.linear_cross_entropy(x, weight, target, bias=bias, **options)

    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)
    plain, recorded = (
        torch.autograd.grad(loss(*inputs).sum(), inputs, create_graph=flag)
        for flag in (False, True)
    )
    torch.testing.assert_close(plain, recorded)


def test_autocast_gives_float32_gradients(torch_device):
    x, weight, target = (each.to(torch_device) for each in problem((40,), 32, 99))
    with torch.autocast(torch_device, torch.bfloat16):
        loss = tt.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), target)
    actual = [loss.detach(), *torch.autograd.grad(loss, [x, weight])]
    assert {each.dtype for each in actual} == {torch.float32}
    assert max(errors(actual, expected(x.bfloat16(), weight.bfloat16(), target))) < 4e-3


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pytorch_compiles_it(reduction):
    x, weight, target = problem((2, 6), 8, 13)
    options = {"reduction": reduction, "logit_fn": lambda z: 3 * torch.tanh(z / 3)}

    def total(x, weight):
        return tt.linear_cross_entropy(x, weight, target, **options).sum()

    loss = torch.compile(total, backend="aot_eager", fullgraph=True)(x, weight.requires_grad_())
    wanted = unfused(x, weight, target, **options).sum()
    torch.testing.assert_close(loss, wanted)
    torch.testing.assert_close(*[torch.autograd.grad(y, weight) for y in (loss, wanted)])


def test_a_cuda_graph_follows_new_targets_and_huge_losses(cuda):
    x, weight, target = (each.cuda() for each in problem((1500,), 256, 5003, torch.bfloat16))
    leaves = [x.requires_grad_(), weight.requires_grad_()]

    def step():
        loss = tt.linear_cross_entropy(x, weight, target, chunk_rows=1024)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for _ in range(2):
        graph.replay()
        assert max(errors(results, expected(x.detach(), weight.detach(), target))) < 4e-3
        target[100:1300] = -100
        x.data[::50] *= 64
