"""Epilogues that reduce, and the loss that is built on them."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from cases import Case, Contender, Gemm, Settings, Table, ours

# Rows, classes and width.
GPU_LOSSES = (Gemm(8192, 128256, 2048), Gemm(16384, 50304, 768), Gemm(16384, 50257, 768),
              Gemm(8192, 256000, 2304))  # fmt: skip
CPU_LOSSES = (Gemm(512, 49152, 576),)
GPU_GEMMS = (Gemm(8192, 3072, 768), Gemm(8192, 2048, 2048), Gemm(8192, 2048, 8192))
CPU_GEMMS = (Gemm(1024, 3072, 768),)
EPS = 1e-6

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def reduced_outputs(settings: Settings) -> Iterator[Table]:
    """a GEMM that also reduces each row, against tenfuse's bare GEMM."""
    functions: dict[str, Callable[[Any], Any]] = {
        "sum of squares": lambda acc: (acc, tn.sum(acc * acc, -1)),
        "max": lambda acc: (acc, tn.max(acc, -1)),
        "logsumexp alone": lambda acc: tn.logsumexp(acc, -1),
    }

    def fused(epilogue: tn.Epilogue, x: tn.Tensor, weight: tn.Tensor, _: tn.Tensor) -> Any:
        return epilogue.matmul(x, weight.mT)

    bare = Contender("bare", lambda x, weight, _: tn.linear(x, weight), "tenfuse", is_peer=False)
    cases = [
        Case(
            f"{gemm}, {name}",
            partial(settings.layer, gemm),
            ours(partial(fused, tn.Epilogue(function))),
            [bare],
            gemm.flops,
        )
        for gemm in settings.gemms(GPU_GEMMS if settings.on_gpu else CPU_GEMMS)
        for name, function in functions.items()
    ]
    yield Table("reduced outputs", cases)


def _unfolded(x: Any, w: Any, skip: Any, gamma: Any, following: Any) -> Any:
    stream = tn.linear(x, w, residual=skip)
    return stream, tn.linear(tn.rms_norm(stream, gamma.shape, gamma, EPS), following)


def _folded(x: Any, w: Any, skip: Any, gamma: Any, following: Any) -> Any:
    """As docs/transformers.md has it."""

    def add_and_measure(acc: Any, skip: Any, gamma: Any) -> Any:
        stream = acc + skip
        return stream, stream * gamma, tn.sum(stream * stream, axis=-1, keepdims=True)

    def scale(acc: Any, squares: Any) -> Any:
        return (acc * tn.rsqrt(squares / w.shape[0] + EPS)).astype(x.dtype)

    stream, weighted, squares = tn.fused_matmul(x, w.mT, add_and_measure, skip, gamma)
    return stream, tn.fused_matmul(weighted, following.mT, scale, squares)


def folded_norm(settings: Settings) -> Iterator[Table]:
    """RMSNorm folded into the GEMMs around it, forward; the shape is that of the first."""

    def inputs(gemm: Gemm) -> list[torch.Tensor]:
        x, w, gamma = settings.layer(gemm)
        return [x, w, settings.like_result(gemm), gamma, settings.weight(gemm.n, gemm.n)]

    def without_norm(x: Any, w: Any, skip: Any, _: Any, following: Any) -> Any:
        return tn.linear(tn.linear(x, w, residual=skip), following)

    others = [
        Contender("with rms_norm", _unfolded, "tenfuse"),
        Contender("with no norm", without_norm, "tenfuse", is_peer=False),
    ]
    gemms = settings.gemms(GPU_GEMMS[1:] if settings.on_gpu else [Gemm(1024, 768, 768)])
    cases = [Case(str(gemm), partial(inputs, gemm), ours(_folded), others) for gemm in gemms]
    yield Table("RMSNorm folded into two GEMMs", cases)


def _eager(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target)


def _peers(settings: Settings) -> dict[str, Loss]:
    peers: dict[str, Loss] = {"eager": _eager}
    if settings.compile:
        peers["torch.compile"] = torch.compile(_eager, dynamic=False)
    if settings.on_gpu and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        peers["Liger"] = liger.liger_fused_linear_cross_entropy
    if settings.on_gpu and importlib.util.find_spec("cut_cross_entropy"):
        peers["cut-cross-entropy"] = importlib.import_module(
            "cut_cross_entropy"
        ).linear_cross_entropy
    return peers


def _both_ways(loss: Loss, x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> Any:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    value = loss(*leaves, target)
    # In the inputs' dtype, whose tolerance then applies.
    return value.detach().to(x.dtype), *torch.autograd.grad(value, leaves)


def _bare_gemms(x: torch.Tensor, weight: torch.Tensor, _: torch.Tensor) -> Any:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def _inputs(settings: Settings, gemm: Gemm) -> list[torch.Tensor]:
    target = torch.randint(gemm.n, (gemm.m,), device=settings.peer_device)
    return [settings.randn(gemm.m, gemm.k), settings.weight(gemm.n, gemm.k), target]


def _memory(settings: Settings, gemm: Gemm) -> dict[str, Any]:
    inputs = _inputs(settings, gemm)
    torch.cuda.reset_peak_memory_stats()
    results = _both_ways(tt.linear_cross_entropy, *inputs)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return {
        "extra GB": round(extra / 1e9, 2),
        "float32 dW, GB": round(results[2].numel() * 4e-9, 2),
    }


def linear_cross_entropy(settings: Settings) -> Iterator[Table]:
    """a linear layer's loss, both ways, against three bare GEMMs; shapes are ROWSxCLASSESxK."""
    if settings.device.startswith("webgpu"):
        return
    others = [
        Contender("three GEMMs", _bare_gemms, is_peer=False),
        # cut-cross-entropy drops small terms of the gradients, which leaves them 2% off.
        *[
            Contender(name, partial(_both_ways, loss), is_peer=name != "cut-cross-entropy")
            for name, loss in _peers(settings).items()
        ],
    ]
    cases = [
        Case(
            str(gemm),
            partial(_inputs, settings, gemm),
            Contender("tenfuse", partial(_both_ways, tt.linear_cross_entropy)),
            others,
            3 * gemm.flops,
            notes=partial(_memory, settings, gemm) if settings.on_gpu else None,
        )
        for gemm in settings.gemms(GPU_LOSSES if settings.on_gpu else CPU_LOSSES)
    ]
    yield Table("linear_cross_entropy, forward and backward", cases, in_graphs=False)
