"""The size, shape and padding of a mesh that follows the range of the prior."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import pdist

from bayes_fem.app.building import outlines
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.building.strays import describe_strays, find_strays
from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.coefficients import isotropic_axes, positive_definite
from bayes_fem.fem.globe import Globe
from bayes_fem.io.geography import is_region, mesh_on_globe, most_padding
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.meshing import MAX_NODES, Box, mesh_around
from bayes_fem.io.tables import PointTable

# Each pair is the value for a new mesh, and the least that is accepted once the range is fitted.
_CELLS_PER_RANGE, _FEWEST_CELLS_PER_RANGE = 10, 6
_RANGES_OF_PADDING, _LEAST_RANGES_OF_PADDING = 2, 0.75
# Whatever the range, the mesh must tell neighbouring sensors apart and give a smooth map.
_NODES_PER_SENSOR = 10
# These are the fewest and the most nodes for that purpose, and the most for any. They count only
# nodes in the points' bounding box; in 3D a padding has several times as many.
_NODES = {1: (400, 4000, 20_000), 2: (1600, 20_000, 50_000), 3: (500, 1500, 1500)}
_NODES_WITHOUT_PADDING = _NODES | {3: (3000, 10_000, 15_000)}
# A fitted anisotropy calls for another mesh if a ratio of its ranges is off by this factor.
_LARGEST_MISMATCH = 2.0
_SENSORS_IN_VARIOGRAM, _VARIOGRAM_BINS = 1000, 15
_CORRELATION_AT_RANGE = 0.13


@dataclass(frozen=True)
class AutoMesh:
    """The cell size and padding of a generated mesh, chosen to suit the range of the prior.

    Where the cells follow an anisotropy, all lengths are in coordinates in which there is none.
    On the globe, points are those of its chart.

    Attributes:
        file: The problem file.
        points: The vertices of its outline, or else all the points that the mesh must cover, of
            shape (count, dimension).
        range: The correlation range: given, guessed or fitted.
        anisotropy: The prior's matrix: given, guessed or fitted.
        readings: The number of sensors; infinite for a field.
        least_padding: A lower limit on the padding. It is generous if the range is only a guess,
            since padding costs few nodes.
        fixed_padding: The padding if it must not follow the range, because the file gives it or the
            model depends on where the boundary is. Otherwise None.
        globe: The globe, if the mesh is to lie on it.
        box: The domain if there is no outline. It stays the same when the mesh is made again.
    """

    file: ProblemFile
    points: NDArray[np.float64]
    range: float
    anisotropy: NDArray[np.float64]
    readings: float
    least_padding: float
    fixed_padding: float | None
    globe: Globe | None
    box: Box

    @classmethod
    def first(cls, file: ProblemFile, point_inputs: PointInputs, others: Sequence[NDArray]) -> Self:
        """Choose the first mesh, for the file's range or a guess from the data. Collective.

        Args:
            file: The problem file.
            point_inputs: Its sensors and output points, which the mesh must cover.
            others: Further points to cover, as arrays of shape (count, dimension).
        """
        problem, dim = file.problem, point_inputs.dimension
        sensors = point_inputs.sites
        held, globe = np.concatenate([point_inputs.targets.points, *others]), point_inputs.globe
        if problem.mesh.outline:
            points = outlines.ring_of(outlines.read_outline(file, point_inputs.comm))
            is_stray = np.zeros(len(points), dtype=bool)
        else:
            held = globe.chart(globe.positions(held)) if globe else held
            assert sensors is not None
            points = np.concatenate([sensors.chart, held])
            is_stray = find_strays(sensors.chart, held)
        given = None if problem.prior.range == FIT else problem.prior.range
        anisotropy = _first_anisotropy(
            file, points[~is_stray] if sensors is None else sensors.chart
        )
        if is_whole := _is_whole_globe(problem, globe, points):
            _require_symmetry_about_axis(file, anisotropy)
        is_followed = _follows_anisotropy(problem) and not is_whole
        axes = isotropic_axes(anisotropy) if is_followed else np.eye(dim)
        if not (diameter := _diameter(points @ axes) or given):
            with file.blaming("mesh"):
                raise InputError("the sensors are all at one place, so a mesh must be given")
        sees_prior = problem.prior.is_matern and not problem.forward
        guess = _guessed_range(sensors, axes) if sensors and sees_prior and not given else None
        # Stray points say nothing of the scale on which the field varies.
        core = _diameter(points[~is_stray] @ axes) or diameter
        length = given or float(np.clip(guess or core / 3, core / 20, core))

        widest = problem.mesh.size or diameter / _CELLS_PER_RANGE
        padding = (problem.mesh.padding or 0.0) if problem.is_mesh_free else problem.mesh.padding
        padding = 0.0 if is_whole else padding
        if padding is None and problem.mesh.outline and problem.forward:
            padding = 0.0
        elif padding is None and not sees_prior:
            padding = _RANGES_OF_PADDING * length
            padding = min(padding, _room(points, widest, None)) if globe else padding
            warnings.warn(
                f"the walls were put {padding:.3g} beyond the points, and this model depends on "
                "where they are; set mesh.padding, or give a mesh",
                ModelWarning,
                stacklevel=2,
            )
        count = len(sensors.points) if sensors else np.inf
        least = 0 if given else 1.5 * diameter
        box = Box.around(points, length, anisotropy)
        auto_mesh = cls(file, points, length, anisotropy, count, least, padding, globe, box)
        if globe and padding and padding > (most := _room(points, widest, auto_mesh._of_cells)):
            with file.blaming("mesh.padding"):
                raise InputError(f"it would wrap round the globe; the most is {most:.0f} km")
        smallest = auto_mesh._spacing(points, MAX_NODES / 2)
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
        sites = point_inputs.sites
        assert sites is not None
        count, core = len(sites.points), self.points[~is_stray]

        def label(index: int) -> str:
            if index < count:
                return sites.label(index)
            if index < count + len(point_inputs.targets.points):
                return f"output.points, {point_inputs.targets.label(index - count)}"
            return "a candidate"

        size, most = self.file.problem.mesh.size, self._nodes[2]
        wanted = max(self._size_for_range, self._spacing(core, most))
        allowed = wanted * _CELLS_PER_RANGE / _FEWEST_CELLS_PER_RANGE
        strays = describe_strays(self._places, is_stray, label)
        is_too_coarse = size < smallest if size else self._spacing(self.points, most) > allowed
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
            strays = describe_strays(self._places[rows], is_stray[rows], lambda i: label(rows[i]))
            warnings.warn(strays, ModelWarning, stacklevel=2)

    @property
    def size(self) -> float:
        """The length of the cells' edges inside the domain of interest."""
        fewest, usual, most = self._nodes
        nodes = float(np.clip(_NODES_PER_SENSOR * self.readings, fewest, usual))
        finest, coarsest = (self._spacing(self.points, each) for each in (most, nodes))
        return self.file.problem.mesh.size or float(np.clip(self._size_for_range, finest, coarsest))

    @property
    def padding(self) -> float:
        """The width of the layer of cells around the domain of interest."""
        if self.fixed_padding is not None:
            return self.fixed_padding
        wanted = max(_RANGES_OF_PADDING * self._longest_range, self.least_padding)
        return min(wanted, _room(self.points, self.size, self._of_cells)) if self.globe else wanted

    def mesh(self, comm: MPI.Comm) -> TaggedMesh:
        """Generate the mesh and distribute it over `comm`. Collective."""
        if self.file.problem.mesh.outline:
            return outlines.filled_outline(self.file, comm, self.size, self.padding, self._of_cells)
        around = partial(mesh_on_globe, globe=self.globe) if self.globe else mesh_around
        with self.file.blaming("mesh"):
            return around(
                self._places,
                self.size,
                comm,
                padding=self.padding / self.size,
                cells_per_range=1,
                max_nodes=MAX_NODES,
                anisotropy=self._of_cells,
                box=self.box,
            )

    def improved(self, fitted_range: float, anisotropy: ArrayLike | None) -> Self | None:
        """Return a mesh choice for a fitted range and anisotropy, or None if this one will do."""
        matrix = self.anisotropy if anisotropy is None else np.asarray(anisotropy)
        better = replace(self, range=fitted_range, anisotropy=matrix)
        # These factors take the new mesh's lengths to the old one's.
        stretches = _stretches(np.linalg.solve(self._of_cells, better._of_cells))
        if stretches[1] > _LARGEST_MISMATCH * stretches[0]:
            return better
        too_coarse = (
            better.size * stretches[0] < self.size * _FEWEST_CELLS_PER_RANGE / _CELLS_PER_RANGE
        )
        too_tight = self.padding < stretches[1] * min(
            better.padding, _LEAST_RANGES_OF_PADDING * better._longest_range
        )
        return better if too_coarse or too_tight else None

    @property
    def _places(self) -> NDArray[np.float64]:
        """The points in the user's coordinates."""
        if self.globe is None:
            return self.points
        places = self.globe.places(self.globe.lifted(self.points))
        places[places[:, 0] > 360, 0] -= 360
        return places

    @property
    def _of_cells(self) -> NDArray[np.float64]:
        """The anisotropy of the cells."""
        is_whole = _is_whole_globe(self.file.problem, self.globe, self.points)
        is_followed = _follows_anisotropy(self.file.problem) and not is_whole
        return self.anisotropy if is_followed else np.eye(len(self.anisotropy))

    @property
    def _ranges(self) -> NDArray[np.float64]:
        """The shortest and the longest, in the coordinates of the cells."""
        return self.range * _stretches(np.linalg.solve(self._of_cells, self.anisotropy))

    @property
    def _size_for_range(self) -> float:
        return float(self._ranges[0]) / _CELLS_PER_RANGE

    @property
    def _longest_range(self) -> float:
        return float(self._ranges[1])

    @property
    def _nodes(self) -> tuple[int, int, int]:
        table = (
            _NODES_WITHOUT_PADDING
            if self.file.problem.is_mesh_free and not self.padding
            else _NODES
        )
        return table[len(self.anisotropy)]

    def _spacing(self, points: NDArray[np.float64], nodes: float) -> float:
        """That of so many nodes in the box of some points, if no side is under a tenth of it."""
        places = points @ isotropic_axes(self._of_cells)
        sides = np.maximum(np.ptp(places, axis=0), (_diameter(places) or self.range) / 10)
        return float(sides.prod() / nodes) ** (1 / len(sides))


