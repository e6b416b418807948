"""What the estimate of the mesh's error adds to `bayes-fem solve`, and how close it is."""

import itertools
import json
import resource
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from dolfinx.mesh import Mesh

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from benchmarks.cases import heading, report

_TRUTH = 'truth = "sin(pi*x)*sin(pi*y)*exp(sin(5*x + 2*y))"'
_FIELD = f'[forward]\nq = "10 + 8*sin(3*x)"\n[prior]\ntau = 30\n[noise]\nn = 1e9\n[data]\n{_TRUTH}'
_SENSORS = _FIELD.replace("n = 1e9", "sd = 1e-3") + '\nsensors = "sensors.csv"'
_FRACTIONAL = _FIELD.replace("[forward]", "[forward]\npower = 0.875")
_CASES = {
    "A field, 2D 1k": ([32, 32], _FIELD),
    "A field, 2D 4k": ([64, 64], _FIELD),
    "A field, 2D 66k": ([256, 256], _FIELD),
    "300 sensors, 2D 1k": ([32, 32], _SENSORS),
    "300 sensors, 2D 66k": ([256, 256], _SENSORS),
    "A fractional power, 2D 17k": ([128, 128], _FRACTIONAL),
    "A field, 3D 9k": ([20, 20, 20], _FIELD),
}
_LARGE_CASES = {
    "A field, 2D 490k": ([700, 700], _FIELD),
    "300 sensors, 2D 490k": ([700, 700], _SENSORS),
    "A field, 3D 230k": ([60, 60, 60], _FIELD),
}
# The command then times its stages in processor seconds, like the whole process.
_COMMAND = "import time; time.perf_counter = time.process_time; import bayes_fem.__main__"


def _added_share(folder: Path, cells: list[int], tables: str, output: str) -> str:
    """The estimate's time over that of the rest of the process, and that rest."""
    places = np.random.default_rng(0).uniform(size=(300, len(cells)))
    heads = ",".join("xyz"[: len(cells)])
    np.savetxt(folder / "sensors.csv", places, delimiter=",", header=heads, comments="")
    (folder / "p.toml").write_text(f"[mesh]\ncells = {cells}\n{tables}\n[output]\n{output}\n")
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-c", _COMMAND, "solve", "p.toml", "--out", "out"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    whole = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    summary = json.loads((folder / "out" / "summary.json").read_text())
    added = summary["seconds"]["stages"]["mesh_error"]
    return f"{added / (whole - added):.2f} ({whole - added:.1f} s)"


def cost(large: bool) -> None:
    """Whole runs from the command line, with their picture, once the forms are compiled."""
    heading("What the estimate adds to a run, as a share", "Case", "With the sd", "compute = []")
    with tempfile.TemporaryDirectory() as scratch:
        for dimension in (2, 3):
            _added_share(Path(scratch), [3] * dimension, _FIELD, "")
        for name, case in (_LARGE_CASES if large else _CASES).items():
            with_sd = "-" if large else _added_share(Path(scratch), *case, "")
            report(name, with_sd, _added_share(Path(scratch), *case, "compute = []"))


def accuracy(large: bool) -> None:
    """The estimate over the true error, for the random problems of tests/continuum_cases.py."""
    from tests.continuum_cases import family_of, random_case

    ratios = defaultdict(list)
    # The estimate's constants were chosen on the seeds below 600.
    for seed in range(600, 1200 if large else 800):
        case = random_case(seed)
        true = np.array(case.true_errors())
        errors: list[bf.MeshError] = [
            case.posterior.mesh_error(cells=case.cells, rtol=0.1, with_std=each)
            for each in (True, False)
        ]
        found = np.ravel([[each.mean, each.std] / true for each in errors])
        ratios[family_of(seed).__doc__].append(found)
        print(seed, *true.round(5), *found.round(2), case.name, file=sys.stderr, flush=True)
    columns = "Mean", "sd", "Mean, without the sd field", "sd, without the sd field"
    heading("Estimate over truth: least, median, largest; and misses", "Family", "Cases", *columns)
    for name, rows in ratios.items():
        report(name, len(rows), *map(_summary, np.transpose(rows)))


def _summary(ratios: np.ndarray) -> str:
    ratios = ratios[~np.isnan(ratios)]
    misses = np.count_nonzero((ratios < 0.5) | (ratios > 2))
    return ", ".join(f"{x:.2f}" for x in np.quantile(ratios, [0, 0.5, 1])) + f"; {misses}"


def _on_l_shape(mesh: Mesh, degree: int) -> bf.Posterior:
    """Example 1 on the L-shape, with data that have the corner's singularity"""

    def data(x: np.ndarray) -> np.ndarray:
        angle = (np.arctan2(x[1] - 0.5, x[0] - 0.5) - np.pi / 2 + 1e-9) % (2 * np.pi)
        singular = np.hypot(x[0] - 0.5, x[1] - 0.5) ** (2 / 3) * np.sin(2 * angle / 3)
        return singular * np.prod(x[:2] * (1 - x[:2]), axis=0)

    A0 = bf.Space(mesh, degree).laplacian()
    return bf.InverseProblem(A=A0 + 10, prior=bf.Gaussian(A0**-2)).condition(data, n=1e8)


def _among_sensors(mesh: Mesh, degree: int) -> bf.Posterior:
    """Four precise sensors of u on the square"""
    space, places = bf.Space(mesh, degree), [[0.31, 0.27], [0.36, 0.29], [0.72, 0.55], [0.43, 0.81]]
    sensors = bf.Sensors(space, places, [0.1, -0.1, 0.05, 0.2], sd=1e-4)
    return bf.InverseProblem(prior=bf.Gaussian(space.laplacian() ** -2)).condition(sensors)


def adaptivity(large: bool) -> None:
    """The unknowns that meet a tolerance. For uniform meshes they are interpolated between two."""
    from tests.continuum_cases import l_shape

    heading(
        "Unknowns for a tolerance", "Case", "Degree", "Tolerance", "Adaptive", "Uniform", "Ratio"
    )
    cases = (_on_l_shape, l_shape), (_among_sensors, lambda count: box_mesh([count] * 2))
    for (posterior_on, uniform), degree in itertools.product(cases, (1, 2)):
        unknowns, errors = [], []
        tolerances = (0.05, 0.02) if degree == 1 else (0.02, 0.01)
        while not errors or errors[-1] > tolerances[-1]:
            posterior = posterior_on(uniform(8 * 2 ** len(errors)), degree)
            error = posterior.mesh_error(with_std=False)
            unknowns.append(posterior.space.dofs)
            errors.append(max(error.mean, error.std))
        for tolerance in tolerances:
            adapted = bf.adapt(posterior_on(uniform(8), degree), tolerance).unknowns[-1]
            even = np.exp(np.interp(-np.log(tolerance), -np.log(errors), np.log(unknowns)))
            report(posterior_on.__doc__, degree, tolerance, adapted, round(even), even / adapted)
