"""How long a GPU kernel's first call takes, with an empty disk cache and with a warm one.

    python bench/first_call.py [--device cuda]

Each column is a process of its own, which has started the device before it is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import tenfuse as tn


def first_calls(device: str) -> dict[str, float]:
    def normal(*shape: int, dtype: str = "bfloat16") -> tn.Tensor:
        return tn.randn(shape, device=device).astype(dtype)

    x, w, bias = normal(8192, 768), normal(3072, 768), normal(3072)
    skip, wide = normal(8192, 3072), normal(1024, 1024, dtype="float32")
    calls: dict[str, Callable[[], object]] = {
        "bare GEMM": lambda: tn.matmul_bt(x, w),
        "linear with GELU": lambda: tn.linear(x, w, bias, "gelu"),
        "linear with GELU and a residual": lambda: tn.linear(x, w, bias, "gelu", skip),
        "linear with GELU, into float32": lambda: tn.fused_matmul(
            x, w.mT, lambda acc, b: tn.gelu(acc + b).astype("float32"), bias
        ),
        "linear with GELU, float32": lambda: tn.linear(wide, wide, wide[0], "gelu"),
        "softmax": lambda: tn.softmax(skip),
        "a + b": lambda: skip + skip,
    }
    seconds = {}
    for name, call in calls.items():
        tn.synchronize(device)
        start = time.perf_counter()
        call()
        tn.synchronize(device)
        seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--once", action="store_true", help="print this process's times as JSON")
    options = parser.parse_args()
    if options.once:
        print(json.dumps(first_calls(options.device)))
        return
    command = [sys.executable, __file__, "--once", "--device", options.device]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TENFUSE_CACHE_DIR": cache}
        cold, warm = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    print("| | empty cache | warm cache |\n| --- | ---: | ---: |")
    for name in cold:
        print(f"| {name} | {cold[name]:.2f} s | {1e3 * warm[name]:.1f} ms |")


if __name__ == "__main__":
    main()
