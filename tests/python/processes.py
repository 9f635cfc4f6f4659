"""Runs the programs that tests need."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMPILER = os.environ.get("CXX", "c++")


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_program(source, *flags):
    """The executable made from a C++ file, beside it."""
    program = source.with_suffix("")
    run(COMPILER, "-std=c++20", source, *flags, "-o", program)
    return program
