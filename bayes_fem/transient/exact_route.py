"""States and readings of an equation whose matrices do not depend on time."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from bayes_fem.linalg.matrix import Array, Map, Matrix, global_norms
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import unit_vectors
from bayes_fem.model.factored import FactoredObservation, Series
from bayes_fem.transient.evolution import Evolution, Piece
from bayes_fem.transient.responses import Factors, Inputs, responses
from bayes_fem.transient.semidiscrete import SemiDiscrete
from bayes_fem.transient.sensors import TimeObservation

# Known inputs are polynomials of this degree, on at least so many pieces.
_DEGREE, _LEAST_PIECES = 7, 8
# The ends of a piece are sampled just inside it, so that an input may jump there.
_NODES = 0.5 + (0.5 - 1e-9) * chebyshev.chebpts2(_DEGREE + 1)
_TO_POWERS = np.linalg.inv(polynomial.polyvander(_NODES, _DEGREE))
_TO_LAST_TERMS = np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, _DEGREE))[-2:]
# A Krylov space has about so many vectors, and fewer places than this are slower to solve for.
_USUAL_STEPS, _LEAST_PLACES = 40, 8


class ExactRoute:
    """Solves by Krylov spaces, with no steps in time. All methods are collective."""

    def __init__(self, equation: SemiDiscrete) -> None:
        self.equation, self._matrices = equation, equation.matrices(0.0)
        parts, space = (self._matrices.capacity, self._matrices.operator), equation.space
        self._evolution = Evolution(*parts, equation.free, equation.volumes, space.dimension)

    def states(self, u: Array, times: Array, rtol: float) -> Iterator[Array]:
        """The states that a block of u alone causes, at rising, positive times."""
        equation, load, wall = self.equation, self._matrices.load, self._matrices.wall
        fields = equation.by_knot(u)

        def piece(start: float, end: float, powers: Array) -> Piece:
            return Piece(
                start, end, load @ powers if load else None, wall @ powers if wall else None
            )

        if equation.history is None or not (load or wall):
            pieces = iter([piece(0.0, times[-1], fields[None, :, 0])])
        else:
            knots = equation.history.knots
            pieces = (
                piece(
                    knots[k],
                    knots[k + 1],
                    np.array([fields[:, k], fields[:, k + 1] - fields[:, k]]),
                )
                for k in range(len(knots) - 1)
            )
        return self._evolution.march(equation.impulse.of(fields[:, 0]), pieces, times, rtol)

    def known_states(self, times: Array, rtol: float) -> Iterator[Array]:
        """The states for u = 0, at rising, positive times."""
        equation = self.equation
        if equation.known_varies:
            pieces = self._known_pieces(times, rtol)
        else:
            pieces = iter([Piece(0.0, times[-1], *equation.known(0.0)[:, None, None])])
        for block in self._evolution.march(equation.impulse.known[None], pieces, times, rtol):
            yield block[0]

    def adjoint(self, duals: Array, time: float, rtol: float) -> Array:
        """The transpose of `states` at one positive time, for a block of dual vectors."""
        found = self._responses(duals, [np.array([time])] * len(duals), rtol)
        return np.array([(weights[0] @ rows).ravel() for weights, rows in found])

    def factored(
        self, observation: TimeObservation, rtol: float, options: SolverOptions
    ) -> FactoredObservation:
        """The readings that u alone causes, as an observation of u."""
        space, places, readings = self.equation.space, observation.sites, observation.series
        most = options.budget(space.comm).dense_vectors / (8 * _USUAL_STEPS * space.size)
        found: list[Factors] = []
        for batch in np.array_split(
            np.arange(len(places)), math.ceil(len(places) / max(most, _LEAST_PLACES))
        ):
            duals = places.apply_adjoint(unit_vectors(batch, places.owned))
            found += self._responses(duals, [observation.times[readings[p]] for p in batch], rtol)
        ends = np.cumsum([len(rows) for _, rows in found])
        series = [
            Series(own, weights, slice(end - len(rows), end))
            for own, (weights, rows), end in zip(readings, found, ends, strict=True)
            if len(own)
        ]
        return FactoredObservation(
            self.equation.domain, np.vstack([rows for _, rows in found]), series, observation.owned
        )

    def _responses(self, duals: Array, times: list[Array], rtol: float) -> list[Factors]:
        return responses(self._evolution.adjoint, self._inputs, duals, times, rtol)

    @cached_property
    def _inputs(self) -> Inputs:
        equation = self.equation

        def transposed(matrix: Matrix | None) -> Map | None:
            return None if matrix is None else matrix.transposed().__matmul__

        return Inputs(
            transposed(self._matrices.load),
            transposed(self._matrices.wall),
            transposed(equation.impulse.matrix),
            equation.initial_adjoint if equation.impulse.matrix else None,
            equation.fields.root_volumes,
            equation.history,
        )

    def _known_pieces(self, times: Array, rtol: float) -> Iterator[Piece]:
        """Polynomials for the known sources and wall values, halved until they are accurate."""
        equation, end = self.equation, float(times[-1])
        early = times[0] * 8.0 ** np.arange(math.log(end / _LEAST_PIECES / times[0], 8))
        edges = np.union1d(np.linspace(0, end, _LEAST_PIECES + 1), early)
        edges = equation.with_breaks(edges)

        def sizes(values: Array) -> Array:
            return global_norms(equation.space.comm, values).max(axis=0)

        scales = sizes(np.array([equation.known(t) for t in (edges[1:] + edges[:-1]) / 2])) / 100
        waiting = list(pairwise(edges))[::-1]
        while waiting:
            start, stop = waiting.pop()
            values = np.array([equation.known(start + (stop - start) * node) for node in _NODES])
            scales = np.maximum(scales, sizes(values[1:-1]))
            # An error over a short time, long before the next reading, hardly changes that reading.
            share = min((stop - start) / (times[np.searchsorted(times, start, "right")] - start), 1)
            errors = share * sizes(np.tensordot(_TO_LAST_TERMS, values, 1))
            if (errors > rtol * scales).any() and stop - start > 1e-10 * max(stop, times[0]):
                waiting += [((start + stop) / 2, stop), (start, (start + stop) / 2)]
                continue
            loads, walls = np.tensordot(_TO_POWERS, values, 1).transpose(1, 0, 2)[:, :, None]
            yield Piece(start, stop, loads, walls if scales[1] else None)
