"""The .npy and .npz formats, against NumPy."""

import io
import itertools
import struct
import zipfile
from unittest import mock

import numpy as np
import pytest

import tenfuse as tn

DTYPES = ["float64", "float32", "float16", "int64", "int32", "int8", "uint8", "bool"]
SHAPES = [(), (3,), (0,), (2, 0, 3), (2, 3, 4), (1,) * 12]


def sample(shape, dtype="float32"):
    values = np.random.default_rng(0).normal(size=shape) * 40
    return np.asarray(values > 0 if dtype == "bool" else np.abs(values)).astype(dtype)


def assert_same(actual, expected):
    expected = expected.astype(expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def npy(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def header(descr="'<f4'", order="False", shape="(1,)"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n"


def archive(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as writer:
        for name, data in members:
            writer.writestr(name, data)
    return file.getvalue()


def assert_refused(path, data, cause, **options):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    tn.reset_stats()
    with pytest.raises(tn.FormatError, match=f"{path.name}: .*{cause}"):
        tn.load(path, **options)
    assert tn.stats().peak_bytes - tn.stats().live_bytes < 1 << 20


@pytest.mark.parametrize("dtype", DTYPES)
def test_npy_is_read_in_every_order_and_version(tmp_path, dtype):
    for i, (shape, order, endian) in enumerate(itertools.product(SHAPES, "CF", "<>")):
        array = sample(shape, dtype).astype(np.dtype(dtype).newbyteorder(endian), order=order)
        with open(tmp_path / f"{i}.npy", "wb") as file:
            np.lib.format.write_array(file, array, version=(i % 3 + 1, 0))
        assert_same(tn.load(tmp_path / f"{i}.npy"), array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_npy_is_written_for_numpy(tmp_path, dtype):
    for array in [*(sample(shape, dtype) for shape in SHAPES), sample((4, 6), dtype).T[::-2]]:
        tn.save(tmp_path / "a.npy", tn.asarray(array, copy=False))
        assert_same(np.load(tmp_path / "a.npy"), array)


@pytest.mark.parametrize("compress", [False, True])
def test_npz_agrees_both_ways(tmp_path, device, compress):
    arrays = {dtype: sample((2, 3), dtype) for dtype in ("int32", "uint8", "bool")}
    arrays |= {"a/ü b.npy": sample(()), "": sample((0, 2)), "long": sample((700, 301)).T}
    (np.savez_compressed if compress else np.savez)(tmp_path / "theirs.npz", **arrays)
    loaded = tn.load(tmp_path / "theirs.npz", device)
    tn.save(tmp_path / "ours.npz", loaded, compress=compress)
    with np.load(tmp_path / "ours.npz") as ours:
        assert set(ours) == set(loaded) == set(arrays) and ours.zip.testzip() is None
        assert {member.compress_type for member in ours.zip.infolist()} == {8 * compress}
        for name, array in arrays.items():
            assert loaded[name].device.type == device
            assert_same(ours[name], array)
            assert_same(tn.load(tmp_path / "ours.npz")[name], array)


def test_the_names_in_an_npz(tmp_path):
    names = ["x" * 600 + "a", "x" * 600 + "b", "c:\\d", "../e"]
    tn.save(tmp_path / "ours.npz", dict.fromkeys(names, tn.ones(1)))
    assert list(tn.load(tmp_path / "ours.npz")) == list(np.load(tmp_path / "ours.npz")) == names
    np.savez(tmp_path / "theirs.npz", **{"/x": sample((2,))})
    loaded = tn.load(tmp_path / "theirs.npz")
    assert list(loaded) == ["/x"]
    with pytest.raises(tn.InvalidArgument, match="not start with /"):
        tn.save(tmp_path / "ours.npz", loaded)


def test_an_empty_npz_agrees_both_ways(tmp_path):
    np.savez(tmp_path / "theirs.npz")
    tn.save(tmp_path / "ours.npz", {})
    assert tn.load(tmp_path / "theirs.npz") == {} == dict(np.load(tmp_path / "ours.npz"))


def test_archives_of_other_writers_are_read(tmp_path):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    np.savez_compressed(streamed := Pipe(), x=sample((5,)))
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 8):
        np.savez(zip64 := io.BytesIO(), first=sample(()), x=sample((5,)))
    np.savez(commented := io.BytesIO(), x=sample((5,)))
    with zipfile.ZipFile(commented, "a") as writer:
        writer.comment = b"a comment"
        writer.writestr("folder/", b"")
    for file in (streamed, zip64, commented):
        (tmp_path / "a.npz").write_bytes(file.getvalue())
        assert_same(tn.load(tmp_path / "a.npz")["x"], sample((5,)))


def test_headers_of_other_writers_are_read(tmp_path):
    for text in (header(shape="(1L,)"), '{"shape":(1 ,),"fortran_order":True,"descr":"f4"}'):
        (tmp_path / "a.npy").write_bytes(npy(text, struct.pack("<f", 1.5)))
        assert tn.load(tmp_path / "a.npy").tolist() == [1.5]


@pytest.mark.full
def test_more_than_65535_members_agree_both_ways(tmp_path):
    tn.save(tmp_path / "a.npz", dict.fromkeys(map(str, range(66_000)), tn.ones(1)))
    assert len(np.load(tmp_path / "a.npz")) == len(tn.load(tmp_path / "a.npz")) == 66_000


@pytest.mark.full
@pytest.mark.parametrize("compress", [False, True])
def test_more_than_4_gib_agree_both_ways(tmp_path, compress):
    large = np.zeros(2**32 + 5, np.uint8)
    large[-1] = 7
    (np.savez_compressed if compress else np.savez)(tmp_path / "a.npz", a=large, b=sample((3,)))
    tn.save(tmp_path / "a.npz", tn.load(tmp_path / "a.npz"), compress=compress)
    with np.load(tmp_path / "a.npz") as ours:
        assert ours["a"][2**32 :].tolist() == [0, 0, 0, 0, 7]
        assert_same(ours["b"], sample((3,)))
    (tmp_path / "a.npz").unlink()


@pytest.mark.parametrize("endian", "<>")
def test_integers_that_tensors_lack_are_widened_without_loss(tmp_path, endian):
    for code, wide in (("i2", "int32"), ("u2", "int32"), ("u4", "int64"), ("u8", "int64")):
        limits = np.iinfo(code)
        array = np.array([limits.min, 1, 258, min(limits.max, 2**63 - 1)], endian + code)
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(tn.FormatError, match=f"dtype {array.dtype.name}; .*widen.*{wide}"):
            tn.load(tmp_path / "a.npy", widen=False)
        for load in (tn.load, tn.load_tensor):
            assert_same(load(tmp_path / "a.npy"), array.astype(wide))
    np.save(tmp_path / "a.npy", np.array([2**63], endian + "u8"))
    with pytest.raises(tn.FormatError, match=str(2**63)):
        tn.load(tmp_path / "a.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("dtype", "cause"),
    {"c8": "complex", "U3": "text", "M8[s]": "dates", "V2": "bfloat16", "i4,f4": "struct"}.items(),
)
def test_a_member_of_another_dtype_is_named_and_the_rest_loads(tmp_path, save, dtype, cause):
    other, path = np.zeros(100_000, dtype), tmp_path / "a.npz"
    save(path, first=sample((3,)), other=other, last=sample((2,)))
    with pytest.warns(UserWarning, match=f'a.npz: left out "other": .*{cause}'):
        loaded = tn.load(path)
    assert list(loaded) == ["first", "last"]
    assert_same(loaded["last"], sample((2,)))

    save(path, other=other)
    with pytest.raises(tn.FormatError, match=f'"other": .*{cause}'):
        tn.load_tensor(path)
    np.save(file := io.BytesIO(), other)
    assert_refused(tmp_path / "a.npy", file.getvalue(), cause)


def test_a_member_that_is_no_array_is_named_and_the_rest_loads(tmp_path):
    np.savez(tmp_path / "a.npz", x=sample((3,)), settings={"rate": 1})
    others = {"notes.txt": b"trained on Monday", "empty": b"", "__MACOSX/._x.npy": bytes(20)}
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as writer:
        for name, data in others.items():
            writer.writestr(name, data)
    with pytest.warns(UserWarning) as caught:
        assert list(tn.load(tmp_path / "a.npz")) == ["x"]
    named = {str(warning.message).split('"')[1] for warning in caught}
    assert named == {"settings", "notes.txt", "empty", "__MACOSX/._x"}


def test_an_npz_keeps_its_order_both_ways(tmp_path):
    np.savez(tmp_path / "theirs.npz", *(np.full(1, i) for i in range(12)))
    loaded = tn.load(tmp_path / "theirs.npz")
    assert [x.item() for x in loaded.values()] == list(range(12))
    tn.save(tmp_path / "ours.npz", loaded)
    with np.load(tmp_path / "ours.npz") as ours:
        assert ours.files == [f"arr_{i}" for i in range(12)]


def test_of_arrays_saved_one_after_the_other_the_first_is_read(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, sample((2, 3)))
        np.save(file, sample((5,), "int8"))
    assert_same(tn.load(tmp_path / "a.npy"), np.load(tmp_path / "a.npy"))


def test_a_name_may_be_in_upper_case_or_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    x = tn.asarray(sample((3,)))
    tn.check_writable("~/A.NPY")
    tn.save("~/A.NPY", x)
    tn.save("~/A.NPZ", {"x": x}, compress=True)
    assert_same(np.load(tmp_path / "A.NPY"), sample((3,)))
    assert_same(tn.load("~/A.NPY"), sample((3,)))
    with np.load(tmp_path / "A.NPZ") as archive:
        assert_same(archive["x"], sample((3,)))
    assert_same(tn.load("~/A.NPZ")["x"], sample((3,)))


def test_safetensors_under_the_name_of_an_npy_load_whole(tmp_path):
    tn.save(tmp_path / "a", {"x": tn.ones(1), "y": tn.ones(2)})
    assert list(tn.load((tmp_path / "a").rename(tmp_path / "A.NPY"))) == ["x", "y"]


def test_a_dtype_that_numpy_lacks_is_not_saved(tmp_path):
    with pytest.raises(tn.DTypeMismatch, match=r"b\.npz: NumPy has no bfloat16"):
        tn.save(tmp_path / "b.npz", {"x": tn.ones(1, dtype="bfloat16")})


def test_a_damaged_npy_is_refused_before_any_large_allocation(tmp_path):
    for data, cause in [
        (npy(header(shape="(1000000000,)"), b"1234"), "truncated"),
        (npy(header(), b"12345"), "data after"),
        (npy(header(shape="(4294967296, 4294967296)")), "too many elements"),
        (npy(header(shape=f"({2**64},)")), "expected a size"),
        (npy(header(shape="(-1, -1)"), b"1234"), "negative"),
        (npy(header(shape=str((1,) * 13)), b"1234"), "13 axes"),
        (npy(header(order="print(1)"), b"1234"), "True or False"),
        (npy(header(shape="(1,), 'shape': (1,)"), b"1234"), "repeated"),
        (npy("{}"), "lacks descr"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "the limit is 65535"),
        (b"\x93NUMPY\4\0", "version 4.0"),
        (b"1.0,2.0,3.0\n", "does not start"),
    ]:
        assert_refused(tmp_path / "a.npy", data, cause)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_damaged_npz_is_refused_before_any_large_allocation(tmp_path):
    def with_entry(data, offset, value):
        at = data.rindex(b"PK\1\2") + offset
        return data[:at] + struct.pack("<I", value) + data[at + 4 :]

    def with_count(data, count):
        return data[:-14] + struct.pack("<HH", count, count) + data[-10:]

    member = ("x.npy", npy(header(), b"1234"))
    zeros = ("x.npy", npy(header(shape="(1000000,)"), bytes(4_000_000)))
    for data, cause in [
        (archive([member]).replace(b"1234", b"1235"), "checksum"),
        (with_entry(archive([member], zipfile.ZIP_DEFLATED), 24, 2**31), "cannot hold"),
        (with_entry(archive([member, member]), 42, 0), "overlaps"),
        (with_entry(archive([member]), 8, 1), "encrypted"),
        (archive([member, member]), "twice"),
        (with_count(archive([member, ("y.npy", member[1])]), 1), "lists more"),
        (with_count(archive([member]), 0), "lists more"),
        (archive([member]).replace(b"x.npy", b"y.npy", 1), "not where it says"),
        (with_entry(archive([member]), 28, 1), "not where it says"),
        (archive([member], zipfile.ZIP_BZIP2), "compression method 12"),
        (archive([("notes.txt", b"")]), "no .npy file in it"),
        (archive([member]).replace(b"x.npy", b"\xff.npy"), "UTF-8"),
        (archive([member]).replace(b"<f4", b"<U1"), "checksum"),
        (archive([zeros], zipfile.ZIP_DEFLATED), "raise max_decompressed_bytes"),
    ]:
        assert_refused(tmp_path / "a.npz", data, cause, max_decompressed_bytes=3_000_000)


@pytest.mark.parametrize("compress", [False, True])
def test_no_cut_or_changed_byte_of_an_npz_gives_other_values(tmp_path, compress):
    path = tmp_path / "a.npz"
    tn.save(path, {"a": tn.arange(3), "b": tn.ones(1)}, compress=compress)
    whole = path.read_bytes()
    for at in range(len(whole)):
        assert_refused(path, whole[:at], "")
        path.unlink()
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            loaded = tn.load(path)
        except tn.FormatError:
            continue
        assert {name: x.tolist() for name, x in loaded.items()} == {"a": [0, 1, 2], "b": [1]}
