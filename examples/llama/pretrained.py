"""Reads and writes a model's folder as `transformers` does."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tenfuse as tn
from llama import Config, Llama
from tenfuse import Tensor

# The settings of config.json whose other values make a model that is not built here.
VARIANT = {"model_type": "llama", "mlp_bias": False, "quantization_config": None}
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
HEADS = ["num_attention_heads", "num_key_value_heads", "head_dim"]
LLAMA3 = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
PROJECTIONS = ["q_proj", "k_proj", "v_proj"]


def config_of(settings: Mapping[str, Any]) -> Config:
    """From what config.json says. Raises KeyError, TypeError or ValueError."""
    for key, value in VARIANT.items():
        if settings.get(key, value) != value:
            raise ValueError(f"{key} must be {json.dumps(value)}")
    names = [field.name for field in dataclasses.fields(Config)]
    given = {name: settings[name] for name in names if settings.get(name) is not None}
    heads = given["num_attention_heads"]
    given.setdefault("num_key_value_heads", heads)
    given.setdefault("head_dim", given["hidden_size"] // max(heads, 1))
    for name in SIZES + HEADS:
        if not isinstance(given[name], int) or given[name] < 1:
            raise ValueError(f"{name} must be a positive integer")
    if "hidden_act" in given:
        given["hidden_act"] = ACTIVATIONS.get(given["hidden_act"], given["hidden_act"])

    rope = dict(given.pop("rope_scaling", None) or settings.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f'the rope_type is "{kind}"; it must be "default" or "llama3"')
    if "rope_theta" in rope:
        given["rope_theta"] = rope["rope_theta"]
    if kind == "llama3":
        given["rope_scaling"] = {name: rope[name] for name in LLAMA3}
    return Config(**given)


def load_weights(model: Llama, published: Mapping[str, Tensor]) -> None:
    """Copies weights with the names of `transformers` into the model."""
    state = {
        key.removeprefix("model."): value
        for key, value in published.items()
        if not key.endswith(".inv_freq") and (key != "lm_head.weight" or model.lm_head is not None)
    }
    for key in model.state_dict():
        parts = [key.replace("qkv_proj", name) for name in PROJECTIONS]
        if "qkv_proj" in key and all(part in state for part in parts):
            state[key] = tn.concat([state.pop(part) for part in parts])
    model.load_state_dict(state)


def published_weights(model: Llama) -> dict[str, Tensor]:
    """The inverse of `load_weights`."""
    rows = [heads * model.config.head_dim for heads in model.config.qkv_heads]
    weights = {}
    for key, value in model.state_dict().items():
        if "qkv_proj" in key:
            for name, part in zip(PROJECTIONS, tn.split(value, rows), strict=True):
                weights[f"model.{key.replace('qkv_proj', name)}"] = part
        else:
            weights[key if key == "lm_head.weight" else f"model.{key}"] = value
    return weights


def load(folder: Path, **options: Any) -> Llama:
    """The model of a folder, in eval mode. `options` are those of Llama."""
    path = folder / "config.json"
    try:
        config = config_of(dict(json.loads(path.read_text())))
    except KeyError as error:
        raise tn.FormatError(f"{path}: it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise tn.FormatError(f"{path}: {error}") from error
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    model = tn.nn.skip_init(Llama, config, **options)
    load_weights(model, tn.load(index if index.exists() and not whole.exists() else whole))
    return model.eval()


def save(model: Llama, folder: Path, source: Path) -> None:
    """Writes the weights, with the settings and the tokenizer of the folder that they came from."""
    settings = json.loads((source / "config.json").read_text())
    # `transformers` rounds the weights to this dtype as it loads them.
    stored = str(model.norm.parameters()[0].dtype)
    settings |= dict.fromkeys({"dtype", "torch_dtype"} & settings.keys(), stored)
    patterns = "tokenizer*", "special_tokens_map.json", "generation_config.json", "chat_template.*"
    files = {path.name: path.read_bytes() for each in patterns for path in source.glob(each)}
    files["config.json"] = (json.dumps(settings, indent=2) + "\n").encode()

    folder.mkdir(parents=True, exist_ok=True)
    tn.save(folder / "model.safetensors", published_weights(model), {"format": "pt"})
    for name, content in files.items():
        draft = folder / f"{name}.new"
        draft.write_bytes(content)
        draft.replace(folder / name)
