"""GPT-2, with the names of its published checkpoints."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tenfuse as tn
from tenfuse import Tensor, nn

if TYPE_CHECKING:
    from decoding import Cache

ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
# The settings of config.json whose other values make a model that is not built here.
VARIANT = {
    "model_type": "gpt2",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """What config.json says."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    bos_token_id: int | None = None
    eos_token_id: int | None = None

    @classmethod
    def read(cls, path: Path) -> Config:
        try:
            given = dict(json.loads(path.read_bytes()))
            for key, value in VARIANT.items():
                if given.get(key, value) != value:
                    raise ValueError(f"{key} must be {json.dumps(value)}")
            names = [field.name for field in dataclasses.fields(cls)]
            return cls(**{name: given[name] for name in names if name in given})
        except (ValueError, TypeError) as error:
            raise tn.FormatError(f"{path}: {error}") from error

    def __post_init__(self) -> None:
        for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a positive integer")
        if self.n_embd % self.n_head:
            raise ValueError("n_head must divide n_embd")

    def write(self, path: Path) -> None:
        settings = {"architectures": ["GPT2LMHeadModel"], **VARIANT, **dataclasses.asdict(self)}
        draft = path.with_name(path.name + ".new")
        draft.write_text(json.dumps(settings, indent=2) + "\n")
        draft.replace(path)

    def with_dropout(self, p: float) -> Config:
        return dataclasses.replace(self, embd_pdrop=p, attn_pdrop=p, resid_pdrop=p)

    def check_tokens(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise tn.IndexOutOfRange(
                    f"token {token} is outside the vocabulary of {self.vocab_size}"
                )


class Conv1D(nn.Module):
    """A linear layer whose weight is [in, out]."""

    def __init__(self, inputs: int, outputs: int, **options: Any) -> None:
        self.weight = tn.empty((inputs, outputs), requires_grad=True, **options)
        self.bias = tn.empty(outputs, requires_grad=True, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return tn.gemm(x, self.weight.astype(x.dtype), bias=self.bias, residual=residual)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int, **options: Any) -> None:
        self.layer, self.heads, self.dropout = layer, config.n_head, config.attn_pdrop
        self.c_attn = Conv1D(config.n_embd, 3 * config.n_embd, **options)
        self.c_proj = Conv1D(config.n_embd, config.n_embd, **options)

    def forward(self, x: Tensor, cache: Cache | None, residual: Tensor | None = None) -> Tensor:
        batch, count, width = x.shape
        joined = tn.reshape(self.c_attn(x), (batch, count, 3, self.heads, width // self.heads))
        if cache is not None:
            parts = tn.permute_dims(joined, (2, 0, 3, 1, 4))
            y = cache.attend(self.layer, parts[0], parts[1:])
        else:
            query, key, value = (tn.transpose(part, 1, 2) for part in tn.unstack(joined, axis=2))
            dropout = self.dropout if self.training else 0
            y = tn.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True)
        return self.c_proj.forward(tn.reshape(tn.transpose(y, 1, 2), x.shape), residual)


class FeedForward(nn.Module):
    def __init__(self, config: Config, **options: Any) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.activation = ACTIVATIONS.get(config.activation_function, config.activation_function)
        self.c_fc = Conv1D(config.n_embd, inner, **options)
        self.c_proj = Conv1D(inner, config.n_embd, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        up, down = self.c_fc.weight.astype(x.dtype).mT, self.c_proj.weight.astype(x.dtype).mT
        return tn.mlp(x, up, self.c_fc.bias, down, self.c_proj.bias, self.activation, residual)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int, **options: Any) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, **options)
        self.attn = Attention(config, layer, **options)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, **options)
        self.mlp = FeedForward(config, **options)
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        if self.training and self.drop.p > 0:
            x = x + self.drop.forward(self.attn(self.ln_1(x), cache))
            return x + self.drop.forward(self.mlp(self.ln_2(x)))
        # With no dropout between, the residuals are added in the GEMMs' epilogues.
        x = self.attn.forward(self.ln_1(x), cache, residual=x)
        return self.mlp.forward(self.ln_2(x), residual=x)


