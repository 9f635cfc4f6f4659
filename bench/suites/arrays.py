"""The array functions that stand between a model's layers, and around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse as tn
from cases import Case, Contender, Settings, Table, ours

Function = Callable[..., Any]


def functions(settings: Settings) -> Iterator[Table]:
    """Each function against PyTorch's."""

    def floats(*shapes: tuple[int, ...]) -> Function:
        return lambda: [settings.randn(*shape) for shape in shapes]

    def indexed(*shape: int) -> Function:
        return lambda: [
            settings.randn(1024, 1024),
            torch.randint(1024, shape, device=settings.peer_device),
        ]

    def case(label: str, inputs: Function, function: Function, peer: Function) -> Case:
        return Case(label, inputs, ours(function), [Contender("eager", peer)])

    def einsum(equation: str, *shapes: tuple[int, ...]) -> Case:
        return case(
            f"einsum {equation}",
            floats(*shapes),
            lambda *x: tn.einsum(equation, *x),
            lambda *x: torch.einsum(equation, *x),
        )

    square, heads = (1024, 1024), (4, 128, 12, 64)
    cases = [
        case(
            "topk, 50 of 50257",
            floats((1, 50257)),
            lambda x: tn.topk(x, 50).values,
            lambda x: torch.topk(x, 50).values,
        ),
        *(
            case(
                f"concat, 12x({length}+1)x64",
                floats((12, length, 64), (12, 1, 64)),
                lambda *x: tn.concat(x, 1),
                lambda *x: torch.cat(x, 1),
            )
            for length in (32, 512)
        ),
        case("sort 50257", floats((50257,)), tn.sort, lambda x: x.sort(stable=True).values),
        case("sort rows", floats((4096, 64)), tn.sort, lambda x: x.sort(stable=True).values),
        case(
            "cumulative_sum",
            floats(square),
            lambda x: tn.cumulative_sum(x, 1),
            lambda x: x.cumsum(1),
        ),
        case("var", floats(square), lambda x: tn.var(x, 1), lambda x: x.var(1, correction=0)),
        case("tril", floats(square), tn.tril, torch.tril),
        case(
            "pad, reflect",
            floats((8, 16, 96, 96)),
            lambda x: tn.pad(x, [2] * 4, "reflect"),
            lambda x: F.pad(x, [2] * 4, "reflect"),
        ),
        case(
            "gather", indexed(*square), lambda x, i: tn.gather(x, 1, i), lambda x, i: x.gather(1, i)
        ),
        case("x[rows]", indexed(512), lambda x, i: x[i], lambda x, i: x[i]),
        case("x[mask]", floats(square), lambda x: x[x > 0], lambda x: x[x > 0]),
        case("vecdot", floats((16384, 64), (16384, 64)), tn.vecdot, torch.linalg.vecdot),
        einsum("bqhd,bkhd->bhqk", heads, heads),
        einsum("nchw,oc->nohw", (8, 64, 28, 28), (128, 64)),
    ]
    yield Table("array functions", cases, in_graphs=False, calls_per_turn=10)
