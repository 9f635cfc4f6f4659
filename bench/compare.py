"""Times tenfuse beside its peers, on the same inputs in the same run.

Each figure is the other side's time divided by tenfuse's, so above 1 tenfuse is faster. Results
are checked against the peers' before they are timed. The last column is the spread between turns:
a figure that is nearer to 1 than that shows no difference.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import json
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import report
import runner
import tenfuse as tn
from cases import Settings, Table
from suites import DEFAULT_SUITES, SUITES

DTYPES = ("float64", "float32", "float16", "bfloat16")


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in text.split("x"))
    if not 2 <= len(sizes) <= 4 or min(sizes) < 1:
        raise ValueError(text)
    return sizes


def parse_arguments() -> argparse.Namespace:
    suites = "\n".join(f"  {name:17} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites:\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--device", type=tn.Device, default="cpu", help="cpu (the default), cuda or webgpu")
    add("--dtype", nargs="+", choices=DTYPES, help="default: bfloat16 on CUDA, else float32")
    add("--suites", nargs="+", choices=SUITES, default=DEFAULT_SUITES, metavar="SUITE",
        help=f"default: {' '.join(DEFAULT_SUITES)}")  # fmt: skip
    add("--shapes", nargs="+", type=_shape, default=(), metavar="SHAPE",
        help="[BATCHx]MxNxK, or ROWSxCOLUMNS for softmax; default: each suite's own")  # fmt: skip
    add("--activation", choices=tn.scalar_op.ACTIVATIONS, default="gelu")
    add("--without", nargs="+", default=(), metavar="WORD", help="leave out contenders so named")
    add("--tf32", action="store_true", help="allow TF32 on both sides")
    add("--compile", action="store_true", help="add torch.compile to mlp and all models: slow")
    add("--rounds", type=int, default=5, help="turns per contender (default: 5)")
    add("--threads", type=int, help="for tenfuse and PyTorch; default: every core")
    add("--json", type=Path, default=Path("build/bench/compare.json"), help="default: %(default)s")
    add("--chart", type=Path, help="default: beside the JSON, if matplotlib is installed")
    return parser.parse_args()


def describe_machine(device: str) -> dict[str, Any]:
    return {
        "hardware": tn.describe(device),
        "tenfuse": tn.__version__,
        "torch": torch.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def chosen_tables(arguments: argparse.Namespace) -> Iterator[tuple[Settings, Table]]:
    default_dtype = "bfloat16" if arguments.device.type == "cuda" else "float32"
    for dtype in arguments.dtype or [default_dtype]:
        settings = Settings(
            str(arguments.device),
            getattr(torch, dtype),
            arguments.shapes,
            arguments.activation,
            arguments.compile,
        )
        for table in (table for name in arguments.suites for table in SUITES[name](settings)):
            cases = [case.without(arguments.without) for case in table.cases]
            suffix = f", {dtype}{' with TF32' if arguments.tf32 else ''}"
            title = table.title + (suffix if table.has_dtype else "")
            if cases:
                yield settings, dataclasses.replace(table, title=title, cases=cases)


@functools.cache
def peak_flops(dtype: torch.dtype) -> float:
    """The limit on the CPU. On a GPU it is the vendor's bare GEMM, which the tables have."""
    return max(tn.measure_peak_flops(str(dtype).removeprefix("torch.")) for _ in range(10))


def write(results: dict[str, Any], arguments: argparse.Namespace) -> None:
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"wrote {arguments.json}")
    if arguments.chart or importlib.util.find_spec("matplotlib"):
        import chart

        path = arguments.chart or arguments.json.with_suffix(".png")
        chart.draw(results, path)
        print(f"wrote {path}")


def main() -> int:
    arguments = parse_arguments()
    tn.set_num_threads(arguments.threads or tn.get_num_threads())
    torch.set_num_threads(tn.get_num_threads())
    tn.set_allow_tf32(arguments.tf32)
    torch.set_float32_matmul_precision("high" if arguments.tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = arguments.tf32

    machine = describe_machine(arguments.device)
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), end="\n\n", flush=True)
    tables = list(chosen_tables(arguments))
    if not tables:
        sys.exit("compare.py: none of these suites takes such shapes on this device")
    if arguments.device != "cpu":
        runner.compile_kernels([table for _, table in tables], tables[0][0])

    results: dict[str, Any] = {"command": sys.argv[1:], "machine": machine, "tables": []}
    wrong = 0
    for settings, table in tables:
        peak = peak_flops(settings.dtype) if settings.device == "cpu" and table.has_dtype else None
        rows = []
        for row in runner.rows(table, settings, arguments.rounds):
            if isinstance(row, runner.WrongResult):
                print(f"WRONG RESULT in {table.title}: {row}", file=sys.stderr)
                wrong += 1
            else:
                rows.append(row)
        measured = report.as_json(table.title, rows, peak)
        print(f"### {table.title}\n{measured['markdown']}", flush=True)
        results["tables"].append(measured)
    write(results | {"wrong": wrong}, arguments)
    return 1 if wrong else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tn.BackendUnavailable as error:
        sys.exit(f"compare.py: {error}")
