"""The continuum's posterior mean less that of the mesh.

Each elliptic equation of the model has a defect. That of the prior acts like a change of the prior
mean, and that of the state like a change of the data, so one more solve of the posterior's own
equations tells what they do to u.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from dolfinx import fem

from bayes_fem.fem.mesh_error.cells import nodal
from bayes_fem.fem.mesh_error.defects import Defect, Enrichment
from bayes_fem.fem.mesh_error.scene import DataPart, Scene
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.composite_observations import Decorrelated, WhitenedField
from bayes_fem.model.data import FieldData, ObservedField
from bayes_fem.model.differential import load_of
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.trend import DetrendedData, Trend
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.plan import solver_for
from bayes_fem.solvers.solver import Solver

# If the mesh misses this many times a sensor's noise variance, its residual has too few digits.
_PRECISE = 10.0
# The short part of a defect may be wrong by this share.
_UNCERTAIN = 0.7


@dataclass(frozen=True)
class MeanCorrection:
    """What the mean lacks.

    Attributes:
        long: The part that the mesh can hold, as a vector of the space of u.
        coefficients: What the coefficients of the trend lack.
        short: The integral over each cell of the square of the rest.
        energies: The share of each cell in the cause of the long part, up to a factor.
        at_sensors: The defect of the state at this rank's readings, as far as it arises there.
    """

    long: Array
    coefficients: Array
    short: Array
    energies: Array
    at_sensors: Array


class MeanEstimator:
    """Finds the `MeanCorrection` of a scene. Creating it and calling its methods is collective.

    Attributes:
        enrichment: That of the space of u.
    """

    def __init__(self, scene: Scene) -> None:
        self._scene, self._posterior, self._cells = scene, scene.posterior, scene.cells
        self.enrichment = self._of_state = Enrichment(scene.space, scene.cells)
        if scene.states.whole != scene.space.whole:
            self._of_state = Enrichment(scene.states, scene.cells)
        A, readings = scene.A, scene.equations.readings
        self._is_shared = isinstance(A, Operator) and A.laplacian is scene.C0.laplacian
        # Sensors and regions give dual vectors, which lumping does not touch.
        self._unlumped = any(
            part.observation is not None and not isinstance(part.observation, WhitenedField)
            for part in scene.parts
        )
        self._precisions = 0.0 if readings is None else self._posterior.n * readings.weights
        self._is_precise = scene.excess > _PRECISE

    def solver(self, options: SolverOptions) -> Solver:
        """That of the softened equations. It is set up once, and then given each tolerance."""
        self._solver.options = replace(options, solves=self._solver.options.solves)
        return self._solver

    @cached_property
    def _options(self) -> SolverOptions:
        problem = self._posterior.problem
        options = problem.options.inner() if self._is_precise else self._scene.loose
        return options.tighter(1e-4) if len(problem.data.covariates) else options

    @cached_property
    def _solver(self) -> Solver:
        scene, posterior, options = self._scene, self._posterior, self._options
        kept, posterior.kept_solver = posterior.kept_solver, None
        if kept is not None and scene.softened is scene.equations:
            return kept
        if posterior.solver == LowRankSolver.name:
            # Its decomposition has been paid for, which the plan does not know.
            options = replace(options, solver=LowRankSolver)
        solves = len(posterior.trend.mean) + (1 if scene.equations.readings is None else 3)
        return solver_for(scene.softened, options.for_solves(solves))

    def correction(self) -> MeanCorrection:
        """Estimate it."""
        scene, posterior = self._scene, self._posterior
        misfit, old = scene.equations.misfit, posterior.trend
        of_prior, shift, short = self._of_prior()
        of_state, state_shift = self._of_forward(of_prior, short)
        state_shift = state_shift + scene.equations.forward_map(scene.loose).apply(shift)
        changes, mismatch, at_sensors = self._of_data(of_state.short)
        changes = changes - misfit.apply(state_shift) - at_sensors

        residuals = old.residuals - misfit.apply(old.means.state[0])
        data, unresolved = posterior.problem.data, scene.unresolved
        if self._is_precise:
            values, start, unexplained = data.values + changes, old, 0 * residuals
        else:
            explained = unresolved * self._precisions * residuals
            values, start, unexplained = changes - explained, None, residuals + explained
        data = replace(data, term=scene.softened.misfit, values=values, likely_state=None)
        new = Trend.fit(self.solver(self._options), DetrendedData(data, self._options), posterior.n)
        long, coefficients = shift + new.means.u[0], new.mean
        if start is not None:
            long, coefficients = long - start.means.u[0], coefficients - start.mean

        energies = _shares(scene, of_prior.energies) + _shares(scene, of_state.energies)
        squares = self._cells.squares(self.enrichment.V, short) + self._from_short_data(mismatch)
        if (readings := scene.softened.readings) is not None:
            weighted = readings.weights * (
                unexplained + new.residuals - misfit.apply(new.means.state[0])
            )
            squares += self._around_sensors(posterior.n * weighted)
            at_sensors = at_sensors + unresolved * posterior.n * weighted
            if not self._is_shared and not scene.sees_u:
                added, of_adjoint = self._of_adjoint(misfit.apply_adjoint(weighted), new)
                long, energies = long + added, energies + _shares(scene, of_adjoint.energies)
        return MeanCorrection(long, coefficients, squares, energies, at_sensors)

    def _of_prior(self) -> tuple[Defect, Array, Array]:
        """The defect of u, the change of the prior mean that it acts like, and u's short part."""
        scene, enrichment = self._scene, self.enrichment
        u = nodal(scene.space, self._posterior.trend.means.u[0])
        defect = enrichment.defect(scene.C0**-1, u, scene.loose)
        # Every factor that is built from this A0 errs alike on a wave, so u can stand for them all.
        factors = -scene.C0.order + scene.C1.order + self._is_shared * scene.A.order
        lumped = factors - (self._unlumped and (self._is_shared or scene.sees_u))
        shift, short = defect.of_power(factors, lumped), defect.short
        known = enrichment.interpolation_error(self._posterior.problem.fields.base)
        if known is not None:
            projection, rest = enrichment.split(known, scene.space)
            shift, short = shift + projection, short + rest
        return defect, shift, short

    def _of_forward(self, of_prior: Defect, short: Array) -> tuple[Defect, Array | float]:
        """The defect of the state, and its long part for all factors of A."""
        scene, posterior = self._scene, self._posterior
        if scene.sees_u:
            return replace(of_prior, short=short * scene.forward(np.ones(1))), 0.0
        state = posterior.state.x.array
        defect = self._of_state.defect(scene.A, state, scene.loose, posterior.mean)
        return defect, defect.of_power(scene.A.order, scene.A.order)

    def _of_adjoint(self, duals: Array, trend: Trend) -> tuple[Array, Defect]:
        """What the defect of the adjoint state adds to u, and that defect."""
        scene, A = self._scene, self._scene.A
        adjoint = nodal(scene.states, A.inverse(scene.loose).apply_adjoint(duals))
        defect = self._of_state.defect(A, adjoint, scene.loose, transposed=True)
        long = defect.of_power(A.order, A.order - self._unlumped)
        on_u, effects = load_of(A).on_vectors(scene.space).apply_adjoint(long), trend.effects.u
        added = self.solver(scene.loose).solve(RightHandSide(on_u=on_u[None])).u[0]
        return added + self._posterior.n * paired(scene.space, on_u, effects) @ effects, defect

    def _of_data(self, short_state: Array) -> tuple[Array, Array, Array]:
        """What the data lack, the squares of the short waves in y − z, and z's at the sensors."""
        scene, enrichment = self._scene, self._of_state
        changes, at_sensors = np.zeros((2, len(scene.unresolved)))
        mismatch = np.zeros(self._cells.count)
        for part in scene.parts:
            if part.sensors is not None:
                at_sensors[part.rows] = enrichment.at(part.sensors, short_state)
                continue
            projection, squares = self._beyond_nodes(part, short_state)
            changes[part.rows] = (part.observation or scene.equations.misfit).apply(projection)
            mismatch[part.cells] += squares[part.cells]
        if (readings := scene.equations.readings) and isinstance(
            readings.observation, Decorrelated
        ):
            at_sensors = readings.observation.combined(at_sensors)
        return changes, mismatch, at_sensors

    def _beyond_nodes(self, part: DataPart, short_state: Array) -> tuple[Array, Array]:
        """What an observed field has between the nodes, as a vector; and the squares for y − z."""
        states, enrichment, data = self._scene.states, self._of_state, part.data
        field: fem.Function | None = data.field if isinstance(data, ObservedField) else None
        field = data.observed_field() if isinstance(data, FieldData) else field
        projection = np.zeros(len(states.embedding.free))
        squares = self._cells.squares(enrichment.V, short_state)
        if (unseen := enrichment.interpolation_error(field)) is not None:
            projection, rest = enrichment.split(unseen, states)
            # Smooth data have the short waves of the state, which are known only roughly.
            doubt = _UNCERTAIN * math.sqrt(self._cells.total(squares))
            squares = self._cells.squares(enrichment.V, rest - short_state)
            squares *= max(1 - doubt / (math.sqrt(self._cells.total(squares)) or 1.0), 0) ** 2
        if field is not None and states.size < states.dofs:
            # The state cannot follow the data on a Dirichlet wall, which leaves a step there.
            step = field.x.array - self._posterior.state.x.array
            step -= nodal(states, step[states.embedding.free])
            if self._cells.total(np.abs(step)):
                rest = enrichment.split(enrichment.lifted(step), states)[1]
                squares += self._cells.squares(enrichment.V, rest)
        return projection, squares

    def _from_short_data(self, mismatch: Array) -> Array:
        """The squares of the short waves in u that those of y − z cause."""
        scene = self._scene
        kinds, of_cell = scene.kinds

        def gain(precision: float, squares: Array) -> Array:
            weight = scene.forward(squares) * scene.precision(squares, precision)
            return (scene.spectrum(precision)(squares) * weight) ** 2

        gains = [scene.lattice.short_wave_mean(partial(gain, each), size) for size, each in kinds]
        return np.array(gains)[of_cell] * mismatch

    def _around_sensors(self, forces: Array) -> Array:
        """The squares of the peaks that the sensors would draw in u, if the mesh held them."""
        scene, cells = self._scene, self._cells
        squares = np.zeros(cells.count)
        for part in scene.parts:
            if part.sensors is not None:
                squares += np.bincount(
                    part.sensors.located.cells, forces[part.rows] ** 2, cells.count
                )

        def peak(k2: Array) -> Array:
            return (scene.spectrum(0.0)(k2) * scene.forward(k2)) ** 2

        dropped = np.array([scene.lattice.dropped(peak, size) for size in cells.class_sizes])
        return squares * dropped[cells.classes]


def _shares(scene: Scene, values: Array) -> Array:
    return values / (scene.cells.total(values) or 1.0)
