"""GGUF files, against the `gguf` package both ways."""

import pickle
import struct

import numpy as np
import pytest

import tenfuse as tn

gguf = pytest.importorskip("gguf")
Kind, Type = gguf.GGMLQuantizationType, gguf.GGUFValueType

PLAIN = {
    dtype: np.arange(24).reshape(2, 3, 4).astype(dtype)
    for dtype in ("float32", "float16", "float64", "int8", "int32", "int64")
}
NUMBERS = {
    "uint8": 255,
    "int8": -128,
    "uint16": 65535,
    "int16": -2,
    "uint32": 2**32 - 1,
    "int32": -5,
    "uint64": 2**64 - 1,
    "int64": -(2**63),
    "float32": 0.5,
    "float64": 0.1,
    "bool": True,
    "string": "grüße\0",
}


def blocks_of(kind, rows=3):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(int(kind)).integers(0, 60, (rows, 2 * size), np.uint8)


def written(path, fill, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def fill_everything(writer):
    for name, value in NUMBERS.items():
        writer.add_key_value(name, value, Type[name.upper()])
        writer.add_key_value(f"{name}s", [value] * 2, Type.ARRAY, Type[name.upper()])
    writer.add_array("nested", [[1, 2], [3]])
    for name, array in PLAIN.items():
        writer.add_tensor(name, array)
    for kind in Kind.Q4_0, Kind.Q5_0, Kind.Q8_0, Kind.Q4_K, Kind.Q6_K, Kind.MXFP4:
        writer.add_tensor(kind.name.lower(), blocks_of(kind), raw_dtype=kind)


def as_read(path):
    reader = gguf.GGUFReader(path)
    fields = {
        key: (each.types, [part.tobytes() for part in each.parts])
        for key, each in reader.fields.items()
    }
    tensors = [(t.name, t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in reader.tensors]
    return fields, tensors


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_a_file_of_the_package_is_read_and_written_back(alignment, mmap, tmp_path):
    def fill(writer):
        writer.add_custom_alignment(alignment)
        fill_everything(writer)

    path = written(tmp_path / "a.gguf", fill)
    tensors, metadata = tn.load(path, mmap=mmap), tn.load_metadata(path)
    for name, array in PLAIN.items():
        np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)
    for name in list(tensors)[len(PLAIN) :]:
        kind = Kind[name.upper()]
        expected = gguf.quants.dequantize(blocks_of(kind), kind)
        np.testing.assert_array_equal(tensors[name].dequantize().numpy(), expected)
    for name, value in NUMBERS.items():
        assert (metadata[name], metadata[f"{name}s"]) == (value, [value] * 2)
    assert metadata["nested"] == [[1, 2], [3]]

    tn.save(tmp_path / "B.GGUF", tensors, pickle.loads(pickle.dumps(metadata)))
    assert as_read(tmp_path / "B.GGUF") == as_read(path)


def test_any_length_of_metadata_leaves_the_tensors_aligned(tmp_path):
    for length in range(33):
        tn.save(
            tmp_path / "a.gguf", {"x": np.ones(3, "b"), "y": PLAIN["int32"]}, {"k": "x" * length}
        )
        assert as_read(tmp_path / "a.gguf")[1][1][3] == PLAIN["int32"].tobytes()
        assert tn.load(tmp_path / "a.gguf")["y"].tolist() == PLAIN["int32"].tolist()


def test_plain_values_come_back_equal(tmp_path):
    given = {
        "a": 7,
        "b": -1,
        "c": 2**40,
        "d": 0.5,
        "e": 1e-5,
        "f": [1, 2.5],
        "g": [],
        "h": "\udcff",
    }
    typed = {"i": np.int16(3), "j": np.ones(2, "f"), "k": tn.gguf.Float32(0.25), "l": (True,)}
    tn.save(tmp_path / "a.gguf", {}, given | typed)
    found = tn.load_metadata(tmp_path / "a.gguf")
    assert found == given | {"i": 3, "j": [1, 1], "k": 0.25, "l": [True]}
    names = [getattr(value, "type", type(value)).__name__ for value in found.values()]
    assert " ".join(names) == (
        "UInt32 Int32 Int64 Float32 Float64 Float32 Int32 str Int16 Float32 Float32 bool"
    )


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ({"x": np.ones(2, bool)}, {}, tn.DTypeMismatch, 'no bool.*"x"'),
        ({}, {"k": None}, tn.InvalidArgument, "'k'.*NoneType"),
        ({}, {"k": [1, "a"]}, tn.InvalidArgument, "'k'.*no one type"),
        ({}, {"k": tn.gguf.UInt8(256)}, tn.InvalidArgument, "'k'"),
        ({}, {"general.alignment": 24}, tn.InvalidArgument, "power of two"),
        ({"x": tn.quantize(np.ones((2, 32)), "q4_0").T}, {}, tn.InvalidArgument, "transpose"),
    ],
)
def test_what_the_format_cannot_hold_leaves_the_old_file(
    tensors, metadata, error, message, tmp_path
):
    (path := tmp_path / "a.gguf").write_text("old")
    with pytest.raises(error, match=message):
        tn.save(path, tensors, metadata)
    assert path.read_text() == "old"


