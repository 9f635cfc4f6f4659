"""Continues prompts with a Llama-style model, and prints the text as it comes.

MODEL is a GGUF file, a folder with config.json, the weights and tokenizer.json, or a name on the
Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct.
Needs: pip install tokenizers huggingface_hub
"""

from __future__ import annotations

import argparse
import importlib
import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import from_gguf
import pretrained
import tenfuse as tn
from finetune import FILES, positive
from kv_cache import generate
from llama import Llama

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpt2"))
from sampling import Sampling
from sources import find_model


def read_tokenizer(path: Path) -> Any:
    return importlib.import_module("tokenizers").Tokenizer.from_buffer(path.read_bytes())


def load(arguments: argparse.Namespace) -> tuple[Llama, Any, set[int]]:
    """The model, its tokenizer, and the tokens that end a text."""
    path, options = Path(arguments.model), {"device": arguments.device, "dtype": arguments.dtype}
    tokenizer = arguments.tokenizer and read_tokenizer(arguments.tokenizer)
    if path.is_file() or path.suffix.lower() == ".gguf":
        metadata = tn.load_metadata(path)
        ends: list[Any] = [
            metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot")
        ]
        model = from_gguf.load(path, **options)
        return model, tokenizer or from_gguf.tokenizer_in(metadata), set(ends) - {None}
    folder = find_model(arguments.model, FILES)
    model = pretrained.load(folder, **options)
    end = json.loads((folder / "config.json").read_text()).get("eos_token_id")
    ends = end if isinstance(end, list) else [end]
    return model, tokenizer or read_tokenizer(folder / "tokenizer.json"), set(ends) - {None}


class Printer:
    """Prints one text as it comes, or several a line at a time, each after its number."""

    def __init__(self, count: int) -> None:
        self.pending = [""] * count

    def add(self, index: int, text: str) -> None:
        if len(self.pending) == 1:
            return print(text, end="", flush=True)
        *lines, self.pending[index] = (self.pending[index] + text).split("\n")
        for line in lines:
            print(f"[{index + 1}] {line}", flush=True)


def stream(
    steps: Iterable[Sequence[int]], prompts: Sequence[str], tokenizer: Any, ends: set[int]
) -> tuple[int, float]:
    """Prints until every text has ended. Gives the tokens after the first step, and their time."""
    printer = Printer(len(prompts))
    decoders = {}
    for index, prompt in enumerate(prompts):
        printer.add(index, prompt)
        # After the prompt's tokens, since a word's leading space may depend on them.
        decoders[index] = importlib.import_module("tokenizers.decoders").DecodeStream(
            tokenizer.encode(prompt).ids, skip_special_tokens=True
        )
    count, start = -len(prompts), None
    for tokens in steps:
        start = start or time.perf_counter()
        count += len(decoders)
        for index in list(decoders):
            if tokens[index] in ends:
                del decoders[index]
                printer.add(index, "\n")
            else:
                printer.add(index, decoders[index].step(tokenizer, tokens[index]) or "")
        if not decoders:
            break
    for index in decoders:
        printer.add(index, "\n")
    return count, time.perf_counter() - (start or 0)


def run(arguments: argparse.Namespace) -> None:
    sampling = Sampling(arguments.temperature, arguments.top_k, arguments.seed, arguments.top_p)
    tn.set_allow_int8_activations(arguments.int8_activations)
    tn.set_batch_invariant(arguments.batch_invariant)
    model, tokenizer, ends = load(arguments)
    prompts = [tokenizer.encode(prompt).ids for prompt in arguments.prompts]
    steps = generate(model, prompts, arguments.count, sampling)
    count, seconds = stream(steps, arguments.prompts, tokenizer, ends)
    if count > 0:
        print(f"{count / seconds:.1f} tokens/s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a GGUF file, a folder, or a name on the Hugging Face Hub")
    add("prompts", nargs="+", help="they run as one batch")
    add("--device", default="cpu", help="cpu, cuda or webgpu")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="to run in")
    add("--count", type=positive, default=64, help="the most new tokens for each prompt")
    add("--temperature", type=float, default=0, help="0 is greedy")
    add("--top-k", type=int, default=0, help="draws from so many of the likeliest; 0 is all")
    add("--top-p", type=float, default=1, help="and from the fewest that have this probability")
    add("--seed", type=int, default=0, help="of the draws")
    add("--tokenizer", type=Path, help="a tokenizer.json, in the place of the model's")
    add("--int8-activations", action="store_true", help="faster with quantized weights on the CPU")
    add("--batch-invariant", action="store_true", help="the same logits in any batch")
    try:
        run(parser.parse_args())
    except (tn.Error, OSError, ValueError, ImportError) as error:
        sys.exit(f"generate: {error}")


if __name__ == "__main__":
    main()
