"""The tenfuse command, run as a user would."""

import gzip
import json
import os
import pty
import resource
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from command import (
    COMMAND,
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    examples,
    idx,
    refusal,
    report,
    run,
    train,
)


@pytest.fixture(scope="module")
def devices():
    return {entry["device"]: entry for entry in report("doctor")["devices"]}


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_training_learns_and_eval_repeats_its_accuracy(data, model, devices, device, dtype):
    if not devices[device]["available"]:
        pytest.skip(devices[device]["detail"])
    trained = report(*train(data, model, device), "--dtype", dtype)
    assert trained["device"] == device
    assert trained["test_accuracy"] > 0.95
    assert trained["images_per_second"] > 0
    assert trained["cpu_fallbacks"] == 0
    assert trained["epochs"][-1]["loss"] < trained["epochs"][0]["loss"]
    evaluated = report("eval", "--data", data, "--model", model, "--device", device)
    assert evaluated["test_accuracy"] == trained["test_accuracy"]
    masters = "float64" if dtype == "float64" else "float32"
    assert {weight.dtype.name for weight in load_file(model).values()} == {masters}


def test_numpy_gets_the_reported_accuracy_from_the_file(data, model):
    options = ("--hidden", 24, "--activation", "relu")
    trained = report(*train(data, model, epochs=2), *options)
    weights = load_file(model)
    images, labels = examples(300, seed=2)
    x = images.reshape(300, -1) / 255
    hidden = np.maximum(x @ weights["0.weight"].T + weights["0.bias"], 0)
    guesses = (hidden @ weights["2.weight"].T + weights["2.bias"]).argmax(1)
    assert 0.15 < trained["test_accuracy"] < 1
    assert trained["test_accuracy"] == (guesses == labels).mean()


def test_one_seed_gives_one_file_for_any_thread_count_and_compression(data, model):
    def file_of(seed, threads):
        arguments = (*train(data, model, epochs=1), "--seed", seed)
        report(*arguments, environment={"TENFUSE_NUM_THREADS": str(threads)})
        return model.read_bytes()

    first = file_of(7, threads=1)
    assert file_of(8, threads=1) != first
    assert file_of(7, threads=2) == first
    for path in list(data.iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert file_of(7, threads=3) == first


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(data, model):
    arguments = train(data, model, epochs=1)
    piped = run(*arguments)
    assert piped.stderr == ""
    assert all(word in piped.stdout for word in ("loss", "test accuracy", "images/s"))
    screen, terminal = pty.openpty()
    subprocess.run(
        [COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=terminal, check=True
    )
    assert b"epoch 1/1 [===" in os.read(screen, 4096)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (TEST_LABELS, None, "is missing"),
        (TRAIN_IMAGES, lambda old: old[:-1], "truncated"),
        (TRAIN_IMAGES, lambda old: gzip.compress(old)[:5000], "truncated"),
        (TRAIN_IMAGES, lambda old: b"", "truncated"),
        (TRAIN_IMAGES, lambda old: b"<html>Not found</html>", "not an IDX file"),
        (TRAIN_IMAGES, lambda old: idx(np.zeros(1000)), "images are [count, rows, columns]"),
        (TRAIN_LABELS, lambda old: idx(np.zeros((1000, 12, 12))), "labels are [count]"),
        (TRAIN_LABELS, lambda old: idx(np.zeros(300)), "300 labels for the 1000 images"),
        (TRAIN_LABELS, lambda old: old[:-1] + bytes([200]), "the label 200"),
        (TEST_LABELS, lambda old: old[:-1] + bytes([10]), "the label 10"),
        (TRAIN_IMAGES, lambda old: old[:2] + b"\x09" + old[3:], "not unsigned bytes"),
        (TEST_IMAGES, lambda old: idx(np.zeros((300, 5, 5))), "25 pixels"),
    ],
)
def test_a_bad_data_file_is_named_before_training(data, model, name, damage, cause):
    path = data / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    model.write_bytes(b"an older model")
    line = refusal(*train(data, model))
    assert name in line
    assert cause in line
    assert model.read_bytes() == b"an older model"


@pytest.mark.parametrize("out", ["no/such/folder/model.safetensors", "data"])
def test_an_unwritable_out_is_refused_before_training(data, tmp_path, out):
    assert f"cannot write {tmp_path / out}" in refusal(*train(data, tmp_path / out))


@pytest.mark.parametrize("out", ["m.npz", "m.npy", "M.NPZ"])
def test_an_out_that_cannot_hold_the_model_is_refused_before_training(data, tmp_path, out):
    assert "use .safetensors" in refusal(*train(data, tmp_path / out))


def test_a_path_may_start_at_the_home_folder(data, model):
    report(*train("~/data", "~/model.safetensors", epochs=2), environment={"HOME": data.parent})
    assert set(data.parent.iterdir()) == {data, model}