def test_a_type_that_is_lacking_is_named_and_the_rest_loads(tmp_path):
    def fill(writer):
        writer.add_tensor("odd", blocks_of(Kind.Q5_K), raw_dtype=Kind.Q5_K)
        writer.add_tensor("short", np.arange(3, dtype="int16"))

    with pytest.warns(UserWarning, match='"odd".*q5_k'):
        assert tn.load(written(tmp_path / "a.gguf", fill))["short"].tolist() == [0, 1, 2]


def test_any_file_of_a_split_model_gives_the_whole(device, tmp_path):
    written(tmp_path / "a.gguf", fill_everything, split_max_tensors=5)
    parts = sorted(tmp_path.iterdir())
    whole = written(tmp_path / "whole.gguf", fill_everything)
    assert len(parts) == 3
    for part in parts:
        assert tn.load_metadata(part) == tn.load_metadata(whole)
        assert list(tn.load(part)) == list(tn.load(whole))
    tn.save(whole, {"w": tn.load(parts[0])["q6_k"].to(device)})
    assert tn.load_tensor(whole, device).blocks.tobytes() == blocks_of(Kind.Q6_K).tobytes()

    parts[2].rename(tmp_path / "b.gguf")
    with pytest.raises(tn.FormatError, match="one of 3 files"):
        tn.load(tmp_path / "b.gguf")
    with pytest.raises(tn.FormatError, match=r"00003-of-00003.gguf"):
        tn.load(parts[0])


def test_version_2_is_read(tmp_path):
    data = written(tmp_path / "a.gguf", fill_everything).read_bytes()
    (tmp_path / "b").write_bytes(b"GGUF\2" + data[5:])
    assert list(tn.load(tmp_path / "b")) == list(tn.load(tmp_path / "a.gguf"))


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def entry(name, sizes, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(keys=2**60), "truncated"),
        (header(keys=1) + text(b"k") + struct.pack("<I", 13), 'key "k".*unknown type'),
        (header(keys=1) + text(b"k") + b"\t\0\0\0" + struct.pack("<IQ", 9, 1) * 20, "nested"),
        (header(keys=2) + (text(b"k") + bytes(5)) * 2, "twice"),
        (header(1) + entry(b"x", [1] * 99), "99 axes"),
        (header(1) + entry(b"x", [2**40, 2**40]), 'tensor "x"'),
        (header(1) + entry(b"x", [2**30]), "past the end"),
        (header(1) + entry(b"x", [1], offset=2**64 - 1) + bytes(64), "past the end"),
        (header(1) + entry(b"x", [48], kind=2) + bytes(64), "blocks of 32"),
        (header(2) + entry(b"x", [0]) * 2, "two tensors"),
        (header(2) + entry(b"x", [16]) + entry(b"y", [16]) + bytes(80), "overlaps"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_file_is_named_with_the_cause(content, message, tmp_path):
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(tn.FormatError, match=f"a.gguf.*{message}"):
        tn.load(tmp_path / "a.gguf")


def test_every_truncation_is_found(tmp_path):
    tn.save(path := tmp_path / "a.gguf", {"x": np.ones(8, "f")}, {"k": ["v"]})
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(tn.FormatError):
            tn.load(path)
