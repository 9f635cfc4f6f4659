"""Safetensors files, single and sharded, against the safetensors package."""

import io
import json
import os
import pickle
import struct
import sys
import threading

import numpy as np
import pytest
import torch

import tenfuse as tn
from processes import run

peer = pytest.importorskip("safetensors.torch")
INDEX = "model.safetensors.index.json"


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def layers(value, count=5):
    return {f"layer{i}": tn.full((4,), value + i / 8) for i in range(count)}


def test_every_dtype_keeps_its_bits_both_ways(tmp_path):
    tensors = {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.5)}
    for dtype in tn.DType:
        bits = torch.randint(2 if dtype == "bool" else 256, (3, 40), dtype=torch.uint8)
        tensors[str(dtype)] = bits.view(getattr(torch, dtype))
    peer.save_file(tensors, tmp_path / "theirs.safetensors", {"by": "them"})
    assert tn.load_metadata(tmp_path / "theirs.safetensors") == {"by": "them"}
    for mmap in (True, False):
        tn.save(tmp_path / "ours.safetensors", tn.load(tmp_path / "theirs.safetensors", mmap=mmap))
        assert peer.save(peer.load_file(tmp_path / "ours.safetensors")) == peer.save(tensors)


def test_tensors_go_to_and_from_a_device(tmp_path, device):
    names = [str(dtype) for dtype in tn.DType if dtype != "float64"]
    tensors = {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in names}
    peer.save_file(tensors, tmp_path / "theirs.safetensors")
    loaded = tn.load(tmp_path / "theirs.safetensors", device)
    assert all(x.device.type == device for x in loaded.values())
    tn.save(tmp_path / "ours.safetensors", loaded)
    assert peer.save(peer.load_file(tmp_path / "ours.safetensors")) == peer.save(tensors)


def test_mapping_allocates_nothing_and_a_write_stays_out_of_the_file(tmp_path):
    path = tmp_path / "a.safetensors"
    peer.save_file({"x": torch.ones(1 << 18), "y": torch.ones(3, dtype=torch.float16)}, path)
    before = path.read_bytes()
    tn.reset_stats()
    live = tn.stats().live_bytes
    first, second = tn.load(path, mmap=True), tn.load(path, mmap=True)
    assert tn.stats().peak_bytes == live
    first["x"] += 1
    first["y"].numpy()[:] = 7
    assert tn.sum(first["x"]).item() == 2 << 18 and first["y"].tolist() == [7, 7, 7]
    assert tn.sum(second["x"]).item() == 1 << 18
    del first
    assert path.read_bytes() == before


def test_mapped_tensors_outlive_their_file(tmp_path):
    path = tmp_path / "a.safetensors"
    tn.save(path, {"x": tn.arange(100_000), "y": tn.ones(2)})
    x = tn.load(path, mmap=True)["x"]
    tn.save(path, {"x": x[::-1]})
    backwards = tn.load(path, mmap=True)["x"]
    tn.save(path, {})
    path.unlink()
    assert np.array_equal(x, np.arange(100_000)) and np.array_equal(backwards[::-1], x)


@pytest.mark.parametrize("name", ["a.safetensors", INDEX])
def test_loaded_tensors_keep_their_values_when_the_file_is_rewritten_in_place(tmp_path, name):
    tn.save(tmp_path / name, {"x": tn.ones(5000)})
    x = tn.load(tmp_path / name)["x"]
    (file,) = tmp_path.glob("*.safetensors")
    for data in (peer.save({"x": torch.zeros(5000)}), b""):
        file.write_bytes(data)
        assert tn.sum(x).item() == 5000


@pytest.mark.unsanitized("too slow under a sanitizer")
def test_more_files_can_be_kept_than_the_system_can_map(tmp_path):
    tn.save(tmp_path / "a.safetensors", {"x": tn.ones(4)})
    code = """
import sys, tenfuse as tn
for options in ({}, {"mmap": True}):
    kept = [tn.load(sys.argv[1], **options) for _ in range(70_000)]
    print(tn.sum(kept[0]["x"] + kept[-1]["x"] + tn.zeros((1 << 18, 1))).item())
"""
    printed = run(sys.executable, "-c", code, tmp_path / "a.safetensors")
    assert list(map(float, printed.split())) == [8 << 18] * 2


def test_a_write_to_one_loaded_tensor_leaves_anothers_graph_valid(tmp_path):
    tn.save(tmp_path / "a.safetensors", layers(1, 2))
    weight, other = tn.load(tmp_path / "a.safetensors", mmap=True).values()
    loss = tn.sum(weight.requires_grad_() * weight)
    other += 1
    loss.backward()
    assert weight.grad.tolist() == [2] * 4