def test_a_failed_save_leaves_the_old_model_and_no_litter(data, model):
    model.write_bytes(b"an older model")
    result = run(
        *train(data, model, epochs=1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert result.returncode == 1
    assert "cannot write" in result.stderr
    assert model.read_bytes() == b"an older model"
    assert set(model.parent.iterdir()) == {data, model}


def test_a_diverging_run_stops_and_saves_nothing(data, model):
    result = run(*train(data, model), "--lr", "1e30")
    assert result.returncode == 1
    assert "the loss is not finite" in result.stderr
    assert not model.exists()


def test_a_run_that_diverges_in_its_last_step_keeps_the_old_model(data, model):
    model.write_bytes(b"an older model")
    result = run(*train(data, model, epochs=1), "--batch-size", 1000, "--lr", "1e39")
    assert result.returncode == 1
    assert "a weight is not finite" in result.stderr
    assert model.read_bytes() == b"an older model"


@pytest.mark.parametrize("name", [TRAIN_IMAGES, TEST_LABELS])
def test_out_may_not_be_a_data_file(data, name):
    assert "one of the data files" in refusal(*train(data, data / name))


def test_numbers_with_leading_zeros_are_decimal(data, model):
    def file_of(epochs, hidden, batch_size, seed):
        options = ("--hidden", hidden, "--batch-size", batch_size, "--seed", seed)
        report(*train(data, model, epochs=epochs), *options)
        return model.read_bytes()

    assert file_of("08", "010, 09", "0500", "010") == file_of(8, "10,9", 500, 10)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--dtype", "int8", "bfloat16"),
        ("--activation", "swish", "silu"),
        ("--hidden", "8,0", "--hidden"),
        ("--batch-size", "0", "--batch-size"),
        ("--lr", "2,5e-4", "written like"),
        ("--lr", "1_0", "written like"),
        ("--lr", "inf", "above 0"),
        ("--seed", "-1", "--seed"),
        ("--seed", "", "whole number"),
        ("--epochs", "1.5", "whole number"),
        ("--device", "tpu", "cuda"),
        ("--device", "cuda:99", "cuda"),
    ],
)
def test_a_bad_option_gets_one_line(data, model, option, value, cause):
    assert cause in refusal("train", "--data", data, "--out", model, option, value)


def test_json_holds_the_error_too(tmp_path, model):
    result = run(*train(tmp_path / "nowhere", model), "--json")
    assert result.returncode == 1
    assert "is not a folder" in json.loads(result.stdout)["error"]


def test_eval_names_a_file_that_is_not_its_model(data, model):
    arguments = ("eval", "--data", data, "--model", model, "--device", "cpu")
    assert "cannot open" in refusal(*arguments)
    model.write_bytes(b"junk" * 10)
    assert str(model) in refusal(*arguments)
    save_file({"embedding": np.zeros(3, np.float32)}, model)
    assert "not a model from" in refusal(*arguments)


def test_doctor_tests_each_device_or_says_why_it_is_missing(devices):
    assert devices["cpu"]["status"] == "ok"
    for name in ("cuda:0", "webgpu:0"):
        assert devices[name]["status"] == ("ok" if devices[name]["available"] else "missing")
        assert devices[name]["detail"]
    environment = {"TENFUSE_CPU_ISA": "scalar", "TENFUSE_NUM_THREADS": "3"}
    found = report("doctor", environment=environment)
    assert (found["cpu_target"], found["threads"]) == ("scalar", 3)
    assert found["version"] == run("--version").stdout.strip()


def test_bench_reports_each_shape_beside_the_limit():
    found = report("bench", "--device", "cpu", "--shapes", "33x20x17")
    (row,) = found["results"]
    assert row["shape"] == "33x20x17"
    assert row["fused_gflops"] == pytest.approx(2 * 33 * 20 * 17 / row["fused_ms"] / 1e6)
    assert row["share_of_peak"] == pytest.approx(row["fused_gflops"] / found["peak_gflops"])
    assert "MxNxK" in refusal("bench", "--shapes", "33x20")


def test_explain_gives_the_choice_and_a_reason():
    found = report("explain", "512x256x128", "--device", "cpu", "--epilogue", "BiasRelu")
    assert (found["layout"], found["epilogue"], found["arch"]) == ("Rcr", "BiasRelu", None)
    assert found["reason"]
    assert "cannot serve" in refusal("explain", "8x8x8", "--device", "cpu", "--arch", "sm90a")


@pytest.mark.parametrize("command", ["doctor", "train", "eval", "bench", "explain"])
def test_each_command_has_help(command):
    result = run(command, "--help")
    assert result.returncode == 0
    assert "--json" in result.stdout


@pytest.mark.skipif(
    "TENFUSE_TEST_DATA" not in os.environ, reason="`make test-full` trains on Fashion-MNIST"
)
def test_the_demo_reaches_88_percent(model):
    found = report("train", "--data", os.environ["TENFUSE_TEST_DATA"], "--out", model)
    assert found["test_accuracy"] >= 0.88
