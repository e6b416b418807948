"""A sphere against a plane square with as many unknowns."""

from collections.abc import Callable

import numpy as np
from dolfinx.mesh import Mesh

import bayes_fem as bf
from bayes_fem.io.geography import sphere_mesh
from bayes_fem.io.meshes import box_mesh
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import Grid, forward_solve_seconds, heading, report, timed

_SENSORS, _RANGE = 10_000, 0.5


def surfaces(large: bool) -> None:
    parts = 316 if large else 81
    unknowns, side = 10 * parts**2, np.sqrt(4 * np.pi)
    unit, rng = forward_solve_seconds(Grid(2, unknowns)), np.random.default_rng(0)
    directions = rng.normal(size=(_SENSORS, 3))
    heading(
        f"A Matérn source, {unknowns // 1000}k unknowns: forward solves on a square (iterations)",
        *("Mesh", "Mean from a field", f"Mean from {_SENSORS:,} sensors", "Locating those"),
    )
    square = box_mesh([round(unknowns**0.5)] * 2, [[0, 0], [side, side]])
    report("Square", *_costs(square, rng.uniform(0, side, (_SENSORS, 2)), unit))
    on_sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    report("Sphere", *_costs(sphere_mesh(1.2 / parts).mesh, on_sphere, unit))


def _costs(mesh: Mesh, points: Array, unit: float) -> list[str]:
    def field(x: Array) -> Array:
        return np.sin(3 * x[0]) * np.cos(2 * x[1])

    def mean(data_on: Callable[[bf.Space], object], n: float | None) -> bf.Posterior:
        space = bf.Space(mesh)
        A0 = space.laplacian(walls=bf.Neumann(), diffusivity=_RANGE**2 / 8, reaction=1.0)
        problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
        return problem.condition(data_on(space), n=n)

    def sensors(space: bf.Space) -> bf.Sensors:
        return bf.Sensors(space, points, field(points.T), 0.1)

    cells, space = [], bf.Space(mesh)
    for data_on, n in ((lambda space: space.interpolate(field), 1e5), (sensors, None)):
        best = min((mean(data_on, n) for _ in range(3)), key=lambda each: each.seconds)
        cells.append(f"{best.seconds / unit:.1f} ({best.iterations})")
    return [*cells, f"{min(timed(lambda: sensors(space))[0] for _ in range(3)) / unit:.2f}"]
