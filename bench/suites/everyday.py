"""The layers, losses and array functions that are composed of other ops, each at a typical size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse as tn
from cases import Case, Contender, Settings, Table, ours

Function = Callable[..., Any]


def _case(label: str, inputs: Function, call: Function) -> Case:
    """`call` takes `tenfuse` or `torch.nn.functional`, and then the inputs."""
    peer = Contender("eager", lambda *x: call(F, *x))
    return Case(label, inputs, ours(lambda *x: call(tn, *x)), [peer])


def _with_backward(case: Case, trained: int) -> Case:
    """The gradients of the first `trained` inputs. The result's own comes as a last input."""

    def inputs() -> list[torch.Tensor]:
        given = case.make_inputs()
        return [*given, torch.randn_like(case.others[0].function(*given))]

    def both_ways(contender: Contender, grad: Function) -> Contender:
        def step(*x: Any) -> Any:
            leaves = [each.detach().requires_grad_() for each in x[:trained]]
            return grad(contender.function(*leaves, *x[trained:-1]), leaves, x[-1])

        return replace(contender, function=step)

    peer = both_ways(case.others[0], torch.autograd.grad)
    return Case(case.label, inputs, both_ways(case.ours, tn.grad), [peer])


def _differentiable(settings: Settings) -> list[tuple[Case, int]]:
    """Each case, and how many of its inputs are trained."""
    batch = 32 if settings.on_gpu else 4
    rows, images, small = (batch * 256, 1024), (batch, 128, 64, 64), (batch, 128, 32, 32)

    def floats(*shapes: tuple[int, ...], channels_last: bool = False) -> Function:
        def laid_out(x: torch.Tensor) -> torch.Tensor:
            is_moved = channels_last and x.ndim == 4
            return x.contiguous(memory_format=torch.channels_last) if is_moved else x

        return lambda: [laid_out(settings.randn(*shape)) for shape in shapes]

    def with_classes() -> list[torch.Tensor]:
        return [settings.randn(*rows), torch.randint(1024, rows[:1], device=settings.peer_device)]

    def with_chances() -> list[torch.Tensor]:
        return [settings.randn(*rows).log_softmax(1), settings.randn(*rows).softmax(1)]

    def resizing(mode: str, factor: float, last: bool = False) -> tuple[Case, int]:
        label = f"interpolate, {mode} x{factor}{', channels last' * last}"
        inputs = floats(small, channels_last=last)
        return _case(label, inputs, lambda f, x: f.interpolate(x, None, factor, mode)), 1

    def group_norm(f: Any, x: Any, weight: Any, bias: Any) -> Any:
        return f.group_norm(x, 32, weight, bias)

    def loss(name: str, inputs: Function = floats(rows, rows), **options: Any) -> tuple[Case, int]:  # noqa: B008
        return _case(name, inputs, lambda f, *x: getattr(f, name)(*x, **options)), 1

    def logsumexp(f: Any, x: Any) -> Any:
        return (tn if f is tn else torch).logsumexp(x, 1)

    def masked() -> list[torch.Tensor]:
        return [settings.randn(batch, 8, 256, 256), settings.randn(256, 256) > 0]

    def transposed(f: Any, x: Any, weight: Any, bias: Any) -> Any:
        return f.conv_transpose2d(x, weight, bias, 2, 1)

    normed = images, (128,), (128,)
    filtered = floats(small, (128, 64, 4, 4), (64,), channels_last=True)
    return [
        (_case("group_norm", floats(*normed), group_norm), 3),
        (_case("group_norm, channels last", floats(*normed, channels_last=True), group_norm), 3),
        (_case("instance_norm", floats(images), lambda f, x: f.instance_norm(x)), 1),
        *(resizing(mode, 2, last) for mode in ("nearest", "bilinear") for last in (False, True)),
        resizing("bicubic", 2),
        resizing("bilinear", 1.75),
        resizing("bilinear", 1.6),
        (_case("glu", floats(rows), lambda f, x: f.glu(x)), 1),
        (_case("normalize", floats(rows), lambda f, x: f.normalize(x)), 1),
        (_case("cosine_similarity", floats(rows, rows), lambda f, *x: f.cosine_similarity(*x)), 2),
        (_case("conv_transpose2d, channels last", filtered, transposed), 3),
        *(loss(name) for name in ("l1_loss", "huber_loss", "smooth_l1_loss")),
        loss("kl_div", with_chances, reduction="batchmean"),
        loss("nll_loss", with_classes),
        loss("cross_entropy", with_chances),
        (_case("logsumexp", floats(rows), logsumexp), 1),
        (_case("masked_fill", masked, lambda _, x, mask: x.masked_fill(mask, -100.0)), 1),
    ]


def _discrete(settings: Settings) -> list[Case]:
    device, count = settings.peer_device, 1 << (22 if settings.on_gpu else 19)

    def integers(high: int, *sizes: int) -> Function:
        return lambda: [torch.randint(high, (size,), device=device) for size in sizes]

    def case(label: str, inputs: Function, function: Function, peer: Function) -> Case:
        return Case(label, inputs, ours(function), [Contender("eager", peer)])

    def drawing(label: str, inputs: Function, call: Function) -> Case:
        peer = Contender("eager", lambda *x: call(torch, device, *x), is_peer=False)
        return Case(label, inputs, ours(lambda *x: call(tn, settings.device, *x)), [peer])

    def pair() -> list[torch.Tensor]:
        x = settings.randn(count)
        return [x, torch.where(x > 0, x, 0)]

    def chances() -> list[torch.Tensor]:
        return [torch.randn(8, 50257, device=device).softmax(1)]

    return [
        case(
            "one_hot",
            integers(1000, count // 512),
            *(lambda x, f=f: f.one_hot(x, 1000) for f in (tn, F)),
        ),
        case("bincount", integers(1000, count), tn.bincount, torch.bincount),
        case("isclose", pair, tn.isclose, torch.isclose),
        case("isin, 8 values", integers(100, count, 8), tn.isin, torch.isin),
        case("isin, 1000 values", integers(50257, count, 1000), tn.isin, torch.isin),
        *(
            case(label, inputs, tn.unique_counts, lambda x: torch.unique(x, return_counts=True))
            for label, inputs in (
                ("unique_counts", integers(50257, count)),
                ("unique_counts of floats", lambda: [torch.randn(count, device=device)]),
            )
        ),
        drawing("randint", list, lambda f, on: f.randint(0, 50257, (count,), device=on)),
        drawing("multinomial, 1", chances, lambda f, _, x: f.multinomial(x, 1)),
        drawing(
            "multinomial, 256 with replacement",
            chances,
            lambda f, _, x: f.multinomial(x, 256, True),
        ),
    ]


def operations(settings: Settings) -> Iterator[Table]:
    """group_norm, interpolate, losses, sets and the like, against PyTorch's."""
    cases = _differentiable(settings)
    for title, rows in (
        ("everyday ops", [*(case for case, _ in cases), *_discrete(settings)]),
        ("everyday ops, forward and backward", [_with_backward(*each) for each in cases]),
    ):
        yield Table(title, rows, in_graphs=False, calls_per_turn=5)
