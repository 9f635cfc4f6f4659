"""Attention with no function of one's own: training shapes, a very long sequence, and decoding."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tenfuse as tn
import timing
from cases import Case, Contender, Settings, Table, ours


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    width: int
    causal: bool = True

    @property
    def flops(self) -> int:
        """Of forward. Backward has 2.5 times as many."""
        return (2 if self.causal else 4) * self.batch * self.heads * self.length**2 * self.width

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads < self.heads else self.heads
        return f"{self.batch}x{heads}x{self.length}x{self.width}{', causal' * self.causal}"


GPU_SIZES = (
    Sizes(16, 12, 12, 1024, 64),
    Sizes(4, 32, 8, 2048, 64),
    Sizes(4, 32, 8, 4096, 128),
    Sizes(1, 16, 16, 16384, 128),
    Sizes(4, 16, 16, 4096, 128, causal=False),
    Sizes(64, 12, 12, 197, 64, causal=False),
)
CPU_SIZES = (
    Sizes(2, 12, 12, 1024, 64),
    Sizes(1, 8, 2, 4096, 128),
    Sizes(16, 12, 12, 197, 64, causal=False),
)
LONG = Sizes(1, 2, 2, 131072, 128)
GPU_CACHES = (
    Sizes(8, 32, 8, 8192, 128, causal=False),
    Sizes(8, 32, 8, 8192, 64, causal=False),
    Sizes(8, 16, 16, 8192, 128, causal=False),
)
CPU_CACHES = (Sizes(1, 32, 8, 4096, 128, causal=False),)


def chosen(settings: Settings, default: Sequence[Sizes], causal: bool = True) -> Sequence[Sizes]:
    if not settings.shapes:
        return default
    fours = [shape for shape in settings.shapes if len(shape) == 4]
    return [Sizes(b, h, h, length, width, causal) for b, h, length, width in fours]


def operands(settings: Settings, sizes: Sizes, with_grad: bool = False) -> list[torch.Tensor]:
    """Query, key, value, and the result's gradient."""
    heads = [sizes.heads, sizes.kv_heads, sizes.kv_heads, *[sizes.heads] * with_grad]
    return [settings.randn(sizes.batch, count, sizes.length, sizes.width) for count in heads]


