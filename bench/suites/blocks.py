"""Two-layer blocks through `tenfuse.torch`, as a PyTorch user runs them.

A shape MxNxK means M rows through K -> N -> K features.
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tenfuse.torch as tt
from cases import Case, Contender, Gemm, Settings, Table

Block = Callable[..., Tensor]


def _eager_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)


def _eager_gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def _mlp_inputs(settings: Settings, gemm: Gemm) -> list[Tensor]:
    second = [settings.weight(gemm.k, gemm.n), settings.randn(gemm.k)]
    return [*settings.layer(gemm), *second, settings.randn(gemm.m, gemm.k)]


def _gated_inputs(settings: Settings, gemm: Gemm) -> list[Tensor]:
    weights = [settings.weight(gemm.n, gemm.k) for _ in range(2)]
    x, grad = settings.randn(gemm.m, gemm.k), settings.randn(gemm.m, gemm.k)
    return [x, *weights, settings.weight(gemm.k, gemm.n), grad]


def _both_ways(block: Block, *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs[:-1]]
    y = block(*leaves)
    return [y, *torch.autograd.grad(y, leaves, inputs[-1])]


def _kept_megabytes(block: Block, inputs: Sequence[Tensor]) -> str:
    """What backward keeps alive, `x` included and the parameters not."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(*[each.detach().requires_grad_() for each in inputs[:-1]])
    parameters = {each.data_ptr() for each in inputs[1:]}
    return f"{sum(size for at, size in kept.items() if at not in parameters) / 1e6:.1f}"


def _first_call_seconds(block: Block, inputs: Sequence[Tensor]) -> float:
    start = time.perf_counter()
    _both_ways(block, *inputs)[-1].sum().item()
    return time.perf_counter() - start


def _block_cases(
    settings: Settings, label: str, inputs: Any, blocks: tuple[Block, Block], flops: float
) -> Iterator[Case]:
    fused, eager = blocks
    peers = [Contender("eager", partial(_both_ways, eager))]
    # The first call is timed here, before anything has had its kernels compiled ahead.
    ready = {}
    if settings.compile:
        compiled = torch.compile(eager, mode="max-autotune-no-cudagraphs", dynamic=False)
        peers.append(Contender("torch.compile", partial(_both_ways, compiled)))
        for name, block in (("ready, s", fused), ("torch.compile ready, s", compiled)):
            ready[name] = f"{_first_call_seconds(block, inputs()):.1f}"

    def notes(block: Block, more: dict[str, str]) -> dict[str, str]:
        sides = {"kept, MB": block, "eager's, MB": eager}
        return {name: _kept_megabytes(side, inputs()) for name, side in sides.items()} | more

    for suffix, block, more in (
        ("", fused, ready),
        (", recompute", partial(fused, recompute=True), {}),
    ):
        our_side = Contender("tenfuse", partial(_both_ways, block))
        yield Case(
            label + suffix, inputs, our_side, peers, flops, notes=partial(notes, block, more)
        )


def mlps(settings: Settings) -> Iterator[Table]:
    """mlp and gated_mlp, forward and backward, with the memory that they keep."""
    rows = 8192 if settings.on_gpu else 1024
    cases: list[Case] = []
    for gemm in settings.gemms([Gemm(rows, 3072, 768)]):
        blocks = (partial(tt.mlp, activation="gelu"), _eager_mlp)
        inputs = partial(_mlp_inputs, settings, gemm)
        cases += _block_cases(settings, f"mlp {gemm}", inputs, blocks, 6 * gemm.flops)
    for gemm in settings.gemms(
        [Gemm(8192, 5632, 2048) if settings.on_gpu else Gemm(1024, 2048, 768)]
    ):
        inputs = partial(_gated_inputs, settings, gemm)
        gated = (tt.gated_mlp, _eager_gated_mlp)
        cases += _block_cases(settings, f"gated_mlp {gemm}", inputs, gated, 9 * gemm.flops)
    yield Table("blocks, forward and backward", cases)


def _step_case(settings: Settings, gemm: Gemm) -> Case:
    layers = [nn.Linear(gemm.k, gemm.n), nn.GELU(), nn.Linear(gemm.n, gemm.k)]
    eager = nn.Sequential(*layers).to(settings.peer_device, settings.dtype)
    fused = copy.deepcopy(eager)
    tt.fuse_modules(fused)

    @functools.cache
    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=1e-5)

    def step(model: nn.Module, x: Tensor, target: Tensor) -> Tensor:
        optimizer(model).zero_grad()
        loss = F.mse_loss(model(x), target)
        loss.backward()
        optimizer(model).step()
        return loss

    return Case(
        str(gemm),
        lambda: [settings.randn(gemm.m, gemm.k) for _ in range(2)],
        Contender("tenfuse", partial(step, fused)),
        [Contender("eager", partial(step, eager))],
        5 * gemm.flops,
    )


def training_step(settings: Settings) -> Iterator[Table]:
    """A training step of Linear, GELU, Linear after fuse_modules, with no graphs."""
    gemms = settings.gemms([Gemm(8192 if settings.on_gpu else 1024, 3072, 768)])
    cases = [_step_case(settings, gemm) for gemm in gemms]
    calls = 50 if settings.on_gpu else 1
    yield Table("training step after fuse_modules", cases, in_graphs=False, calls_per_turn=calls)
