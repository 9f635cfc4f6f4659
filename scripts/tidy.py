"""Runs clang-tidy on every C++ file, or on those named.

Most of clang-tidy's time goes to the system headers, so files with the same flags are joined and
checked as one. Joining only saves time: a batch that fails is halved until single files remain,
and only what is found in those is reported.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
BATCH_FILES = 16
# A type, function or variable at namespace scope, where clang-format does not indent.
DECLARED = re.compile(
    r"^(?:(?:struct|class|enum class|enum) (\w+)"
    r"|(?!namespace |using [\w: ]+;)\w[^(={\n]*[ *&]([\w:]+) ?[(={;])",
    re.MULTILINE,
)


@dataclass
class Batch:
    flags: tuple[str, ...]
    files: list[Path] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def flags_by_file(build: Path) -> dict[Path, tuple[str, ...]]:
    """Without the precompiled header, which clang cannot read if g++ made it."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command = re.sub(r" -Winvalid-pch .*?cmake_pch\.hxx\"?", "", entry["command"])
        words = shlex.split(command)
        flags[Path(entry["file"]).resolve()] = tuple(words[1 : words.index("-o")])
    return flags


def batches(files: list[Path], flags: dict[Path, tuple[str, ...]]) -> list[Batch]:
    """Keeps apart the files that declare the same name, or that define macros."""
    alone: list[Batch] = []
    joined: dict[tuple[str, ...], list[Batch]] = defaultdict(list)
    for file in files:
        text = file.read_text()
        if re.search(r"^#define", text, re.MULTILINE):
            alone.append(Batch(flags[file], [file]))
            continue
        names = {"".join(groups) for groups in DECLARED.findall(text)}
        candidates = joined[flags[file]]
        fitting = (b for b in candidates if len(b.files) < BATCH_FILES and not b.names & names)
        batch = next(fitting, None)
        if batch is None:
            candidates.append(batch := Batch(flags[file]))
        batch.files.append(file)
        batch.names |= names
    found = alone + [batch for group in joined.values() for batch in group]
    return sorted(found, key=lambda batch: -len(batch.files))


def tidy(*arguments: object) -> str:
    """What clang-tidy prints if it fails."""
    done = subprocess.run([*TIDY, *map(str, arguments)], capture_output=True, text=True)
    return f"{done.stdout}{done.stderr}{arguments[0]} fails\n" if done.returncode else ""


def check(files: list[Path], flags: tuple[str, ...]) -> str:
    if len(files) == 1:
        return tidy(files[0], "--", *flags)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(file.read_text() for file in files)
        joined.flush()
        if not tidy(joined.name, "--", *flags, *{f"-iquote{file.parent}" for file in files}):
            return ""
    middle = len(files) // 2
    return check(files[:middle], flags) + check(files[middle:], flags)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    names = options.files or [
        ROOT / name
        for name in subprocess.check_output(
            ["git", "ls-files", "*.cpp"], cwd=ROOT, text=True
        ).split()
    ]
    files = [name.resolve() for name in names]
    flags = flags_by_file(options.build)
    # A file that this build leaves out takes the flags of its nearest neighbour.
    for file in set(files) - set(flags):
        flags[file] = flags[max(flags, key=lambda other: len(os.path.commonpath([file, other])))]
    work = batches(files, flags)
    with ThreadPoolExecutor(options.jobs) as pool:
        findings = "".join(pool.map(lambda batch: check(batch.files, batch.flags), work))
    print(f"{findings}clang-tidy: {len(files)} files in {len(work)} batches")
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
