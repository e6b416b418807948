"""Users' machines: launchers, containers, compilers, caches and jobs that share a folder."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from conftest import CHECKOUT
from problem_files import SOLVE, solved, write_problem

from bayes_fem import InputError
from bayes_fem.app.cli import main
from bayes_fem.io.results import load_results, writing_results
from bayes_fem.io.results_folder.locking import locked

pytestmark = pytest.mark.usefixtures("folder")

COMPILE = """
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from bayes_fem.form_cache import exclusive_form_cache
line = mesh.create_unit_interval(MPI.COMM_WORLD, 2)
with exclusive_form_cache(line.comm):
    print(fem.assemble_scalar(fem.form(3 * ufl.dx(line))))
"""


@pytest.mark.parametrize("lock", [".out.bayes-fem-lock", "out/.bayes-fem-lock"])
def test_a_second_job_with_the_same_folder_is_refused_and_deletes_nothing(
    folder, capsys, monkeypatch, lock
):
    monkeypatch.setattr("bayes_fem.io.results_folder.locking._SECONDS_TO_WAIT", 0.1)
    earlier = solved(folder)
    unfinished = folder / "out" / ".out.bayes-fem-partial-0"
    unfinished.mkdir()
    with (folder / lock).open("w") as other_job:
        fcntl.flock(other_job, fcntl.LOCK_EX)
        assert main(SOLVE) == 2
        assert "another job is writing its results" in capsys.readouterr().err
        fields = {"mean": load_results("out").fields["mean"]}
        with pytest.raises(InputError, match="another job"), writing_results("out", fields, {}):
            pass
    assert unfinished.is_dir()
    assert load_results("out").summary == earlier
    # What a killed job left behind stops nobody.
    solved(folder)
    assert not list(folder.rglob(".*"))


def test_a_job_waits_for_one_that_is_just_ending(folder):
    ending = (folder / ".out.bayes-fem-lock").open("w")
    fcntl.flock(ending, fcntl.LOCK_EX)
    threading.Timer(0.2, ending.close).start()
    with locked(folder / "out"):
        assert ending.closed


def test_a_job_holds_its_folder_from_the_start(folder, monkeypatch):
    def read_problem_file(*arguments):
        with (folder / "a/b/.out.bayes-fem-lock").open("w") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        raise InputError("it was held")

    monkeypatch.setattr("bayes_fem.app.commands.solve.read_problem_file", read_problem_file)
    assert main(["solve", "p.toml", "--out", "a/b/out"]) == 2
    assert not list(folder.rglob(".*"))


@pytest.mark.parametrize(
    ("variables", "is_refused"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "1"}, False),
    ],
)
def test_processes_that_mpi_did_not_connect_are_refused(
    folder, capsys, monkeypatch, variables, is_refused
):
    write_problem(folder, mesh="cells = [8]", data="expression = 1", output="plots = false")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(SOLVE) == 2 * is_refused
    assert ("srun --mpi=pmi2" in capsys.readouterr().err) == is_refused
    assert (folder / "out").exists() != is_refused


def test_forms_go_to_the_cache_that_dolfinx_is_told_to_use(folder, start_python):
    (folder / "dolfinx_jit_options.json").write_text(json.dumps({"cache_dir": "forms"}))
    assert float(start_python(1, "-c", COMPILE).communicate()[0]) == pytest.approx(3)
    assert list(folder.glob("forms/bayes-fem/0/*.so"))


def test_forms_compile_without_a_cache_and_with_the_hosts_compiler_set(folder):
    (folder / "tmp").mkdir()
    # Not even root can make a folder below a file.
    host = {"XDG_CACHE_HOME": os.devnull, "TMPDIR": str(folder / "tmp")}
    host |= {"CC": "no-such-compiler", "CFLAGS": "--no-such-flag"}
    command = [CHECKOUT / "run", "python", "-c", COMPILE]
    job = subprocess.run(command, env=os.environ | host, capture_output=True, text=True, check=True)
    assert float(job.stdout) == pytest.approx(3)
    assert "set XDG_CACHE_HOME" in job.stderr
    assert not list(folder.glob("tmp/bayes-fem*"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_first_process_of_a_container_ends_on_a_signal(folder, ending):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("this machine cannot make a process namespace")
    write_problem(folder, mesh="cells = [1000, 1000]")
    command = [*container, sys.executable, "-m", "bayes_fem", *SOLVE, "--verbose"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        assert b"building the mesh" in job.stderr.readline()
        first = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()
        os.kill(int(first), ending)
        assert job.wait() == 128 + ending
    assert not (folder / "out").exists()
