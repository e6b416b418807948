"""A Matérn prior with default walls, against the stationary field: `./run bench walls`.

Each shape is also run with the one Robin coefficient that keeps the variance on a flat wall.
Lengths are in ranges.
"""

from collections.abc import Iterator

import numpy as np
from dolfinx import mesh
from mpi4py import MPI
from scipy.special import gamma, kv

import bayes_fem as bf
from bayes_fem.fem.matern_walls import variance_keeping_coefficient
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from benchmarks.cases import heading, report

SENSORS, NOISE = 40, 0.05
BOXES = {
    "Square of side 3": ([3, 3], [36, 36]),
    "Square of side 0.6": ([0.6, 0.6], [20, 20]),
    "Square of side 0.01": ([0.01, 0.01], [12, 12]),
    "Channel 4 × 0.5": ([4, 0.5], [60, 10]),
    "Channel 4 × 0.001": ([4, 0.001], [80, 1]),
    "Plate 2.4 × 2.4 × 0.002": ([2.4, 2.4, 0.002], [18, 18, 1]),
    "Rod 4 × 0.002 × 0.002": ([4, 0.002, 0.002], [60, 1, 1]),
    "Cube of side 0.01": ([0.01] * 3, [4] * 3),
}


def _box(sides: list[float], counts: list[int]) -> mesh.Mesh:
    corners = np.array([np.zeros(len(sides)), sides])
    if len(sides) == 2:
        return mesh.create_rectangle(MPI.COMM_SELF, corners, counts, mesh.CellType.quadrilateral)
    return mesh.create_box(MPI.COMM_SELF, corners, counts, mesh.CellType.hexahedron)


def _shapes() -> Iterator[tuple[str, mesh.Mesh, Array]]:
    """Meshes, and points in them that include walls and corners. The last points are sensors."""
    rng = np.random.default_rng(0)
    for name, (sides, counts) in BOXES.items():
        d = len(sides)
        lattice = np.stack(np.meshgrid(*[[0, 0.04, 0.12, 0.5]] * d), axis=-1).reshape(-1, d)
        yield name, _box(sides, counts), np.vstack([lattice, rng.random((SENSORS + 25, d))]) * sides
    land = _box([4, 21], [48, 21])
    rows = mesh.locate_entities(land, 2, lambda x: (x[0] < 2.001) | (abs(x[1] - 10.5) < 0.501))
    land.geometry.x[:, 1] = np.interp(land.geometry.x[:, 1], [0, 10, 11, 21], [-1, -1e-3, 1e-3, 1])
    along = np.r_[np.linspace(0, 4, 41), 4 * rng.random(SENSORS)]
    points = np.column_stack([along, np.zeros(len(along))])
    yield "Lake 2 × 2 with an inlet 2 × 0.002", mesh.create_submesh(land, 2, rows)[0], points


def _covariance(prior: bf.Prior, points: Array) -> Array:
    readings = prior.space.evaluation(points)
    action = prior.covariance_of_duals(SolverOptions(1e-4, "direct"))
    return readings.apply(action(readings.apply_adjoint(np.eye(len(points)))))


def _kriging(covariance: Array) -> tuple[Array, Array]:
    """The weights of the sensors, and the variances, at the other points."""
    links, among = covariance[-SENSORS:, :-SENSORS], covariance[-SENSORS:, -SENSORS:]
    weights = np.linalg.solve(among + NOISE**2 * np.eye(SENSORS), links)
    return weights, covariance.diagonal()[:-SENSORS] - (weights * links).sum(axis=0)


def _errors(found: Array, exact: Array) -> list[float]:
    """The largest errors of the sd and the correlation, and those of kriging's mean and sd."""
    sd = found.diagonal() ** 0.5
    (weights, variances), (best, least) = _kriging(found), _kriging(exact)
    readings = exact[-SENSORS:, -SENSORS:] + NOISE**2 * np.eye(SENSORS)
    squares = ((weights - best) * (readings @ (weights - best))).sum(axis=0)
    return [
        np.abs(sd - 1).max(),
        np.abs(found / np.outer(sd, sd) - exact).max(),
        np.sqrt(np.mean(squares / least)),
        np.median(variances / least) ** 0.5,
    ]


def walls() -> None:
    """Print a table for each smoothness."""
    for nu in (0.5, 1.0, 2.0):
        columns = "sd", "Correlation", "Kriging's mean", "Kriging's sd"
        heading(f"ν = {nu}: the default walls (and a plain Robin wall)", "Shape", *columns)
        plain = bf.Robin(variance_keeping_coefficient(nu) / np.sqrt(8 * nu))
        for name, domain, points in _shapes():
            space = bf.Space(domain, 2)
            r = np.sqrt(8 * nu) * np.linalg.norm(points[:, None] - points, axis=2) + 1e-12
            exact = 2 * (r / 2) ** nu * kv(nu, r) / gamma(nu)
            priors = (
                bf.matern(space, range=1, smoothness=nu, boundary=b) for b in ("robin", plain)
            )
            both = np.transpose([_errors(_covariance(prior, points), exact) for prior in priors])
            report(name, *("{:.2f} ({:.2f})".format(*pair) for pair in both))
