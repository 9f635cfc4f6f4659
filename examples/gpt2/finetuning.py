"""Training on a run of tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import tenfuse as tn
from gpt2 import GPT2
from sources import batches


def training_step(model: GPT2, optimizer: tn.optim.Optimizer, rows: tn.Tensor) -> tn.Tensor:
    """Learns to predict each token of `rows` from those before it, and returns the loss."""
    loss = model.loss(rows[:, :-1], rows[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def fine_tune(
    model: GPT2, tokens: Sequence[int], steps: int, batch: int, length: int, lr: float
) -> Iterator[float]:
    """Trains with AdamW, and yields each step's loss."""
    model.config.check_tokens(tokens)
    optimizer = tn.optim.AdamW(model.train().parameters(), lr=lr)
    for rows in itertools.islice(batches(tokens, batch, length), steps):
        yield training_step(model, optimizer, tn.asarray(rows, device=model.device)).item()
    model.eval()
