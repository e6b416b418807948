"""A fixed share of the tests marked `parallel`, again under MPI.

`./run mpirun -n 3 python -m pytest -m parallel` runs them all, which takes too long for CI.
"""

from pathlib import Path

import pytest

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
TESTS = Path(__file__).parent


# Three ranks on two cores wait for each other's time slices, which makes them many times slower.
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("ranks", "share"), [(2, (0, 6)), (3, (1, 36))])
def test_parallel_tests_pass_on_several_ranks(start_python, ranks, share):
    chosen = "-m", "parallel", "--share", *share
    job = start_python(ranks, *PYTEST, *chosen, cwd=TESTS.parent, MPIEXEC_TIMEOUT="580")
    output = "".join(job.communicate())
    assert job.returncode == 0, output


def test_failure_on_one_rank_ends_the_job_and_is_shown(start_python, tmp_path):
    (tmp_path / "conftest.py").write_text((TESTS / "conftest.py").read_text())
    (tmp_path / "test_lopsided.py").write_text(
        "from mpi4py import MPI\n"
        "def test_lopsided():\n"
        "    assert MPI.COMM_WORLD.rank == 0\n"
        "    MPI.COMM_WORLD.barrier()\n"
    )
    job = start_python(2, *PYTEST, cwd=tmp_path)
    assert "FAILED on rank 1 of 2" in job.communicate()[1]
    assert job.returncode != 0
