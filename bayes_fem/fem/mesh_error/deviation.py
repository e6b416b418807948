"""The continuum's posterior sd, from that of the mesh.

Four things part them. The mesh drops and distorts waves, as it would on a `Lattice`. What it drops
at the sensors is noise that it does not know of. And the sd has a cusp at a Dirichlet wall, and at
a precise sensor of u, which no polynomial follows.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from dolfinx import fem

from bayes_fem.fem.mesh_error.cells import nodal, unit_mass
from bayes_fem.fem.mesh_error.lattice import Spectrum
from bayes_fem.fem.mesh_error.scene import Scene
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.solver import Solver

# A large mesh has many independent parts, so fewer draws do.
_DRAWS, _DRAWS_IF_LARGE, _LARGE = 4, 2, 20_000
# On an irregular mesh the nodal variance scatters by about this share of what the mesh drops.
_SCATTER = 0.3
# Data that are not stationary add this share of the loss between the nodes; more with lumped mass.
_BY_GAP = {False: 0.16, True: 0.5}
# If the number of cells around a vertex varies, its logarithm's scatter times these factors adds
# that share of the loss of variance between the nodes. They are fitted to bisected meshes.
_BY_VALENCE = {2: 1.0, 3: 0.3}
_ROUGH = 0.7
_LEAST_SHARE = 1e-4
_ALONG = (np.arange(12) + 0.5) / 12


@dataclass(frozen=True)
class StdCorrection:
    """The sd in the continuum. Arrays have a row for each cell.

    Attributes:
        discrete: The sd of the mesh, at the nodes of the cell.
        continuum: The estimate of the true sd there.
        short: The integral of the square of what else the sd field lacks in the cell.
        from_sensors: The integral of the square of the part that the sensors' cells cause.
    """

    discrete: Array
    continuum: Array
    short: Array
    from_sensors: Array


class StdEstimator:
    """Finds the `StdCorrection` of a scene. Creating it and calling its methods is collective."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._cells, self._space = scene, scene.cells, scene.space
        self._dofs, self._mass = (
            scene.space.V.dofmap.list[: scene.cells.count],
            unit_mass(scene.space.V),
        )
        self._kinds, self._of_cell = scene.kinds
        self._draws = _DRAWS if scene.space.size < _LARGE else _DRAWS_IF_LARGE
        self._is_free = nodal(self._space, np.ones(len(self._space.embedding.free)))[self._dofs] > 0

    def correction(
        self, sd: fem.Function | None, solver: Solver, effects: Array, seed: int
    ) -> StdCorrection:
        """Estimate it.

        Args:
            sd: The mesh's sd field. Without it, one rough value serves for all nodes.
            solver: That of the softened equations.
            effects: For each coefficient of the trend, a row of what it adds at the local nodes.
        """
        scene, cells, V = self._scene, self._cells, self._space.V
        found = [
            scene.lattice.covariances(scene.spectrum(precision), size, scene.least)
            for size, precision in self._kinds
        ]
        if sd is None:
            variances = self._rough_variances(found, solver, seed)
            variances = variances + (effects**2).sum(axis=0)[self._dofs]
        else:
            variances = sd.x.array[self._dofs] ** 2
        deficits = np.array([true - discrete.diagonal() for true, discrete in found])[self._of_cell]
        # Where the mesh has less variance than the lattice, as at a wall, it has less to distort.
        expected = np.array([discrete.diagonal() for _, discrete in found])[self._of_cell]
        deficits = np.where(deficits < 0, deficits * np.minimum(variances / expected, 1), deficits)
        discrete = np.sqrt(variances)
        local = np.sqrt(np.maximum(variances + deficits * self._is_free, 0))
        continuum = np.sqrt(np.maximum(local**2 + self._from_sensors(solver, seed), local**2 / 4))

        typical = variances.mean(axis=1)
        scatter = self._scatter(found)
        short = cells.volumes * (np.sqrt(typical + scatter) - np.sqrt(typical)) ** 2
        short += self._at_walls() + self._at_sensors(typical)
        from_sensors = cells.squares(V, continuum - local)
        # Each of the two parts is rough, so their cancellation cannot be relied on.
        short += _ROUGH**2 * np.minimum(from_sensors, cells.squares(V, local - discrete))
        return StdCorrection(discrete, continuum, short, from_sensors)

    def between_nodes(self, coarser: float) -> Array:
        """By how much the variance in each cell is below that at the nodes, on coarser cells."""
        scene = self._scene
        found = (
            scene.lattice.covariances(scene.spectrum(precision), coarser * size, scene.least)
            for size, precision in self._kinds
        )
        return self._gaps(found)

    def _gaps(self, found: Iterable[tuple[float, Array]]) -> Array:
        shares = self._mass.sum(axis=1)
        gaps = [shares @ each.diagonal() - np.vdot(self._mass, each) for _, each in found]
        return np.array(gaps)[self._of_cell]

    def _scatter(self, found: list[tuple[float, Array]]) -> Array:
        """About how far the nodal variance in each cell strays from that of a regular lattice."""
        scene, space = self._scene, self._space
        gaps = np.abs(self._gaps(found))
        # The loss of a rough field is in its shortest waves, which the data leave alone.
        by_data = _BY_GAP[space.is_lumped] * gaps * (scene.smoothness >= 1)
        if space.dimension == 1:
            return by_data
        dropped = [scene.lattice.dropped(scene.spectrum(each), size) for size, each in self._kinds]
        scatter = _SCATTER * np.array(dropped)[self._of_cell] + by_data
        if not space.mesh.ufl_cell().is_simplex:
            return scatter
        corners = slice(space.dimension + 1)
        valences = self._cells.summed(space.V, np.ones(self._dofs.shape))
        logs, counts = (
            np.log(np.maximum(valences, 1))[self._dofs.T[corners]],
            self._is_free.T[corners],
        )
        total = np.maximum(counts.sum(axis=0), 1)
        logs = counts * (logs - (counts * logs).sum(axis=0) / total)
        irregularity = np.sqrt((logs**2).sum(axis=0) / total)
        return scatter + _BY_VALENCE[space.dimension] * irregularity * gaps

    def _rough_variances(
        self, found: list[tuple[float, Array]], solver: Solver, seed: int
    ) -> Array:
        """From the lattice if a field is observed, and else the mean square of a few samples."""
        scene, cells, space = self._scene, self._cells, self._space
        if scene.equations.readings is None:
            return np.array([each.diagonal() for _, each in found])[self._of_cell] * self._is_free
        posterior, draws = scene.posterior, range(self._draws)
        noise = scene.softened.misfit.noise_space.white_noise(seed, Stream.SAMPLE_NOISE, draws)
        prior = posterior.tau * space.white_noise(seed, Stream.SAMPLE_PRIOR, draws)
        samples = solver.solve(RightHandSide(noise=noise / math.sqrt(posterior.n), prior=prior)).u
        squares = sum(cells.squares(space.V, nodal(space, each)) for each in samples)
        mean = (
            cells.total(scene.inside * squares)
            / cells.total(scene.inside * cells.volumes)
            / self._draws
        )
        return mean * self._is_free

    def _from_sensors(self, solver: Solver, seed: int) -> Array | float:
        """The variance that the unresolved state at the sensors adds, by a few draws of it."""
        scene, space, readings = self._scene, self._space, self._scene.softened.readings
        if readings is None:
            return 0.0
        # It adds at most the share of the variance that it has in the noise of a sensor.
        shares = scene.posterior.n * readings.weights * scene.unresolved
        if not self._cells.total(shares > _LEAST_SHARE):
            return 0.0
        signs = np.sign(readings.observation.normals(seed, Stream.PROBE, range(self._draws)))
        added = np.zeros(len(space.embedding.free))
        for sign in (1, -1) if space.is_lumped else (1,):
            draws = signs * np.sqrt(np.maximum(sign * scene.deficits, 0))
            if self._cells.total(np.abs(draws)):
                added += sign * (solver.solve(RightHandSide(data=draws)).u ** 2).mean(axis=0)
        return nodal(space, added)[self._dofs]

    def _at_walls(self) -> Array:
        """At a distance r from a Dirichlet wall, the variance is the semivariogram at 2r."""
        scene, degree, squares = self._scene, self._space.degree, np.zeros(len(self._kinds))
        is_at_wall = ~self._is_free.all(axis=1)
        nodes = np.linspace(0, 1, degree + 1)
        for kind in np.unique(self._of_cell[is_at_wall]):
            size, precision = self._kinds[kind]
            distances = 2 * size * scene.lattice.stretch * np.concatenate([nodes, _ALONG])
            sd = np.sqrt(self._semivariogram(scene.spectrum(precision), distances))
            fitted = np.polyval(np.polyfit(nodes, sd[: degree + 1], degree), _ALONG)
            squares[kind] = np.mean((sd[degree + 1 :] - fitted) ** 2)
        return self._cells.volumes * is_at_wall * squares[self._of_cell]

    def _at_sensors(self, variances: Array) -> Array:
        """A sensor of u draws a funnel in the sd, of which the nodes see only the rim."""
        scene, space, squares = self._scene, self._space, np.zeros(self._cells.count)
        readings, d = scene.equations.readings, space.dimension
        if readings is None or not scene.sees_u:
            return squares
        spacings = np.array([size for size, _ in self._kinds]) / space.degree
        rises = 2 * np.array(
            [
                self._semivariogram(scene.spectrum(precision), np.array([spacing / 2]))[0]
                for spacing, (_, precision) in zip(spacings, self._kinds, strict=True)
            ]
        )
        for part in scene.parts:
            if part.sensors is not None:
                cells, precisions = (
                    part.sensors.located.cells,
                    scene.posterior.n * readings.weights[part.rows],
                )
                kinds, lowest = (
                    self._of_cell[cells],
                    1 / (precisions + 1 / (variances[cells] + 1e-300)),
                )
                depths = np.sqrt(lowest + precisions * lowest * rises[kinds]) - np.sqrt(lowest)
                np.maximum.at(squares, cells, spacings[kinds] ** d * depths**2 / (2 * d))
        return squares

    def _semivariogram(self, spectrum: Spectrum, distances: Array) -> Array:
        return self._scene.lattice.semivariogram(spectrum, distances, self._scene.least)
