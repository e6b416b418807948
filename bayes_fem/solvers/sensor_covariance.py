"""A cheap model of the covariance matrix of point sensors, which preconditions the true one.

Far from the boundary, and with the coefficients averaged, the state is close to a Matérn field. The
model gives the nodes of the mesh that field, interpolates it to the sensors as the elements do, and
conditions it on being zero at some of the Dirichlet nodes.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.linalg import expm
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from bayes_fem.linalg.inverse_cholesky import InverseRoot, WeightedValues, scale_levels
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.model.matern_correlation import matern_correlation
from bayes_fem.model.operators import Operator
from bayes_fem.solvers.structure import EllipticStructure

_INDUCING_POINTS, _LEAST_WALL_POINTS = 256, 64
# Past this smoothness, the Bessel function in the correlation overflows at short distances.
_SMOOTHEST = 16


@dataclass(frozen=True)
class _MaternField:
    """A field with the spectrum of (κ² − Δ)^−order, in so many dimensions."""

    variance: float
    squared_kappa: float
    order: float
    dimension: int

    @classmethod
    def like_state(cls, structure: EllipticStructure, count: int) -> Self:
        """The closest to the state under the prior, on the waves that so many sensors see."""
        d, order = structure.space.dimension, 2 * structure.A.order - structure.C0.order
        unit = structure.space.volume ** (-2 / d)
        waves = 10 * unit * np.geomspace(1, max(count, 10) ** (2 / d), 30)
        kappas = unit * np.geomspace(3, 1e6, 80)
        logs = order * np.log(waves + kappas[:, None]) - np.log(structure.density_needed(waves))
        best, nu = np.ptp(logs, axis=1).argmin(), order - d / 2
        log_variance = logs[best, -1] - nu * math.log(kappas[best]) - d / 2 * math.log(4 * math.pi)
        variance = math.exp(log_variance + math.lgamma(nu) - math.lgamma(order))
        return cls(variance, kappas[best], order, d)

    @property
    def is_smooth(self) -> bool:
        """Whether its curvature comes mostly from the long waves."""
        return self.order - self.dimension / 2 > 1.75

    def correlations(self, left: Array, right: Array) -> Array:
        """The matrix between two sets of points, whose unit of length is 1 / κ."""
        squares = cdist(left, right, "sqeuclidean")
        return matern_correlation(squares, self.order - self.dimension / 2)

    def lost_share(self, spacing: float) -> float:
        """About the share of the variance by which linear interpolation between nodes errs."""
        squares = np.geomspace(1e-2, 1e2 + 1e2 / (self.squared_kappa * spacing**2), 200)
        spectrum = (1 + squares) ** -self.order * squares ** (self.dimension / 2)
        phases = squares * self.squared_kappa * spacing**2
        return float(spectrum @ ((phases / 12) ** 2 * (phases < 10)) / spectrum.sum())


class SensorWhitening:
    """A map R for which R Γ Rᵀ is near the identity, where Γ = G F C0 Fᵀ Gᵀ / λ + W⁻¹.

    Creating and using it is collective. Whitened vectors are shared among the ranks in a way of
    their own, and may have more entries than there are sensors.

    Attributes:
        resolution: The sd of a typical reading given its neighbours, over that of the state.
    """

    def __init__(self, structure: EllipticStructure) -> None:
        readings = structure.readings
        assert readings is not None
        self._observation, self._count = readings.observation, len(readings)
        field = _MaternField.like_state(structure, self._count)
        self._sd, values = math.sqrt(field.variance), _as_weighted_values(structure, field)
        # In a rough field the near sensors screen the far ones, even if they are noisy.
        inducing = _INDUCING_POINTS * (field.is_smooth and self._count > 2 * _INDUCING_POINTS)
        comm = readings.space.comm
        self._root = InverseRoot(values, field.correlations, field.dimension, inducing, comm)
        self._walls, self.resolution = len(values.noise) - self._count, self._root.resolution**0.5

    @staticmethod
    def obstacle(structure: EllipticStructure | None) -> str | None:
        """Why there is no such map for a model; None if there is one."""
        lacking = "it needs independent sensors of a scalar field on a mesh"
        if structure is None or structure.readings is None:
            return lacking
        observation = structure.readings.observation
        if not observation.is_local or not all(each.reads_nodes for each in observation.parts):
            return lacking
        if any(each.volumes is not None for each in observation.parts):
            return "the data are a field"
        smoothness = 2 * structure.A.order - structure.C0.order - structure.space.dimension / 2
        return None if 0 < smoothness < _SMOOTHEST else "the state is too rough or too smooth"

    def __call__(self, values: Array) -> Array:
        """R times this rank's values at the sensors."""
        at_walls = np.zeros((*values.shape[:-1], self._walls))
        return self._root(np.append(self._observation.gathered(values), at_walls, -1)) / self._sd

    def transposed(self, whitened: Array) -> Array:
        """Rᵀ times a whitened vector, at this rank's sensors."""
        return self._root.transposed(whitened)[..., self._observation.owned] / self._sd


