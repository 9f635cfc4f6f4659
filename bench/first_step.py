"""The time from a model's one changed line to the end of its first training step.

    python bench/first_step.py [--device cuda] [--model WORD]

Each figure is from a process of its own, which has made its imports and its model before it is
timed: first with empty caches of kernels and graphs, then with those that it left.
"""

import argparse
import os
import subprocess
import sys
import tempfile

SIDES = ("eager", "tenfuse", "torch.compile")
CACHES = ("TENFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_step(device: str, word: str, side: str) -> float:
    import torch

    from cases import Settings
    from suites import models

    settings = Settings(device, torch.float32 if device == "cpu" else torch.bfloat16)
    workloads = [models.llama_workload(settings), *models.model_workloads(settings)]
    workload = next((each for each in workloads if word in each.label), None)
    if workload is None:
        sys.exit(f"first_step.py: no {word!r} among {[each.label for each in workloads]}")
    return models.Sides(settings, workload).first_step_seconds(side)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="Llama", help="a word of its label in compare.py")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--once", action="store_true", help="print this process's time")
    options = parser.parse_args()
    if options.once:
        print(first_step(options.device, options.model, options.sides[0]))
        return
    command = [sys.executable, __file__, "--once", "--device", options.device]
    print("| | empty caches | warm caches |\n| --- | ---: | ---: |")
    for side in options.sides:
        arguments = [*command, "--model", options.model, "--sides", side]
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {name: os.path.join(folder, name) for name in CACHES}
            cold, warm = (
                float(subprocess.check_output(arguments, env=environment).split()[-1])
                for _ in range(2)
            )
        print(f"| {side} | {cold:.1f} s | {warm:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
