"""Lets the layers that share a `transformers` KV cache share a graph too.

Each takes its own entry from the cache's list, by its `layer_idx`. Dynamo would guard on that
number, and trace every layer anew. So for the time of a traced call the list gives way to an object
that holds the one entry, and the number stays a symbol. The cache's own code does all the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_MODULE = "transformers.cache_utils"
# The others act differently under a compiler, as by marking their tensors for CUDA graphs.
_ENTRIES = ("DynamicLayer", "DynamicSlidingWindowLayer")


class _OneEntry:
    """Only Dynamo reads it. A block that wants another entry is not traced."""

    def __init__(self, entries: list[Any], index: int) -> None:
        self.entry, self.index, self.count = entries[index], index, len(entries)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Any:
        if index != self.index:
            torch._dynamo.graph_break()
        return self.entry

    def __iter__(self) -> Any:
        torch._dynamo.graph_break()


class CacheFocus:
    """A context in which the cache holds only the entry of one block."""

    def __init__(self, cache: Any, index: int) -> None:
        self.cache, self.entries, self.index = cache, cache.layers, index

    def __enter__(self) -> None:
        self.cache.layers = self.stand_in = _OneEntry(self.entries, self.index)

    def __exit__(self, *error: object) -> None:
        if self.cache.layers is self.stand_in:
            self.cache.layers = self.entries


def focus_on(block: nn.Module, others: Iterable[Any]) -> CacheFocus | None:
    """Nothing unless the block's arguments that are no tensors or constants are one stock cache."""
    (cache, *rest), caches = others, sys.modules.get(_MODULE)
    if rest or type(cache) is not getattr(caches, "DynamicCache", None):
        return None
    entries = getattr(cache, "layers", None)
    index, *more = _indices(block) or (None,)
    if more or index is None or type(entries) is not list or not 0 <= index < len(entries):
        return None
    kind = type(entries[index])
    is_stock = kind.__module__ == _MODULE and kind.__name__ in _ENTRIES
    return CacheFocus(cache, index) if is_stock and not cache.offloading else None


def _indices(module: nn.Module) -> set[int]:
    """Each `layer_idx` in the module and in its children."""
    owners = (module, *module._modules.values())
    indices: list[Any] = [vars(each).get("layer_idx") for each in owners if each is not None]
    return {index for index in indices if type(index) is int}
