"""Generation with a cache of keys and values, for prompts of different lengths."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import tenfuse as tn
from llama import Llama
from tenfuse import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpt2"))
from sampling import GREEDY, Sampling
from stepping import token_by_token


class Cache:
    """The keys and values so far. Prompts are padded on the left, so all go on at the same slot."""

    def __init__(self, model: Llama, padding: Sequence[int], capacity: int) -> None:
        config, self.model = model.config, model
        shape = (len(padding), config.num_key_value_heads, capacity, config.head_dim)
        new = functools.partial(tn.empty, shape, dtype=model.dtype, device=model.device)
        self.attends = [functools.partial(self.attend, new(), new()) for _ in model.layers]
        self.padding = tn.asarray(padding, device=model.device)
        self.used = 0
        self.used_on_device: Tensor | None = None

    def fix_shapes(self) -> None:
        """From now on a step is one token, and only the device knows where, as capture needs."""
        self.used_on_device = tn.full(1, self.used, device=self.model.device)

    def logits_after(self, ids: Tensor) -> Tensor:
        """Takes in the prompts at first, and then a token each. Gives [batch, vocab_size]."""
        if self.used_on_device is None:
            self.start: int | Tensor = self.used
            numbers = tn.arange(self.used, self.used + ids.shape[1], device=ids.device)
            self.used += ids.shape[1]
        else:
            self.start = numbers = self.used_on_device
        positions, counts = tn.fused_map(
            lambda slot, padding: (slot - padding, slot - padding + 1),
            numbers,
            self.padding[:, None],
        )
        self.filled = counts[:, -1]
        with tn.no_grad():
            hidden = self.model.hidden(ids, positions, self.attends)
            if self.used_on_device is not None:
                self.used_on_device += 1
            return tn.linear(hidden[:, -1], self.model.head())

    def attend(self, keys: Tensor, values: Tensor, *operands: Tensor) -> Tensor:
        query, key, value, cos, sin = operands
        query = tn.rotate_and_cache(query, key, value, cos, sin, keys, values, self.start)
        causal = None if query.shape[2] == 1 else lambda batch, head, q, kv: q >= kv
        start, length = self.padding, self.filled
        return tn.fused_attention(
            query, keys, values, None, causal, enable_gqa=True, kv_start=start, kv_length=length
        )


def generate(
    model: Llama,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling = GREEDY,
    captured: bool | None = None,
) -> Iterator[list[int]]:
    """`count` times, the next token of each prompt.

    If `captured`, as it is by default on CUDA, every step after the first replays one graph.
    """
    if not prompts or not all(prompts):
        raise tn.InvalidArgument("each prompt needs a token")
    length, limit = max(map(len, prompts)), model.config.max_position_embeddings
    if limit is not None and length + count > limit + 1:
        raise tn.InvalidArgument(f"a prompt with its new tokens must fit in {limit} positions")
    if count <= 0:
        return
    padding = [length - len(prompt) for prompt in prompts]
    cache, generator = Cache(model, padding, length + count), tn.Generator(sampling.seed)
    padded = [[0] * missing + list(each) for missing, each in zip(padding, prompts, strict=True)]

    def after(ids: Tensor) -> Tensor:
        return sampling.choose(cache.logits_after(ids), generator)

    ids = tn.asarray(padded, device=model.device)
    yield from token_by_token(after, ids, count, cache.fix_shapes, captured)
