"""GPT-2 from examples/gpt2, against the same model in PyTorch, on seeded random weights."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import tenfuse as tn
import torch_gpt2
from cases import Case, Contender, Settings, Table, ours
from torch_gpt2 import random_weights

sys.path.append(str(Path(__file__).parents[2] / "examples" / "gpt2"))
from decoding import generate
from finetuning import training_step
from gpt2 import GPT2, Config

PROMPT_TOKENS = 16
# So small that the contenders' losses stay comparable, however often each has been called.
LR = 1e-8


def config_for(shape: Sequence[int]) -> Config:
    """BATCHxTOKENS is GPT-2's smallest size; BATCHxTOKENSxLAYERSxWIDTH is another."""
    layers, width = shape[2:] or (12, 768)
    return Config(n_layer=layers, n_embd=width, n_head=max(width // 64, 1)).with_dropout(0)


def our_model(settings: Settings, config: Config) -> GPT2:
    weights = {key: tn.from_dlpack(value) for key, value in random_weights(config).items()}
    return GPT2(config, weights, settings.device, str(settings.dtype).removeprefix("torch."))


def peer_model(name: str, settings: Settings, config: Config) -> Any:
    options: dict[str, Any] = {"device": settings.peer_device, "dtype": settings.dtype}
    if name == "eager":
        return torch_gpt2.PlainGPT2(config, random_weights(config), **options)
    transformers = importlib.import_module("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**dataclasses.asdict(config)))
    model.transformer.load_state_dict(random_weights(config))
    return torch_gpt2.TransformersGPT2(model.to(**options))


def peer_names() -> list[str]:
    return ["eager", *(["transformers"] if importlib.util.find_spec("transformers") else [])]


def on_first_call(make: Callable[[], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """A contender that is left out builds no model."""
    made = functools.cache(make)
    return lambda ids: made()(ids)


def random_ids(settings: Settings, batch: int, count: int) -> list[torch.Tensor]:
    return [torch.randint(Config.vocab_size, (batch, count), device=settings.peer_device)]


def training_case(settings: Settings, shape: Sequence[int]) -> Case:
    config, (batch, count) = config_for(shape), shape[:2]

    def our_step() -> Callable[[Any], Any]:
        model = our_model(settings, config).train()
        return functools.partial(training_step, model, tn.optim.AdamW(model.parameters(), lr=LR))

    def peer_step(name: str) -> Callable[[Any], Any]:
        model = peer_model(name, settings, config)
        optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
        return functools.partial(torch_gpt2.training_step, model, optimizer)

    per_layer = config.n_embd * (12 * config.n_embd + 2 * count)
    return Case(
        "x".join(map(str, shape)),
        functools.partial(random_ids, settings, batch, count + 1),
        ours(on_first_call(our_step)),
        [Contender(n, on_first_call(functools.partial(peer_step, n))) for n in peer_names()],
        6 * batch * count * (config.n_layer * per_layer + config.vocab_size * config.n_embd),
    )


def generation_case(settings: Settings, shape: Sequence[int]) -> Case:
    config, (batch, count) = config_for(shape), shape[:2]

    def our_tokens() -> Callable[[Any], Any]:
        model = our_model(settings, config)
        return lambda ids: (
            tn.asarray(list(generate(model, ids.tolist(), count)), dtype="float32").mT
        )

    def peer_tokens(name: str) -> Callable[[Any], Any]:
        model = peer_model(name, settings, config)
        return lambda ids: model.greedy(ids, count).float().cpu()

    # Half precision soon rounds to another token, so the texts cannot be compared.
    compared = settings.dtype.itemsize >= 4
    weights = config.n_embd * (12 * config.n_layer * config.n_embd + config.vocab_size)
    return Case(
        "x".join(map(str, shape)),
        functools.partial(random_ids, settings, batch, PROMPT_TOKENS),
        ours(on_first_call(our_tokens)),
        [
            Contender(name, on_first_call(functools.partial(peer_tokens, name)), is_peer=compared)
            for name in peer_names()
        ],
        bytes=count * weights * settings.dtype.itemsize,
    )


def training_shapes(settings: Settings) -> Sequence[tuple[int, ...]]:
    return _chosen(settings, (8, 512) if settings.on_gpu else (4, 128))


def generation_shapes(settings: Settings) -> Sequence[tuple[int, ...]]:
    return _chosen(settings, (1, 128) if settings.on_gpu else (1, 50))


def _chosen(settings: Settings, default: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
    return [shape for shape in settings.shapes or [default] if len(shape) in (2, 4)]


def training(settings: Settings) -> Iterator[Table]:
    """A GPT-2 training step with AdamW; shapes are BATCHxTOKENS[xLAYERSxWIDTH]."""
    cases = [training_case(settings, shape) for shape in training_shapes(settings)]
    calls = 5 if settings.on_gpu else 1
    yield Table("GPT-2 training step", cases, in_graphs=False, calls_per_turn=calls)


def generation(settings: Settings) -> Iterator[Table]:
    """Greedy GPT-2 generation of TOKENS after a prompt of 16; shapes as for gpt2-train."""
    cases = [generation_case(settings, shape) for shape in generation_shapes(settings)]
    yield Table("GPT-2 generation", cases, in_graphs=False)
