"""Reads a model and its tokenizer from a GGUF file, as llama.cpp's converter writes them."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tenfuse as tn
from llama import Config, Llama
from pretrained import PROJECTIONS, config_of
from tenfuse import QuantizedTensor, Tensor, nn

SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part[0]}": f"self_attn.{part}" for part in PROJECTIONS},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL_TOKEN, USER_TOKEN = 3, 4

Weight = Tensor | QuantizedTensor


class Joined(nn.Module):
    """Layers side by side: Q, K and V, where they differ in format and cannot be one weight."""

    def __init__(self, parts: Sequence[nn.Linear]) -> None:
        self.parts = list(parts)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or any(weight.requires_grad for weight in self.parameters()):
            return tn.concat([part.forward(x) for part in self.parts], axis=-1)
        widths = [part.weight.shape[0] for part in self.parts]
        joined = tn.empty((*x.shape[:-1], sum(widths)), dtype=x.dtype, device=x.device)
        for part, out in zip(self.parts, tn.split(joined, widths, axis=-1), strict=True):
            tn.gemm(x, part.weight.T, bias=part.bias, out=out)
        return joined


def format_of(weight: Weight) -> str | None:
    return weight.format if isinstance(weight, QuantizedTensor) else None


def joined_rows(weights: Sequence[Weight], heads: Sequence[int]) -> Weight:
    """One under another. The converter interleaves the two halves of each of a part's `heads`."""
    parts = []
    for weight, count in zip(weights, heads, strict=True):
        rows = weight.blocks if isinstance(weight, QuantizedTensor) else weight
        pairs = tn.reshape(rows, (count, -1, 2, *rows.shape[1:])) if count else None
        parts.append(rows if pairs is None else tn.reshape(tn.transpose(pairs, 1, 2), rows.shape))
    format = format_of(weights[0])
    return tn.concat(parts) if format is None else QuantizedTensor(tn.concat(parts), format)


def join_projections(model: Llama, state: dict[str, Any]) -> None:
    config = model.config
    turned = dict(zip(PROJECTIONS, [*config.qkv_heads[:2], 0], strict=True))
    for index, block in enumerate(model.layers):
        prefix = f"layers.{index}.self_attn"
        formats = {part: format_of(state[f"{prefix}.{part}.weight"]) for part in PROJECTIONS}
        runs = [list(run) for _, run in itertools.groupby(PROJECTIONS, formats.get)]
        layers = []
        for number, run in enumerate(runs):
            name = f"{prefix}.qkv_proj" + (f".parts.{number}" if len(runs) > 1 else "")
            for kind in ("weight", "bias") if config.attention_bias else ("weight",):
                parts = [state.pop(f"{prefix}.{part}.{kind}") for part in run]
                state[f"{name}.{kind}"] = joined_rows(parts, [turned[part] for part in run])
            rows, width = state[f"{name}.weight"].shape
            layers.append(
                nn.skip_init(nn.Linear, width, rows, config.attention_bias, dtype=model.dtype)
            )
        block.self_attn.qkv_proj = layers[0] if len(runs) == 1 else Joined(layers)


def config_in(metadata: Mapping[str, Any], state: Mapping[str, Weight]) -> Config:
    if metadata["general.architecture"] != "llama" or metadata.get("llama.expert_count"):
        raise ValueError('the architecture must be "llama", without experts')
    if metadata.get("llama.rope.scaling.type", "none") != "none":
        raise ValueError("its rotary angles must be plain, or Llama 3's")
    config = config_of(
        {name: metadata.get(f"llama.{key}") for key, name in SETTINGS.items()}
        | {
            "vocab_size": state["embed_tokens.weight"].shape[0],
            "tie_word_embeddings": "lm_head.weight" not in state,
            "attention_bias": "layers.0.self_attn.q_proj.bias" in state,
        }
    )
    if metadata.get("llama.rope.dimension_count", config.head_dim) != config.head_dim:
        raise ValueError("all of a head must turn")
    return config


def load(path: Path, device: str = "cpu", dtype: str = "float32") -> Llama:
    """The frozen model of a file, in eval mode. Its weights stay quantized."""
    state = {
        ".".join(NAMES.get(word, word) for word in name.split(".")): value
        for name, value in tn.load(path).items()
    }
    slowing = state.pop("rope_freqs.weight", 1)
    try:
        # On the CPU, the dense weights that are never written take no memory.
        model = nn.skip_init(Llama, config_in(tn.load_metadata(path), state), dtype=dtype)
        join_projections(model, state)
    except KeyError as error:
        raise tn.FormatError(f"{path}: it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise tn.FormatError(f"{path}: {error}") from error
    model.rates = model.rates / slowing
    model.requires_grad_(False).load_state_dict(state)
    del state
    model.to(device)
    tn.empty_cache()
    return model.eval()


def tokenizer_in(metadata: Mapping[str, Any]) -> Any:
    """A `tokenizers.Tokenizer` for the byte-level vocabularies of GPT-2, SmolLM and Llama 3."""
    tokenizers = importlib.import_module("tokenizers")
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    split, style = tokenizers.pre_tokenizers, own.get("pre")
    steps = {
        "gpt-2": [split.ByteLevel(False)],
        "smollm": [split.Digits(individual_digits=True), split.ByteLevel(False)],
        "llama-bpe": [
            split.Split(tokenizers.Regex(LLAMA3_WORDS), "isolated"),
            split.ByteLevel(False, use_regex=False),
        ],
    }
    if own.get("model") != "gpt2" or style not in steps:
        raise tn.FormatError(f"its tokenizer is {own.get('model')} ({style}); give --tokenizer")
    tokens, merges = own["tokens"], [tuple(pair.split(" ")) for pair in own["merges"]]
    numbers = {token: number for number, token in enumerate(tokens)}
    model = tokenizers.models.BPE(numbers, merges, ignore_merges=style == "llama-bpe")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = split.Sequence(steps[style])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    kinds = list(zip(tokens, own["token_type"], strict=True))
    tokenizer.add_special_tokens([token for token, kind in kinds if kind == CONTROL_TOKEN])
    tokenizer.add_tokens([token for token, kind in kinds if kind == USER_TOKEN])
    if own.get("add_bos_token", style == "llama-bpe"):
        first = tokens[own["bos_token_id"]]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            [first, "$A"], special_tokens=[(first, own["bos_token_id"])]
        )
    return tokenizer
