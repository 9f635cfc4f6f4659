"""Convolutions alone, and ResNet-18 as `examples/resnet.py` has it."""

from __future__ import annotations

import functools
import json
import runpy
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import resnet_memory
import tenfuse as tn
import torch_resnet
from cases import Case, Contender, Settings, Table, ours

# Channels in and out, the image's size, the kernel's, the stride and the groups.
LAYERS = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (64, 128, 56, 3, 2, 1),
    (128, 128, 28, 3, 1, 1),
    (256, 256, 14, 3, 1, 1),
    (512, 512, 7, 3, 1, 1),
    (256, 64, 56, 1, 1, 1),
    (256, 256, 28, 3, 1, 32),
    (144, 144, 56, 3, 1, 144),
    (192, 192, 28, 7, 1, 192),
]
RESNET_50 = [
    (3, 64, 224, 7, 2, 1),
    *((64, 64, 56, 1, 1, 1), (64, 64, 56, 3, 1, 1), (64, 256, 56, 1, 1, 1), (256, 64, 56, 1, 1, 1)),
    *(
        layer
        for width, size in ((128, 28), (256, 14), (512, 7))
        for layer in (
            (2 * width, width, 2 * size, 1, 1, 1),
            (width, width, 2 * size, 3, 2, 1),
            (width, 4 * width, size, 1, 1, 1),
            (2 * width, 4 * width, 2 * size, 1, 2, 1),
            (4 * width, width, size, 1, 1, 1),
            (width, width, size, 3, 1, 1),
        )
    ),
]
DEPTHWISE = [(144, 144, 56, 3, 1, 144), (384, 384, 14, 3, 1, 384), (192, 192, 28, 7, 1, 192)]
RESNET_FLOPS_PER_PIXEL = 2 * 1.814e9 / 224**2


