"""The fast solver for any exponents, if A, the prior and the noise are built from one A0.

With each field q and r replaced by its mean, every factor is a function of A0, and so is the
response of any stage to a source at any other. What the means leave out acts as sources that depend
on the fields at the stages before them. GMRES iterates on those fields, the *channels*, in a
Lippmann–Schwinger equation. All its operators are bounded, one rational function with shared poles
gives all responses, and the accuracy asked of that falls as the residual does. A `Deflation` solves
the equation exactly among the low modes, where q and r matter most.

Sensors are treated alike: as field data of their mean density, plus the difference.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.deflation import Deflation
from bayes_fem.linalg.krylov import Progress, relaxed_gmres
from bayes_fem.linalg.matrix import Array, Map, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.laplacian import MatrixFunction
from bayes_fem.model.operators import Operator
from bayes_fem.solvers import costs
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.responses import Responses
from bayes_fem.solvers.solver import Solver, Task
from bayes_fem.solvers.sources import Sources
from bayes_fem.solvers.structure import DATA, STATE, Stage

_USUAL_ITERATIONS = 5
_USUAL_AMPLIFICATION = 1.5
_MOST_ATTEMPTS = 7


@dataclass(frozen=True)
class _Feedback:
    """The source that one factor adds, after it, because it differs from its average."""

    before: Stage
    after: Stage
    size: float
    """A bound on the norm of `duals`."""
    duals: Callable[[Array, float], Array]
    """The source, from the vectors before the factor and a relative accuracy."""
    factor: Operator | None = None
    """None stands for the sensors."""


class RationalSolver(Solver):
    """GMRES around rational functions of A0, each of whose poles is a shifted elliptic solve."""

    name, tasks = "rational", ("solve", "determinant")

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        structure, readings = equations.structure, equations.readings
        if structure is None or structure.shared_A is None:
            return "it needs A and the prior to be built from one A0"
        if readings is not None and not readings.observation.is_local:
            return "it needs a field, or independent point readings"
        if task == "determinant" and structure.eigenvalues_of_parts() is None:
            return "the eigenvalues of B are not known"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        if costs.is_past_double_precision(equations):
            return math.inf
        # The accuracy that it asks for falls, so its steps cost about five full applications.
        is_precise = equations.structure is not None and equations.structure.has_precise_sensors
        applications = (5000 if is_precise else 5) * options.solves
        return applications * costs.POLES * costs.elliptic_seconds(equations)

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        structure, solves = equations.structure, options.solves
        assert structure is not None
        self._structure, self._space, self._comm = structure, equations.space, equations.space.comm
        self._pencil = structure.laplacian.pencil
        self._responses = responses = Responses(structure)
        self._u, self._sources = structure.u_stage, Sources(structure, options)
        self._feedbacks = self._find_feedbacks()

        # Each source is weighed by its effect on u, and each channel by that of what it feeds.
        self._effects = np.array([responses.peak(self._u, each.after) for each in self._feedbacks])
        self._weights = {
            self._u: 1.0,
            STATE: responses.forward_at_lowest if structure.forward_count else 1.0,
        }
        for feedback, effect in zip(self._feedbacks, self._effects, strict=True):
            known = self._weights.get(feedback.before, 0.0)
            self._weights[feedback.before] = max(known, feedback.size * effect)
        self._channels = list(self._weights)
        self._feed_back = self._response_to(
            [each.after for each in self._feedbacks], self._effects, _USUAL_ITERATIONS * solves
        )
        self._deflation = self._find_deflation()
        self._respond: dict[tuple[Stage, ...], MatrixFunction] = {}
        self._roots: dict[Quantity, Map] = {}
        if structure.readings is not None:
            self._sensor_weight, self._sensor_scales = responses.sensor_scaling(self._u)

    def solve(self, rhs: RightHandSide) -> Solution:
        sources = self._sources(rhs)
        readings = self._structure.readings
        data = None if readings is None else rhs.noisy_data(readings, self.options)
        size, amplification, iterations = self._guess_size(data, sources), _USUAL_AMPLIFICATION, 0
        if size == 0:
            zeros = np.zeros((rhs.columns, len(self._space.root_volumes)))
            return Solution(zeros, zeros, 0)
        rtol, weights, worst = self._first_rtol, self._space.root_volumes, 1.0
        shape, unknowns = (len(self._channels), rhs.columns, len(weights)), None

        def size_of(unknowns: Array) -> float:
            return global_norm(self._comm, unknowns[: math.prod(shape[1:])])

        # The inner tolerances rest on guesses at the size of u and at the amplification of errors.
        # Both are known afterwards, and the solution is corrected if either was too hopeful.
        for attempt in range(_MOST_ATTEMPTS):
            accuracy = rtol * size / amplification
            averaged = self._averaged_response(sources, rhs.columns, accuracy)
            start = self._deflated(self._joined(averaged, data), shape)
            if attempt == 0 and data is None and (first := size_of(start)):
                if first < size / 2.5:
                    size = first
                    continue
                accuracy = rtol * max(size, first) / amplification
            unknowns, progress = self._corrected(
                start, unknowns, shape, rtol, accuracy, amplification
            )
            iterations += progress.iterations
            # A short iteration does not show the amplification that a long one before it found.
            amplification = worst = max(worst, progress.amplification)
            if (size := size_of(unknowns)) and rtol > self.options.rtol:
                rtol = self.options.rtol
                continue
            if accuracy * amplification <= 2 * rtol * size or size == 0:
                self._require_digits(sources, size)
                vectors = unknowns[: math.prod(shape)].reshape(shape) / weights
                state = vectors[self._channels.index(STATE)] / self._weights[STATE]
                return Solution(vectors[0], state, iterations)
            size, amplification = size / 2, 2 * amplification
        raise ConvergenceError("the posterior is too ill-conditioned for this rtol")

    def quadratic_forms(self, duals: Array, of: Quantity) -> Array:
        if not self._structure.is_diagonal:
            return super().quadratic_forms(duals, of)
        # As the squared norm of B^(−1/2) f, a form keeps its digits however small it is.
        A, C0, C1 = self._structure.A, self._structure.C0, self._structure.C1
        order = min(C0.order / 2, C1.order / 2 + A.order) - (0 if of == "u" else A.order)
        if of not in self._roots:
            self._roots[of] = self._pencil.scalar_function(
                lambda mu: self._structure.inverse_symbol(mu, of_state=of == "state") ** 0.5,
                order,
                self._responses.crossover,
                self.options,
                of_duals=True,
            )
        images = self._roots[of](duals)
        return paired(self._space, self._space.apply_mass(images), images)

    def log_determinant(self) -> float:
        parts = self._structure.eigenvalues_of_parts()
        assert parts is not None
        return float(np.log1p(parts[0] / parts[1]).sum())

    @property
    def _first_rtol(self) -> float:
        """That of a first, rough solve, if one pays; otherwise the final tolerance.

        The cost of an iteration grows as the square of the digits still to be gained, so two runs
        for half of the digits beat one of a dozen iterations. A far longer one suffers from the
        restart, and factors for many right-hand sides would be made twice.
        """
        options, gain = self.options, self._deflation.remaining_gain
        factors = (each.factor for each in self._feedbacks if each.factor)
        is_jump = any(f.maximum > 10 * (f.minimum + self._pencil.lowest**f.power) for f in factors)
        is_one_field = options.solves <= 1 and self._structure.readings is None
        pays = is_jump and is_one_field and 0.1 < gain < 0.7
        return math.sqrt(options.rtol) if pays and options.rtol < 1e-4 else options.rtol

    def _require_digits(self, sources: Mapping[Stage, Array], size: float) -> None:
        """Refuse a solution that is smaller than the rounding error of its own terms."""
        # The bound is some hundred times the error that is seen.
        error = self._respond[tuple(sources)].rounding_error / 100 if sources else 0.0
        if error > self.options.acceptable * size:
            raise ConvergenceError(
                "the noise is too small, for fractional powers on so wide a spectrum, for double "
                "precision: use a larger noise level, a larger rtol or whole powers"
            )

    def _guess_size(self, readings: Array | None, sources: Mapping[Stage, Array]) -> float:
        """The norm of u, from its longest waves."""
        lowest, size = 3 * self._pencil.lowest, 0.0
        for stage, duals in sources.items():
            response = abs(self._responses(self._u, stage, np.array([lowest]))[0])
            # Smoothing halves the longest wave.
            size = math.hypot(size, 2 * response * self._pencil.smoothed_norm(duals, lowest))
        if readings is not None:
            assert self._structure.readings is not None
            typical = global_norm(self._comm, readings) / math.sqrt(len(self._structure.readings))
            response = self._structure.density * self._responses(self._u, DATA, np.array([lowest]))
            size = math.hypot(size, response[0] * typical * math.sqrt(self._structure.space.volume))
        return size

    def _averaged_response(
        self, sources: Mapping[Stage, Array], columns: int, accuracy: float
    ) -> Array:
        """The weighted channels, of shape (channels, columns, nodes), without any feedback."""
        if not sources:
            return np.zeros((len(self._channels), columns, len(self._space.root_volumes)))
        stages = tuple(sources)
        effects = np.array([self._responses.peak(self._u, stage) for stage in stages])
        if stages not in self._respond:
            self._respond[stages] = self._response_to(stages, effects, self.options.solves)
        duals = np.array([sources[stage] for stage in stages]) * effects[:, None, None]
        return self._respond[stages](duals, accuracy / 2 / self._deflation.sensitivity)

    def _corrected(
        self,
        start: Array,
        known: Array | None,
        shape: tuple[int, ...],
        rtol: float,
        accuracy: float,
        amplification: float,
    ) -> tuple[Array, Progress]:
        """The unknowns with feedback, from the `_deflated` ones without it and any earlier result.

        They are `_joined`, so the Euclidean norm of their channels is the L² norm.
        """
        if not self._feedbacks:
            return start, Progress()

        def operator(unknowns: Array, relative: float) -> Array:
            channels = self._fed_back(unknowns, shape, relative / self._deflation.sensitivity)
            response = self._joined(channels, None)
            return self._deflated(self._diagonal(unknowns, shape) - response, shape)

        def allowed_error(step: Array) -> float:
            u = step[:count] if known is None else step[:count] + known[:count]
            return rtol / 2 * global_norm(self._comm, u) or accuracy

        count = math.prod(shape[1:])
        if known is not None:
            start = start - operator(known, accuracy / 2 / global_norm(self._comm, known))
        step, progress = relaxed_gmres(
            operator, start, accuracy, allowed_error, self._comm, self.options, amplification
        )
        progress.require_convergence("the posterior solve")
        return step if known is None else known + step, progress

    def _deflated(self, unknowns: Array, shape: tuple[int, ...]) -> Array:
        channels, forces = np.split(unknowns, [math.prod(shape)])
        return np.concatenate([self._deflation(channels.reshape(shape)).ravel(), forces])

    def _joined(self, weighted: Array, readings: Array | None) -> Array:
        """The weighted channels and, after them, the misfit that they leave at the sensors."""
        flat, sensors = (weighted * self._space.root_volumes).ravel(), self._structure.readings
        if sensors is None:
            return flat
        state = weighted[self._channels.index(STATE)] / self._weights[STATE]
        misfit = (0.0 if readings is None else readings) - sensors.apply(state)
        return np.concatenate([flat, (self._sensor_weight * self._sensor_scales * misfit).ravel()])

    def _diagonal(self, unknowns: Array, shape: tuple[int, ...]) -> Array:
        """The identity, but for the sensors' rows: force / weight, scaled like their misfit."""
        if self._structure.readings is None:
            return unknowns
        channels, forces = np.split(unknowns, [math.prod(shape)])
        scales = self._sensor_scales / self._structure.readings.weights
        return np.concatenate([channels, forces * np.tile(scales, shape[1])])

    def _fed_back(self, unknowns: Array, shape: tuple[int, ...], relative: float) -> Array:
        """The weighted channels' response to the sources that the unknowns make."""
        channels, forces = np.split(unknowns, [math.prod(shape)])
        vectors = channels.reshape(shape) / self._space.root_volumes
        duals = np.array(
            [
                each.duals(vectors[self._channels.index(each.before)], relative)
                / self._weights[each.before]
                for each in self._feedbacks
            ]
        )
        if (sensors := self._structure.readings) is not None:
            forces = forces.reshape(shape[1], len(sensors.weights))
            duals[-1] += sensors.apply_adjoint(forces) / self._sensor_weight
        atol = relative * global_norm(self._comm, unknowns)
        return self._feed_back(duals * self._effects[:, None, None], atol)

    def _response_to(
        self, sources: Sequence[Stage], effects: Array, solves: float
    ) -> MatrixFunction:
        symbol, options = partial(self._symbol, sources, effects), self.options.for_solves(solves)
        return self._pencil.matrix_function(symbol, self._responses.crossover, options)

    def _symbol(self, sources: Sequence[Stage], scales: Array, mu: Array) -> Array:
        """The weighted responses to sources over their scales, of shape (channels, sources, mu)."""
        rows = [
            [weight * self._responses(channel, source, mu) for source in sources]
            for channel, weight in self._weights.items()
        ]
        return np.array(rows).reshape(len(rows), len(sources), len(mu)) / scales[:, None]

    def _find_feedbacks(self) -> list[_Feedback]:
        structure, space = self._structure, self._space
        feedbacks = [
            _Feedback(
                (side, index),
                (side, index + 1),
                factor.deviation(0).size,
                self._difference(factor),
                factor,
            )
            for side, factors in structure.factors.items()
            for index, factor in enumerate(factors)
            if factor.variable is not None
        ]
        if structure.readings is not None:
            density = structure.density
            mass = space.apply_mass
            feedbacks.append(_Feedback(STATE, DATA, density, lambda z, _: density * mass(z)))
        return feedbacks

    def _find_deflation(self) -> Deflation:
        """For q and r. It takes sensors to be the field data that they resemble."""
        feedbacks, weights = [each for each in self._feedbacks if each.factor], self._weights

        def responses(mu: Array) -> Array:
            scales = np.array([weights[each.before] for each in feedbacks])
            return self._symbol([each.after for each in feedbacks], scales, mu)

        deviations = [
            each.factor.deviation(self._channels.index(each.before))
            for each in feedbacks
            if each.factor
        ]
        return Deflation(self._pencil, responses, deviations, self.options.solves)

    def _difference(self, factor: Operator) -> Callable[[Array, float], Array]:
        """A factor minus its average, as a map from vectors and an accuracy to dual vectors."""
        field, options = factor.variable, self.options
        assert field is not None
        if factor.outer == 1:
            return lambda vectors, _: factor.scale * field.deviation(vectors)
        actions: dict[int, list[Map]] = {}
        solves = _USUAL_ITERATIONS * self.options.solves

        def difference(vectors: Array, relative: float) -> Array:
            digits = min(3 * math.ceil(1 - math.log10(relative) / 3), 12)
            if digits not in actions:
                tight = replace(options, rtol=10.0**-digits, solves=solves)
                actions[digits] = [each.action(tight) for each in (factor, factor.averaged())]
            exact, average = actions[digits]
            return self._space.apply_mass(exact(vectors) - average(vectors))

        return difference
