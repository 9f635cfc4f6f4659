"""The recipes of docs/epilogues.md, beside our own bare GEMM of the same operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import tenfuse as tn
import tenfuse.torch
from cases import Case, Contender, Gemm, Settings, Table, ours
from suites.gemms import int8_operands
from suites.layers import OUR_BARE


@dataclass(frozen=True)
class Recipe:
    name: str
    function: Callable[..., Any]
    """Written with the methods that PyTorch's tensors have too, so that it is its own peer."""
    operands: tuple[str, ...] = ()


def _recipes(dtype: torch.dtype) -> list[Recipe]:
    return [
        Recipe("squared ReLU", lambda acc, bias: (acc + bias).relu() ** 2, ("row",)),
        Recipe("soft-capping", lambda acc: 30 * (acc / 30).tanh()),
        Recipe(
            "LayerScale",
            lambda acc, bias, gamma, skip: skip + gamma * (acc + bias),
            ("row", "row", "matrix"),
        ),
        Recipe(
            "dropout",
            lambda acc, bias, keep: keep * (acc + bias) * (1 / 0.9),
            ("row", "mask"),
        ),
        Recipe("LoRA", lambda acc, update: acc + 2 * update, ("matrix",)),
        Recipe(
            "int8 dequantisation",
            lambda acc, rows, columns: (acc * rows * columns).to(dtype),
            ("column scale", "row scale"),
        ),
        Recipe("FP8 output", lambda acc, scale: (acc * scale).to(torch.float8_e4m3fn), ("scale",)),
    ]


def _inputs(settings: Settings, gemm: Gemm, recipe: Recipe) -> list[torch.Tensor]:
    def scale(*shape: int) -> torch.Tensor:
        return (torch.rand(shape, device=settings.peer_device) + 0.5) / 100

    makers: dict[str, Callable[[], torch.Tensor]] = {
        "row": lambda: settings.randn(gemm.n),
        "matrix": lambda: settings.like_result(gemm),
        "mask": lambda: settings.like_result(gemm) < 1.28,
        "row scale": lambda: scale(gemm.n),
        "column scale": lambda: scale(gemm.m, 1),
        "scale": lambda: 1000 * scale(),
    }
    is_int8 = recipe.name.startswith("int8")
    pair = int8_operands(settings, gemm) if is_int8 else settings.layer(gemm)[:2]
    return [*pair, *(makers[kind]() for kind in recipe.operands)]


def _case(settings: Settings, gemm: Gemm, recipe: Recipe) -> Case:
    epilogue = tenfuse.torch.Epilogue(recipe.function)

    def eager(x: torch.Tensor, w: torch.Tensor, *operands: torch.Tensor) -> Any:
        acc = torch._int_mm(x, w.T) if x.dtype == torch.int8 else x @ w.mT
        return recipe.function(acc, *operands)

    def bare_and_read(x: tn.Tensor, w: tn.Tensor, *operands: tn.Tensor) -> Any:
        # A copy of half of the matrix moves as many bytes as reading all of it.
        return tn.matmul_bt(x, w), tn.clone(operands[-1][: len(operands[-1]) // 2])

    others = [Contender("eager", eager), OUR_BARE]
    if {"matrix", "mask"} & set(recipe.operands):
        others.append(Contender("our bare + moving it", bare_and_read, "tenfuse", is_peer=False))
    our_side = ours(lambda x, w, *operands: epilogue.matmul(x, w.mT, *operands))
    return Case(recipe.name, partial(_inputs, settings, gemm, recipe), our_side, others, gemm.flops)


def _lambda_case(settings: Settings, gemm: Gemm) -> Case:
    return Case(
        "GELU as a lambda",
        partial(settings.layer, gemm),
        ours(lambda x, w, b: tn.fused_matmul(x, w.mT, lambda acc, bias: tn.gelu(acc + bias), b)),
        [Contender("built-in", lambda x, w, b: tn.linear(x, w, b, "gelu"), "tenfuse"), OUR_BARE],
        gemm.flops,
    )


def recipes(settings: Settings) -> Iterator[Table]:
    """The guide's custom epilogues, against eager PyTorch and our own bare GEMM."""
    gpu = (Gemm(8192, 3072, 768), Gemm(4096, 4096, 4096))
    for gemm in settings.gemms(gpu if settings.on_gpu else [Gemm(1024, 3072, 768)]):
        if not gemm.batch:
            cases = [_case(settings, gemm, recipe) for recipe in _recipes(settings.dtype)]
            yield Table(f"recipes at {gemm}", [*cases, _lambda_case(settings, gemm)])