def _diameter(points: NDArray[np.float64]) -> float:
    return float(np.linalg.norm(np.ptp(points, axis=0)))


def _stretches(anisotropy: NDArray[np.float64]) -> NDArray[np.float64]:
    """The least and the greatest factor by which it changes a range."""
    return np.sqrt(np.sort(np.linalg.eigvals(anisotropy).real)[[0, -1]])


def _follows_anisotropy(problem: ProblemSpec) -> bool:
    """Whether the cells are stretched like the prior. A PDE, or the user's lengths, forbid it."""
    return not (problem.forward or problem.mesh.size or problem.mesh.padding)


def _is_whole_globe(problem: ProblemSpec, globe: Globe | None, chart: NDArray[np.float64]) -> bool:
    return bool(globe and not problem.mesh.outline and not is_region(chart))


def _room(chart: NDArray[np.float64], size: float, anisotropy: NDArray | None) -> float:
    """The widest padding on the globe, with a little to spare for rounding."""
    return max(0.99 * most_padding(chart, size, anisotropy), 0)


def _require_symmetry_about_axis(file: ProblemFile, anisotropy: NDArray[np.float64]) -> None:
    if anisotropy[0, 1] or file.problem.prior.anisotropy == FIT:
        with file.blaming("prior.anisotropy"):
            raise InputError(
                "on the whole globe the ranges can differ only between east and north: give a "
                'diagonal matrix, or "fit vertical" for a range of its own to the north'
            )


