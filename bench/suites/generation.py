"""Generation by examples/llama, on seeded random weights of Llama 1.2B's sizes."""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tenfuse as tn
from cases import Case, Contender, Settings, Table, ours
from suites.llama_step import LLAMA_1_2B, config_for, invariantly

import from_gguf  # isort: skip
import kv_cache  # isort: skip
import pretrained  # isort: skip
from llama import Config, Llama  # isort: skip

KEYS = 512
TOKENS = 32
PROMPT = 128
TURNS = 5


def config_of(settings: Settings) -> Config:
    shapes = [shape for shape in settings.shapes if len(shape) == 2]
    return config_for(settings, (1, 1, *shapes[0])) if shapes else LLAMA_1_2B


def random_model(config: Config, device: str, dtype: str) -> Llama:
    tn.manual_seed(0)
    model = Llama(config, device, dtype).eval().requires_grad_(False)
    model.embed_tokens.weight *= config.hidden_size**-0.5
    return model


def next_token(model: Llama, keys: int) -> Callable[[], Any]:
    """A step that attends to `keys` keys each time, and on CUDA replays a graph."""
    cache = kv_cache.Cache(model, [0], keys + 1)
    token = tn.argmax(cache.logits_after(tn.arange(keys, device=model.device)[None]), 1, True)
    if model.device.startswith("cuda"):
        cache.fix_shapes()

    def step() -> None:
        cache.used = keys
        if cache.used_on_device is not None:
            tn.assign(cache.used_on_device, keys)
        tn.assign(token, tn.argmax(cache.logits_after(token), 1, True))

    return tn.capture(step, model.device).replay


def token(settings: Settings) -> Iterator[Table]:
    """One token against 512 keys, beside a pass over the weights; a shape is LAYERSxWIDTH."""
    dtype = str(settings.dtype).removeprefix("torch.")
    model = functools.cache(lambda: random_model(config_of(settings), settings.device, dtype))

    def decoding() -> Callable[[Any], Any]:
        step = functools.cache(lambda: next_token(model(), KEYS))

        def decode(done: Any) -> Any:
            step()()
            return done

        return decode

    @functools.cache
    def weights() -> tn.Tensor:
        return tn.concat([tn.reshape(weight, -1) for weight in model().parameters()])

    def read_weights(done: Any) -> Any:
        tn.max(weights())
        return done

    others = [
        Contender(name, function, "tenfuse", is_peer=False)
        for name, function in [
            ("a pass over the weights", read_weights),
            ("batch-invariant", invariantly(decoding())),
        ]
        if name != "batch-invariant" or not settings.device.startswith("webgpu")
    ]
    case = Case(f"{KEYS} keys", lambda: [settings.randn(1)], ours(decoding()), others)
    yield Table("a token of Llama", [case], in_graphs=False)


def write_random_gguf(path: Path, config: Config) -> None:
    ours_to_theirs = {name: short for short, name in from_gguf.NAMES.items()}
    tensors = {}
    for key, weight in pretrained.published_weights(random_model(config, "cpu", "float16")).items():
        name = key.removeprefix("model.")
        for long, short in sorted(ours_to_theirs.items(), key=lambda pair: -len(pair[0])):
            name = ".".join(("." + name).replace(f".{long}.", f".{short}.").split(".")[1:])
        tensors[name] = weight if weight.ndim == 2 else weight.astype("float32")
    given = dataclasses.asdict(config) | {"max_position_embeddings": 4096}
    metadata = {
        f"llama.{key}": tn.gguf.Float32(value) if isinstance(value, float) else value
        for key, name in from_gguf.SETTINGS.items()
        for value in [given[name]]
    }
    metadata |= {"general.architecture": "llama", "llama.vocab_size": config.vocab_size}
    tn.save(path, tensors, metadata | {"tokenizer.ggml.model": "no_vocab"})


def peer_rates(path: Path) -> list[float]:
    """Tokens a second, for a prompt and for generation."""
    sizes = ["-p", str(PROMPT), "-n", str(TOKENS), "-t", str(tn.get_num_threads())]
    command = ["llama-bench", "-m", str(path), *sizes, "-r", "1", "-o", "json"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return [float(run["avg_ts"]) for run in json.loads(printed)]


def our_rates(model: Llama, int8_activations: bool) -> list[float]:
    def seconds(steps: Iterator[Any]) -> float:
        start = time.perf_counter()
        list(steps)
        return time.perf_counter() - start

    tn.set_allow_int8_activations(int8_activations)
    try:
        prompt = seconds(kv_cache.generate(model, [range(PROMPT)], 1))
        return [PROMPT / prompt, TOKENS / seconds(kv_cache.generate(model, [[1]], TOKENS))]
    finally:
        tn.set_allow_int8_activations(False)


def quantized_case(settings: Settings, source: Callable[[], Path], kind: str) -> Case:
    @functools.cache
    def quantized() -> tuple[Path, Llama]:
        path = source().with_name(f"{kind}.gguf")
        subprocess.run(["llama-quantize", source(), path, kind], capture_output=True, check=True)
        return path, from_gguf.load(path)

    def generate(done: Any) -> Any:
        list(kv_cache.generate(quantized()[1], [[1]], 1))
        return done

    def notes() -> dict[str, Any]:
        path, model = quantized()
        turns = [
            [*our_rates(model, True), *our_rates(model, False), *peer_rates(path)]
            for _ in range(TURNS)
        ]
        prompt, rate, wide_prompt, wide, their_prompt, theirs = map(
            statistics.median, zip(*turns, strict=True)
        )
        return {
            "tokens/s": f"{rate:.1f}",
            "llama-bench": f"{rate / theirs:.2f}",
            "prompt, tokens/s": f"{prompt:.1f}",
            "llama-bench's prompt": f"{prompt / their_prompt:.2f}",
            "float32 activations, tokens/s": f"{wide:.1f}",
            "prompt with those, tokens/s": f"{wide_prompt:.1f}",
        }

    return Case(kind, lambda: [settings.randn(1)], ours(generate), [], notes=notes)


def from_files(settings: Settings) -> Iterator[Table]:
    """Generation from GGUF files on the CPU, against llama.cpp, whose tools must be on the PATH."""
    if settings.device != "cpu":
        return
    if not shutil.which("llama-bench"):
        raise tn.BackendUnavailable("the suite gguf needs llama.cpp's tools on the PATH")
    folder = tempfile.TemporaryDirectory()

    @functools.cache
    def source() -> Path:
        write_random_gguf(Path(folder.name, "f16.gguf"), config_of(settings))
        tn.empty_cache()
        return Path(folder.name, "f16.gguf")

    cases = [quantized_case(settings, source, kind) for kind in ("Q4_K_M", "Q8_0")]
    yield Table("generating from a GGUF file", cases, in_graphs=False, has_dtype=False)
