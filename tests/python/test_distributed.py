"""Several processes: `tenfuse.distributed` under mpirun, and `tenfuse.torch` under torchrun."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import tenfuse as tn
from launchers import mpirun

pytestmark = pytest.mark.unsanitized("the launchers would inherit the sanitizer")
PROGRAMS = Path(__file__).parent / "ranks"


def test_a_lone_process_is_rank_0_of_1():
    assert (tn.distributed.get_rank(), tn.distributed.get_world_size()) == (0, 1)
    x = tn.asarray([1.0, 2.0], requires_grad=True)
    tn.distributed.all_reduce(x)
    assert x.tolist() == [1, 2]
    with pytest.raises(tn.InvalidArgument, match="ranks are 0 to 0"):
        tn.distributed.broadcast(x, src=1)
    with pytest.raises(tn.InvalidArgument, match="detach"):
        tn.distributed.all_reduce(x * 2)
    with pytest.raises(TypeError, match="ndarray"):
        tn.distributed.all_reduce(x.numpy())


def test_collectives_of_three_ranks(device):
    done = mpirun(3, sys.executable, PROGRAMS / "collectives.py", device)
    assert (done.returncode, done.stdout.count("passed")) == (0, 3), done.stderr


def test_a_rank_that_ends_early_fails_the_job_instead_of_hanging_it():
    code = "from tenfuse import distributed as d; d.get_rank() == 0 and d.barrier()"
    assert mpirun(2, sys.executable, "-c", code).returncode != 0


@pytest.mark.parametrize(
    ("variables", "is_alone"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1", "SLURM_PTY_PORT": "1"}, False),
    ],
    ids=["srun", "batch script", "one task", "shell", "beside a shell"],
)
def test_no_task_of_several_under_srun_runs_alone(variables, is_alone):
    code = "import tenfuse as tn; print(tn.distributed.get_world_size())"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | variables
    )
    assert done.stdout == ("1\n" if is_alone else "")
    assert is_alone or "BackendUnavailable: distributed: srun has started 4 tasks" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="sets LD_LIBRARY_PATH")
def test_without_the_plugin_the_library_loads_but_no_rank_runs_alone(tmp_path):
    maps = Path("/proc/self/maps").read_text().split()
    library = next(Path(word) for word in maps if "/libtenfuse.so" in word)
    assert not any("libmpi" in word for word in maps)
    # A copy has no plug-in beside it.
    copy = shutil.copy(library, tmp_path)
    shutil.copytree(
        library.parent / "tenfuse", tmp_path / "tenfuse", ignore=lambda *_: ["libtenfuse_mpi.so"]
    )
    code = f"""
import ctypes; ctypes.CDLL({copy!r})
import tenfuse as tn
print(tn.distributed.is_available(), tn.ones(3).sum().item())
tn.distributed.get_rank()
"""
    launched = os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=launched
    )
    assert done.stdout == "False 3.0\n"
    assert "BackendUnavailable" in done.stderr and "one of 2 ranks" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_fused_models_under_ddp_and_fsdp2():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", PROGRAMS / "ddp.py"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=600,
    )
    assert (done.returncode, done.stdout.count("passed")) == (0, 2), done.stderr
