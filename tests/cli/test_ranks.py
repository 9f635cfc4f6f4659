"""`tenfuse train` under mpirun."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from command import COMMAND, report, train
from launchers import finish, mpi_job, mpirun

pytestmark = pytest.mark.skipif(
    "TENFUSE_TEST_SANITIZED" in os.environ, reason="MPI is not built with the sanitizer"
)


def test_two_ranks_follow_one_process_with_the_same_global_batch(data, model, tmp_path):
    # The shares are unequal, and the last batch of one image leaves a rank with none.
    options = ("--hidden", 32, "--batch-size", 111, "--dtype", "float64")
    alone = report(*train(data, model), *options)
    shared, unused = tmp_path / "shared.safetensors", tmp_path / "unused.safetensors"
    first, second = ((COMMAND, *train(data, out), *options, "--json") for out in (shared, unused))
    done = mpirun(1, *first, ":", "-n", 1, *second)
    assert done.returncode == 0, done.stderr
    together = json.loads(done.stdout)
    assert together["ranks"] == 2 and done.stderr.count("epoch 1/4") == 1
    losses = [[epoch["loss"] for epoch in run["epochs"]] for run in (together, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    for key, weight in load_file(model).items():
        np.testing.assert_allclose(load_file(shared)[key], weight, atol=1e-11)
    assert set(tmp_path.iterdir()) == {data, model, shared}


def test_ranks_with_different_options_are_refused(data, model):
    command = (COMMAND, *train(data, model))
    done = mpirun(1, *command, ":", "-n", 1, *command, "--seed", 1)
    assert done.returncode != 0 and "different options" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_ending_one_rank_ends_the_job_and_the_checkpoint_loads(data, model, how):
    with mpi_job(2, COMMAND, *train(data, model, epochs=10**6), "--hidden", 32) as job:
        if not any(line.startswith("epoch 3/") for line in job.stdout):
            pytest.fail(finish(job).stderr)
        tasks = Path(f"/proc/{job.pid}/task").glob("*/children")
        os.kill(max(int(rank) for task in tasks for rank in task.read_text().split()), how)
        done = finish(job)
    assert done.returncode == 128 + how and not model.exists()
    assert how == signal.SIGKILL or "--resume" in done.stderr
    checkpoint = model.with_name("model.checkpoint.safetensors")
    assert report("eval", "--data", data, "--model", checkpoint)["images"] == 300
    assert load_file(checkpoint)["training.steps"] >= 3 * 8
