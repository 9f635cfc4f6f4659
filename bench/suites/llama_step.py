"""A training step of examples/llama against `transformers`, on seeded random weights."""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

import tenfuse as tn
from cases import Case, Contender, Settings, Table, ours

sys.path.append(str(Path(__file__).parents[2] / "examples" / "llama"))
import pretrained
from llama import Config, Llama

Step = Callable[[Any, Any], Any]

LLAMA_1_2B = Config(128256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True)
SMOLLM2_135M = Config(49152, 576, 1536, 30, 9, 3, 64, tie_word_embeddings=True)
# So small that the contenders' losses stay comparable, however often each has been called.
LR = 1e-8


def config_for(settings: Settings, shape: Sequence[int]) -> Config:
    config = LLAMA_1_2B if settings.on_gpu else SMOLLM2_135M
    if len(shape) == 2:
        return config
    layers, width = shape[2:]
    heads = max(width // 64, 1)
    shared = heads // 4 if heads % 4 == 0 else heads
    return Config(
        config.vocab_size, width, 4 * width, layers, heads, shared, 64, tie_word_embeddings=True
    )


def published_model(settings: Settings, config: Config) -> Any:
    """The same weights on each call."""
    transformers = importlib.import_module("transformers")
    given = {key: value for key, value in dataclasses.asdict(config).items() if value is not None}
    torch.manual_seed(0)
    with torch.device(settings.peer_device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**given, use_cache=False), dtype=settings.dtype
        ).train()


def our_step(settings: Settings, config: Config) -> Step:
    model = Llama(config, settings.device, str(settings.dtype).removeprefix("torch."))
    weights = published_model(settings, config).state_dict()
    pretrained.load_weights(model, {key: tn.from_dlpack(value) for key, value in weights.items()})
    tn.synchronize(settings.device)
    optimizer = tn.optim.AdamW(model.parameters(), lr=LR)

    def step(ids: tn.Tensor, targets: tn.Tensor) -> tn.Tensor:
        loss = model.loss(ids, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().astype(model.dtype)

    return step


def invariantly(work: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        tn.set_batch_invariant(True)
        try:
            return work(*arguments)
        finally:
            tn.set_batch_invariant(False)

    return call


def with_liger(model: Any) -> Callable[..., Any]:
    """Liger also replaces names in `transformers` itself. Only this model's calls see those."""
    llama = model.get_base_model() if hasattr(model, "peft_config") else model
    module = sys.modules[type(llama).__module__]
    before = dict(vars(module))
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=llama)
    replaced = {
        name: vars(module)[name] for name in before if vars(module)[name] is not before[name]
    }
    vars(module).update(before)

    def call(*inputs: Any, **arguments: Any) -> Any:
        with mock.patch.multiple(module, **replaced):
            return model(*inputs, **arguments)

    return call


def peer_step(settings: Settings, config: Config, wrap: Callable[[Any], Any]) -> Step:
    model = published_model(settings, config)
    forward = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def step(ids: torch.Tensor, targets: torch.Tensor) -> Any:
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().to(settings.dtype)

    return step


def weight_shapes(config: Config) -> list[tuple[int, int]]:
    width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    attention = [(sum(config.qkv_heads) * size, width), (width, config.num_attention_heads * size)]
    layer = [*attention, (inner, width), (inner, width), (width, inner)]
    return [*layer * config.num_hidden_layers, (config.vocab_size, width)]


def bare_gemms(settings: Settings, config: Config, rows: int) -> Step:
    """The three GEMMs of each weight, and nothing else."""
    shapes = weight_shapes(config)
    operands = {
        (n, k): (settings.randn(rows, k), settings.weight(n, k), settings.randn(rows, n))
        for n, k in set(shapes)
    }

    def step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        for shape in shapes:
            x, weight, grad = operands[shape]
            for a, b in (x, weight.T), (grad, weight), (grad.T, x):
                torch.mm(a, b)
        return ids

    return step


def our_peak_bytes(work: Callable[[], Any]) -> int:
    tn.reset_stats()
    before = tn.stats().live_bytes
    work()
    return tn.stats().peak_bytes - before


def peer_peak_bytes(work: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(work: Callable[[], Any]) -> list[tuple[str, float]]:
    """Each CUDA kernel in turn, with the seconds by which it ended after the one before.

    That is less than its duration where it started early, and waited.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    times, end = [], 0.0
    for event in sorted(events, key=lambda each: each.time_range.end):
        times.append((event.name, (event.time_range.end - max(end, event.time_range.start)) / 1e6))
        end = event.time_range.end
    return times


def profile_text(work: Callable[[], Any]) -> str:
    totals: dict[str, float] = collections.defaultdict(float)
    for name, seconds in kernel_times(work):
        totals[name] += seconds
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in ranked if seconds >= 5e-5)


def step_case(settings: Settings, shape: Sequence[int]) -> Case:
    config, (batch, length) = config_for(settings, shape), shape[:2]
    peers: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model}
    if settings.on_gpu and importlib.util.find_spec("liger_kernel"):
        peers["Liger"] = with_liger
    if settings.compile:
        peers["torch.compile"] = torch.compile
    made: dict[str, Step] = {}

    def lazily(name: str, make: Callable[..., Step], *more: Any) -> Step:
        """A contender that is left out builds no model."""

        def step(ids: Any, targets: Any) -> Any:
            if name not in made:
                made[name] = make(settings, config, *more)
            return made[name](ids, targets)

        return step

    def make_inputs() -> list[torch.Tensor]:
        ids = torch.randint(config.vocab_size, (batch, length), device=settings.peer_device)
        return [ids, F.pad(ids[:, 1:], (0, 1), value=-100)]

    def notes() -> dict[str, Any]:
        inputs = make_inputs()
        own = [tn.from_dlpack(x, device=settings.device) for x in inputs]
        work = functools.partial(made["tenfuse"], *own)
        peaks = {"tenfuse": our_peak_bytes(work)}
        for name in (name for name in peers if name in made and settings.on_gpu):
            peaks[name] = peer_peak_bytes(functools.partial(made[name], *inputs))
        found = {f"GB, {name}": f"{peak / 1e9:.1f}" for name, peak in peaks.items()}
        is_cuda = settings.device.startswith("cuda")
        return found | ({"our ms by kernel": profile_text(work)} if is_cuda else {})

    others = [Contender(name, lazily(name, peer_step, wrap)) for name, wrap in peers.items()]
    if not settings.device.startswith("webgpu"):
        others.append(
            Contender("batch-invariant", invariantly(lazily("tenfuse", our_step)), "tenfuse", False)
        )
    bare = Contender("bare GEMMs", lazily("bare", bare_gemms, batch * length), is_peer=False)
    scores = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length
    return Case(
        "x".join(map(str, shape)),
        make_inputs,
        ours(lazily("tenfuse", our_step)),
        [*others, bare],
        6 * batch * length * (sum(n * k for n, k in weight_shapes(config)) + scores),
        notes=notes,
    )


def training(settings: Settings) -> Iterator[Table]:
    """A Llama step with AdamW: 1.2B on a GPU, else 135M; shapes are BATCHxTOKENS[xLAYERSxWIDTH]."""
    shapes = settings.shapes or [(4, 2048) if settings.on_gpu else (4, 256)]
    cases = [step_case(settings, shape) for shape in shapes if len(shape) in (2, 4)]
    calls = 3 if settings.on_gpu else 1
    yield Table("Llama training step", cases, in_graphs=False, calls_per_turn=calls)
