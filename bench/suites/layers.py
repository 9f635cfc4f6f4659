"""One linear layer with a built-in epilogue."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F

import tenfuse as tn
from cases import Case, Contender, Gemm, Settings, Table, ours

CPU_SHAPES = (
    *(Gemm(1024, 3072, 768), Gemm(1024, 768, 3072), Gemm(2048, 2048, 2048), Gemm(8192, 512, 64)),
    *(Gemm(128, 256, 784), Gemm(1000, 1001, 999), Gemm(16, 4096, 4096), Gemm(1, 4096, 4096)),
    Gemm(128, 128, 64, batch=96),
)
GPU_SHAPES = (
    *(Gemm(8192, 3072, 768), Gemm(8192, 768, 3072), Gemm(4096, 4096, 4096)),
    *(Gemm(8192, 14336, 4096), Gemm(65536, 512, 128), Gemm(1000, 4104, 2056), Gemm(16, 4096, 4096)),
)

TORCH_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
# Each post-op, with its algorithm.
ONEDNN_ACTIVATIONS = {
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}

OUR_BARE = Contender("our bare", lambda x, w, *rest: tn.matmul_bt(x, w), "tenfuse", is_peer=False)


def shapes(settings: Settings) -> Sequence[Gemm]:
    return settings.gemms(GPU_SHAPES if settings.on_gpu else CPU_SHAPES)


def vendor_bare(settings: Settings) -> Contender:
    name = "cuBLAS bare" if settings.on_gpu else "PyTorch bare"
    return Contender(name, lambda x, w, *rest: x @ w.mT, is_peer=False)


def _our_layer(activation: str, x: Any, w: Any, bias: Any, residual: Any = None) -> tn.Tensor:
    if w.ndim == 2:
        return tn.linear(x, w, bias, activation, residual)
    return tn.gemm(x, w.mT, bias=bias, activation=activation, residual=residual)


def _eager_layer(activation: str, x: Any, w: Any, bias: Any, residual: Any = None) -> torch.Tensor:
    product = F.linear(x, w, bias) if w.ndim == 2 else torch.baddbmm(bias, x, w.mT)
    result = TORCH_ACTIVATIONS[activation](product)
    return result if residual is None else result + residual


def _runs(contender: Contender, settings: Settings) -> bool:
    try:
        contender.function(*settings.layer(Gemm(16, 16, 16)))
    except (RuntimeError, AttributeError):
        return False
    return True


def _fused_peers(settings: Settings, activation: str) -> list[Contender]:
    """The vendor's fused kernel, if this machine has one for the activation and the dtype."""
    if not settings.on_gpu:
        post_op, algorithm = ONEDNN_ACTIVATIONS.get(activation, (activation, ""))
        peer = Contender(
            "oneDNN fused",
            lambda x, w, b: torch.ops.mkldnn._linear_pointwise(x, w, b, post_op, [], algorithm),
        )
    elif activation in ("relu", "gelu_tanh") and settings.dtype != torch.float64:
        peer = Contender(
            "cuBLASLt fused",
            lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=activation != "relu"),
        )
    else:
        return []
    return [peer] if _runs(peer, settings) else []


def _forward_table(settings: Settings, activation: str, yardsticks: Sequence[Contender]) -> Table:
    eager = Contender("eager", partial(_eager_layer, activation))
    fused = _fused_peers(settings, activation)
    cases = [
        Case(
            str(gemm),
            partial(settings.layer, gemm),
            ours(partial(_our_layer, activation)),
            [eager, *([] if gemm.batch else fused), *yardsticks],
            gemm.flops,
        )
        for gemm in shapes(settings)
    ]
    return Table(f"linear with {activation}", cases)


def random_shapes(settings: Settings) -> Iterator[Table]:
    """linear on 40 log-uniform shapes, M to 16384, N and K from 64 to 8192; or SEEDxCOUNT."""
    seed, count = next((shape for shape in settings.shapes if len(shape) == 2), (0, 40))
    rng = random.Random(seed)

    def size(least: int, most: int) -> int:
        return round(least * math.pow(most / least, rng.random()))

    drawn = [(size(1, 16384), size(64, 8192), size(64, 8192)) for _ in range(count)]
    yardsticks = [vendor_bare(settings)] if settings.on_gpu else []
    table = _forward_table(replace(settings, shapes=sorted(drawn)), "gelu", yardsticks)
    yield replace(table, title=f"{table.title}, random shapes")


def _our_float32(activation: str) -> Contender:
    """The same layer on float32 copies of the inputs, which are made in the first call."""

    @lru_cache(maxsize=3)
    def widened(x: tn.Tensor) -> tn.Tensor:
        return x.astype("float32")

    def layer(*inputs: tn.Tensor) -> tn.Tensor:
        return _our_layer(activation, *map(widened, inputs))

    return Contender("our float32", layer, "tenfuse", is_peer=False)


def forward(settings: Settings) -> Iterator[Table]:
    """linear with --activation, against eager PyTorch, the fused peers and the bare GEMMs."""
    if settings.on_gpu:
        bare = [vendor_bare(settings)]
    elif settings.dtype in (torch.float32, torch.float64):
        bare = [Contender("OpenBLAS bare", lambda x, w, b: x @ w.mT, "numpy", is_peer=False)]
    else:
        bare = [_our_float32(settings.activation)]
    yield _forward_table(settings, settings.activation, [*bare, OUR_BARE])
    if settings.on_gpu and settings.activation == "gelu":
        # cuBLASLt has only the tanh form.
        yield _forward_table(settings, "gelu_tanh", [*bare, OUR_BARE])


def backward(settings: Settings) -> Iterator[Table]:
    """linear with --activation, forward and backward, against eager PyTorch."""

    def our_step(x: tn.Tensor, w: tn.Tensor, b: tn.Tensor, grad: tn.Tensor) -> Any:
        leaves = [each.requires_grad_() for each in (x, w, b)]
        return tn.grad(_our_layer(settings.activation, *leaves), leaves, grad)

    def eager_step(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor, grad: torch.Tensor) -> Any:
        leaves = [each.detach().requires_grad_() for each in (x, w, b)]
        return torch.autograd.grad(_eager_layer(settings.activation, *leaves), leaves, grad)

    cases = [
        Case(
            str(gemm),
            partial(_layer_and_matrix, settings, gemm),
            ours(our_step),
            [Contender("eager", eager_step)],
            3 * gemm.flops,
        )
        for gemm in shapes(settings)
    ]
    yield Table(f"linear with {settings.activation}, forward and backward", cases)


def _layer_and_matrix(settings: Settings, gemm: Gemm) -> list[torch.Tensor]:
    return [*settings.layer(gemm), settings.like_result(gemm)]


def epilogues(settings: Settings) -> Iterator[Table]:
    """The other activations and a residual, against eager PyTorch and our own bare GEMM."""
    for activation in ("relu", "silu", "sigmoid", "tanh"):
        yield _forward_table(settings, activation, [OUR_BARE])
    cases = [
        Case(
            str(gemm),
            partial(_layer_and_matrix, settings, gemm),
            ours(partial(_our_layer, "none")),
            [Contender("eager", partial(_eager_layer, "none")), OUR_BARE],
            gemm.flops,
        )
        for gemm in shapes(settings)
    ]
    yield Table("linear with a residual", cases)