def _as_weighted_values(structure: EllipticStructure, field: _MaternField) -> WeightedValues:
    """The sensors, and after them some Dirichlet nodes, in the units of the field. Collective."""
    readings = structure.readings
    assert readings is not None
    observation, space, comm = readings.observation, readings.space, readings.space.comm
    own = observation.parts[0].node_places()
    own = own - comm.allreduce(own.sum(axis=0)) / space.whole.size
    own = own @ _metric(structure, own) * math.sqrt(field.squared_kappa)
    parts = [each.on(space.whole).apply(own.T) for each in observation.parts]
    places = observation.gathered(np.hstack(parts)).T
    noise = observation.gathered(1 / readings.weights) / field.variance
    spacing = min(each.node_spacing or math.inf for each in observation.parts)
    lost = field.lost_share(spacing)
    assert observation.matrix is not None
    order = np.concatenate(comm.allgather(observation.owned)).argsort()
    weights = sparse.vstack(comm.allgather(observation.matrix.rows()), "csr")[order]
    seen, free = np.unique(weights.indices), own[space.embedding.free]
    # Where the noise hides the error of interpolation, the sensors can stand for their more
    # numerous nodes. In a smooth field that error is alike at all sensors, and shows sooner.
    if len(seen) > 2 * len(places) and lost < (0.3 if field.is_smooth else 3) * np.median(noise):
        nodes, weights, noise = places, sparse.eye_array(len(places)), noise + lost / 10
    else:
        first = comm.scan(len(free)) - len(free)
        mine = seen[(first <= seen) & (seen < first + len(free))] - first
        nodes, weights = np.vstack(comm.allgather(free[mine])), weights[:, seen]
    fixed = np.vstack(comm.allgather(np.delete(own, space.embedding.free, 0)))
    walls = _wall_points(fixed, places, spacing * math.sqrt(field.squared_kappa))
    return WeightedValues(
        np.vstack([places, walls]),
        np.vstack([nodes, walls]),
        sparse.block_diag([weights, sparse.eye_array(len(walls))], "csr"),
        np.append(noise, np.full(len(walls), 0.3 * lost)),
    )


def _wall_points(fixed: Array, places: Array, cell: float) -> Array:
    """Some of the fixed nodes, which lie about as densely as the sensors near them.

    A sensor in a cell at the wall reads little but the slope there, so it gets a whole facet.
    """
    if not len(fixed):
        return fixed
    spacings = np.ptp(places, axis=0).max() / 2.0 ** scale_levels(places)
    ranks = np.arange(1, min(fixed.shape) + 1)
    distances, nearest = KDTree(fixed).query(places, ranks)
    is_near, is_beside = distances[:, 0] < 0.75 * spacings, distances[:, 0] < 1.1 * cell
    coarsest = scale_levels(fixed).argsort(kind="stable")[:_LEAST_WALL_POINTS]
    return fixed[np.unique([*nearest[is_near, 0], *nearest[is_beside].flat, *coarsest])]


def _metric(structure: EllipticStructure, nodes: Array) -> Array:
    """The map to coordinates in which the state is about isotropic, as a matrix. Collective."""
    comm, axes = structure.space.comm, nodes.shape[1]
    logarithm, orders = np.zeros((axes, axes)), 0.0
    for operator, order in (
        (structure.C0, -structure.C0.order),
        (structure.A, 2 * structure.A.order),
    ):
        orders += order
        if axes > structure.space.dimension or not isinstance(operator, Operator) or not order:
            continue
        pencil = operator.laplacian.pencil
        assert isinstance(pencil, SparsePencil)
        # The second moments of the rows of a stiffness matrix give its mean diffusivity.
        x, stiffness = nodes[operator.space.embedding.free].T, pencil.grid.stiffness
        moments = comm.allreduce((stiffness @ x - stiffness.row_sums() * x) @ x.T)
        values, vectors = np.linalg.eigh(moments)
        if values[0] > 0:
            logarithm += order * vectors * (np.log(values) - np.log(values).mean()) @ vectors.T
    return comm.bcast(expm(-logarithm / orders / 2))
