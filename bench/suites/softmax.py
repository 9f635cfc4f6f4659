"""Softmax along rows, which memory bandwidth limits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import tenfuse as tn
from cases import Case, Contender, Settings, Table, ours

CPU_SHAPES = ((4096, 10), (64, 1024), (16384, 1024), (256, 50257))
GPU_SHAPES = ((262144, 128), (65536, 1024), (16384, 4096), (2048, 50257), (512, 131072))


def both_ways(settings: Settings) -> Iterator[Table]:
    """softmax forward and backward, against PyTorch and a copy of as many bytes."""
    default = GPU_SHAPES if settings.on_gpu else CPU_SHAPES
    shapes = [shape for shape in settings.shapes or default if len(shape) == 2]

    # The last two inputs serve the copy, whose target is not paged in anew on each call.
    def copy_buffers(rows: int, columns: int, passes: int) -> list[torch.Tensor]:
        return [settings.randn(rows * columns * passes // 2) for _ in range(2)]

    def forward_inputs(rows: int, columns: int) -> list[torch.Tensor]:
        return [settings.randn(rows, columns), *copy_buffers(rows, columns, 2)]

    def backward_inputs(rows: int, columns: int) -> list[torch.Tensor]:
        output = settings.randn(rows, columns).softmax(-1)
        return [settings.randn(rows, columns), output, *copy_buffers(rows, columns, 3)]

    copy = Contender("copy", lambda *inputs: inputs[-1].copy_(inputs[-2]), is_peer=False)
    forward = (
        ours(lambda x, *_: tn.softmax(x)),
        Contender("eager", lambda x, *_: torch.softmax(x, -1)),
    )
    backward = (
        ours(lambda grad, y, *_: tn.softmax_bwd(grad, y)),
        Contender("eager", lambda grad, y, *_: torch._softmax_backward_data(grad, y, -1, y.dtype)),
    )
    for title, inputs, (our_side, eager), passes in (
        ("softmax", forward_inputs, forward, 2),
        ("softmax backward", backward_inputs, backward, 3),
    ):
        cases = [
            Case(
                f"{rows}x{columns}",
                partial(inputs, rows, columns),
                our_side,
                [eager, copy],
                bytes=passes * rows * columns * settings.dtype.itemsize,
            )
            for rows, columns in shapes
        ]
        yield Table(title, cases)
