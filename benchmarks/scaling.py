"""Time and memory against the size of the mesh and the number of ranks, each run in a new job."""

import json
import re
import resource
import subprocess
import sys
import tempfile
import warnings

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

import bayes_fem as bf
from bayes_fem.linalg import matrix
from benchmarks.cases import WORLD, Case, Grid, heading, report, timed, truth
from benchmarks.survey import Survey

# The default budget depends on the machine, and the counts of `ranks` must not.
GIGABYTES_PER_RANK = 25.0


def _job(ranks: int, *case: float, what: str = "mean", **options: float) -> dict[str, float]:
    """The measurement of a "mean" or a "fit" with these arguments, in a new job on some ranks."""
    arguments = json.dumps([what, case, options])
    command = ["mpirun", "-n", str(ranks), sys.executable, "-m", __name__, arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def scaling(large: bool) -> None:
    size = 1_000_000 if large else 250_000
    heading(
        "Scaling at λ = 1e-14; memory is the peak of the whole process, mesh included",
        "Case",
        "Seconds",
        "Time over that for a tenth of the size",
        "GB per million unknowns",
        "Speed-up on 2 ranks",
    )
    for dimension, example in ((2, 1), (3, 1), (2, 3)):
        small, whole, shared = (
            _job(ranks, dimension, unknowns, example, 1e-14)
            for ranks, unknowns in ((1, size // 10), (1, size), (2, size))
        )
        report(
            f"{Grid(dimension, size)}, Example {example}",
            whole["seconds"],
            whole["seconds"] / small["seconds"],
            whole["bytes"] / size / 1000,
            whole["seconds"] / shared["seconds"],
        )


def speed_up(large: bool) -> None:
    """The mean and a fit on two ranks against one, by the clock. Both cores must be idle."""
    _mean_speed_up(large)
    _fit_speed_up(large)


def _mean_speed_up(large: bool) -> None:
    """A job's first mean also waits for the system to hand out memory, so a later one is timed."""
    size = 1_000_000 if large else 250_000
    columns = "Ranks", "Iterations", "Largest rank, GB", "First, s", "Speed-up", "Later, s"
    heading(f"The mean of Example 1 on {Grid(2, size)} at λ = 1e-14", *columns, "Speed-up")
    jobs = [_job(count, 2, size, 1, 1e-14) for count in (1, 2)]
    for count, job in enumerate(jobs, 1):
        times = (
            each for key in ("first", "seconds") for each in (job[key], jobs[0][key] / job[key])
        )
        report(count, job["iterations"], job["bytes"] / 1e9, *times)


def _fit_speed_up(large: bool) -> None:
    columns = "Case", "Sensors", "Evaluations", "Seconds", "Speed-up on 2 ranks"
    heading("A fit of range, sd and noise on a mesh", *columns)
    for case in [(2, 250_000, 100_000)] if large else [(2, 50_000, 20_000), (3, 15_000, 5000)]:
        one, two = (_job(count, *case, what="fit") for count in (1, 2))
        seconds = one["seconds"]
        report(Grid(*case[:2]), case[2], one["evaluations"], seconds, seconds / two["seconds"])


def ranks(large: bool) -> None:
    """More ranks than cores say nothing of time, but these counts hold on any machine."""
    size = 1_000_000 if large else 250_000
    columns = "Ranks", "Iterations", "Collective calls", "Largest rank, MB", "With the exact sd"
    heading(f"One mean of Example 1 on {Grid(2, size)} at λ = 1e-14", *columns)
    for count in (1, 2, 4, 8):
        job = _job(count, 2, size, 1, 1e-14, sd=not large, memory=GIGABYTES_PER_RANK)
        memory = (round(job[key] / 1e6) for key in ("bytes", "bytes_with_sd") if key in job)
        report(count, job["iterations"], job["collectives"], *memory)


class _Counting(MPI.Intracomm):
    """Counts the collective calls made from Python; PETSc counts its own."""

    # petsc4py recognises a communicator by its module.
    __module__ = "mpi4py.MPI"
    calls = 0

    def __getattribute__(self, name: str) -> object:
        _Counting.calls += name.lower() in ("allreduce", "allgather", "scan", "bcast")
        return super().__getattribute__(name)


def _collectives_so_far() -> int:
    with tempfile.NamedTemporaryFile("r") as file:
        viewer = PETSc.Viewer().createASCII(WORLD.bcast(file.name), comm=WORLD)
        PETSc.Log.view(viewer)
        viewer.destroy()
        found = re.search(r"MPI Reductions:\s+(\S+)", file.read())
    return _Counting.calls + (round(float(found[1])) if found else 0)


def _peak_bytes() -> int:
    return max(WORLD.allgather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def _measure_mean(
    dimension: int,
    unknowns: int,
    example: int,
    lam: float,
    sd: bool = False,
    memory: float | None = None,
) -> dict[str, float]:
    PETSc.Log.begin()
    counting = _Counting(WORLD.Dup())
    matrix._lasting_communicators.append((counting, PETSc.Vec().create(counting)))
    case = Case(Grid(dimension, unknowns), lam, example)
    # Simulating would take more memory than the mean. This is about the state, with its noise.
    noise = np.random.default_rng(WORLD.rank).normal
    data = case.grid.space().interpolate(
        lambda x: truth(x) / 30 + noise(size=x.shape[1]) * (lam * unknowns) ** 0.5
    )
    before = _collectives_so_far()
    posterior = case.posterior(data, memory=memory)
    result = {"iterations": posterior.iterations, "collectives": _collectives_so_far() - before}
    result["bytes"] = _peak_bytes()
    if sd:
        assert posterior.std().exact
        return result | {"bytes_with_sd": _peak_bytes()}
    result["first"] = posterior.seconds
    del posterior
    return result | {"seconds": case.best_posterior(data).seconds}


def _measure_fit(dimension: int, unknowns: int, count: int) -> dict[str, float]:
    def fit(space: bf.Space, survey: Survey) -> bf.Fit:
        return bf.fit_matern(space, survey.sensors(space), smoothness=2 - dimension / 2)

    # A small fit compiles the forms.
    fit(Grid(dimension, 500).space(), Survey.simulated(50, dimension))
    space, survey = Grid(dimension, unknowns).space(), Survey.simulated(count, dimension)
    seconds, found = timed(lambda: fit(space, survey))
    return {"seconds": seconds, "evaluations": found.evaluations}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    what, case, options = json.loads(sys.argv[1])
    measured = {"mean": _measure_mean, "fit": _measure_fit}[what](*case, **options)
    if WORLD.rank == 0:
        print(json.dumps(measured))
