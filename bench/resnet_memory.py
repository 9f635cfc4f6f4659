"""Prints the peak memory of ResNet-18 in one library, in a process that imports no other.

On the CPU that is the resident set: its growth after the imports, which takes in the weights, and
the whole process. On a GPU it is the most that the library's tensors and scratch held.
"""

from __future__ import annotations

import argparse
import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).parents[1] / "examples" / "resnet.py"
STEPS = 3


def peak_resident_bytes() -> int:
    """`getrusage` would count the parent's memory too, which it carries over an exec."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


def in_tenfuse(arguments: argparse.Namespace) -> Callable[[], int]:
    import tenfuse as tn

    make_model = runpy.run_path(str(EXAMPLE))["ResNet"]
    tn.set_num_threads(arguments.threads)

    def run() -> int:
        where = {"dtype": arguments.dtype, "device": arguments.device}
        model = make_model().to(**where).train(arguments.mode == "training step")
        if arguments.mode == "norms folded":
            model.fold_norms()
        x = tn.randn((arguments.batch, 3, arguments.size, arguments.size), **where)
        labels = tn.zeros(arguments.batch, dtype="int64", device=arguments.device)
        repeat(tn, model, tn.cross_entropy, x, labels)
        return tn.stats().peak_bytes

    return run


def in_torch(arguments: argparse.Namespace) -> Callable[[], int]:
    import torch

    from torch_resnet import ResNet18

    torch.set_num_threads(arguments.threads)
    # The first optimizer imports much more of PyTorch.
    if arguments.mode == "training step":
        torch.optim.SGD([torch.zeros(1)])

    def run() -> int:
        where = {"dtype": getattr(torch, arguments.dtype), "device": arguments.device}
        model = ResNet18().to(**where).train(arguments.mode == "training step")
        if arguments.mode == "norms folded":
            model.fold_norms()
        x = torch.randn((arguments.batch, 3, arguments.size, arguments.size), **where)
        labels = torch.zeros(arguments.batch, dtype=torch.int64, device=arguments.device)
        repeat(torch, model, torch.nn.functional.cross_entropy, x, labels)
        return torch.cuda.max_memory_allocated() if x.is_cuda else 0

    return run


def repeat(library: Any, model: Any, loss: Any, x: Any, labels: Any) -> None:
    if not model.training:
        with library.no_grad():
            for _ in range(STEPS):
                model(x)
        return
    optimizer = library.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model(x), labels).backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["tenfuse", "torch"])
    parser.add_argument("--mode", choices=["eval", "norms folded", "training step"], default="eval")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    run = (in_tenfuse if arguments.library == "tenfuse" else in_torch)(arguments)
    if arguments.device != "cpu":
        print(json.dumps({"peak": run()}))
        return
    imports = peak_resident_bytes()
    run()
    print(json.dumps({"peak": peak_resident_bytes() - imports, "process": peak_resident_bytes()}))


if __name__ == "__main__":
    main()