def _first_anisotropy(file: ProblemFile, points: NDArray[np.float64]) -> NDArray[np.float64]:
    """The file's matrix, or the one from which a fit to data at these points starts."""
    given, dim = file.problem.prior.anisotropy, points.shape[1]
    with file.blaming("prior"):
        if isinstance(given, str):
            # The learning package is slow to import, and only a fit needs it.
            from bayes_fem.learning.anisotropy import first_anisotropy

            return first_anisotropy(given, np.ptp(points, axis=0))
        return np.eye(dim) if given is None else positive_definite(given, dim, "the anisotropy")


def _guessed_range(sensors: PointTable, axes: NDArray[np.float64]) -> float | None:
    """The distance at which the variogram of the readings, less their trend, nears its sill.

    Distances are taken after the coordinates are multiplied by `axes`.
    """
    if sensors.values is None or len(sensors.values) < _VARIOGRAM_BINS:
        return None
    residuals = sensors.values
    if (covariates := sensors.covariates) is not None:
        residuals = residuals - covariates @ np.linalg.lstsq(covariates, residuals)[0]
    some = np.random.default_rng(0).permutation(len(residuals))[:_SENSORS_IN_VARIOGRAM]
    distances = pdist(sensors.chart[some] @ axes)
    halved_squares = pdist(residuals[some, None], "sqeuclidean") / 2
    sill = (1 - _CORRELATION_AT_RANGE) * halved_squares.mean()
    for pairs in np.array_split(np.argsort(distances), _VARIOGRAM_BINS):
        if halved_squares[pairs].mean() >= sill:
            return float(distances[pairs].max())
    return None
