"""GEMMs with no activation: in each layout, and in the narrow dtypes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import tenfuse as tn
from cases import Case, Contender, Gemm, Settings, Table, ours
from suites.layers import shapes


def _operands(settings: Settings, gemm: Gemm, layout: str) -> list[torch.Tensor]:
    x, weight, _ = settings.layer(gemm)
    a = x.mT.contiguous().mT if layout[0] == "C" else x
    return [a, weight.mT if layout[1] == "c" else weight.mT.contiguous()]


def _bare_table(settings: Settings, layout: str) -> Table:
    peers = [Contender("cuBLAS" if settings.on_gpu else "PyTorch", lambda a, b: a @ b)]
    if not settings.on_gpu and settings.dtype in (torch.float32, torch.float64):
        peers.append(Contender("NumPy", lambda a, b: a @ b, "numpy"))
    cases = [
        Case(
            str(gemm),
            partial(_operands, settings, gemm, layout),
            ours(tn.matmul),
            peers,
            gemm.flops,
        )
        for gemm in shapes(settings)
    ]
    return Table(f"bare matmul, {layout}", cases)


def matmul(settings: Settings) -> Iterator[Table]:
    """The bare x @ w.T, against PyTorch and NumPy, or cuBLAS."""
    yield _bare_table(settings, "Rcr")


def layouts(settings: Settings) -> Iterator[Table]:
    """The same in the other three layouts."""
    for layout in ("Rrr", "Crr", "Ccr"):
        yield _bare_table(settings, layout)


def fp8(settings: Settings) -> Iterator[Table]:
    """FP8 with scales and a bias into --dtype, against torch._scaled_mm (CUDA only)."""
    if not settings.device.startswith("cuda"):
        return

    def inputs(gemm: Gemm, per_row: bool) -> list[torch.Tensor]:
        a, b = settings.randn(gemm.m, gemm.k), settings.randn(gemm.n, gemm.k)
        shapes = ((gemm.m, 1), (1, gemm.n)) if per_row else ((), ())
        scales = [(torch.rand(s, device=a.device) + 0.5) * gemm.k**-0.25 for s in shapes]
        narrow = torch.float8_e4m3fn
        return [a.to(narrow), b.to(narrow).T, *scales, settings.randn(gemm.n)]

    def scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any) -> Any:
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=settings.dtype)

    epilogue = tn.Epilogue(lambda acc, sa, sb, bias: (acc * sa * sb + bias).astype(settings.dtype))
    cases = [
        Case(
            f"{gemm}, a scale per {'row and column' if per_row else 'tensor'}",
            partial(inputs, gemm, per_row),
            ours(epilogue.matmul),
            [Contender("_scaled_mm", scaled_mm)],
            gemm.flops,
        )
        for gemm in settings.gemms([Gemm(8192, 8192, 8192)])
        # PyTorch scales by rows only into bfloat16.
        for per_row in ((False, True) if settings.dtype == torch.bfloat16 else (False,))
    ]
    yield Table("float8_e4m3fn with scales and bias", cases)


def int8_operands(settings: Settings, gemm: Gemm) -> list[torch.Tensor]:
    """x and weight."""
    return [
        torch.randint(-127, 128, (rows, gemm.k), dtype=torch.int8, device=settings.peer_device)
        for rows in (gemm.m, gemm.n)
    ]


def int8(settings: Settings) -> Iterator[Table]:
    """int8 into int32, against torch._int_mm."""
    default = Gemm(8192, 8192, 8192) if settings.on_gpu else Gemm(1024, 1024, 768)
    peer = Contender("_int_mm", lambda x, w: torch._int_mm(x, w.T))
    cases = [
        Case(
            str(gemm),
            partial(int8_operands, settings, gemm),
            ours(tn.matmul_bt),
            [peer],
            gemm.flops,
        )
        for gemm in settings.gemms([default])
    ]
    yield Table("bare matmul, int8", cases, has_dtype=False)
