"""Makes a PyTorch model's training step faster with one changed line."""

import argparse
import copy
import time

import torch
from torch import nn

import tenfuse.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=8192 if torch.cuda.is_available() else 1024)
parser.add_argument("--steps", type=int, default=100 if torch.cuda.is_available() else 5)
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
layers = [nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768), nn.GELU()]
eager = nn.Sequential(*layers).to(device, dtype)
x = torch.randn(arguments.rows, 768, device=device, dtype=dtype)

fused = copy.deepcopy(eager)
tenfuse.torch.fuse_modules(fused)  # The changed line.
print(tenfuse.torch.explain(fused))


def train(model: nn.Module, steps: int) -> float:
    """The last step's loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
    return loss.item()


for name, model in (("eager", eager), ("fused", fused)):
    train(model, 1)  # On a GPU, the first step compiles the kernels.
    start = time.perf_counter()
    loss = train(model, arguments.steps)
    milliseconds = 1000 * (time.perf_counter() - start) / arguments.steps
    print(f"{name}: {milliseconds:.2f} ms a step, loss {loss:.4f}")
