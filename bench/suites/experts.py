"""Grouped GEMMs and a mixture of experts, against `torch._grouped_mm`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse.torch as tt
from cases import Case, Contender, Gemm, Settings, Table

# The batch is the number of groups, which share the rows.
GROUPED = (Gemm(65536, 1536, 2048, 64), Gemm(16384, 14336, 4096, 8), Gemm(4096, 1536, 2048, 128))
# Tokens, the hidden width, the model's width, and the experts.
MIXTURES = (Gemm(16384, 1024, 2048, 64),)
TOP_K = 8
PEER = "torch._grouped_mm"


def _both_ways(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Any:
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs[:-1]]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], inputs[-1])


def _grouped_mm(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(x, weight.mT, offsets)


def _grouped_inputs(settings: Settings, gemm: Gemm, with_grad: bool) -> list[torch.Tensor]:
    groups = gemm.batch or 1
    # From a quarter of the mean to nearly twice it, in the multiples of 8 that the peer needs.
    shares = (0.25 + 1.5 * torch.rand(groups, device=settings.peer_device)).cumsum(0)
    offsets = (shares / shares[-1] * (gemm.m // 8)).round().int() * 8
    inputs = [settings.randn(gemm.m, gemm.k), settings.weight(groups, gemm.n, gemm.k), offsets]
    return [*inputs, settings.randn(gemm.m, gemm.n)] if with_grad else inputs


def grouped_linear(settings: Settings) -> Iterator[Table]:
    """grouped_linear on uneven groups, on CUDA; shapes are GROUPSxROWSxNxK."""
    for both_ways in (False, True) if settings.device.startswith("cuda") else ():
        ours, peer = (
            Contender(name, partial(_both_ways, function) if both_ways else function)
            for name, function in (("tenfuse", tt.grouped_linear), (PEER, _grouped_mm))
        )
        cases = [
            Case(
                str(gemm),
                partial(_grouped_inputs, settings, gemm, both_ways),
                ours,
                [peer],
                gemm._replace(batch=3 if both_ways else 1).flops,
            )
            for gemm in settings.gemms(GROUPED)
        ]
        yield Table(f"grouped_linear, forward{' and backward' if both_ways else ''}", cases)


def _moe_from_grouped_mm(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor,
    w_down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    experts, order = ids.flatten().sort(stable=True)
    every = torch.arange(len(w_gate), device=x.device)
    ends = torch.searchsorted(experts, every, right=True).int()
    rows = x[order // ids.shape[1]]
    hidden = F.silu(_grouped_mm(rows, w_gate, ends)) * _grouped_mm(rows, w_up, ends)
    results = _grouped_mm(hidden, w_down, ends) * weights.flatten()[order, None]
    return results[order.argsort()].view(*ids.shape, -1).sum(1)


def _moe_inputs(settings: Settings, gemm: Gemm) -> list[torch.Tensor]:
    experts = gemm.batch or 1
    scores, ids = settings.randn(gemm.m, experts).float().topk(min(TOP_K, experts))
    shapes = (gemm.n, gemm.k), (gemm.n, gemm.k), (gemm.k, gemm.n)
    return [
        settings.randn(gemm.m, gemm.k),
        *(settings.weight(experts, *shape) for shape in shapes),
        ids,
        scores.softmax(-1).to(settings.dtype),
        settings.randn(gemm.m, gemm.k),
    ]


def moe(settings: Settings) -> Iterator[Table]:
    """moe with each token's top 8, both ways, on CUDA; shapes are EXPERTSxTOKENSxHIDDENxWIDTH."""
    cases = [
        Case(
            str(gemm),
            partial(_moe_inputs, settings, gemm),
            Contender("tenfuse", partial(_both_ways, tt.moe)),
            [Contender(PEER, partial(_both_ways, _moe_from_grouped_mm))],
            gemm._replace(batch=9 * min(TOP_K, gemm.batch or 1)).flops,
        )
        for gemm in settings.gemms(MIXTURES)
    ]
    if settings.device.startswith("cuda"):
        yield Table("moe, forward and backward", cases, in_graphs=False)
