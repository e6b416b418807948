"""Fitting a Matérn prior to sensors and predicting, against scikit-learn and at scale."""

import json
import resource
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import basix.ufl
import numpy as np
import ufl
from dolfinx import mesh

import bayes_fem as bf
from bayes_fem.io.meshing import mesh_around
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import WORLD, Grid, heading, report, timed
from benchmarks.survey import NOISE, RANGE, TEST_POINTS, Survey

CHECKOUT = Path(__file__).resolve().parents[1]
# The peer is stopped after this many times our own run, and its time is then a lower bound.
PATIENCE = 12


def kriging(large: bool) -> None:
    against_peer(10_000 if large else 2000)
    spdetoy()
    against_exact_fit()
    at_scale(*((100_000, 250_000) if large else (20_000, 30_000)))


def against_peer(count: int) -> None:
    survey = Survey.simulated(count)

    def run() -> Array:
        # Cells about as large as the spacing of the sensors, whatever the range turns out to be.
        cells = mesh_around(survey.points, 0.2, padding=1, cells_per_range=0.2 * count**0.5)
        space = bf.Space(cells.mesh)
        return survey.predicted_by(bf.fit_matern(space, survey.sensors(space)).posterior)

    seconds, predicted = timed(run)
    title = f"{count:,} sensors: fit, then mean and sd at {TEST_POINTS:,} new points"
    heading(title, "Method", "Seconds", "Times ours", "Test RMSE")
    report("bayes_fem, with its mesh", seconds, "1", f"{survey.error(predicted):.4f}")
    if WORLD.rank > 0:
        return
    if find_spec("sklearn") is None:
        report("scikit-learn", "not installed", "", "")
        return
    command, limit = [sys.executable, "-m", __spec__.name, str(count)], PATIENCE * seconds
    try:
        peer = subprocess.run(command, capture_output=True, cwd=CHECKOUT, timeout=limit)
    except subprocess.TimeoutExpired:
        report("scikit-learn, stopped", f"> {limit:.0f}", f"> {PATIENCE}", "")
        return
    if peer.returncode:
        report("scikit-learn", f"ended with status {peer.returncode}", "", "")
        return
    peer_seconds, error = json.loads(peer.stdout)
    report("scikit-learn", peer_seconds, peer_seconds / seconds, f"{error:.4f}")


def peer(count: int) -> tuple[float, float]:
    """With ν = 3/2, for which its kernel and gradient have closed forms: ν = 1 is far slower."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    survey = Survey.simulated(count)
    start = time.perf_counter()
    kernel = 1.0 * kernels.Matern(RANGE / 2, nu=1.5) + kernels.WhiteKernel(NOISE**2)
    model = GaussianProcessRegressor(kernel, normalize_y=True).fit(survey.points, survey.values)
    mean = model.predict(survey.new_points, return_std=True)[0]
    return time.perf_counter() - start, survey.error(mean)


def spdetoy() -> None:
    folder = CHECKOUT.parent / "shared/data/spdetoy"
    heading("SPDEtoy, from its files to the sd field", "Seconds", "Evaluations", "Fit")
    if not folder.is_dir():
        report("", "", f"skipped: the data are not in {folder}")
        return

    def run() -> bf.Fit:
        nodes, cells, data = (
            np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
            for name in ("nodes", "triangles", "spdetoy_data")
        )
        mine = slice(None if WORLD.rank == 0 else 0)
        element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
        domain = mesh.create_mesh(WORLD, cells[mine, 1:].astype(int) - 1, element, nodes[mine, 1:])
        space = bf.Space(domain, mass="lumped")
        sensors = bf.Sensors(space, data[:, :2], data[:, 2], covariates=np.ones(len(data)))
        fit = bf.fit_matern(space, sensors, boundary="neumann")
        fit.posterior.std()
        return fit

    seconds, fit = timed(run)
    report(seconds, fit.evaluations, fit)


def against_exact_fit(count: int = 4000) -> None:
    """What the draw does to the fitted values, and what the mesh does."""
    survey = Survey.simulated(count)
    heading(f"{count:,} sensors: the effect of the mesh", "Model", "Range", "sd", "Noise", "Warns")
    report("The truth", RANGE, 1.0, NOISE, "")
    report("Dense covariance, no mesh", *survey.exact_fit(), "")
    for cells, mass in [
        (40, "consistent"),
        (80, "consistent"),
        (160, "consistent"),
        (80, "lumped"),
    ]:
        space = bf.Space(
            mesh_around(survey.points, RANGE, cells_per_range=RANGE * cells).mesh, 1, mass
        )
        fit = bf.fit_matern(space, survey.sensors(space))
        report(f"h = 1/{cells}, {mass} mass", *fit.values.values(), "yes" if fit.notes else "no")


def at_scale(count: int, unknowns: int) -> None:
    survey, grid = Survey.simulated(count), Grid(2, unknowns)
    space = grid.space()
    heading(f"{count:,} sensors, {grid}", "Step", "Seconds", "Peak GB so far", "Result")

    def row(step: str, seconds: float, result: object) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        report(step, seconds, WORLD.allreduce(peak), result)

    seconds, fit = timed(lambda: bf.fit_matern(space, survey.sensors(space)))
    row(f"Fit, {fit.evaluations} evaluations", seconds, fit)
    seconds, predicted = timed(lambda: survey.predicted_by(fit.posterior))
    row("Mean and sd", seconds, f"test RMSE {survey.error(predicted):.4f}")
    row("Leave one out", *timed(fit.leave_one_out))


if __name__ == "__main__":
    print(json.dumps(peer(int(sys.argv[1]))))
