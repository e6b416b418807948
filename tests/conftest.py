"""What every test may use, on one rank or on several."""

import os
from pathlib import Path

import pytest
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def pytest_configure(config):
    config.addinivalue_line("markers", "parallel: test_ranks.py runs it again on 2 and 3 ranks")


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
            WORLD.Abort(1)


@pytest.fixture
def shared_tmp_path(tmp_path_factory):
    """An empty folder, the same on all ranks."""
    return WORLD.bcast(tmp_path_factory.mktemp("shared") if WORLD.rank == 0 else None)


@pytest.fixture(scope="session")
def shared_data():
    """The folder beside the checkout that holds data/ and reference/."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip(f"the public data and reference values are not in {folder}")
    return folder
