"""What both estimates need to know of a posterior: its cells, its data and its spectra."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.fem import fields
from bayes_fem.fem.evaluation import PointEvaluation, Quadrature
from bayes_fem.fem.manifolds import is_embedded
from bayes_fem.fem.mesh_error.cells import Cells
from bayes_fem.fem.mesh_error.lattice import Lattice, Spectrum
from bayes_fem.fem.pde import PDE
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.composite_observations import WhitenedField
from bayes_fem.model.data import Data, ObservedField
from bayes_fem.model.forward import InverseOperator
from bayes_fem.model.laplacian import eigenvalue_at
from bayes_fem.model.misfit_terms import ReadingsTerm
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.structure import EllipticStructure

# The estimates need two digits of each solve.
_LOOSE_RTOL = 2e-2
# What a mesh misses of longer waves than this, in radians per node, is shared between sensors.
# The limit is higher for a state that is smoother than the elements, since its long waves dominate.
_SHORT_WAVES, _SHORT_IF_SMOOTH = 0.9, 2.0
# Up to this share of a sensor's noise variance, what the mesh misses does not change its weight.
_NEGLIGIBLE = 0.2
_MOST_ASPECT_RATIO = 6.0


@dataclass(frozen=True)
class DataPart:
    """One data set of a posterior.

    Attributes:
        data: As the user gave it.
        rows: Its place among this rank's entries of all the data.
        observation: What the equations read for it; None for a field that they take whole.
    """

    data: Data | ObservedField
    rows: slice
    observation: Any

    @property
    def sensors(self) -> PointEvaluation | None:
        """The points, if the data are readings of sensors."""
        own = self.data.observation if isinstance(self.data, Data) else None
        return own if isinstance(own, PointEvaluation) else None

    @property
    def cells(self) -> Any:
        """An index of the cells on which a field is observed."""
        own = self.data.observation if isinstance(self.data, Data) else None
        return own.cells if isinstance(own, Quadrature) else slice(None)


class Scene:
    """A posterior on finite elements, seen as a stationary model in each cell. All is collective.

    Args:
        measured: This rank's cells on which the error is measured; by default all.

    Attributes:
        inside: 1 for each of those cells, and 0 for the others.
        A: The differential operator; a multiple of the identity if the data see u itself.
        C0, C1: The covariances of the prior, for τ = 1, and of a field's noise.
        least: The wavenumber of the longest wave that fits into the domain.
        loose: The options of the solves for an estimate.
    """

    @staticmethod
    def describes(posterior: Posterior) -> bool:
        """Whether the model is of elliptic operators, and its data are points or fields."""
        given, equations = posterior.conditioning, posterior.equations
        if (
            given is None
            or equations.prior.operator is None
            or getattr(posterior.space, "shape", False)
        ):
            return False
        data, views = (
            [each for each in given.data if isinstance(each, Data)],
            posterior.problem.views,
        )
        return (
            isinstance(equations.forward, InverseOperator)
            and isinstance(equations.forward.operator, Operator | PDE)
            and all(
                isinstance(each.observation, PointEvaluation | Quadrature | WhitenedField)
                and views.model_of(each.of) is equations.forward
                for each in data
            )
            and (posterior.problem.reads_own_state or len(data) == len(given.data))
        )

    def __init__(self, posterior: Posterior, measured: np.ndarray | None = None) -> None:
        self.posterior, self.equations = posterior, posterior.equations
        given, forward = posterior.conditioning, self.equations.forward
        A, C0 = forward.operator, self.equations.prior.operator
        assert given is not None and C0 is not None
        self.A: Any = A
        self.C0, self.C1 = C0, given.problem.noise.covariance
        space: Any = self.equations.space
        self.space = space
        self.states: Any = forward.range
        self.parts = _parts(given.data, self.equations)
        self.cells = Cells(space)
        dimension, options = self.space.dimension, posterior.problem.options
        volume = self.cells.total(self.cells.volumes)
        self.inside = np.ones(self.cells.count)
        if measured is not None:
            self.inside[:] = np.isin(np.arange(self.cells.count), measured)
        self.least = dimension / 2 * math.pi / volume ** (1 / dimension)
        self.loose = options.with_rtol(max(_LOOSE_RTOL, options.rtol))

    @property
    def sees_u(self) -> bool:
        """Whether the state is u, or a multiple of it."""
        return self.A.order == 0

    @property
    def smoothness(self) -> float:
        """The ν of the prior: its draws have up to that many derivatives."""
        return -self.C0.order - self.space.dimension / 2

    @cached_property
    def lattice(self) -> Lattice:
        """That of the typical cell, with lengths as the prior's diffusivity measures them."""
        return Lattice(self.space, self._shape)

    @cached_property
    def is_stretched(self) -> bool:
        """Whether the cells are so long and thin that estimates on this mesh alone are too low."""
        return self.cells.aspect_ratio(self._metric) > _MOST_ASPECT_RATIO

    def prior(self, squares: Array) -> Array:
        """The `Spectrum` of u under the prior."""
        return self.posterior.tau**2 * self.C0.symbol(eigenvalue_at(self.C0.laplacian, squares))

    def forward(self, squares: Array) -> Array:
        """The factor from a wave of u to that of the state, for squared wavenumbers."""
        return 1 / self.A.symbol(eigenvalue_at(self.A.laplacian, squares))

    def precision(self, squares: Array, of_field: float) -> Array:
        """That of the data per unit volume, on a wave of the state, given that of the fields."""
        colour = self.C1.symbol(eigenvalue_at(self.C1.laplacian, squares))
        return self._sensor_precision + of_field / colour

    def spectrum(self, of_field: float) -> Spectrum:
        """That of u under the posterior, where observed fields have this precision."""

        def density(squares: Array) -> Array:
            prior = self.prior(squares)
            seen = prior * self.forward(squares) ** 2 * self.precision(squares, of_field)
            return prior / (1 + seen)

        return density

    @cached_property
    def kinds(self) -> tuple[list[tuple[float, float]], np.ndarray]:
        """The pairs (size, precision of the fields) that cells have, and that of each cell."""
        cells, readings = self.cells, self.equations.readings
        pairs, places = [(size, 0.0) for size in cells.class_sizes], cells.classes.copy()
        for part in self.parts:
            if part.sensors is None:
                precision = self.posterior.n
                if readings is not None:
                    weights = readings.weights[part.rows], part.observation.volumes
                    precision *= cells.total(weights[0]) / cells.total(weights[1])
                places[part.cells] += len(pairs)
                pairs += [(size, other + precision) for size, other in pairs]
        is_taken = cells.comm.allreduce(np.bincount(places, minlength=len(pairs))) > 0
        taken = [pair for pair, is_in in zip(pairs, is_taken, strict=True) if is_in]
        return taken, (is_taken.cumsum() - 1)[places]

    @cached_property
    def unresolved(self) -> Array:
        """The size of each of the `deficits`."""
        return np.abs(self.deficits)

    @cached_property
    def deficits(self) -> Array:
        """For each of this rank's readings, the prior variance of the state that the mesh lacks.

        It is that of short waves only. With lumped mass it may be negative.
        """
        variances = np.zeros(len(self.posterior.problem.data.values))
        if not any(part.sensors is not None for part in self.parts):
            return variances
        lattice = self.lattice if self.states.whole == self.space.whole else None
        lattice = lattice or Lattice(self.states, self._shape)

        cutoff = _SHORT_WAVES * self.states.degree
        if self.smoothness + 2 * self.A.order > self.states.degree + 1:
            cutoff = max(cutoff, _SHORT_IF_SMOOTH)

        def of_state(squares: Array) -> Array:
            return self.prior(squares) * self.forward(squares) ** 2

        for part in self.parts:
            if part.sensors is not None:
                located, own = part.sensors.located, variances[part.rows]
                classes = self.cells.classes[located.cells]
                for index in np.unique(classes):
                    size, basis = self.cells.class_sizes[index], located.basis[classes == index]
                    least = max(self.least, cutoff / size)
                    true, discrete = lattice.covariances(of_state, size, least)
                    own[classes == index] = true - np.vecdot(basis @ discrete, basis)
        return variances

    @cached_property
    def softened(self) -> NormalEquations:
        """The equations in which what is `unresolved` adds to the noise of the sensors."""
        if (readings := self.equations.readings) is None or self.excess < _NEGLIGIBLE:
            return self.equations
        weights = readings.weights / (1 + self.posterior.n * readings.weights * self.unresolved)
        misfit = ReadingsTerm(readings.observation, weights)
        cache = self.equations.decompositions.reweighted(readings, misfit)
        return replace(self.equations, misfit=misfit, decompositions=cache)

    @cached_property
    def excess(self) -> float:
        """The largest ratio of what is `unresolved` at a sensor to the variance of its noise."""
        if (readings := self.equations.readings) is None:
            return 0.0
        ratios = self.posterior.n * readings.weights * self.unresolved
        return self.cells.comm.allreduce(ratios.max(initial=0), op=MPI.MAX)

    @cached_property
    def _sensor_precision(self) -> float:
        """That of a field which would determine the same waves as the sensors."""
        total, readings = 0.0, self.equations.readings
        for part in self.parts:
            if part.sensors is not None and readings is not None:
                term = ReadingsTerm(part.observation, readings.weights[part.rows])
                model = EllipticStructure(self.A, self.C0, self.C0**0, self.equations.lam, term)
                # The sensors do not spread into a padding.
                box = np.ptp(part.sensors.points[:, : self.space.dimension], axis=0).prod()
                measured = self.cells.total(self.inside * self.cells.volumes)
                crowding = max(self.space.volume / max(box, measured), 1)
                most = model.density_for_modes(crowding * len(term) / 2)
                total += min(crowding * model.mean_density, most)
        return self.posterior.n * total

    @cached_property
    def _shape(self) -> Array:
        return self.cells.typical_shape(self._metric)

    @cached_property
    def _metric(self) -> Array:
        """The linear map after which the prior's diffusivity is isotropic."""
        if is_embedded(self.space.mesh):
            return np.eye(self.space.dimension)
        # The second moments of the stiffness matrix are the integral of the diffusivity.
        space, stiffness = self.space, Operator(self.C0.laplacian, 1.0).hierarchy.stiffness
        x = fields.node_coordinates(space.V)[space.embedding.free, : space.dimension].T
        x = x - space.comm.allreduce(x.sum(axis=1, keepdims=True)) / space.size
        offset, ones = self.C0.laplacian.dispersion[0], np.ones((1, x.shape[1]))
        block = np.vstack([ones, x])
        images = stiffness @ block - offset * (space.mass @ block)
        moments = space.comm.allreduce(x @ images[1:].T - x * images[0] @ x.T)
        values, axes = np.linalg.eigh(moments)
        is_sound = values[0] > 1e-10 * values[-1] > 0
        return (axes / np.sqrt(values)).T if is_sound else np.eye(space.dimension)


def _parts(sets: Any, equations: NormalEquations) -> list[DataPart]:
    if equations.readings is None:
        return [DataPart(sets[0], slice(None), None)]
    observations = equations.readings.observation.parts
    ends = np.cumsum([len(each.owned) for each in observations], dtype=int)
    return [
        DataPart(data, slice(end - len(each.owned), end), each)
        for data, each, end in zip(sets, observations, ends, strict=True)
    ]
