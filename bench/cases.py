"""What a benchmark is made of: tables of cases, each with contenders on the same inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

Library = Literal["tenfuse", "torch", "numpy"]


class Gemm(NamedTuple):
    """The sizes of a GEMM."""

    m: int
    n: int
    k: int
    batch: int | None = None

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (self.batch or 1)

    def __str__(self) -> str:
        return "x".join(str(size) for size in (self.batch, self.m, self.n, self.k) if size)


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work."""

    name: str
    function: Callable[..., Any]
    """Takes the case's inputs, as arrays of `library`."""
    library: Library = "torch"
    is_peer: bool = True
    """A peer computes the same thing, which is checked. The others are yardsticks."""


@dataclass(frozen=True)
class Case:
    """One row of a table."""

    label: str
    make_inputs: Callable[[], Sequence[torch.Tensor]]
    ours: Contender
    others: Sequence[Contender]
    flops: float = 0
    bytes: float = 0
    """The least that must be read and written, if that is what limits the case."""
    notes: Callable[[], dict[str, Any]] | None = None
    """Measures what else the row reports."""
    precise: Callable[..., Any] | None = None
    """The same work in a wider dtype, which tells who is right where tenfuse and a peer differ."""

    def without(self, words: Sequence[str]) -> Case:
        """The case less the contenders whose names have one of `words`."""
        others = [other for other in self.others if not any(word in other.name for word in words)]
        return replace(self, others=others)


@dataclass(frozen=True)
class Table:
    title: str
    cases: Sequence[Case]
    in_graphs: bool = True
    """Whether CUDA work is timed in replayed graphs, which leave out the host's time."""
    calls_per_turn: int = 1
    """The least number of calls that one turn times, outside graphs."""
    has_dtype: bool = True
    """Whether the chosen dtype applies."""


@dataclass(frozen=True)
class Settings:
    """What the command line chose."""

    device: str
    """Where tenfuse runs."""
    dtype: torch.dtype
    shapes: Sequence[tuple[int, ...]] = ()
    activation: str = "gelu"
    compile: bool = False

    @property
    def peer_device(self) -> str:
        """Where the peers run. PyTorch has no WebGPU, so there they take CUDA if they can."""
        if self.device.startswith(("cpu", "cuda")):
            return self.device
        return "cuda" if torch.cuda.is_available() else "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.peer_device != "cpu"

    def randn(self, *shape: int, scale: float = 1) -> torch.Tensor:
        return (torch.randn(shape, device=self.peer_device) * scale).to(self.dtype)

    def weight(self, *shape: int) -> torch.Tensor:
        """[..., N, K], scaled so that a GEMM's elements stay near 1."""
        return self.randn(*shape, scale=1 / math.sqrt(shape[-1]))

    def layer(self, gemm: Gemm) -> list[torch.Tensor]:
        """x, weight and bias."""
        batch = (gemm.batch,) if gemm.batch else ()
        x, weight = self.randn(*batch, gemm.m, gemm.k), self.weight(*batch, gemm.n, gemm.k)
        return [x, weight, self.randn(gemm.n)]

    def like_result(self, gemm: Gemm) -> torch.Tensor:
        return self.randn(*((gemm.batch,) if gemm.batch else ()), gemm.m, gemm.n)

    def gemms(self, default: Sequence[Gemm]) -> Sequence[Gemm]:
        """The chosen shapes that are a GEMM's, or `default` if none were chosen."""
        if not self.shapes:
            return default
        return [Gemm(*s[-3:], *s[:-3]) for s in self.shapes if len(s) in (3, 4)]


def ours(function: Callable[..., Any]) -> Contender:
    """tenfuse on its own tensors."""
    return Contender("tenfuse", function, "tenfuse")
