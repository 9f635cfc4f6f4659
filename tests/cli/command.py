"""Runs the tenfuse command, and makes a small data set that it can learn."""

import json
import os
import struct
import subprocess

import numpy as np

COMMAND = os.environ.get("TENFUSE_COMMAND", "tenfuse")
TRAIN_IMAGES = "train-images-idx3-ubyte"
TRAIN_LABELS = "train-labels-idx1-ubyte"
TEST_IMAGES = "t10k-images-idx3-ubyte"
TEST_LABELS = "t10k-labels-idx1-ubyte"


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def examples(count, seed):
    """Each class is a fixed pattern under noise."""
    patterns = np.random.default_rng(0).integers(0, 128, (10, 12, 12))
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 10, count)
    return patterns[labels] + rng.integers(0, 128, (count, 12, 12)), labels


def run(*arguments, environment=None, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (environment or {}),
        **options,
    )


def report(*arguments, **options):
    result = run(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def train(data, model, device="cpu", epochs=4):
    return ("train", "--data", data, "--out", model, "--device", device, "--epochs", epochs)


def refusal(*arguments, **options):
    """The one line that a failing command prints."""
    result = run(*arguments, **options)
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line
