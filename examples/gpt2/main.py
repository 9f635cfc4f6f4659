"""Generates text with GPT-2, and fine-tunes it.

MODEL is a folder with config.json, model.safetensors and tokenizer.json, or a name on the Hugging
Face Hub, such as openai-community/gpt2. Needs: pip install tokenizers huggingface_hub
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import tenfuse as tn
from decoding import generate
from finetuning import fine_tune
from gpt2 import GPT2
from sampling import Sampling
from sources import find_model

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def load_tokenizer(folder: Path) -> Any:
    path = folder / "tokenizer.json"
    return importlib.import_module("tokenizers").Tokenizer.from_buffer(path.read_bytes())


def run_generate(folder: Path, arguments: argparse.Namespace) -> None:
    tokenizer = load_tokenizer(folder)
    sampling = Sampling(arguments.temperature, arguments.top_k, arguments.seed)
    model = GPT2.load(folder, device=arguments.device, dtype=arguments.dtype)
    last = model.config.eos_token_id
    prompt = tokenizer.encode(arguments.prompt).ids or ([] if last is None else [last])
    rows = generate(model, [prompt], arguments.count, sampling, arguments.capture or None)
    tokens, shown = list(prompt), 0
    for (token,) in itertools.takewhile(lambda row: row != [last], rows):
        tokens.append(token)
        # A token may end in the middle of a character.
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(tokenizer.decode(tokens)[shown:])


def run_tokenize(folder: Path, arguments: argparse.Namespace) -> None:
    print(*load_tokenizer(folder).encode(arguments.text.read_text("utf-8-sig")).ids)


def run_finetune(folder: Path, arguments: argparse.Namespace) -> None:
    if arguments.dtype == "float16":
        raise ValueError("gradients underflow in float16; fine-tune in bfloat16")
    tokenizer, output = load_tokenizer(folder), arguments.output
    tokens = tokenizer.encode(arguments.text.read_text("utf-8-sig")).ids
    output.mkdir(parents=True, exist_ok=True)
    tn.check_writable(output / "model.safetensors")
    model = GPT2.load(
        folder,
        arguments.dropout,
        device=arguments.device,
        dtype=arguments.dtype,
        master_weights=True,
    )
    tn.manual_seed(arguments.seed)
    losses = fine_tune(
        model, tokens, arguments.steps, arguments.batch, arguments.length, arguments.lr
    )
    for step, loss in enumerate(losses, start=1):
        print(f"step {step}: loss {loss:.6g}", flush=True)
        if not math.isfinite(loss):
            raise ValueError("training diverged; lower --lr")
    model.save(output)
    if not output.samefile(folder):
        tokenizer.save(str(output / "tokenizer.json"))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, summary: str, run: Any) -> Any:
        defaults = argparse.ArgumentDefaultsHelpFormatter
        own = commands.add_parser(name, help=summary, description=summary, formatter_class=defaults)
        own.set_defaults(run=run)
        own.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
        if run is not run_tokenize:
            dtypes = ["float32", "bfloat16", "float16", "float64"]
            own.add_argument("--device", default="cpu", help="cpu, cuda or webgpu")
            own.add_argument("--dtype", default="float32", choices=dtypes, help="to compute in")
            own.add_argument("--seed", type=int, default=0, help="of all that is random")
        return own.add_argument

    add = command("generate", "continue a text", run_generate)
    add("prompt")
    add("--count", type=positive, default=50, help="the most new tokens")
    add("--temperature", type=float, default=0.0, help="0 is greedy")
    add("--top-k", type=int, default=0, help="draw from so many of the likeliest; 0 is all")
    add("--capture", action="store_true", help="replay a step of fixed shapes, as on CUDA")

    add = command("finetune", "train with AdamW on a text file, and save the model", run_finetune)
    add("text", type=Path)
    add("--output", type=Path, required=True, help="a folder")
    add("--steps", type=positive, default=100, help="of the optimizer")
    add("--batch", type=positive, default=4, help="rows in a step")
    add("--length", type=positive, default=128, help="tokens in a row")
    add("--lr", type=float, default=5e-5, help="the learning rate")
    add("--dropout", type=float, help="in place of the model's own rates")

    add = command("tokenize", "print a text file's token ids, for the C++ program", run_tokenize)
    add("text", type=Path)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        arguments.run(find_model(arguments.model, FILES), arguments)
    except (tn.Error, OSError, ValueError, ImportError) as error:
        sys.exit(f"gpt2: {error}")


if __name__ == "__main__":
    main()
