"""Second derivatives, `checkpoint`, a user's own Function, and deep graphs."""

import asyncio
import gc
import threading
import types

import pytest
import torch

import tenfuse as tn
from reference import as_torch, assert_close


def network(device="cpu", width=8):
    layers = [tn.nn.Linear(width, width, device=device) for _ in range(2)]
    return tn.nn.Sequential(layers[0], tn.nn.GELU(), layers[1], tn.nn.Tanh())


def bits(tensors):
    return [each.tobytes() for each in tensors]


def plain(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize("call", [plain, tn.checkpoint])
def test_a_gradient_penalty_has_pytorchs_gradients(device, call):
    model, x = network(device), tn.randn((5, 8), device=device, requires_grad=True)
    labels = tn.asarray([0, 3, 7, 1, 1], device=device)
    nn = torch.nn
    twin = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh())
    twin.load_state_dict({key: as_torch(value) for key, value in model.state_dict().items()})
    twin_x = as_torch(x.detach()).double().requires_grad_()
    loss = nn.functional.cross_entropy(twin.double()(twin_x), as_torch(labels), reduction="sum")
    (torch.autograd.grad(loss, twin_x, create_graph=True)[0] ** 2).sum().backward()
    loss = tn.cross_entropy(call(model, x), labels, reduction="sum")
    (tn.grad(loss, x, create_graph=True)[0] ** 2).sum().backward()
    for ours, theirs in zip([x, *model.parameters()], [twin_x, *twin.parameters()], strict=True):
        assert_close(ours.grad, theirs.grad)


def test_a_checkpoint_gives_the_bits_of_the_plain_call(device):
    model, x = network(device), tn.randn((5, 8), device=device)
    scale = tn.randn(8, device=device, requires_grad=True)

    def results(call):
        tn.manual_seed(1)
        own, captured = tn.Generator(2), tn.exp(scale)

        def inner(h):
            return tn.sin(h * tn.rand(h.shape, device=device, generator=own)) * captured

        def block(h, *, keep, skip):
            h = model(h) * (tn.rand(h.shape, device=device) < keep)
            h = tn.take(h, tn.randperm(5, device=device), axis=0)
            return {"y": call(inner, h) * skip, "count": 3}

        y = call(block, x, keep=0.7, skip=captured)["y"]
        loss = (call(block, y, keep=0.5, skip=y)["y"] ** 2).sum()
        wanted = [scale, captured, *model.parameters()]
        gradients = [*tn.grad(loss, wanted, retain_graph=True), *tn.grad(loss, wanted)]
        return bits([loss, *gradients, tn.get_rng_state(), tn.get_rng_state(own)])

    assert results(tn.checkpoint) == results(plain)


def test_a_checkpoint_repeats_dropout_but_not_the_running_statistics(device):
    x = tn.randn((6, 4), device=device, requires_grad=True)

    def results(call):
        tn.manual_seed(1)
        model = tn.nn.Sequential(tn.nn.Dropout(0.3), tn.nn.BatchNorm1d(4, momentum=None)).to(device)
        gradients = [tn.grad((call(model, x) ** 3).sum(), x)[0] for _ in range(2)]
        return bits([*gradients, *model.buffers()])

    assert results(tn.checkpoint) == results(plain)


def test_a_checkpoint_keeps_only_its_input_and_runs_twice():
    model, x, calls = network(width=64), tn.randn((1000, 64)), []

    def block(h):
        calls.append(1)
        return model(h)

    gc.collect()
    before = tn.stats().live_bytes
    loss = tn.checkpoint(block, tn.checkpoint(block, x)).sum()
    assert tn.stats().live_bytes - before < 1.1 * x.size * 4
    loss.backward()
    model.zero_grad()
    assert len(calls) == 4 and tn.stats().live_bytes - before < 1000
    with tn.no_grad():
        assert not tn.checkpoint(block, x).requires_grad


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_a_checkpoint_raises_if_what_it_captures_has_been_written(trained, nested):
    x, bias = tn.ones(2, requires_grad=True), tn.zeros(2, requires_grad=trained)

    def block(x):
        return tn.tanh(x + bias)

    y = tn.checkpoint((lambda x: tn.checkpoint(block, x)) if nested else block, x)
    with tn.no_grad():
        bias += 5
    with pytest.raises(tn.InvalidArgument, match="changed in place since its first run"):
        y.sum().backward()


