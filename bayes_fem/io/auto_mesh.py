"""The size and padding of a mesh that follows the range of the prior."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial.distance import pdist

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.coefficients import positive_definite
from bayes_fem.io import outlines
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.meshing import MAX_NODES, mesh_around
from bayes_fem.io.problem_file import ProblemFile
from bayes_fem.io.problem_values import FIT
from bayes_fem.io.survey import Survey
from bayes_fem.io.tables import PointTable

# What a new mesh gets, and what is still enough once the range is fitted.
_CELLS_PER_RANGE, _FEWEST_CELLS_PER_RANGE = 10, 6
_RANGES_OF_PADDING, _LEAST_RANGES_OF_PADDING = 2, 0.75
# Whatever the range, the mesh must tell neighbouring sensors apart and give a smooth map.
_NODES_PER_SENSOR = 10
_USUAL_NODES = {1: (400, 4000), 2: (1600, 20_000), 3: (500, 1500)}
# These count the box of the points. In 3D the padding has several times as many.
_MOST_NODES = {1: 20_000, 2: 50_000, 3: 1500}
_SENSORS_IN_VARIOGRAM, _VARIOGRAM_BINS = 1000, 15
_CORRELATION_AT_RANGE = 0.13


@dataclass(frozen=True)
class MeshPlan:
    """A mesh for a range, around `points`: the file's outline, or everything it must hold.

    Attributes:
        stretches: The least and the greatest factor by which anisotropy changes the range.
        coarsest: The size of the cells if the range is long.
        finest: That at which the nodes run out.
        least_padding: Padding costs few nodes, so a range that is only a guess gets plenty.
        fixed_padding: Set if the walls are part of the model, and must not move with the range.
    """

    file: ProblemFile
    points: NDArray[np.float64]
    range: float
    stretches: tuple[float, float]
    coarsest: float
    finest: float
    least_padding: float
    fixed_padding: float | None

    @classmethod
    def first(cls, file: ProblemFile, survey: Survey, others: Sequence[NDArray]) -> Self:
        """For the given range, or a guess. The mesh also holds the `others`. Collective."""
        problem, dim = file.problem, survey.dimension
        sensors = survey.sensors if problem.data.sensors else None
        held = [survey.targets.points, *others]
        if problem.mesh.outline:
            points = outlines.polygon(file, problem.mesh.outline, survey.comm)
        else:
            points = np.concatenate([survey.sensors.points, *held])
        given = None if problem.prior.range == FIT else problem.prior.range
        if not (diameter := float(np.linalg.norm(np.ptp(points, axis=0))) or given):
            with file.blaming("mesh"):
                raise InputError("the sensors are all at one place, so a mesh must be given")
        sees_prior = problem.prior.is_matern and not problem.forward
        guess = _guessed_range(sensors) if sensors and sees_prior and not given else None
        length = given or float(np.clip(guess or diameter / 3, diameter / 20, diameter))

        padding = problem.mesh.padding
        if padding is None and problem.mesh.outline and problem.forward:
            padding = 0.0
        elif padding is None and not sees_prior:
            padding = _RANGES_OF_PADDING * length
            warnings.warn(
                f"the walls were put {padding:.3g} beyond the points, and this model depends on "
                "where they are; set mesh.padding, or give a mesh",
                ModelWarning,
                stacklevel=2,
            )
        volume = np.prod(np.maximum(np.ptp(points, axis=0), diameter / 10))
        count = len(sensors.points) if sensors else np.inf
        nodes = np.clip(_NODES_PER_SENSOR * count, *_USUAL_NODES[dim])
        coarsest, finest = (float(volume / each) ** (1 / dim) for each in (nodes, _MOST_NODES[dim]))
        smallest = (2 * volume / MAX_NODES) ** (1 / dim)
        if (size := problem.mesh.size) and size < smallest:
            with file.blaming("mesh.size"):
                raise InputError(f"{size:g} makes too many nodes; the least is {smallest:.2g}")
        least = 0 if given else 1.5 * diameter
        return cls(file, points, length, _stretches(file, dim), coarsest, finest, least, padding)

    @property
    def size(self) -> float:
        needed = self.range * self.stretches[0] / _CELLS_PER_RANGE
        return self.file.problem.mesh.size or float(np.clip(needed, self.finest, self.coarsest))

    @property
    def padding(self) -> float:
        if self.fixed_padding is not None:
            return self.fixed_padding
        return max(_RANGES_OF_PADDING * self._longest_range, self.least_padding)

    @property
    def _longest_range(self) -> float:
        return self.range * self.stretches[1]

    def mesh(self, comm: MPI.Comm) -> TaggedMesh:
        if self.file.problem.mesh.outline:
            return outlines.filled_outline(self.file, comm, self.size, self.padding)
        with self.file.blaming("mesh"):
            return mesh_around(
                self.points,
                self.size,
                comm,
                padding=self.padding / self.size,
                cells_per_range=1,
                max_nodes=MAX_NODES,
            )

    def improved(self, fitted_range: float) -> Self | None:
        """A plan for the fitted range, if it shows that this one is too coarse or too tight."""
        better = replace(self, range=fitted_range)
        too_coarse = better.size < self.size * _FEWEST_CELLS_PER_RANGE / _CELLS_PER_RANGE
        too_tight = self.padding < min(
            better.padding, _LEAST_RANGES_OF_PADDING * better._longest_range
        )
        return better if too_coarse or too_tight else None


def _stretches(file: ProblemFile, dim: int) -> tuple[float, float]:
    if (matrix := file.problem.prior.anisotropy) is None:
        return 1.0, 1.0
    with file.blaming("prior"):
        roots = np.sqrt(np.linalg.eigvalsh(positive_definite(matrix, dim, "the anisotropy")))
    return float(roots[0]), float(roots[-1])


def _guessed_range(sensors: PointTable) -> float | None:
    """The distance at which the variogram of the readings, less their trend, nears its sill."""
    if sensors.values is None or len(sensors.values) < _VARIOGRAM_BINS:
        return None
    residuals = sensors.values
    if (covariates := sensors.covariates) is not None:
        residuals = residuals - covariates @ np.linalg.lstsq(covariates, residuals)[0]
    some = np.random.default_rng(0).permutation(len(residuals))[:_SENSORS_IN_VARIOGRAM]
    distances = pdist(sensors.points[some])
    halved_squares = pdist(residuals[some, None], "sqeuclidean") / 2
    sill = (1 - _CORRELATION_AT_RANGE) * halved_squares.mean()
    for pairs in np.array_split(np.argsort(distances), _VARIOGRAM_BINS):
        if halved_squares[pairs].mean() >= sill:
            return float(distances[pairs].max())
    return None
