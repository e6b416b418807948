"""States and readings of an equation whose matrices do not depend on time."""

import math
from collections.abc import Iterator
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from bayes_fem.fem.fingerprints import checksum
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import unit_vectors
from bayes_fem.model.factored import FactoredObservation, Series
from bayes_fem.transient.evolution import Evolution, Piece
from bayes_fem.transient.pieces import known_pieces
from bayes_fem.transient.quantities import Quantities
from bayes_fem.transient.responses import Factors, Inputs, responses
from bayes_fem.transient.semidiscrete import SemiDiscrete
from bayes_fem.transient.sensors import TimeObservation
from bayes_fem.transient.survey import USUAL_CARE, Care

# A Krylov space has about so many vectors, and fewer places than this are slower to solve for.
_USUAL_STEPS, _LEAST_PLACES = 40, 8
# The equations that are in use, by their elements and a checksum of their matrices.
_evolutions: WeakValueDictionary[tuple[int, int], Evolution] = WeakValueDictionary()


class ExactRoute:
    """Solves by Krylov spaces, with no steps in time. All methods are collective."""

    def __init__(self, equation: SemiDiscrete, care: Care = USUAL_CARE) -> None:
        self._care = care
        self.equation, self._matrices = equation, equation.matrices(0.0)
        operator, space = self._matrices.operator, equation.space
        if care.rounding:
            operator = operator + Matrix.from_diagonal(
                care.rounding * operator.diagonal, space.comm
            )
        self._evolution = _shared_evolution(equation, self._matrices.capacity, operator)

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
        impulses, pieces = self.equation.impulse.known[None], self.pieces(times, rtol)
        return (block[0] for block in self._evolution.march(impulses, pieces, times, rtol))

    def pieces(self, times: Array, rtol: float) -> Iterator[Piece]:
        """The known inputs, up to the last of some rising, positive times."""
        if self.equation.known_varies:
            return known_pieces(self.equation, times, rtol, self._care)
        return iter([Piece(0.0, times[-1], *self.equation.known(0.0)[:, None, None])])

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
            Quantities.of(equation.fields),
            equation.history,
        )


def _shared_evolution(equation: SemiDiscrete, capacity: Matrix, operator: Matrix) -> Evolution:
    """That of two matrices. Experiments that differ only in their inputs share its factors."""
    space, free = equation.space, equation.free
    entries = [*capacity.petsc.getValuesCSR(), *operator.petsc.getValuesCSR()]
    key = id(space.V), checksum(space.comm, [*entries, free.free, equation.volumes])
    # Ranks may collect their garbage at different moments.
    if not space.comm.allreduce((found := _evolutions.get(key)) is None):
        assert found is not None
        return found
    parts = free, equation.volumes, Quantities.of(space), space.dimension
    found = _evolutions[key] = Evolution(capacity, operator, *parts)
    return found