def test_a_checkpoint_that_cannot_repeat_itself_raises():
    x, w = tn.ones(3), tn.ones(3, requires_grad=True)
    for changed in (x, w):
        y = tn.checkpoint(lambda x: tn.sin(x + 1) * w * w, x)
        changed.detach()[0] = 2
        with pytest.raises(tn.InvalidArgument, match="in place"):
            y.sum().backward()
    ops = [lambda w: w * w, tn.sin]
    with pytest.raises(tn.InvalidArgument, match="other ops"):
        tn.checkpoint(lambda w: ops.pop()(w), w).sum().backward()
    with pytest.raises(tn.InvalidArgument, match="must not call backward"):
        tn.checkpoint(lambda w: tn.grad(tn.sin(w).sum(), w), w)
    ops = [tn.sin]
    with pytest.raises(IndexError, match="pop"):
        tn.checkpoint(lambda w: ops.pop()(w), w).sum().backward()
    assert tn.grad(tn.checkpoint(tn.exp, w * 0).sum(), w)[0].tolist() == [0, 0, 0]


class ExpAndProduct(tn.Function):
    """`exp(rate * x)`, `x * y`, and two outputs with no gradient."""

    @staticmethod
    def forward(ctx, x, rate, y):
        grown, sign = tn.exp(rate * x), tn.sign(x)
        ctx.rate = rate
        ctx.save_for_backward(x, None, y, grown)
        ctx.mark_non_differentiable(sign)
        return grown, x * y, sign, x > 0

    @staticmethod
    def backward(ctx, d_grown, d_product, *_):
        x, _, y, grown = ctx.saved_tensors
        d_y = d_product * x if ctx.needs_input_grad[2] else None
        return d_grown * grown * ctx.rate + d_product * y, None, d_y


@pytest.mark.parametrize("call", [plain, tn.checkpoint])
def test_a_function_has_first_and_second_derivatives(device, call):
    x, y = (tn.randn(shape, device=device, requires_grad=True) for shape in ((2, 3), (3,)))
    twins = [as_torch(each.detach()).double().requires_grad_() for each in (x, y)]
    grown, product, *constants = call(ExpAndProduct.apply, x, 0.5, y)
    assert not any(each.requires_grad for each in constants)
    assert_close(tn.grad(grown.sum(), x, retain_graph=True)[0], torch.exp(twins[0] / 2) / 2)
    ours = tn.grad((grown * product).sum(), [x, y], create_graph=True)
    formula = (torch.exp(twins[0] / 2) * twins[0] * twins[1]).sum()
    theirs = torch.autograd.grad(formula, twins, create_graph=True)
    for first in (ours, theirs):
        (first[0] * first[1]).sum().backward()
    for got, expected in zip(
        [*ours, x.grad, y.grad], [*theirs, *(t.grad for t in twins)], strict=True
    ):
        assert_close(got, expected)


def with_backward(gradient, forward=lambda ctx, x: x):
    methods = {"forward": forward, "backward": lambda ctx, grad: gradient(grad)}
    return type("Own", (tn.Function,), methods).apply


def test_a_function_that_returns_its_input_leaves_it_a_leaf():
    x = tn.ones(2, requires_grad=True)
    with_backward(lambda grad: -grad.astype("float64"))(x).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [-1, -1] and x.grad.dtype == "float32"