def _layer_case(settings: Settings, batch: int, layer: tuple[int, ...]) -> Case:
    inputs, outputs, size, kernel, stride, groups = layer
    weights = kernel**2 * inputs // groups

    def make_inputs() -> list[torch.Tensor]:
        x = settings.randn(batch, inputs, size, size)
        weight = settings.randn(outputs, inputs // groups, kernel, kernel, scale=weights**-0.5)
        last = [each.contiguous(memory_format=torch.channels_last) for each in (x, weight)]
        return [*last, settings.randn(outputs)]

    windows = stride, kernel // 2, 1, groups
    return Case(
        f"{inputs} to {outputs} of {size}x{size}, {kernel}x{kernel}/{stride}"
        + (f", {groups} groups" if groups > 1 else ""),
        make_inputs,
        ours(lambda x, w, b: tn.conv2d(x, w, b, *windows, activation="relu")),
        [Contender("eager", lambda x, w, b: F.conv2d(x, w, b, *windows).relu_())],
        2 * batch * (size // stride) ** 2 * outputs * weights,
    )


def layers(settings: Settings) -> Iterator[Table]:
    """relu(conv2d + bias) on channels-last images and weights."""
    batch = 64 if settings.on_gpu else 8
    cases = [_layer_case(settings, batch, layer) for layer in LAYERS]
    yield Table(f"relu(conv2d + bias), batch {batch}, channels-last", cases)


def _both_ways(case: Case, layer: tuple[int, ...]) -> Case:
    """Row-major PyTorch takes copies of the inputs, which are made in its first call."""

    def make_inputs() -> list[torch.Tensor]:
        inputs = case.make_inputs()
        y = case.others[0].function(*inputs)
        # Near 0, rounding decides whether the ReLU lets a gradient through.
        return [*inputs, torch.randn_like(y) * (y > 0.05)]

    def gradients(library: Any, forward: Any, *inputs: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs[:-1]]
        # The first layer's images need no gradient.
        return library(forward(*leaves), leaves[layer[0] == 3 :], inputs[-1])

    theirs = partial(gradients, torch.autograd.grad, case.others[0].function)
    copies = functools.lru_cache(maxsize=4)(torch.Tensor.contiguous)
    return Case(
        case.label,
        make_inputs,
        ours(partial(gradients, tn.grad, case.ours.function)),
        [
            Contender("channels-last", theirs),
            Contender("row-major", lambda *inputs: theirs(*map(copies, inputs))),
        ],
        case.flops * (2 if layer[0] == 3 else 3),
    )


def resnet_50(settings: Settings) -> Iterator[Table]:
    """Each of ResNet-50's convolutions, and depthwise ones, with bias and ReLU, both ways."""
    batch = 128 if settings.on_gpu else 8
    for name, listed in {"ResNet-50's": RESNET_50, "depthwise": DEPTHWISE}.items():
        cases = [_layer_case(settings, batch, layer) for layer in listed]
        if settings.on_gpu:
            yield Table(f"{name} convolutions, batch {batch}", cases)
        both = list(map(_both_ways, cases, listed))
        yield Table(f"{name} convolutions, batch {batch}, forward and backward", both)


class _Networks:
    """The same weights in either library, made on first use."""

    def __init__(self, settings: Settings, mode: str) -> None:
        self.settings, self.mode = settings, mode
        self.dtype = str(settings.dtype).removeprefix("torch.")
        self.runner = functools.cache(self._runner)

    def _runner(self, layout: torch.memory_format | None) -> Any:
        """tenfuse's for no layout, else PyTorch's."""
        model: Any = torch_resnet.seeded()
        library: Any = torch
        loss: Any = F.cross_entropy
        if layout is None:
            state = {key: tn.from_dlpack(value) for key, value in model.state_dict().items()}
            model = runpy.run_path(str(resnet_memory.EXAMPLE))["ResNet"]()
            model.load_state_dict(state)
            model.to(self.settings.device, self.dtype)
            library, loss = tn, tn.cross_entropy
        else:
            model.to(self.settings.peer_device, self.settings.dtype, memory_format=layout)
        model.train(self.mode == "training step")
        if self.mode == "norms folded":
            model.fold_norms()
        # Small, so that however many steps each side has taken, their losses agree.
        optimizer = library.optim.SGD(model.parameters(), lr=1e-9, momentum=0.9)

        def run(x: Any, labels: Any) -> Any:
            if not model.training:
                with library.no_grad():
                    return model(x)
            optimizer.zero_grad()
            value = loss(model(x), labels)
            value.backward()
            optimizer.step()
            return value.detach()

        return run

    def __call__(self, layout: torch.memory_format | None, x: Any, labels: Any) -> Any:
        return self.runner(layout)(x, labels)

    def memory(self, batch: int, size: int) -> dict[str, str]:
        notes: dict[str, str] = {}
        for name, library, device in (
            ("", "tenfuse", self.settings.device),
            ("eager's ", "torch", self.settings.peer_device),
        ):
            options = {"device": device, "dtype": self.dtype, "batch": batch, "size": size}
            command = [sys.executable, resnet_memory.__file__, library]
            command += [f"--{key}={value}" for key, value in options.items()]
            command += [f"--threads={tn.get_num_threads()}", f"--mode={self.mode}"]
            peaks = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            notes |= {f"{name}{key}, MB": f"{value / 1e6:.0f}" for key, value in peaks.items()}
        return notes


def _resnet_case(settings: Settings, mode: str, batch: int, size: int) -> Case:
    networks = _Networks(settings, mode)
    layouts = {"eager": torch.contiguous_format, "eager, channels-last": torch.channels_last}
    return Case(
        f"{batch}x{size}, {mode}",
        lambda: [
            settings.randn(batch, 3, size, size),
            torch.randint(1000, (batch,), device=settings.peer_device),
        ],
        ours(partial(networks, None)),
        [Contender(name, partial(networks, layout)) for name, layout in layouts.items()],
        RESNET_FLOPS_PER_PIXEL * batch * size**2 * (3 if mode == "training step" else 1),
        notes=partial(networks.memory, batch, size),
    )


def _resnet_table(settings: Settings, title: str, *modes: str) -> Table:
    shapes = [shape for shape in settings.shapes or [(8, 224)] if len(shape) == 2]
    cases = [_resnet_case(settings, mode, *shape) for shape in shapes for mode in modes]
    return Table(title, cases, in_graphs=False, calls_per_turn=10 if settings.on_gpu else 1)


def resnet(settings: Settings) -> Iterator[Table]:
    """ResNet-18's inference, and its peak memory; a shape is BATCHxSIZE."""
    yield _resnet_table(settings, "ResNet-18", "eval", "norms folded")


def resnet_step(settings: Settings) -> Iterator[Table]:
    """The same for a training step, with SGD and momentum."""
    yield _resnet_table(settings, "ResNet-18, training", "training step")
