"""The WebGPU backend beside PyTorch on the same NVIDIA GPU.

    python bench/webgpu.py [--device webgpu:0] [--peer cuda:0] [--shrink 1] [--suites ...]

Both sides are timed by the host's clock around a queue of calls and one wait, in alternating
rounds. Without CUDA, `--peer cpu --shrink 16` checks the script.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

import tenfuse as tn

GEMM_SHAPES = ((4096, 4096, 4096), (8192, 3072, 768), (1000, 4104, 2056), (16, 4096, 4096))
LAYOUTS = ("Rcr", "Rrr", "Crr")
SOFTMAX_SHAPES = ((262144, 128), (65536, 1024), (16384, 4096), (2048, 50257), (512, 131072))
# Batch, heads, KV heads, length, width, and whether it is causal.
ATTENTION_SHAPES = (
    (16, 12, 12, 1024, 64, True),
    (4, 32, 8, 2048, 64, True),
    (4, 32, 8, 4096, 128, True),
    (1, 16, 16, 16384, 128, True),
    (4, 16, 16, 4096, 128, False),
    (64, 12, 12, 197, 64, False),
)
MOST_SCORES = 1 << 28
SUITES = ("gemm", "softmax", "chain", "attention")
ROUNDS = 5
ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Side:
    """A call to time, and the wait for its device."""

    call: Callable[[], object]
    wait: Callable[[], None]

    def seconds_per_call(self, calls: int) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        self.wait()
        return (time.perf_counter() - start) / calls


def median_times(sides: Sequence[Side]) -> list[float]:
    """Each side's median seconds per call, after a warm-up."""
    for side in sides:
        side.seconds_per_call(2)
    counts = [max(1, round(ROUND_SECONDS / side.seconds_per_call(3))) for side in sides]
    rounds = [
        [side.seconds_per_call(count) for side, count in zip(sides, counts, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def composite_attention(
    query: tn.Tensor, key: tn.Tensor, value: tn.Tensor, visible: tn.Tensor | None
) -> list[tn.Tensor]:
    """Two GEMMs and a softmax over [groups, heads of a group, L, E], as many groups as fit."""
    groups, heads, length, width = query.shape
    scale, step = width**-0.5, max(1, MOST_SCORES // (heads * length**2))
    parts = []
    for first in range(0, groups, step):
        q, k, v = (x[first : first + step] for x in (query, key, value))
        if visible is None:
            scores = tn.fused_matmul(q, tn.matrix_transpose(k), lambda s: s * scale)
        else:
            hide = lambda s, shown: tn.where(shown, s * scale, -math.inf)  # noqa: E731
            scores = tn.fused_matmul(q, tn.matrix_transpose(k), hide, visible)
        parts.append(tn.softmax(scores, -1) @ v)
    return parts


@dataclass(frozen=True)
class Bench:
    device: str
    peer: str
    shrink: int

    def ours(self, call: Callable[[], object]) -> Side:
        return Side(call, functools.partial(tn.synchronize, self.device))

    def theirs(self, call: Callable[[], object]) -> Side:
        return Side(call, torch.cuda.synchronize if self.peer != "cpu" else lambda: None)

    def shrunk(self, size: int) -> int:
        return max(1, size // self.shrink)

    def copy_of(self, x: torch.Tensor) -> tn.Tensor:
        """The same values in the same layout, on our device."""
        if not x.is_contiguous():
            return tn.matrix_transpose(self.copy_of(x.T))
        return tn.asarray(x.cpu().numpy(), device=self.device)

    def check(self, ours: tn.Tensor, theirs: torch.Tensor) -> None:
        difference = torch.tensor(ours.to("cpu").numpy(), device=self.peer) - theirs
        error = float(difference.norm() / theirs.norm())
        if not error < 1e-5:
            raise SystemExit(f"the results differ, by a relative {error:.1e}")

    def gemm(self, m: int, n: int, k: int, layout: str) -> None:
        x = torch.randn(m, k, device=self.peer)
        weight = torch.randn(n, k, device=self.peer) / k**0.5
        bias = torch.randn(n, device=self.peer)
        if layout[0] == "C":
            x = x.T.contiguous().T
        if layout[1] == "r":
            weight = weight.T.contiguous().T
        our_x, our_weight, our_bias = map(self.copy_of, (x, weight, bias))
        layer = functools.partial(tn.linear, our_x, our_weight, our_bias, "gelu")
        self.check(layer(), torch.nn.functional.gelu(x @ weight.T + bias))

        fused, bare, peer = median_times(
            [
                self.ours(layer),
                self.ours(lambda: tn.linear(our_x, our_weight)),
                self.theirs(lambda: x @ weight.T),
            ]
        )
        rates = " | ".join(f"{2e-12 * m * n * k / each:.1f}" for each in (fused, bare, peer))
        print(f"| {m}x{n}x{k} | {layout} | {rates} | {peer / fused:.0%} | {fused / bare - 1:.1%} |")

    def softmax_backward(self, rows: int, columns: int) -> float:
        """Prints a row, and returns the share of a copy's bandwidth."""
        grad = torch.randn(rows, columns, device=self.peer)
        output = torch.randn_like(grad).softmax(-1)
        backward = functools.partial(tn.softmax_bwd, self.copy_of(grad), self.copy_of(output))
        self.check(backward(), output * (grad - (grad * output).sum(-1, keepdim=True)))

        ours, copy = median_times([self.ours(backward), self.theirs(grad.clone)])
        our_rate, copy_rate = 3e-9 * grad.nbytes / ours, 2e-9 * grad.nbytes / copy
        share = our_rate / copy_rate
        print(f"| {rows}x{columns} | {our_rate:.0f} | {copy_rate:.0f} | {share:.0%} |")
        return share

    def attention(
        self, batch: int, heads: int, groups: int, length: int, width: int, causal: bool
    ) -> float:
        """Prints a row, and returns the kernel's speed over the composite's."""
        operands = [
            tn.randn((batch, count, length, width), device=self.device)
            for count in (heads, groups, groups)
        ]
        query, key, value = [tn.reshape(x, (batch * groups, -1, length, width)) for x in operands]
        places = tn.arange(length, dtype="int32", device=self.device)
        visible = places[:, None] >= places if causal else None
        attend: Callable[..., tn.Tensor] = functools.partial(
            tn.scaled_dot_product_attention, is_causal=causal, enable_gqa=True
        )
        composite = functools.partial(composite_attention, query, key, value, visible)
        last = torch.tensor(composite()[-1][-1, -1].to("cpu").numpy(), device=self.peer)
        self.check(attend(*operands)[-1, -1], last)

        fused, written = median_times([self.ours(lambda: attend(*operands)), self.ours(composite)])
        rate = (2e-12 if causal else 4e-12) * batch * heads * length**2 * width / fused
        shape = f"{batch}x{heads}/{groups}x{length}x{width}" + (", causal" if causal else "")
        times = f"{1e3 * fused:.2f} | {rate:.1f} | {1e3 * written:.2f}"
        print(f"| {shape} | {times} | {written / fused:.2f} |")
        return written / fused

    def chained_op_seconds(self) -> float:
        links = 500
        step = self.copy_of(torch.randn(256))

        def chain() -> None:
            x = step
            for _ in range(links):
                x = x + step

        return median_times([self.ours(chain)])[0] / links

    def run_gemm(self) -> None:
        print("float32 linear, TFLOP/s\n")
        print("| M x N x K | layout | with GELU | bare | peer, bare | of the peer | epilogue |")
        print("| --- " * 7 + "|")
        for shape in GEMM_SHAPES:
            m, n, k = map(self.shrunk, shape)
            for layout in LAYOUTS:
                self.gemm(m, n, k, layout)

    def run_softmax(self) -> None:
        print("float32 softmax backward, GB/s\n")
        print("| rows x columns | ours | peer's copy | share |")
        print("| --- " * 4 + "|")
        shares = [
            self.softmax_backward(max(1, rows // self.shrink**2), columns)
            for rows, columns in SOFTMAX_SHAPES
        ]
        print(f"\nGeometric mean: {statistics.geometric_mean(shares):.0%}")

    def run_chain(self) -> None:
        print(f"A small op in a chain, from Python: {1e6 * self.chained_op_seconds():.1f} us")

    def run_attention(self) -> None:
        print("float32 attention, forward\n")
        print("| batch x heads/KV heads x length x width | ms | TFLOP/s | composite, ms | gain |")
        print("| --- " * 5 + "|")
        gains = [
            self.attention(self.shrunk(batch), heads, groups, self.shrunk(length), width, causal)
            for batch, heads, groups, length, width, causal in ATTENTION_SHAPES
        ]
        print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="webgpu:0")
    parser.add_argument("--peer", default="cuda:0", help="PyTorch's name for the same GPU")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    if options.peer != "cpu":
        print(f"{torch.cuda.get_device_name(options.peer)}, PyTorch {torch.__version__}\n")
    bench = Bench(options.device, options.peer, options.shrink)
    for suite in options.suites:
        getattr(bench, f"run_{suite}")()
        print()


if __name__ == "__main__":
    main()