@pytest.mark.parametrize(
    ("gradient", "error", "cause"),
    [
        (lambda grad: (grad, grad), tn.InvalidArgument, "Own: backward gave 2 gradients for 1"),
        (lambda grad: tn.ones(3), tn.ShapeMismatch, r"Own: backward gave \[3\] for input 0"),
        (lambda grad: 1.0, TypeError, "Own: backward must give tensors"),
        (lambda grad: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_wrong_backward_is_named(gradient, error, cause):
    with pytest.raises(error, match=cause):
        with_backward(gradient)(tn.ones(2, requires_grad=True)).sum().backward()


def test_a_function_notices_changes_in_place_and_frees_what_it_saved():
    x = tn.ones(2, requires_grad=True)
    with pytest.raises(tn.InvalidArgument, match="changed input 0"):
        with_backward(None, forward=lambda ctx, x: x.__imul__(2))(x)
    y = tn.ones(2)
    product = ExpAndProduct.apply(x, 1, y)[1]
    y[0] = 2
    with pytest.raises(tn.InvalidArgument, match="ExpAndProduct saved has been changed"):
        product.sum().backward()
    gc.collect()
    before = tn.stats().live_bytes
    ExpAndProduct.apply(x, 1, y)
    assert tn.stats().live_bytes == before


def with_a_closure(y):
    return tn.checkpoint(lambda: y * y)


@pytest.mark.unsanitized("its frames are too large for so small a stack")
@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize(
    ("link", "depth"),
    [
        (with_a_closure, 5_000),
        (with_backward(lambda grad: grad * 2), 5_000),
        pytest.param(lambda y: y * y, 1_000_000, marks=pytest.mark.full),
    ],
)
def test_a_deep_graph_needs_no_deep_stack(link, depth, backward):
    gradients = []

    def run():
        y = x = tn.ones(1, requires_grad=True)
        for _ in range(depth):
            y = link(y)
        if backward:
            y.backward()
        gradients.append(x.grad and x.grad.item())

    gc.collect()
    before, usual = tn.stats().live_bytes, threading.stack_size(256 * 1024)
    thread = threading.Thread(target=run)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert gradients == [float("inf") if backward else None] and tn.stats().live_bytes == before


def test_no_grad_on_a_generator_holds_only_while_it_runs():
    def modes(library):
        seen = []

        @library.no_grad()
        def generate():
            try:
                seen.append(((yield library.is_grad_enabled()), library.is_grad_enabled()))
                yield
            except KeyError:
                yield library.is_grad_enabled()
            finally:
                seen.append(library.is_grad_enabled())

        generator = generate()
        for resume in (
            generator.__next__,
            lambda: generator.send("sent"),
            lambda: generator.throw(KeyError()),
            generator.close,
        ):
            seen.append((resume(), library.is_grad_enabled()))
        return seen

    assert modes(tn) == modes(torch)


def test_no_grad_on_a_coroutine_holds_only_while_it_runs():
    @tn.no_grad()
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield tn.is_grad_enabled()

    @tn.no_grad()
    async def inside():
        await asyncio.sleep(0)
        return tn.is_grad_enabled()

    async def outside():
        return [(each, tn.is_grad_enabled()) async for each in stream()]

    async def both():
        return await asyncio.gather(inside(), outside())

    assert asyncio.run(both()) == [False, [(False, True)] * 2]


@pytest.mark.parametrize("as_globals", [False, True])
@pytest.mark.parametrize("make", [float, lambda x: tn.asarray(float(x), requires_grad=True)])
def test_a_checkpoint_keeps_what_its_names_meant(make, as_globals):
    h = x = tn.ones((), requires_grad=True)
    scope = {}
    for factor in (make(2), make(3)):
        scope["factor"] = factor
        function = eval("lambda h: h * factor", scope) if as_globals else lambda h: h * factor  # noqa: B023
        h = tn.checkpoint(function, h)
    h.backward()
    assert x.grad.item() == 6


@pytest.mark.parametrize("replaced", [False, True])
def test_a_checkpoint_refuses_a_plain_tensor_that_has_changed(replaced):
    w, mask = tn.ones(2, requires_grad=True), tn.asarray([1.0, 0.0])
    holder = types.SimpleNamespace(mask=mask)
    y = tn.checkpoint(lambda w: w * (holder.mask * 2), w)
    if replaced:
        holder.mask = tn.full(2, 5.0)
    else:
        mask[:] = 5
    with pytest.raises(tn.InvalidArgument, match="checkpoint"):
        y.sum().backward()


def test_asarray_passes_gradients_to_the_tensors_in_lists():
    w = tn.ones(2, requires_grad=True)
    y = tn.asarray([[w[0] * 2, 4], w * 3])
    assert y.tolist() == [[2, 4], [3, 3]]
    y.sum().backward()
    assert w.grad.tolist() == [5, 3]
    assert tn.asarray([w[0]], requires_grad=True).is_leaf


def test_every_update_of_a_gradient_in_place_arrives():
    w = tn.ones(2, requires_grad=True)
    w.sum().backward()
    g = w.grad
    g += 0.5 * w
    g += 0.5 * w
    w.grad += 0.5 * w
    assert w.grad.tolist() == g.tolist() == [2.5, 2.5] and not w.grad.requires_grad