@pytest.mark.parametrize("length", [0x280, 0x7B, 0x213C, 0x7028, 0x81])
def test_a_header_length_may_look_like_another_format_or_misalign_the_data(tmp_path, length):
    header = b'{"x":{"dtype":"F64","shape":[2],"data_offsets":[0,16]}}'.ljust(length)
    (tmp_path / "blob").write_bytes(struct.pack(f"<Q{length}s2d", length, header, 1.5, -2))
    assert (tn.load(tmp_path / "blob", mmap=True)["x"] * 2).tolist() == [3, -4]


def test_integers_that_tensors_lack_are_widened(tmp_path):
    path = tmp_path / "a.safetensors"
    peer.save_file({"ids": torch.tensor([-3, 32767], dtype=torch.int16)}, path)
    assert as_lists(tn.load(path)) == {"ids": [-3, 32767]}
    with pytest.raises(tn.FormatError, match=r'a.safetensors: tensor "ids": .*int16.*widen'):
        tn.load(path, widen=False)


@pytest.mark.parametrize(("dtype", "count"), [("F8_E8M0", 8), ("F4", 16), ("C64", 1)])
def test_a_tensor_of_another_dtype_is_named_and_the_rest_loads(tmp_path, dtype, count):
    entries = {
        "__metadata__": {"a": "b"},
        "other": {"dtype": dtype, "shape": [count], "data_offsets": [0, 8]},
        "x": {"dtype": "F32", "shape": [1], "data_offsets": [8, 12]},
    }
    header, path = json.dumps(entries).encode(), tmp_path / "a.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(8) + struct.pack("<f", 1.5))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"other": path.name, "x": path.name}}))
    assert tn.load_metadata(path) == {"a": "b"}
    for name in (path, tmp_path / INDEX):
        with pytest.warns(UserWarning, match=f'{name.name}: left out "other": .*"{dtype}"'):
            assert as_lists(tn.load(name)) == {"x": [1.5]}


def test_an_index_may_be_named_in_upper_case_and_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tn.save(f"~/{INDEX.upper()}", layers(1), {"a": "b"}, max_shard_bytes=32)
    assert json.loads((tmp_path / INDEX.upper()).read_text())["metadata"]["total_size"] == 80
    assert as_lists(tn.load(f"~/{INDEX.upper()}")) == as_lists(layers(1))
    assert tn.load_metadata(f"~/{INDEX.upper()}") == {"a": "b"}


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.npy", "a.bin"])
def test_pickles_are_named_and_never_run(tmp_path, name):
    state = {"w": Trap(tmp_path / "ran")}
    files = [pickle.dumps(state, protocol) for protocol in range(6)]
    for is_zip in (True, False):
        torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        files.append(file.getvalue())
    np.save(file := io.BytesIO(), np.array([state]))
    for data in [*files, file.getvalue()]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(tn.FormatError, match=f"{name}: it .* pickle"):
            tn.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"tjgg\3\0\0\0\0\0", "GGML"),
        (b'{"n_layer": 12}', "no weight_map"),
    ],
)
def test_what_is_mistaken_for_weights_is_named(tmp_path, data, cause):
    (tmp_path / "a.safetensors").write_bytes(data)
    with pytest.raises(tn.FormatError, match=f"a.safetensors: .*{cause}"):
        tn.load(tmp_path / "a.safetensors")


def test_shards_are_written_as_hugging_face_reads_them(tmp_path, device):
    tensors = {name: x.to(device) for name, x in {**layers(1), "large": tn.ones(100)}.items()}
    tn.save(tmp_path / INDEX, tensors, {"format": "pt"}, max_shard_bytes=32)
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"] == {"format": "pt", "total_size": 480}
    shards = [f"model-0000{i}-of-00004.safetensors" for i in (1, 2, 3, 4)]
    assert sorted(os.listdir(tmp_path)) == [*shards, INDEX]
    read = {
        name: peer.load_file(tmp_path / file)[name] for name, file in index["weight_map"].items()
    }
    loaded = tn.load(tmp_path / INDEX, device)
    assert as_lists(read) == as_lists(loaded) == as_lists(tensors)
    assert all(x.device.type == device for x in loaded.values())
    assert tn.load_metadata(tmp_path / INDEX) == {"format": "pt"}


