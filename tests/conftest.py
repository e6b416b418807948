"""What every test may use, on one rank or on several."""

import gc
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
CHECKOUT = Path(__file__).resolve().parents[1]
# After this many seconds MPICH ends the ranks itself; killing mpirun could leave them spinning.
JOB_VARIABLES = {"MPIEXEC_TIMEOUT": "280", "PYTHONPATH": str(CHECKOUT)}


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, metavar=("K", "N"), help="part K of N of tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "parallel: test_ranks.py runs it again on 2 and 3 ranks")
    config.addinivalue_line("markers", "job: it starts processes of its own, and needs all cores")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--share"):
        items[:] = [x for x in items if zlib.crc32(x.nodeid.encode()) % share[1] == share[0]]
    for item in items:
        if "start_python" in item.fixturenames:
            item.add_marker(pytest.mark.job)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    end_job_on_failure(report, collector.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    end_job_on_failure(report, item.config)
    return report


def end_job_on_failure(report, config):
    """A rank that fails alone would leave the others waiting in a collective call."""
    if report.failed and WORLD.size > 1:
        with config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            heading = f"FAILED on rank {WORLD.rank} of {WORLD.size}: {report.nodeid}"
            os.write(2, f"\n{heading}\n{report.longreprtext}\n".encode())
            # On an abort, mpirun drops the output that it has not yet collected.
            time.sleep(1)
            WORLD.Abort(1)


@pytest.fixture(scope="module", autouse=True)
def freeing_communicators():
    """MPICH has 2,048, and meshes and Functions in cycles hold theirs until a full collection."""
    yield
    if WORLD.size > 1:
        gc.collect()


@pytest.fixture
def shared_tmp_path(tmp_path_factory):
    """An empty folder, the same on all ranks."""
    return WORLD.bcast(tmp_path_factory.mktemp("shared") if WORLD.rank == 0 else None)


@pytest.fixture
def folder(shared_tmp_path, monkeypatch):
    """Such a folder, as the current one."""
    monkeypatch.chdir(shared_tmp_path)
    return shared_tmp_path


@pytest.fixture(scope="session")
def shared_data():
    """The folder beside the checkout that holds data/ and reference/."""
    folder = CHECKOUT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip(f"the public data and reference values are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def start_python():
    """Start `python ARGUMENTS` as a job of its own on some ranks, with its output piped."""

    def start(ranks, *arguments, cwd=None, **variables):
        launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
        return subprocess.Popen(
            [*launcher, sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | JOB_VARIABLES | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start