def torch_both_ways(forward: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """The last input is the result's gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs[:-1]]
    return torch.autograd.grad(forward(*leaves), leaves, inputs[-1])


def _our_both_ways(forward: Callable[..., Any], *inputs: tn.Tensor) -> Any:
    leaves = [x.detach().requires_grad_() for x in inputs[:-1]]
    return tn.grad(forward(*leaves), leaves, inputs[-1])


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    # Filling new tensors is a check that comes with the mode, and no part of repeatability.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


GPU_MODES: dict[str, Callable[[], Any]] = {
    "cuDNN": partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention 2": partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
}


def _peers(settings: Settings, sizes: Sizes, with_grad: bool) -> list[Contender]:
    forward: Callable[..., torch.Tensor] = partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=sizes.causal,
        enable_gqa=sizes.kv_heads < sizes.heads,
    )

    def call(mode: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        with mode():
            return torch_both_ways(forward, *inputs) if with_grad else forward(*inputs[:3])

    modes: dict[str, Callable[[], Any]] = {"eager": contextlib.nullcontext}
    if settings.device.startswith("cuda") and settings.dtype.itemsize == 2:
        modes = GPU_MODES | ({"deterministic": _deterministic} if with_grad else {})
    return [Contender(name, partial(call, mode)) for name, mode in modes.items()]


def _composite(sizes: Sizes, query: tn.Tensor, key: tn.Tensor, value: tn.Tensor) -> Any:
    """With the scores in memory, and the scale and the mask as the first GEMM's epilogue."""
    grouped = tn.reshape(query, (sizes.batch, sizes.kv_heads, -1, sizes.width))
    scale = sizes.width**-0.5
    if sizes.causal:
        columns = tn.arange(sizes.length, dtype="int32", device=query.device)
        rows = tn.tile(columns, (sizes.heads // sizes.kv_heads,))[:, None]
        masked = lambda acc, i, j: tn.where(i >= j, acc * scale, -math.inf)  # noqa: E731
        scores = tn.fused_matmul(grouped, key.mT, masked, rows, columns)
    else:
        scores = tn.fused_matmul(grouped, key.mT, lambda acc: acc * scale)
    return tn.reshape(tn.softmax(scores) @ value, query.shape)


def _scratch(settings: Settings, sizes: Sizes, contender: Contender) -> dict[str, Any]:
    """The most memory that both passes hold beyond their inputs, output and gradients."""
    inputs = operands(settings, sizes, with_grad=True)
    call = timing.bound(contender, inputs, settings.device, graphs=False)
    tn.reset_stats()
    before = tn.stats().live_bytes
    call()
    tn.synchronize(settings.device)
    beyond = tn.stats().peak_bytes - before - sum(x.nbytes for x in inputs)
    tn.empty_cache()
    return {"scratch": f"{beyond / 1e6:.0f} MB"}


def _case(settings: Settings, sizes: Sizes, with_grad: bool) -> Case:
    forward = partial(tn.scaled_dot_product_attention, is_causal=sizes.causal, enable_gqa=True)
    our_side = ours(partial(_our_both_ways, forward) if with_grad else forward)
    others = _peers(settings, sizes, with_grad)
    if settings.device.startswith("webgpu") and not with_grad:
        others.append(Contender("our composite", partial(_composite, sizes), "tenfuse"))
    return Case(
        str(sizes),
        partial(operands, settings, sizes, with_grad),
        our_side,
        others,
        sizes.flops * (3.5 if with_grad else 1),
        notes=partial(_scratch, settings, sizes, our_side) if with_grad else None,
    )


def both_ways(settings: Settings) -> Iterator[Table]:
    """scaled_dot_product_attention, forward and both ways; shapes are BATCHxHEADSxLENGTHxWIDTH."""
    all_sizes = chosen(settings, GPU_SIZES if settings.device.startswith("cuda") else CPU_SIZES)
    for title, with_grad in (("attention", False), ("attention, forward and backward", True)):
        yield Table(title, [_case(settings, sizes, with_grad) for sizes in all_sizes])


def long_sequence(settings: Settings) -> Iterator[Table]:
    """Attention both ways over 128k tokens, on CUDA, with the memory that it takes."""
    all_sizes = chosen(settings, [LONG] if settings.device.startswith("cuda") else [])
    cases = [_case(settings, sizes, True).without(["Flash", "determ"]) for sizes in all_sizes]
    yield Table("attention over a long sequence, forward and backward", cases, in_graphs=False)


def _decoding_inputs(settings: Settings, sizes: Sizes) -> list[torch.Tensor]:
    query = settings.randn(sizes.batch, sizes.heads, 1, sizes.width)
    shape = sizes.batch, sizes.kv_heads, sizes.length, sizes.width
    key, value, copied = (settings.randn(*shape) for _ in range(3))
    filled = torch.full((sizes.batch,), sizes.length, device=settings.peer_device)
    return [query, key, value, filled, copied]


def decoding(settings: Settings) -> Iterator[Table]:
    """One query against a full cache, whose length is on the device, beside a copy."""

    def attend(query: Any, key: Any, value: Any, filled: Any, copied: Any) -> Any:
        return tn.fused_attention(query, key, value, enable_gqa=True, kv_length=filled)

    def eager(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    # Reading and writing the keys moves as many bytes as reading the keys and the values.
    copy = Contender("copy", lambda *inputs: inputs[-1].copy_(inputs[1]), is_peer=False)
    default = GPU_CACHES if settings.device.startswith("cuda") else CPU_CACHES
    cases = [
        Case(
            str(sizes),
            partial(_decoding_inputs, settings, sizes),
            ours(attend),
            [Contender("eager", eager), copy],
            bytes=2 * math.prod(sizes[2:5]) * sizes.batch * settings.dtype.itemsize,
        )
        for sizes in chosen(settings, default, causal=False)
    ]
    yield Table("attention of one query", cases)
