"""What a call costs when there is next to no work in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse as tn
import tenfuse.torch as tt
from cases import Case, Contender, Gemm, Settings, Table, ours


def small_calls(settings: Settings) -> Iterator[Table]:
    """The time per call from Python, on 8 elements or 8 rows."""

    def vectors() -> list[torch.Tensor]:
        return [settings.randn(8), settings.randn(8)]

    def layer() -> list[torch.Tensor]:
        return [each.requires_grad_() for each in settings.layer(Gemm(8, 64, 64))]

    def inference() -> list[torch.Tensor]:
        return settings.layer(Gemm(8, 64, 64))

    def eager(x: Any, w: Any, b: Any) -> torch.Tensor:
        return F.gelu(F.linear(x, w, b))

    def fused(x: Any, w: Any, b: Any) -> torch.Tensor:
        return tt.linear(x, w, b, "gelu")

    def with_backward(forward: Any) -> Any:
        return lambda *inputs: torch.autograd.grad(forward(*inputs).sum(), inputs)

    def traced(x: Any, w: Any, b: Any) -> Any:
        return tn.fused_matmul(x, w.mT, lambda acc, bias: tn.gelu(acc + bias), b)

    rows: list[tuple[str, Any, Contender, Any]] = [
        ("a + b", vectors, ours(lambda a, b: a + b), lambda a, b: a + b),
        ("linear", inference, ours(lambda x, w, b: tn.linear(x, w, b, "gelu")), eager),
        ("fused_matmul, traced on each call", inference, ours(traced), eager),
    ]
    if settings.device == settings.peer_device:
        both = Contender("tenfuse", with_backward(fused))
        rows += [
            ("tenfuse.torch.linear", inference, Contender("tenfuse", fused), eager),
            ("the same with backward", layer, both, with_backward(eager)),
        ]
    cases = [
        Case(label, inputs, side, [Contender("eager", peer)]) for label, inputs, side, peer in rows
    ]
    yield Table("host time per call", cases, in_graphs=False, calls_per_turn=200)
