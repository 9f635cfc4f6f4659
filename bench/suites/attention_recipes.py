"""The recipes of docs/attention.md, with the same functions given to compiled FlexAttention."""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

import tenfuse.torch as tt
from cases import Case, Contender, Settings, Table
from suites.attention import Sizes, chosen, operands, torch_both_ways

SIZES = Sizes(4, 16, 16, 4096, 128)
RECIPES = (
    *("sliding window", "ALiBi", "soft cap", "packed documents", "prefix LM"),
    *("learned relative bias", "attention sinks", "paged cache"),
)
PAGE = 128
PEER = "FlexAttention"


def _mask_mod(recipe: str, sizes: Sizes, device: str) -> Callable[..., Any]:
    batch, length = sizes.batch, sizes.length
    generator = torch.Generator().manual_seed(0)
    if recipe in ("sliding window", "soft cap"):
        window = length // 4
        return lambda b, h, q, k: (q >= k) & (q - k < window)
    if recipe == "packed documents":
        starts = torch.rand(batch, length, generator=generator) < 6 / length
        document = starts.cumsum(1).int().to(device)
        return lambda b, h, q, k: (q >= k) & (document[b, q] == document[b, k])
    if recipe == "prefix LM":
        prefix = torch.randint(length // 2, (batch,), generator=generator).int().to(device)
        return lambda b, h, q, k: (q >= k) | (k < prefix[b])
    if recipe == "paged cache":
        pages = length // PAGE
        order = torch.randperm(batch * pages, generator=generator).int().to(device)
        owner, start = order // pages, order % pages * PAGE
        return lambda b, h, q, k: (owner[k // PAGE] == b) & (q >= start[k // PAGE] + k % PAGE)
    return lambda b, h, q, k: q >= k


def _score_mod(recipe: str, sizes: Sizes, *learned: torch.Tensor) -> Callable[..., Any] | None:
    heads, last = sizes.heads, sizes.length - 1
    if recipe == "ALiBi":
        return lambda s, b, h, q, k: s + (k - q) * torch.exp2(-(h + 1) * 8.0 / heads)
    if recipe == "soft cap":
        return lambda s, b, h, q, k: 30 * torch.tanh(s / 30)
    if recipe == "learned relative bias":
        (table,) = learned
        return lambda s, b, h, q, k: s + table[h, q - k + last]
    return None


def _inputs(settings: Settings, recipe: str, sizes: Sizes) -> list[torch.Tensor]:
    query, key, value, grad = operands(settings, sizes, with_grad=True)
    if recipe == "paged cache":
        key, value = (x.reshape(1, sizes.heads, -1, sizes.width) for x in (key, value))
    learned = {
        "learned relative bias": [(sizes.heads, 2 * sizes.length)],
        "attention sinks": [(sizes.heads, 1)],
    }
    return [query, key, value, *(settings.randn(*each) for each in learned.get(recipe, [])), grad]


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)


def _flex(*arguments: Any, return_lse: bool) -> Any:
    if not return_lse:
        return _compiled_flex()(*arguments)
    output, more = _compiled_flex()(*arguments, return_aux=flex.AuxRequest(lse=True))
    return output, more.lse


def _contender(name: str, settings: Settings, recipe: str, sizes: Sizes) -> Contender:
    library: Any = flex if name == PEER else tt
    attend: Callable[..., Any] = _flex if name == PEER else tt.fused_attention
    keys = sizes.length * (sizes.batch if recipe == "paged cache" else 1)
    batch = sizes.batch if recipe in ("packed documents", "prefix LM", "paged cache") else None

    @functools.cache
    def block_mask() -> Any:
        mask_mod = _mask_mod(recipe, sizes, settings.device)
        return library.create_block_mask(mask_mod, batch, None, sizes.length, keys, settings.device)

    def forward(*inputs: torch.Tensor) -> Any:
        has_sinks = recipe == "attention sinks"
        score_mod = _score_mod(recipe, sizes, *inputs[3:])
        result = attend(*inputs[:3], score_mod, block_mask(), return_lse=has_sinks)
        if not has_sinks:
            return result
        output, lse = result
        return output * torch.sigmoid(lse - inputs[3]).to(output.dtype)[..., None]

    return Contender(name, functools.partial(torch_both_ways, forward))


def _attend_otherwise(settings: Settings, sizes: Sizes) -> None:
    """Leaves only a recipe's own kernels to compile: these functions are those of none."""

    def forward(query: Any, key: Any, value: Any, gain: torch.Tensor) -> Any:
        return tt.fused_attention(
            query, key, value, lambda s, b, h, q, k: s * gain[q - k], lambda b, h, q, k: k < q + 9
        )

    *inputs, grad = operands(settings, sizes, with_grad=True)
    torch_both_ways(forward, *inputs, settings.randn(sizes.length), grad)[0][0, 0, 0].cpu()


def _seconds_until_ready(name: str, settings: Settings, recipe: str, sizes: Sizes) -> float:
    """The first call both ways, with its block mask, in a process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENFUSE_CACHE_DIR"] = folder
        inputs = _inputs(settings, recipe, sizes)
        if name != PEER:
            _attend_otherwise(settings, sizes)
        start = time.perf_counter()
        gradients = _contender(name, settings, recipe, sizes).function(*inputs)
        gradients[0][0, 0, 0].cpu()
        return time.perf_counter() - start


@functools.cache
def _inductor_cache() -> tempfile.TemporaryDirectory[str]:
    """It starts empty, and lasts as long as this process, which loads what the others compiled."""
    return tempfile.TemporaryDirectory()


def _first_calls(settings: Settings, sizes: Sizes) -> dict[str, dict[str, str]]:
    """Each recipe's notes. A library's all compile at once, each in a process of its own."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _inductor_cache().name
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

    def seconds(name: str, recipe: str) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_seconds_until_ready, name, settings, recipe, sizes).result()

    notes: dict[str, dict[str, str]] = {recipe: {} for recipe in RECIPES}
    for name, title in (("tenfuse", "ready in"), (PEER, f"{PEER}'s first call")):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            times = pool.map(functools.partial(seconds, name), RECIPES)
        for recipe, taken in zip(RECIPES, times, strict=True):
            notes[recipe][title] = f"{taken:.1f} s"
    return notes


def recipes(settings: Settings) -> Iterator[Table]:
    """Attention's recipes both ways, against compiled FlexAttention, which needs CUDA for that."""
    for sizes in chosen(settings, [SIZES]) if settings.device.startswith("cuda") else ():
        torch._dynamo.config.recompile_limit += len(RECIPES)
        notes = _first_calls(settings, sizes)
        cases = [
            Case(
                recipe,
                functools.partial(_inputs, settings, recipe, sizes),
                _contender("tenfuse", settings, recipe, sizes),
                [_contender(PEER, settings, recipe, sizes)],
                notes=notes[recipe].copy,
            )
            for recipe in RECIPES
        ]
        shape = sizes._replace(causal=False)
        yield Table(f"attention's recipes at {shape}, forward and backward", cases)
