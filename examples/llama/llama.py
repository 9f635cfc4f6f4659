"""A Llama-style model, with the names of `transformers`. Q, K and V are one weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tenfuse as tn
from tenfuse import Tensor, nn

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Attention, from queries, keys and values, each [batch, heads, length, width], and cos and sin."""


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    """Llama 3's, for long texts."""
    max_position_embeddings: int | None = None

    @property
    def qkv_heads(self) -> list[int]:
        return [self.num_attention_heads, self.num_key_value_heads, self.num_key_value_heads]


def rotary_rates(config: Config, device: str) -> Tensor:
    """The angle by which each pair of a head turns from one position to the next."""
    exponents = tn.arange(0, config.head_dim, 2, dtype="float32", device=device) / config.head_dim
    rates = 1 / config.rope_theta**exponents
    if (scaling := config.rope_scaling) is not None:
        # Pairs that turn seldom within the original length are slowed by the factor.
        turns = rates * (scaling["original_max_position_embeddings"] / (2 * math.pi))
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = tn.clip((turns - low) / (high - low), 0, 1)
        rates = rates * (kept + (1 - kept) / scaling["factor"])
    return rates


def rotary_tables(position: tn.Expr, rate: tn.Expr) -> tuple[tn.Expr, tn.Expr]:
    return tn.cos(position * rate), tn.sin(position * rate)


def rounded(weight: Any, dtype: str) -> Any:
    """A quantized weight serves any dtype as it is."""
    return weight.astype(dtype) if isinstance(weight, Tensor) else weight


class Attention(nn.Module):
    def __init__(self, config: Config, **options: Any) -> None:
        self.config = config
        width, size, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.qkv_proj: nn.Module = nn.Linear(width, sum(config.qkv_heads) * size, bias, **options)
        self.o_proj = nn.Linear(config.num_attention_heads * size, width, bias, **options)

    def forward(
        self, x: Tensor, tables: tuple[Tensor, Tensor], attend: Attend | None, residual: Tensor
    ) -> Tensor:
        batch, length, _ = x.shape
        heads = tn.reshape(self.qkv_proj(x), (batch, length, -1, self.config.head_dim))
        query, key, value = tn.split(heads, self.config.qkv_heads, axis=2)
        # Backward keeps the values. As a view they would keep all of the projection.
        value = tn.contiguous(value) if value.requires_grad else value
        query, key, value = (tn.transpose(each, 1, 2) for each in (query, key, value))
        y = (attend or self.attend)(query, key, value, *tables)
        y = tn.reshape(tn.transpose(y, 1, 2), (batch, length, -1))
        weight = rounded(self.o_proj.weight, y.dtype)
        return tn.linear(y, weight, self.o_proj.bias, residual=residual)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key = tn.rotary_embedding(query, cos, sin), tn.rotary_embedding(key, cos, sin)
        rate = self.config.attention_dropout if self.training else 0
        return tn.scaled_dot_product_attention(
            query, key, value, dropout_p=rate, is_causal=True, enable_gqa=True
        )


class FeedForward(nn.Module):
    def __init__(self, config: Config, **options: Any) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.activation = config.hidden_act
        self.gate_proj = nn.Linear(width, inner, False, **options)
        self.up_proj = nn.Linear(width, inner, False, **options)
        self.down_proj = nn.Linear(inner, width, False, **options)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weights = self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight
        return tn.gated_mlp(x, *weights, self.activation, residual)


class Block(nn.Module):
    def __init__(self, config: Config, **options: Any) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = nn.RMSNorm(width, eps, **options)
        self.self_attn = Attention(config, **options)
        self.post_attention_layernorm = nn.RMSNorm(width, eps, **options)
        self.mlp = FeedForward(config, **options)

    def forward(self, x: Tensor, tables: tuple[Tensor, Tensor], attend: Attend | None) -> Tensor:
        x = self.self_attn.forward(self.input_layernorm(x), tables, attend, residual=x)
        return self.mlp.forward(self.post_attention_layernorm(x), residual=x)


class Llama(nn.Module):
    """It computes in `dtype`. With `master_weights`, the parameters are at least float32."""

    rates: Tensor

    def __init__(
        self,
        config: Config,
        device: str = "cpu",
        dtype: str = "float32",
        master_weights: bool = False,
    ) -> None:
        self.config, self.dtype = config, dtype
        stored = tn.compute_type(dtype) if master_weights else dtype
        options: dict[str, Any] = {"device": device, "dtype": stored}
        words, width = config.vocab_size, config.hidden_size
        self.embed_tokens = nn.Embedding(words, width, config.pad_token_id, **options)
        self.layers = [Block(config, **options) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(width, config.rms_norm_eps, **options)
        is_tied = config.tie_word_embeddings
        self.lm_head = None if is_tied else nn.Linear(width, words, False, **options)
        self.register_buffer("rates", rotary_rates(config, device), persistent=False)

    @property
    def device(self) -> str:
        return self.rates.device

    def forward(self, ids: Tensor) -> Tensor:
        """The logits [batch, length, vocab_size] of the token after each of `ids`."""
        return tn.linear(self.hidden(ids), self.head())

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy of `targets`, which are shaped as `ids`; -100 does not count."""
        return tn.linear_cross_entropy(self.hidden(ids), self.head(), targets)

    def hidden(
        self, ids: Tensor, positions: Tensor | None = None, attends: Sequence[Attend] = ()
    ) -> Tensor:
        """What the head is given. A cache brings the `positions`, and each layer's attention."""
        if ids.ndim != 2:
            raise tn.ShapeMismatch(f"the ids are {list(ids.shape)}; they must be [batch, length]")
        if positions is None:
            positions = tn.arange(ids.shape[1], device=self.device)[None]
        tables = tn.fused_map(rotary_tables, positions[:, None, :, None], self.rates)
        x = self.embed_tokens.forward(ids).astype(self.dtype)
        for index, block in enumerate(self.layers):
            x = block.forward(x, tables, attends[index] if attends else None)
        return self.norm.forward(x)

    def head(self) -> Any:
        layer = self.embed_tokens if self.lm_head is None else self.lm_head
        return rounded(layer.weight, self.dtype)
