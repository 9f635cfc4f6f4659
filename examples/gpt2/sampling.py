"""Chooses the next token on the device. The Llama example uses this too."""

from __future__ import annotations

import dataclasses
import math

import tenfuse as tn
from tenfuse import Tensor

# The largest of logits plus Gumbel noise is a draw from their softmax, and needs no host.
NOISY = tn.Epilogue(lambda logit, uniform, heat: logit - heat * tn.log(-tn.log(uniform)))


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    """0 always takes the likeliest token."""
    top_k: int = 0
    """Draws from this many of the likeliest; 0 means from all."""
    seed: int = 0
    top_p: float = 1
    """Of those, draws from the fewest whose probabilities add up to this."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf or self.top_k < 0:
            raise tn.InvalidArgument("the temperature and top_k must be finite, and 0 or more")
        if not 0 < self.top_p <= 1:
            raise tn.InvalidArgument("top_p must be above 0, and at most 1")

    def choose(self, logits: Tensor, generator: tn.Generator) -> Tensor:
        """A column of tokens."""
        if self.temperature == 0:
            return tn.argmax(logits, axis=1, keepdims=True)
        tokens, words = None, logits.shape[1]
        if 0 < self.top_k < words or self.top_p < 1:
            logits, tokens = tn.topk(logits, min(self.top_k or words, words))
        if self.top_p < 1:
            chances = tn.softmax(logits.astype("float32") / self.temperature)
            likelier = tn.cumulative_sum(chances, axis=1) - chances
            logits = tn.where(likelier < self.top_p, logits, -math.inf)
        uniform = tn.rand(logits.shape, device=logits.device, generator=generator)
        noisy = tn.fused_map(NOISY, logits, uniform, float(self.temperature))
        drawn = tn.argmax(noisy, axis=1, keepdims=True)
        return drawn if tokens is None else tn.gather(tokens, 1, drawn)


GREEDY = Sampling()
