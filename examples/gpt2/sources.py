"""Where a language model and its batches come from. The Llama example uses this too."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import tenfuse as tn


def find_model(name: str, files: list[str]) -> Path:
    """The folder `name`, or else one with the `files` of that model on the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name)
    if name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is not a folder")
    hub = importlib.import_module("huggingface_hub")
    return Path(hub.snapshot_download(name, allow_patterns=files))


def batches(tokens: Sequence[int], batch: int, length: int) -> Iterator[list[Sequence[int]]]:
    """Rows of `length` + 1 tokens, without end, in an order from the default generator."""
    windows = (len(tokens) - 1) // length
    if windows < 1:
        raise tn.InvalidArgument(f"{len(tokens)} tokens are too few for a length of {length}")
    starts = itertools.cycle((tn.randperm(windows) * length).tolist())
    while True:
        yield [tokens[start : start + length + 1] for start in itertools.islice(starts, batch)]
