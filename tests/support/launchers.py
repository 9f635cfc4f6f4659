"""Starts ranks on this machine. They talk over the loopback interface alone."""

import contextlib
import os
import shutil
import subprocess

import pytest

# Open MPI's settings. Ranks may outnumber the cores, and CI runs as root.
SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "TENFUSE_NUM_THREADS": "1",
}


@contextlib.contextmanager
def mpi_job(ranks, *command):
    """The running mpirun, with its output piped. Nothing of it outlives the block."""
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI: install libopenmpi-dev and openmpi-bin, and build again")
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", ranks]
    with subprocess.Popen(
        list(map(str, [*launcher, *command])),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | SETTINGS,
    ) as job:
        try:
            yield job
        finally:
            job.terminate()


def finish(job):
    """A hang fails the test."""
    out, errors = job.communicate(timeout=180)
    if "built without MPI" in errors:
        pytest.skip("tenfuse was built without MPI")
    return subprocess.CompletedProcess(job.args, job.returncode, out, errors)


def mpirun(ranks, *command):
    with mpi_job(ranks, *command) as job:
        return finish(job)
