"""The tests marked `parallel`, again under MPI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SECONDS_ALLOWED = 280


def pytest_on_ranks(ranks, *arguments):
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    return subprocess.run(
        ["mpirun", "-n", str(ranks), *pytest_command, *arguments],
        cwd=Path(__file__).parents[1],
        # MPICH then ends the ranks itself; killing mpirun could leave them spinning.
        env=os.environ | {"MPIEXEC_TIMEOUT": str(SECONDS_ALLOWED)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("ranks", [2, 3])
def test_parallel_tests_pass_on_several_ranks(ranks):
    run = pytest_on_ranks(ranks, "-m", "parallel")
    assert run.returncode == 0, run.stdout


def test_failure_on_one_rank_ends_the_job_and_is_shown(tmp_path):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    (tmp_path / "test_lopsided.py").write_text(
        "from mpi4py import MPI\n"
        "def test_lopsided():\n"
        "    assert MPI.COMM_WORLD.rank == 0\n"
        "    MPI.COMM_WORLD.barrier()\n"
    )
    run = pytest_on_ranks(2, str(tmp_path))
    assert run.returncode != 0
    assert "FAILED on rank 1 of 2" in run.stdout
