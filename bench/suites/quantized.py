"""`linear` with a 4-bit weight on CUDA, against cuBLAS on the dense weight, and Humming."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse.torch as tt
from cases import Case, Contender, Gemm, Settings, Table

FEW_ROWS = [Gemm(m, 14336, 4096) for m in (1, 16, 64)]
MANY_ROWS = [Gemm(m, 14336, 4096) for m in (512, 4096)]


def humming_layer(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """It makes its own int4 weight, with a scale for each 32, so its result is not checked."""
    layer: Any = importlib.import_module("humming.layer").HummingLayer(
        *weight.shape, {"dtype": "int4", "group_size": 32}, torch_dtype=weight.dtype
    )
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return functools.partial(layer)


def quantized_case(
    settings: Settings, gemm: Gemm, format: str, weight_of: Callable[..., Any]
) -> Case:
    has_humming = importlib.util.find_spec("humming") is not None

    def make_inputs() -> list[torch.Tensor]:
        """Each side's weight hangs on the blocks, so that the sets are counted by our bytes."""
        weight = weight_of(gemm.n, gemm.k, format)
        blocks = weight.blocks.clone()
        blocks.quantized = tt.QuantizedTensor(blocks, format)
        blocks.dense = weight.dequantize(settings.dtype)
        blocks.layer = humming_layer(blocks.dense) if has_humming else None
        return [settings.randn(gemm.m, gemm.k), blocks]

    others = [Contender("cuBLAS", lambda x, blocks: F.linear(x, blocks.dense))]
    if has_humming:
        others.append(Contender("Humming", lambda x, blocks: blocks.layer(x), is_peer=False))
    linear = Contender("tenfuse", lambda x, blocks: tt.linear(x, blocks.quantized))
    return Case(f"{gemm}, {format}", make_inputs, linear, others, gemm.flops)


def linear(settings: Settings) -> Iterator[Table]:
    """q4_0 and q4_k weights, with few rows and with many (CUDA only)."""
    if not settings.device.startswith("cuda"):
        return
    weight_of = functools.cache(lambda n, k, format: tt.quantize(settings.weight(n, k), format))
    chosen = settings.gemms(FEW_ROWS + MANY_ROWS)
    for title, gemms in [
        ("few rows", [gemm for gemm in chosen if gemm.m <= 64]),
        ("many rows", [gemm for gemm in chosen if gemm.m > 64]),
    ]:
        cases = [
            quantized_case(settings, gemm, format, weight_of)
            for format in ("q4_0", "q4_k")
            for gemm in gemms
        ]
        for case in cases:
            case.make_inputs()  # Else every thread that compiles would quantize.
        yield Table(f"linear with a 4-bit weight, {title}", cases)