class GPT2(nn.Module):
    """The model with these weights, in eval mode.

    With `master_weights`, the parameters of a half stay float32.
    """

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, Tensor],
        device: str = "cpu",
        dtype: str = "float32",
        master_weights: bool = False,
    ) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        stored = tn.compute_type(dtype) if master_weights else dtype
        options: dict[str, Any] = {"device": device, "dtype": stored}

        def table(rows: int) -> nn.Embedding:
            return nn.Embedding.from_pretrained(tn.empty((rows, config.n_embd), **options), False)

        # Rows of 50257 logits would not be aligned, which costs a GPU its fast kernels. So the
        # table has a few rows more, whose logits are -inf.
        padding = -config.vocab_size % 64
        self.padding_bias = tn.zeros(config.vocab_size + padding, device=device, dtype=dtype)
        self.padding_bias[config.vocab_size :] = -math.inf
        self.register_buffer("padding_bias", self.padding_bias, persistent=False)
        self.wte = table(config.vocab_size + padding)
        self.wpe = table(config.n_positions)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = [Block(config, layer, **options) for layer in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon, **options)

        # Checkpoints differ in a prefix, and some hold the causal mask and the tied head too.
        state = {
            key.removeprefix("transformer."): value
            for key, value in weights.items()
            if not key.endswith((".attn.bias", ".masked_bias", "lm_head.weight"))
        }
        words = state.get("wte.weight")
        if words is None or words.shape != (config.vocab_size, config.n_embd):
            raise tn.ShapeMismatch("the weights need a wte.weight of [vocab_size, n_embd]")
        self.load_state_dict(state | {"wte.weight": tn.pad(words, (0, 0, 0, padding))})
        self.eval()

    @classmethod
    def load(cls, folder: Path | str, dropout: float | None = None, **options: Any) -> GPT2:
        """Reads config.json and model.safetensors. `dropout` replaces the model's own rates."""
        folder = Path(folder)
        config = Config.read(folder / "config.json")
        if dropout is not None:
            config = config.with_dropout(dropout)
        return cls(config, tn.load(folder / "model.safetensors"), **options)

    def save(self, folder: Path) -> None:
        """Writes what `load` and `transformers` read."""
        weights = self.state_dict()
        weights["wte.weight"] = weights["wte.weight"][: self.config.vocab_size]
        folder.mkdir(parents=True, exist_ok=True)
        tn.save(folder / "model.safetensors", weights, {"format": "pt"})
        self.config.write(folder / "config.json")

    def forward(self, ids: Tensor) -> Tensor:
        """The logits [batch, tokens, vocabulary] of the token after each of `ids`."""
        return self._padded_logits(self._hidden(ids))[..., : self.config.vocab_size]

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy of `targets`, which are shaped as `ids`."""
        logits = self._padded_logits(self._hidden(ids))
        return tn.cross_entropy(tn.flatten(logits, 0, 1), tn.flatten(targets))

    def next_logits(self, ids: Tensor, cache: Cache) -> Tensor:
        """The logits [batch, vocabulary] of the token after the last."""
        return self._padded_logits(self._hidden(ids, cache)[:, -1])[:, : self.config.vocab_size]

    def _hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        limit = self.config.n_positions
        if ids.ndim != 2 or ids.shape[1] > limit:
            raise tn.ShapeMismatch(f"the ids must be [batch, tokens], with at most {limit} tokens")
        count = ids.shape[1]
        positions = cache.begin_step(count) if cache else tn.arange(count, device=self.device)
        x = self.drop.forward((self.wte(ids) + self.wpe(positions)).astype(self.dtype))
        for block in self.h:
            x = block.forward(x, cache)
        return x

    def _padded_logits(self, x: Tensor) -> Tensor:
        return tn.linear(self.ln_f(x), self.wte.weight.astype(self.dtype), self.padding_bias)
