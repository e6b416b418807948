"""The size and padding of a mesh that follows the range of the prior."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial.distance import pdist

from bayes_fem.app.building import outlines
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.building.strays import describe_strays, find_strays
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.coefficients import positive_definite
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.meshing import MAX_NODES, mesh_around
from bayes_fem.io.tables import PointTable

# Each pair is the value for a new mesh, and the least that is accepted once the range is fitted.
_CELLS_PER_RANGE, _FEWEST_CELLS_PER_RANGE = 10, 6
_RANGES_OF_PADDING, _LEAST_RANGES_OF_PADDING = 2, 0.75
# Whatever the range, the mesh must tell neighbouring sensors apart and give a smooth map.
_NODES_PER_SENSOR = 10
_USUAL_NODES = {1: (400, 4000), 2: (1600, 20_000), 3: (500, 1500)}
# These limits count only nodes in the points' bounding box. In 3D the padding has several times as
# many.
_MOST_NODES = {1: 20_000, 2: 50_000, 3: 1500}
_SENSORS_IN_VARIOGRAM, _VARIOGRAM_BINS = 1000, 15
_CORRELATION_AT_RANGE = 0.13


@dataclass(frozen=True)
class AutoMesh:
    """The cell size and padding of a generated mesh, chosen to suit the range of the prior.

    Attributes:
        file: The problem file.
        points: The vertices of its outline, or else all the points that the mesh must cover, of
            shape (count, dimension).
        range: The correlation range: given, guessed or fitted.
        stretches: The least and the greatest factor by which anisotropy changes the range.
        coarsest: The largest cell size, which applies if the range is long.
        finest: The smallest cell size that the budget of nodes allows.
        least_padding: A lower limit on the padding. It is generous if the range is only a guess,
            since padding costs few nodes.
        fixed_padding: The padding if it must not follow the range, because the file gives it or the
            model depends on where the boundary is. Otherwise None.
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
    def first(cls, file: ProblemFile, point_inputs: PointInputs, others: Sequence[NDArray]) -> Self:
        """Choose the first mesh, for the file's range or a guess from the data. Collective.

        Args:
            file: The problem file.
            point_inputs: Its sensors and output points, which the mesh must cover.
            others: Further points to cover, as arrays of shape (count, dimension).
        """
        problem, dim = file.problem, point_inputs.dimension
        sensors = point_inputs.sensors if problem.data.sensors else None
        held = [point_inputs.targets.points, *others]
        if problem.mesh.outline:
            points = outlines.read_outline(file, point_inputs.comm).points
            is_stray = np.zeros(len(points), dtype=bool)
        else:
            points = np.concatenate([point_inputs.sensors.points, *held])
            is_stray = find_strays(point_inputs.sensors.points, np.concatenate(held))
        given = None if problem.prior.range == FIT else problem.prior.range
        if not (diameter := _diameter(points) or given):
            with file.blaming("mesh"):
                raise InputError("the sensors are all at one place, so a mesh must be given")
        sees_prior = problem.prior.is_matern and not problem.forward
        guess = _guessed_range(sensors) if sensors and sees_prior and not given else None
        # Stray points say nothing of the scale on which the field varies.
        core = _diameter(points[~is_stray]) or diameter
        length = given or float(np.clip(guess or core / 3, core / 20, core))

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
        volume = _volume(points, diameter)
        count = len(sensors.points) if sensors else np.inf
        nodes = np.clip(_NODES_PER_SENSOR * count, *_USUAL_NODES[dim])
        coarsest, finest = (float(volume / each) ** (1 / dim) for each in (nodes, _MOST_NODES[dim]))
        least = 0 if given else 1.5 * diameter
        auto_mesh = cls(
            file, points, length, _stretches(file, dim), coarsest, finest, least, padding
        )
        smallest = (2 * volume / MAX_NODES) ** (1 / dim)
        if is_stray.any():
            auto_mesh._check_strays(point_inputs, is_stray, smallest)
        if (size := problem.mesh.size) and size < smallest:
            with file.blaming("mesh.size"):
                raise InputError(f"{size:g} makes too many nodes; the least is {smallest:.2g}")
        return auto_mesh

    def _check_strays(
        self, point_inputs: PointInputs, is_stray: NDArray[np.bool_], smallest: float
    ) -> None:
        """Refuse if holding the stray points would make the cells too large for the others.

        `smallest` is the least size of the cells that the user may ask for.
        """
        count, core = len(point_inputs.sensors.points), self.points[~is_stray]

        def label(index: int) -> str:
            if index < count:
                return point_inputs.sensors.label(index)
            if index < count + len(point_inputs.targets.points):
                return f"output.points, {point_inputs.targets.label(index - count)}"
            return "a candidate"

        dim, size = point_inputs.dimension, self.file.problem.mesh.size
        finest = (_volume(core, _diameter(core)) / _MOST_NODES[dim]) ** (1 / dim)
        wanted = max(self.range * self.stretches[0] / _CELLS_PER_RANGE, finest)
        allowed = wanted * _CELLS_PER_RANGE / _FEWEST_CELLS_PER_RANGE
        strays = describe_strays(self.points, is_stray, label)
        is_too_coarse = size < smallest if size else self.finest > allowed
        if is_too_coarse:
            with self.file.blaming("mesh"):
                raise InputError(
                    f"{strays}. One mesh around them all would be too coarse; correct or delete "
                    "these points, or give a mesh file if they are right"
                )
        # Stray sensors were reported when their table was read, which covers the points among them.
        sensors = self.points[:count]
        is_among = (self.points >= sensors.min(axis=0)) & (self.points <= sensors.max(axis=0))
        rows = np.flatnonzero(~(is_stray & is_among.all(axis=1) & is_stray[:count].any()))
        if is_stray[rows].any():
            strays = describe_strays(self.points[rows], is_stray[rows], lambda i: label(rows[i]))
            warnings.warn(strays, ModelWarning, stacklevel=2)

    @property
    def size(self) -> float:
        """The length of the cells' edges inside the domain of interest."""
        needed = self.range * self.stretches[0] / _CELLS_PER_RANGE
        return self.file.problem.mesh.size or float(np.clip(needed, self.finest, self.coarsest))

    @property
    def padding(self) -> float:
        """The width of the layer of cells around the domain of interest."""
        if self.fixed_padding is not None:
            return self.fixed_padding
        return max(_RANGES_OF_PADDING * self._longest_range, self.least_padding)

    @property
    def _longest_range(self) -> float:
        return self.range * self.stretches[1]

    def mesh(self, comm: MPI.Comm) -> TaggedMesh:
        """Generate the mesh and distribute it over `comm`. Collective."""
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
        """Return a mesh choice for `fitted_range`, or None if this one is fine and wide enough."""
        better = replace(self, range=fitted_range)
        too_coarse = better.size < self.size * _FEWEST_CELLS_PER_RANGE / _CELLS_PER_RANGE
        too_tight = self.padding < min(
            better.padding, _LEAST_RANGES_OF_PADDING * better._longest_range
        )
        return better if too_coarse or too_tight else None


def _diameter(points: NDArray[np.float64]) -> float:
    return float(np.linalg.norm(np.ptp(points, axis=0)))


def _volume(points: NDArray[np.float64], diameter: float) -> float:
    """Of the box around the points, with no side shorter than a tenth of the `diameter`."""
    return float(np.prod(np.maximum(np.ptp(points, axis=0), diameter / 10)))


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
