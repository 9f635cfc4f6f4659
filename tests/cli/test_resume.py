"""`tenfuse train` that is stopped, killed or overflows, and goes on."""

import fcntl
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from command import COMMAND, TRAIN_IMAGES, refusal, report, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets the size of a pipe")


@pytest.fixture
def checkpoint(model):
    return model.with_name("model.checkpoint.safetensors")


def options(data, model, dtype="float32"):
    return (*train(data, model, epochs=10), "--hidden", 16, "--batch-size", 7, "--dtype", dtype)


def stop(arguments, checkpoint, how):
    """Signals a run once it has written a checkpoint, and gives its exit status and its errors."""
    # Its output has room for a few epochs only, so it cannot finish first.
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096) - 400))
    command = [COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=writer, stderr=subprocess.PIPE, text=True) as process:
        os.close(writer)
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(how)
        with open(reader, "rb") as output:
            output.read()
        return process.wait(), process.stderr.read()


@pytest.mark.parametrize(
    ("how", "dtype"),
    [(signal.SIGINT, "float32"), (signal.SIGTERM, "float16"), (signal.SIGKILL, "bfloat16")],
)
def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(data, model, checkpoint, how, dtype):
    arguments = options(data, model, dtype)
    unbroken = report(*arguments)
    expected = model.read_bytes()
    assert not checkpoint.exists()
    model.unlink()

    status, errors = stop(arguments, checkpoint, how)
    assert status == (-how if how == signal.SIGKILL else 128 + how)
    assert how == signal.SIGKILL or "--resume" in errors
    assert not model.exists()
    assert report("eval", "--data", data, "--model", checkpoint)["test_accuracy"] > 0.15

    resumed = report(*arguments, "--resume")
    assert model.read_bytes() == expected and not checkpoint.exists()
    for key in ("loss", "test_accuracy"):
        assert [each[key] for each in resumed["epochs"]] == [
            each[key] for each in unbroken["epochs"]
        ]


def test_resume_refuses_what_is_not_its_own_run(data, model, checkpoint):
    arguments = options(data, model)
    assert f"there is no {checkpoint}" in refusal(*arguments, "--resume")
    stop(arguments, checkpoint, signal.SIGINT)
    saved = checkpoint.read_bytes()
    line = refusal(*arguments)
    assert str(checkpoint) in line and "--resume" in line and "start over" in line
    line = refusal(*arguments, "--resume", "--lr", 0.01, "--seed", 3)
    assert "--lr 0.002 (now 0.01), and --seed 0 (now 3)" in line
    pixels = (data / TRAIN_IMAGES).read_bytes()
    (data / TRAIN_IMAGES).write_bytes(pixels[:-1] + bytes([pixels[-1] ^ 1]))
    assert "--data of checksum" in refusal(*arguments, "--resume")
    (data / TRAIN_IMAGES).write_bytes(pixels)
    assert checkpoint.read_bytes() == saved and not model.exists()

    tensors = {key: value.copy() for key, value in load_file(checkpoint).items()}
    with safe_open(checkpoint, "np") as file:
        metadata = file.metadata()
    for damage, cause in [
        ({"training.steps": np.array(10**9)}, "count of steps"),
        ({"training.state.0.exp_avg": np.zeros(3, np.float32)}, "state.0.exp_avg"),
    ]:
        save_file(tensors | damage, checkpoint, metadata)
        assert cause in refusal(*arguments, "--resume")
    checkpoint.write_bytes(saved[:-1])
    assert str(checkpoint) in refusal(*arguments, "--resume")


def test_float16_skips_a_step_that_overflows_and_goes_on(data, model):
    options = ("--dtype", "float16", "--activation", "none", "--batch-size", 1, "--lr", 0.3)
    trained = report(*train(data, model, epochs=2), *options, "--hidden", 32)
    assert 0 < trained["skipped_steps"] < 50
    assert trained["test_accuracy"] > 0.9
