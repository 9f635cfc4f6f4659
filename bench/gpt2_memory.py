"""The peak memory of GPT-2's benchmarks, for each contender in a process of its own.

It is the most that the model, its optimizer and a step hold once the model is built: on the CPU
as resident memory above what the imports took (Linux only), and on a GPU as allocated tensors.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import tenfuse as tn
import timing
from cases import Settings
from suites import language

SUITES = {"training step": language.training, "generation": language.generation}


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def release_free_memory() -> None:
    gc.collect()
    tn.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


def peak_bytes(suite: str, name: str, settings: Settings) -> int:
    (table,) = SUITES[suite](settings)
    (case,) = table.cases
    (contender,) = (each for each in (case.ours, *case.others) if each.name == name)
    if name == "transformers":
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    torch.optim.AdamW([torch.zeros(1)])  # It imports much on first use.
    release_free_memory()
    imports = resident_bytes("VmRSS")
    call = timing.bound(contender, case.make_inputs(), settings.device, graphs=False)
    call()
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the high-water mark to the present.
    tn.reset_stats()
    if settings.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        call()
    if name == "tenfuse" and settings.device != "cpu":
        return tn.stats().peak_bytes
    if settings.on_gpu:
        return torch.cuda.max_memory_allocated()
    return resident_bytes("VmHWM") - imports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=tn.Device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--without", nargs="+", default=(), help="contenders to leave out")
    arguments = parser.parse_args()
    settings = Settings(str(arguments.device), getattr(torch, arguments.dtype))
    for suite in SUITES:
        for name in ["tenfuse", *language.peer_names()]:
            if name in arguments.without:
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(peak_bytes, suite, name, settings).result()
            print(f"{suite}, {name}: {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