def test_shards_load_from_a_cache_folder_of_links(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    tensors = {f"w{i}": torch.randn(8) for i in range(5)}
    snapshot, blobs = tmp_path / "snapshots" / "main", tmp_path / "blobs"
    snapshot.mkdir(parents=True), blobs.mkdir()
    hub.save_torch_state_dict(tensors, snapshot, max_shard_size=64)
    for i, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(i))
        file.symlink_to(f"../../blobs/{i}")
    assert as_lists(tn.load(snapshot / INDEX)) == as_lists(tensors)
    with pytest.raises(tn.InvalidArgument, match="it is a link"):
        tn.save(snapshot / INDEX, layers(0))


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    outside, folder = tmp_path / "outside.safetensors", tmp_path / "model"
    tn.save(outside, {"x": tn.ones(1)})
    folder.mkdir()
    (folder / "up").symlink_to(tmp_path)
    ways = [f"{way}{outside.name}" for way in ("../", "up/", "./../", "..\\", f"{tmp_path}/")]
    for shard in [*ways, "..", "", "a\0b"]:
        (folder / INDEX).write_text(json.dumps({"weight_map": {"x": shard}}))
        with pytest.raises(tn.FormatError, match=f"{INDEX}: .*outside the index's folder"):
            tn.load(folder / INDEX)
        tn.save(folder / INDEX, layers(0))
        assert outside.exists()


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ('{"x": "gone"}', 'shard "gone": it is missing'),
        ('{"y": "good"}', 'shard "good": it lacks "y"'),
        ('{"x": "cut"}', 'shard "cut": .*truncated'),
        (f'{{"x": "{INDEX}"}}', "no safetensors file"),
        ('{"x": "good", "x": "cut"}', '"x" twice'),
        ('{"x": 3}', 'no file name for "x"'),
        ('{"x": ', "not valid JSON"),
    ],
)
def test_a_damaged_set_of_shards_names_the_cause(tmp_path, weights, cause):
    tn.save(tmp_path / "good", {"x": tn.ones(4)})
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:-1])
    (tmp_path / INDEX).write_text(f'{{"weight_map": {weights}}}')
    with pytest.raises(tn.FormatError, match=f"{INDEX}: .*{cause}"):
        tn.load(tmp_path / INDEX)


def test_saving_shards_again_removes_the_old_ones_and_nothing_else(tmp_path):
    others = {"model-00001-of-00002.bin", "model-2-00001-of-00001.safetensors", "model.safetensors"}
    for name in others:
        (tmp_path / name).touch()
    tn.save(tmp_path / INDEX, layers(1), max_shard_bytes=16)
    for shard_bytes in (16, 40, 1000):
        tn.save(tmp_path / INDEX, tn.load(tmp_path / INDEX), max_shard_bytes=shard_bytes)
        listed = json.loads((tmp_path / INDEX).read_text())["weight_map"].values()
        assert set(os.listdir(tmp_path)) == {INDEX, *listed, *others}
    assert as_lists(tn.load(tmp_path / INDEX)) == as_lists(layers(1))


@pytest.mark.parametrize("name", [INDEX, "a.safetensors"])
def test_a_reader_sees_one_whole_save_among_several_writers(tmp_path, name):
    options = {"max_shard_bytes": 32} if name == INDEX else {}

    def write(value, times=10):
        for _ in range(times):
            tn.save(tmp_path / name, layers(value), **options)

    write(0, 1)
    writers = [threading.Thread(target=write, args=(value,)) for value in (1, 2)]
    wholes = [as_lists(layers(value)) for value in range(3)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert as_lists(tn.load(tmp_path / name)) in wholes
    assert as_lists(tn.load(tmp_path / name)) in wholes[1:]


def test_an_option_that_the_format_lacks_is_refused(tmp_path):
    for name, options, cause in [
        ("a.safetensors", {"compress": True}, "only an .npz"),
        ("a.safetensors", {"max_shard_bytes": 5}, "safetensors.index.json"),
        ("a.npz", {"metadata": {"a": "b"}}, "no metadata"),
        ("a.npy", {}, "one tensor, not 5"),
        ("a.index.json", {}, INDEX),
        (INDEX, {"max_shard_bytes": 0}, "positive"),
    ]:
        with pytest.raises(tn.InvalidArgument, match=f"{name}: .*{cause}"):
            tn.save(tmp_path / name, layers(0), **options)
    with pytest.raises(tn.InvalidArgument, match="pass a dict"):
        tn.save(tmp_path / "a.safetensors", tn.ones(1))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["best.safetensors.index.json", "backup"])
@pytest.mark.parametrize("keep", [os.rename, os.link])
def test_a_save_spares_the_shards_of_another_index(tmp_path, keep, name):
    path = tmp_path / "model.safetensors.index.json"
    (tmp_path / "config.json").write_text("{}")
    tn.save(path, {"w": tn.ones(2)})
    keep(path, tmp_path / name)
    for _ in range(3):
        tn.save(path, {"w": tn.zeros(2)})
        assert tn.load(tmp_path / name)["w"].tolist() == [1, 1]
        assert tn.load(path)["w"].tolist() == [0, 0]
    (tmp_path / name).unlink()
    tn.save(path, {"w": tn.zeros(2)})
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
