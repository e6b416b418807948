"""Mesh-free kriging of more readings than it takes exactly, against dense algebra."""

import itertools
from functools import partial

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

import bayes_fem as bf
from bayes_fem.io.meshing import mesh_around
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.matern_correlation import matern_correlation
from benchmarks.cases import heading, report, timed
from benchmarks.survey import RANGE, Survey

_RANGES = {1: 0.1, 2: 0.3, 3: 0.7}
_TARGETS = 1000


def mesh_free(large: bool) -> None:
    against_dense(10_000 if large else 6000)
    fits(4000, 100_000 if large else 20_000)


def space_for(*points: Array) -> bf.MeshFreeSpace:
    everywhere = np.vstack(points)
    shown = mesh_around(
        everywhere, 1.0, padding=0, cells_per_range=2000 ** (1 / everywhere.shape[1])
    )
    return bf.MeshFreeSpace(bf.Space(shown.mesh), everywhere)


def against_dense(count: int) -> None:
    heading(
        f"{count:,} readings, half of them in ten clusters",
        *("Dimension", "ν", "Noise", "Mean, rms in sd", "Its estimate", "Worst sd", "Seconds"),
    )
    for dimension, nu, noise in itertools.product((1, 2, 3), (0.5, 2.0), (1.0, 1e-3)):
        report(dimension, nu, noise, *_errors(count, dimension, nu, noise))


def _errors(count: int, dimension: int, nu: float, noise: float) -> list[object]:
    rng, length = np.random.default_rng(0), _RANGES[dimension]
    points, targets = np.split(rng.uniform(size=(count + _TARGETS, dimension)), [count])
    points[::2] = points[:20:2].repeat(count // 20, axis=0) + rng.normal(0, 0.02, points[::2].shape)
    targets[::4] = points[: _TARGETS // 4] + rng.normal(0, 0.01, targets[::4].shape)
    among, across = (
        matern_correlation(8 * nu / length**2 * cdist(points, each, "sqeuclidean"), nu)
        for each in (points, targets)
    )
    root, normals = linalg.cholesky(among + noise**2 * np.eye(count), True), rng.normal(size=count)
    whitened = linalg.solve_triangular(root, across, lower=True)
    mean, sd = normals @ whitened, np.sqrt(1 - np.square(whitened).sum(axis=0))

    def run() -> tuple[bf.Posterior, bf.Normal]:
        space = space_for(points, targets)
        problem = bf.InverseProblem(prior=bf.matern(space, range=length, smoothness=nu))
        posterior = problem.condition(bf.Sensors(space, points, root @ normals, noise))
        return posterior, posterior.at(targets)

    seconds, (posterior, found) = timed(run)
    of_mean, of_sd = np.sqrt(np.mean(((found.mean - mean) / sd) ** 2)), np.abs(found.sd / sd - 1)
    return [f"{of_mean:.3f}", f"{posterior.mesh_error().mean:.3f}", f"{of_sd.max():.1%}", seconds]


def fits(*counts: int) -> None:
    heading(f"Fits to a draw with the range {RANGE}", "Readings", "Method", "Seconds", "Values")
    for count in counts:
        survey = Survey.simulated(count)
        space = space_for(survey.points)
        report(count, "By tiles", *timed(partial(bf.fit_matern, space, survey.sensors(space))))
        if count == counts[0]:
            seconds, values = timed(survey.exact_fit)
            report(count, "Dense", seconds, np.round(values, 4))
