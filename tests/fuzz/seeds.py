"""seeds.py FOLDER: writes the first inputs of each fuzzer to FOLDER/<name>."""

import gzip
import io
import json
import struct
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

DTYPES = ["<f8", "<f4", "<f2", "<i8", "<i4", "<i2", "i1", "<u8", "<u4", "<u2", "u1", "?"]
SHAPES = [(), (3,), (2, 3), (0, 2), (1, 2, 1, 2)]
ARRAYS = [
    np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    for dtype, shape in zip(DTYPES, SHAPES * 3, strict=False)
]


def written(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def safetensors_seeds():
    for first, second in zip(ARRAYS, ARRAYS[::-1], strict=True):
        yield safetensors.numpy.save({"a": first})
        yield safetensors.numpy.save({"a": first, "ü\n": second}, {"format": "pt"})


def index_seeds():
    for weights in ({}, {"x": "a"}, {"x": "a", "y": "a", "z": "b"}, {"outside": "../c"}):
        metadata = {"total_size": 12, "format": "pt"}
        yield json.dumps({"metadata": metadata, "weight_map": weights}).encode()


def npy_seeds():
    for i, array in enumerate(ARRAYS):
        yield written(np.lib.format.write_array, array, version=(i % 3 + 1, 0))
        yield written(np.save, array.astype(array.dtype.newbyteorder(">"), order="F"))
    for dtype in ("O", "c8", "U2", "i4,f4"):
        yield written(np.save, np.zeros(1, dtype))


def npz_seeds():
    for save in (np.savez, np.savez_compressed):
        yield written(save)
        for first, second in zip(ARRAYS[:6], ARRAYS[6:], strict=True):
            yield written(save, a=first, b=second)
        with mock.patch.object(zipfile, "ZIP64_LIMIT", 8):
            yield written(save, a=ARRAYS[1], b=ARRAYS[2])


def idx_seeds():
    for shape in SHAPES:
        plain = struct.pack(f">I{len(shape)}I", 0x800 + len(shape), *shape)
        plain += np.ones(shape, np.uint8).tobytes()
        yield from (plain, gzip.compress(plain, mtime=0), gzip.compress(plain, 0, mtime=0))


def gguf_seeds():
    def text(value):
        return struct.pack("<Q", len(value)) + value

    values = {
        b"general.alignment": struct.pack("<II", 4, 8),
        b"split.count": struct.pack("<IH", 2, 1),
        b"text": struct.pack("<I", 8) + text(b"llama"),
        b"nested": struct.pack("<IIQIQ2f", 9, 9, 1, 6, 2, 1, 2),
    }
    for kind in (0, 1, 2, 3, 6, 8, 12, 14, 24, 25, 27, 30, 39):
        header = b"GGUF" + struct.pack("<IQQ", 3, 2, len(values))
        header += b"".join(text(key) + value for key, value in values.items())
        header += text(b"a") + struct.pack("<I2QIQ", 2, 256, 1, kind, 8)
        yield header + text(b"b") + struct.pack("<IIQ", 0, 0, 0) + bytes(2064)


def einsum_seeds():
    for ranks, equation in [
        ((2, 2), "ij,jk->ik"),
        ((2,), "ii"),
        ((5, 3), "...ij, ...jk"),
        ((4, 4), "bhqd,bhkd->bhqk"),
        ((1, 1, 0), "i,j,->"),
        ((12,), "a...A->A..."),
    ]:
        yield bytes([len(ranks), *ranks]) + equation.encode()


if __name__ == "__main__":
    files = safetensors_seeds, index_seeds, npy_seeds, npz_seeds, idx_seeds, gguf_seeds
    for seeds in (*files, einsum_seeds):
        folder = Path(sys.argv[1], seeds.__name__.removesuffix("_seeds"))
        folder.mkdir(parents=True, exist_ok=True)
        for i, seed in enumerate(seeds()):
            (folder / f"seed-{i}").write_bytes(seed)
