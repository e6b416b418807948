"""The solver for any exponents.

With each field q and r replaced by its mean, every factor is a function of A0, and so is the
response of any node to a source at any other. What the means leave out acts as sources that depend
on the values at the nodes before them. GMRES iterates on those values, the *channels*, in a
Lippmann–Schwinger equation: all its operators are bounded, one rational function with shared poles
gives all responses, and the accuracy asked of it falls as the residual does.

Sensors are treated alike: as field data of their mean density, plus the difference.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.inference.equations import (
    DATA,
    STATE,
    Forcing,
    Node,
    NormalEquations,
    Quantity,
    Solution,
)
from bayes_fem.inference.operators import Operator
from bayes_fem.inference.responses import Responses
from bayes_fem.inference.sources import Sources
from bayes_fem.linalg.krylov import Progress, relaxed_gmres
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions

_USUAL_ITERATIONS = 8
_USUAL_AMPLIFICATION = 2.5
_MOST_ATTEMPTS = 6


@dataclass(frozen=True)
class _Feedback:
    """The source that one factor adds, after it, because it differs from its average."""

    before: Node
    after: Node
    size: float
    """A bound on the norm of `loads`."""
    loads: Callable[[Array, float], Array]
    """Of the vectors before it, to a relative accuracy."""


class SymbolSolver:
    def __init__(self, equations: NormalEquations, options: SolverOptions, solves: int) -> None:
        self._equations, self._options, self._solves = equations, options, solves
        self._pencil, self._comm = equations.space.pencil, equations.space.comm
        self._responses = responses = Responses(equations)
        self._u, self._sources = equations.u_node, Sources(equations, options, solves)
        self._feedbacks = self._find_feedbacks()

        # Each source is weighed by its effect on u, and each channel by that of what it feeds.
        self._effects = np.array([responses.peak(self._u, each.after) for each in self._feedbacks])
        self._weights = {
            self._u: 1.0,
            STATE: responses.forward_at_lowest if equations.forward else 1.0,
        }
        for feedback, effect in zip(self._feedbacks, self._effects, strict=True):
            known = self._weights.get(feedback.before, 0.0)
            self._weights[feedback.before] = max(known, feedback.size * effect)
        self._channels = list(self._weights)
        self._feed_back = self._response_to(
            [each.after for each in self._feedbacks], self._effects, _USUAL_ITERATIONS * solves
        )
        self._respond: dict[tuple[Node, ...], Callable[[Array, float], Array]] = {}
        self._roots: dict[Quantity, Callable[[Array], Array]] = {}
        if equations.sensors is not None:
            self._sensor_weight, self._sensor_scales = responses.sensor_scaling(self._u)

    def solve(self, forcing: Forcing) -> Solution:
        sources = self._sources(forcing)
        data = None if self._equations.sensors is None else forcing.data
        size, amplification, iterations = self._guess_size(data, sources), _USUAL_AMPLIFICATION, 0
        if size == 0:
            zeros = np.zeros((forcing.columns, len(self._pencil.root_volumes)))
            return Solution(zeros, zeros, 0)
        # The inner tolerances rest on guesses at the size of u and at the amplification of errors.
        # Both are known afterwards, and the solve is repeated if either was too hopeful.
        for attempt in range(_MOST_ATTEMPTS):
            accuracy = self._options.rtol * size / amplification
            channels = self._averaged_response(sources, forcing.columns, accuracy)
            if attempt == 0 and data is None:
                size = max(size, global_norm(self._comm, channels[0] * self._pencil.root_volumes))
                accuracy = self._options.rtol * size / amplification
            channels, progress = self._corrected(channels, data, accuracy, amplification)
            iterations += progress.iterations
            size, amplification = global_norm(self._comm, channels[0]), progress.amplification
            if accuracy * amplification <= 2 * self._options.rtol * size or size == 0:
                self._require_digits(sources, size)
                vectors = channels / self._pencil.root_volumes
                state = vectors[self._channels.index(STATE)] / self._weights[STATE]
                return Solution(vectors[0], state, iterations)
            size, amplification = size / 2, 2 * amplification
        raise ConvergenceError("the posterior is too ill-conditioned for this rtol")

    def variances(self, loads: Array, of: Quantity) -> Array:
        """⟨f, B⁻¹f⟩ for each functional f of u or the state, if B is a function of A0.

        As the squared norm of B^(−1/2) f, it keeps its digits however small it is.
        """
        equations, lam = self._equations, self._equations.lam
        A, C0, C1 = equations.A, equations.C0, equations.C1
        powers = 0 if of == "u" else 1

        def root(mu: Array) -> Array:
            precision = 1 / (C1.symbol(mu) * A.symbol(mu) ** 2) + lam / C0.symbol(mu)
            return precision**-0.5 / A.symbol(mu) ** powers

        order = min(C0.order / 2, C1.order / 2 + A.order) - powers * A.order
        if of not in self._roots:
            shift = self._responses.knee
            self._roots[of] = self._pencil.scalar_function(
                root, order, shift, self._options, self._solves, of_loads=True
            )
        images = self._roots[of](loads)
        return self._comm.allreduce(np.vecdot(self._pencil.load(images), images))

    def _require_digits(self, sources: Mapping[Node, Array], size: float) -> None:
        """Refuse a solution that is smaller than the rounding error of its own terms."""
        # The bound is some hundred times the error that is seen.
        error = getattr(self._respond.get(tuple(sources)), "rounding_error", 0.0) / 100
        if error > self._options.acceptable * size:
            raise ConvergenceError(
                "the noise is too small, for fractional powers on so wide a spectrum, for double "
                "precision: use a larger noise level, a larger rtol or whole powers"
            )

    def _guess_size(self, readings: Array | None, sources: Mapping[Node, Array]) -> float:
        """The norm of u, from its longest waves."""
        lowest, size = 3 * self._pencil.lowest, 0.0
        for node, loads in sources.items():
            response = abs(self._responses(self._u, node, np.array([lowest]))[0])
            # Smoothing halves the longest wave.
            size = math.hypot(size, 2 * response * self._pencil.smoothed_norm(loads, lowest))
        if readings is not None:
            assert self._equations.sensors is not None
            typical = global_norm(self._comm, readings) / math.sqrt(len(self._equations.sensors))
            response = self._equations.density * self._responses(self._u, DATA, np.array([lowest]))
            size = math.hypot(size, response[0] * typical * math.sqrt(self._equations.space.volume))
        return size

    def _averaged_response(
        self, sources: Mapping[Node, Array], columns: int, accuracy: float
    ) -> Array:
        """The weighted channels, of shape (channels, columns, nodes), without any feedback."""
        if not sources:
            return np.zeros((len(self._channels), columns, len(self._pencil.root_volumes)))
        nodes = tuple(sources)
        effects = np.array([self._responses.peak(self._u, node) for node in nodes])
        if nodes not in self._respond:
            self._respond[nodes] = self._response_to(nodes, effects, self._solves)
        loads = np.array([sources[node] for node in nodes]) * effects[:, None, None]
        return self._respond[nodes](loads, accuracy / 2)

    def _corrected(
        self, channels: Array, readings: Array | None, accuracy: float, amplification: float
    ) -> tuple[Array, Progress]:
        """The channels with feedback, scaled so that their Euclidean norm is their L² norm."""
        shape, rhs = channels.shape, self._joined(channels, readings)
        if not self._feedbacks:
            return rhs.reshape(shape), Progress()

        def operator(unknowns: Array, relative: float) -> Array:
            response = self._joined(self._fed_back(unknowns, shape, relative), None)
            return self._diagonal(unknowns, shape) - response

        def allowed_error(unknowns: Array) -> float:
            u = unknowns[: count // len(self._channels)]
            return self._options.rtol / 2 * global_norm(self._comm, u) or accuracy

        count = math.prod(shape)
        solution, progress = relaxed_gmres(
            operator, rhs, accuracy, allowed_error, self._comm, self._options, amplification
        )
        progress.require_convergence("the posterior solve")
        return solution[:count].reshape(shape), progress

    def _joined(self, weighted: Array, readings: Array | None) -> Array:
        """The weighted channels and, after them, the misfit that they leave at the sensors."""
        flat, sensors = (weighted * self._pencil.root_volumes).ravel(), self._equations.sensors
        if sensors is None:
            return flat
        state = weighted[self._channels.index(STATE)] / self._weights[STATE]
        misfit = (0.0 if readings is None else readings) - sensors.read(state)
        return np.concatenate([flat, (self._sensor_weight * self._sensor_scales * misfit).ravel()])

    def _diagonal(self, unknowns: Array, shape: tuple[int, ...]) -> Array:
        """The identity, but for the sensors' rows: force / weight, scaled like their misfit."""
        if self._equations.sensors is None:
            return unknowns
        channels, forces = np.split(unknowns, [math.prod(shape)])
        scales = self._sensor_scales / self._equations.weights
        return np.concatenate([channels, forces * np.tile(scales, shape[1])])

    def _fed_back(self, unknowns: Array, shape: tuple[int, ...], relative: float) -> Array:
        """The weighted channels' response to the sources that the unknowns make."""
        channels, forces = np.split(unknowns, [math.prod(shape)])
        vectors = channels.reshape(shape) / self._pencil.root_volumes
        loads = np.array(
            [
                each.loads(vectors[self._channels.index(each.before)], relative)
                / self._weights[each.before]
                for each in self._feedbacks
            ]
        )
        if (sensors := self._equations.sensors) is not None:
            forces = forces.reshape(shape[1], len(sensors.owned))
            loads[-1] += sensors.spread(forces) / self._sensor_weight
        atol = relative * global_norm(self._comm, unknowns)
        return self._feed_back(loads * self._effects[:, None, None], atol)

    def _response_to(
        self, sources: Sequence[Node], effects: Array, solves: int
    ) -> Callable[[Array, float], Array]:
        responses, weights = self._responses, self._weights

        def symbol(mu: Array) -> Array:
            rows = [
                [weight * responses(channel, source, mu) for source in sources]
                for channel, weight in weights.items()
            ]
            return np.array(rows).reshape(len(weights), len(sources), len(mu)) / effects[:, None]

        return self._pencil.matrix_function(symbol, responses.knee, self._options, solves)

    def _find_feedbacks(self) -> list[_Feedback]:
        equations, pencil = self._equations, self._pencil
        feedbacks = [
            _Feedback((branch, index), (branch, index + 1), *self._deviation(factor))
            for branch, factors in equations.branches.items()
            for index, factor in enumerate(factors)
            if factor.variable is not None
        ]
        if equations.sensors is not None:
            density = equations.density
            feedbacks.append(_Feedback(STATE, DATA, density, lambda z, _: density * pencil.load(z)))
        return feedbacks

    def _deviation(self, factor: Operator) -> tuple[float, Callable[[Array, float], Array]]:
        """The norm and the loads of a factor minus its average."""
        field, pencil, options = factor.variable, self._pencil, self._options
        assert field is not None
        size = factor.scale * max(field.maximum - field.mean, field.mean - field.minimum)
        if factor.outer == 1:
            return size, lambda vectors, _: factor.scale * field.deviation(vectors)
        actions: dict[int, list[Callable[[Array], Array]]] = {}
        solves = _USUAL_ITERATIONS * self._solves

        def difference(vectors: Array, relative: float) -> Array:
            digits = min(3 * math.ceil(1 - math.log10(relative) / 3), 12)
            if digits not in actions:
                tight = replace(options, rtol=10.0**-digits)
                actions[digits] = [
                    each.action(tight, solves) for each in (factor, factor.averaged())
                ]
            exact, average = actions[digits]
            return pencil.load(exact(vectors) - average(vectors))

        return size * factor.outer * (pencil.lowest + factor.minimum) ** (
            factor.outer - 1
        ), difference
