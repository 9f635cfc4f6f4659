"""Generation with a cache of keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tenfuse as tn
from gpt2 import GPT2
from sampling import GREEDY, Sampling
from stepping import token_by_token
from tenfuse import Tensor


class Cache:
    """The keys and values of the tokens so far."""

    def __init__(self, model: GPT2, batch: int, capacity: int) -> None:
        config = model.config
        self.slots = tn.arange(capacity, device=model.device)
        shape = (2, batch, config.n_head, capacity, config.n_embd // config.n_head)
        self.layers = [tn.zeros(shape, dtype=model.dtype, device=model.device) for _ in model.h]
        self.length = 0
        self.position: Tensor | None = None
        self.is_new: Tensor | None = None
        self.filled: Tensor | None = None

    def fix_shapes(self) -> None:
        """From now on the position lives on the device and no shape changes, as capture needs."""
        self.position = tn.full(1, self.length - 1, device=self.slots.device)

    def begin_step(self, count: int) -> Tensor:
        """The positions of the next `count` tokens: the whole prompt at first, and then one."""
        if self.length > 0 and count != 1:
            raise tn.InvalidArgument("after the prompt, a step is one token")
        if self.position is None:
            self.length += count
            return self.slots[self.length - count : self.length]
        self.position += 1
        self.is_new = (self.slots == self.position)[:, None]
        self.filled = self.position + 1
        return self.position

    def attend(self, layer: int, query: Tensor, fresh: Tensor) -> Tensor:
        """Stores `fresh`, [2, batch, heads, count, width], and attends to all that is stored."""
        stored, count = self.layers[layer], query.shape[2]
        if self.is_new is not None:
            tn.assign(stored, tn.where(self.is_new, fresh, stored))
            return tn.fused_attention(query, stored[0], stored[1], kv_length=self.filled)
        stored = tn.slice(stored, 3, 0, self.length)
        tn.assign(tn.slice(stored, 3, -count), fresh)
        return tn.scaled_dot_product_attention(query, stored[0], stored[1], is_causal=count > 1)


def generate(
    model: GPT2,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling = GREEDY,
    captured: bool | None = None,
) -> Iterator[list[int]]:
    """`count` times, the next token of each prompt. The prompts are equally long.

    If `captured`, as it is by default on CUDA, every step after the first replays one graph.
    """
    length, limit = len(prompts[0]), model.config.n_positions
    for prompt in prompts:
        model.config.check_tokens(prompt)
    if length == 0 or length + count > limit + 1:
        raise tn.InvalidArgument(
            f"the prompt needs a token, and with the new ones must fit in {limit} positions"
        )
    if count <= 0:
        return
    cache, generator = Cache(model, len(prompts), length + count), tn.Generator(sampling.seed)

    def after(ids: Tensor) -> Tensor:
        with tn.no_grad():
            return sampling.choose(model.next_logits(ids, cache), generator)

    ids = tn.asarray(prompts, device=model.device)
    yield from token_by_token(after, ids, count, cache.fix_shapes, captured)
