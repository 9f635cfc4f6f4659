"""Fine-tunes a Llama-style model on a text file with AdamW, and saves what `transformers` loads.

MODEL is a folder with config.json, the weights and tokenizer.json, or a name on the Hugging Face
Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct. Needs: pip install tokenizers huggingface_hub
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pretrained
import tenfuse as tn
from llama import Llama

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpt2"))
from sources import batches, find_model

FILES = ["*config.json", "*token*.json", "chat_template.*", "model*.safetensors*"]
MOST_GRADIENT_NORM = 1.0


def tokens_of(folder: Path, text: str) -> list[int]:
    stored = (folder / "tokenizer.json").read_bytes()
    return list(
        importlib.import_module("tokenizers").Tokenizer.from_buffer(stored).encode(text).ids
    )


def fine_tune(
    model: Llama, tokens: Sequence[int], steps: int, batch: int, length: int, lr: float
) -> Iterator[float]:
    """Learns to predict each token from those before it, and yields each step's loss."""
    parameters = model.train().parameters()
    optimizer = tn.optim.AdamW(parameters, lr=lr)
    for rows in itertools.islice(batches(tokens, batch, length), steps):
        ids = tn.asarray(rows, device=model.device)
        loss = model.loss(ids[:, :-1], ids[:, 1:])
        loss.backward()
        tn.nn.clip_grad_norm_(parameters, MOST_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
    model.eval()


def run(arguments: argparse.Namespace) -> None:
    folder, output = find_model(arguments.model, FILES), arguments.output
    tokens = tokens_of(folder, arguments.text.read_text("utf-8"))
    output.mkdir(parents=True, exist_ok=True)
    tn.check_writable(output / "model.safetensors")
    model = pretrained.load(
        folder, device=arguments.device, dtype=arguments.dtype, master_weights=True
    )
    tn.manual_seed(arguments.seed)
    sizes = arguments.steps, arguments.batch, arguments.length
    for step, loss in enumerate(fine_tune(model, tokens, *sizes, arguments.lr), start=1):
        print(f"step {step}: loss {loss:.6g}", flush=True)
        if not math.isfinite(loss):
            raise ValueError("training diverged; lower --lr")
    pretrained.save(model, output, folder)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a folder, or a name on the Hugging Face Hub")
    add("text", type=Path)
    add("--output", type=Path, required=True, help="a folder")
    add("--device", default="cpu", help="cpu, cuda or webgpu")
    add("--dtype", default="float32", choices=["float32", "bfloat16"], help="to compute in")
    add("--steps", type=positive, default=100, help="of the optimizer")
    add("--batch", type=positive, default=4, help="rows in a step")
    add("--length", type=positive, default=256, help="tokens in a row")
    add("--lr", type=float, default=2e-5, help="the learning rate")
    add("--seed", type=int, default=0, help="of the order of the text")
    try:
        run(parser.parse_args())
    except (tn.Error, OSError, ValueError, ImportError) as error:
        sys.exit(f"finetune: {error}")


if __name__ == "__main__":
    main()
