"""The stripped library's size, and the time to compile a program that includes all its headers.

python bench/footprint.py [--build build/release] [--compiler g++]
"""

import argparse
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = """#include <iostream>
#include <tenfuse/tenfuse.hpp>
int main() { std::cout << linear(tenfuse::randn({2, 3}), tenfuse::randn({4, 3})); }
"""


def processor_seconds(*command: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "release")
    parser.add_argument("--compiler", default="g++")
    options = parser.parse_args()
    libraries = options.build / "lib"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for library in sorted(libraries.glob("*.so")):
            subprocess.run(["strip", library, "-o", folder / "stripped"], check=True)
            print(f"{library.name}, stripped: {(folder / 'stripped').stat().st_size / 1e6:.2f} MB")

        (folder / "program.cpp").write_text(PROGRAM)
        command = [options.compiler, "-std=c++20", "-O2", f"-I{ROOT}/include"]
        command += [f"{folder}/program.cpp", f"-L{libraries}", "-ltenfuse", f"-o{folder}/program"]
        seconds = statistics.median(processor_seconds(*command) for _ in range(3))
        print(f"compiling and linking a program with {options.compiler} -O2: {seconds:.2f} s")


if __name__ == "__main__":
    main()
